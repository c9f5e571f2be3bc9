// SPDX-License-Identifier: MPL-2.0
//! Questions to the scheduler: its view of the resources, and why jobs wait.

use ferroflux_format::{JobId, UserId};
use ferroflux_service::{Access, Methods};
use ferroflux_wire::proto::job_list::ListId;
use ferroflux_wire::proto::sched::{
    CanRunElsewhere, Elsewhere, Explain, Explanation, GetPoolUsage, GetReasons, PoolUsage, Reason, Reasons,
    ResourceStatus, ResourceView, RuledOut, Supply,
};
use ferroflux_wire::{Cred, Error};

use super::{Cx, Sched};

pub(super) fn methods(methods: &mut Methods<Sched>) {
    let mut gated = methods.gated(Sched::closed_until_ready);
    gated.answer(Access::Anyone, |sched, ResourceStatus, _, _| {
        let scheduler = sched.ready_scheduler()?;
        Ok(ResourceView {
            all: scheduler.all(),
            allocated: scheduler.allocated(),
            down: scheduler.down(),
        })
    });
    gated.answer(Access::Anyone, |sched, GetPoolUsage, _, _| {
        Ok(PoolUsage {
            pools: sched.ready_scheduler()?.pools_in_use(),
        })
    });
    gated.answer(Access::Owner, |sched, CanRunElsewhere { jobspec, avoid }, _, _| {
        Ok(Elsewhere {
            can_run: sched.ready_scheduler()?.can_run_elsewhere(&jobspec, &avoid),
        })
    });
    // A listing does not wait for a scheduler that is not ready: no job waits there yet.
    methods.answer(Access::Owner, |sched, GetReasons { ids }, _, cx| {
        sched.schedule(cx);
        let reasons = sched
            .ready_scheduler()
            .map_or(Vec::new(), |scheduler| scheduler.reasons(&ids, cx.wall_time()));
        Ok(Reasons {
            jobs: reasons.into_iter().map(reason).collect(),
        })
    });
    methods.defer(Access::Anyone, |sched, Explain { id }, caller, cx| {
        // The job's user comes from job-list. The explanation is computed first, so that its cost is charged to the
        // guest.
        let (found, caller) = (sched.explain(id, cx)?, caller.clone());
        if caller.cred().sees_all() {
            cx.reply(&caller, found);
            return Ok(());
        }
        cx.call(
            ListId {
                id,
                attrs: vec!["userid".into()],
                state: None,
            },
            move |_, listed, cx| match listed.map(|listed| listed.job.userid) {
                Ok(user) if !caller.cred().is_blind_to(user) => {
                    cx.reply(&caller, for_guest(found, caller.cred(), user))
                }
                _ => cx.reject(&caller, not_waiting(id)),
            },
        );
        Ok(())
    });
}

/// Removes the parts of an explanation that a guest may not see of a job of `user`.
fn for_guest(mut found: Explanation, cred: Cred, user: UserId) -> Explanation {
    if cred.is_confined() {
        found.ahead_count = None;
        found.ahead.clear();
    }
    if cred.userid != user {
        // The conditions quote the job's constraints, which are part of its command line.
        let nodes = found.ruled_out.drain(..).map(|condition| condition.nodes).sum();
        found.ruled_out.push(RuledOut {
            condition: "ruled out".to_owned(),
            nodes,
        });
    }
    found
}

fn not_waiting(id: JobId) -> Error {
    Error::not_found(format_args!("job {id} is not waiting at the scheduler"))
}

impl Sched {
    fn explain(&mut self, id: JobId, cx: &mut Cx) -> Result<Explanation, Error> {
        self.schedule(cx);
        let found = self
            .ready_scheduler()
            .ok()
            .and_then(|scheduler| scheduler.explain(id, cx.wall_time()));
        found.map(explanation).ok_or_else(|| not_waiting(id))
    }
}

fn reason(ferroflux_sched::WaitCause { id, text, estimate }: ferroflux_sched::WaitCause) -> Reason {
    Reason {
        id,
        reason_pending: text,
        t_estimate: estimate,
    }
}

fn explanation(found: ferroflux_sched::WaitDetail) -> Explanation {
    let supply = |ferroflux_sched::TypeSupply {
                      kind,
                      unit,
                      needed,
                      free,
                      total,
                  }| Supply {
        kind,
        unit: Some(unit).filter(|unit| !unit.is_empty()),
        needed,
        free,
        total,
    };
    Explanation {
        reason: reason(found.reason),
        policy: found.policy.to_string(),
        resources: found.supplies.into_iter().map(supply).collect(),
        nodes: found.nodes,
        ruled_out: found
            .ruled_out
            .into_iter()
            .map(|(condition, nodes)| RuledOut { condition, nodes })
            .collect(),
        ahead_count: Some(found.ahead_count),
        ahead: found.ahead,
    }
}
