// SPDX-License-Identifier: MPL-2.0
//! Questions to the scheduler: feasibility, its view of the resources, and why jobs wait.

use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_sched::Scheduler;
use ferroflux_service::{Access, Caller, Methods};
use ferroflux_wire::proto::job_list::ListId;
use ferroflux_wire::proto::sched::{
    CanRunElsewhere, Elsewhere, Explain, Explanation, Feasibility, GetPoolUsage, GetReasons, PoolUsage, Reason,
    Reasons, ResourceStatus, ResourceView, RuledOut, Supply,
};
use ferroflux_wire::{Cred, Error, Rpc};

use super::{Cx, Sched};

pub(super) fn serve(methods: &mut Methods<Sched>) {
    methods.defer(Access::Anyone, |sched, request: Feasibility, caller, cx| {
        sched.checks.push(request, caller);
        sched.checks.answer(sched.scheduler.as_mut(), cx);
        Ok(())
    });
    methods.defer(Access::Anyone, |sched, ResourceStatus, caller, cx| {
        sched.answer_with_jobs(caller, cx, |scheduler, _| {
            Ok(ResourceView { all: scheduler.all(), allocated: scheduler.allocated(), down: scheduler.down() })
        })
    });
    methods.defer(Access::Anyone, |sched, GetPoolUsage, caller, cx| {
        sched.answer_with_jobs(caller, cx, |scheduler, _| Ok(PoolUsage { pools: scheduler.pools_in_use() }))
    });
    methods.defer(Access::Owner, |sched, CanRunElsewhere { jobspec, avoid }, caller, cx| {
        sched.answer_with_jobs(caller, cx, move |scheduler, _| {
            Ok(Elsewhere { can_run: scheduler.can_run_elsewhere(&jobspec, &avoid) })
        })
    });
    // A listing does not wait for a scheduler that is not ready: no job waits there yet.
    methods.answer(Access::Owner, |sched, GetReasons { ids }, _, cx| {
        let reasons = sched.settled(cx).map_or(Vec::new(), |scheduler| scheduler.reasons(&ids, cx.wall_time()));
        Ok(Reasons { jobs: reasons.into_iter().map(reason).collect() })
    });
    methods.defer(Access::Anyone, |sched, Explain { id }, caller, cx| {
        // The scheduler does not know whose a job is. It explains first, so that this is what a guest's share pays.
        let (found, caller) = (sched.explain(id, cx)?, caller.clone());
        if caller.cred().sees_all() {
            cx.reply(&caller, found);
            return Ok(());
        }
        cx.call(ListId { id, attrs: vec!["userid".into()], state: None }, move |_, listed, cx| {
            match listed.map(|listed| listed.job.userid) {
                Ok(user) if !caller.cred().is_blind_to(user) => {
                    cx.reply(&caller, for_guest(found, caller.cred(), user))
                }
                _ => cx.reject(&caller, not_waiting(id)),
            }
        });
        Ok(())
    });
}

/// What a guest may learn of why a job of `user` waits.
fn for_guest(mut found: Explanation, cred: Cred, user: UserId) -> Explanation {
    if cred.is_confined() {
        (found.ahead_count, found.ahead) = (None, Vec::new());
    }
    if cred.userid != user {
        // The conditions quote the job's constraints, which are part of its command line.
        let nodes = found.ruled_out.drain(..).map(|condition| condition.nodes).sum();
        found.ruled_out.push(RuledOut { condition: "ruled out".to_owned(), nodes });
    }
    found
}

fn not_waiting(id: JobId) -> Error {
    Error::not_found(format_args!("job {id} is not waiting at the scheduler"))
}

impl Sched {
    fn explain(&mut self, id: JobId, cx: &mut Cx) -> Result<Explanation, Error> {
        let found = self.settled(cx).and_then(|scheduler| scheduler.explain(id, cx.wall_time()));
        found.map(explanation).ok_or_else(|| not_waiting(id))
    }

    /// Responds with what `answer` gives once the running jobs are known.
    pub(super) fn answer_with_jobs<R: Rpc>(
        &mut self,
        caller: &Caller<R>,
        cx: &mut Cx,
        answer: impl FnOnce(&mut Scheduler, Timestamp) -> Result<R::Reply, Error> + 'static,
    ) -> Result<(), Error> {
        let caller = caller.clone();
        let respond =
            move |scheduler: &mut Scheduler, cx: &mut Cx| cx.respond(&caller, answer(scheduler, cx.wall_time()));
        match self.settled(cx) {
            Some(scheduler) => respond(scheduler, cx),
            None => self.awaiting_jobs.push(Box::new(respond)),
        }
        Ok(())
    }

    /// The scheduler, if it is ready, after every job that can start has.
    fn settled(&mut self, cx: &mut Cx) -> Option<&mut Scheduler> {
        self.schedule(cx);
        self.scheduler.as_mut().filter(|_| self.ready)
    }
}

fn reason(ferroflux_sched::Reason { id, text, estimate }: ferroflux_sched::Reason) -> Reason {
    Reason { id, reason_pending: text, t_estimate: estimate }
}

fn explanation(found: ferroflux_sched::Explanation) -> Explanation {
    let supply = |ferroflux_sched::Supply { kind, unit, needed, free, total }| Supply {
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
        ruled_out: found.ruled_out.into_iter().map(|(condition, nodes)| RuledOut { condition, nodes }).collect(),
        ahead_count: Some(found.ahead_count),
        ahead: found.ahead,
    }
}
