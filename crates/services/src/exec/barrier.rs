// SPDX-License-Identifier: MPL-2.0
//! The start barrier of flux-core's job shell, for a job that uses that shell. Each shell waits here for those on the
//! job's other nodes.

use std::collections::BTreeMap;

use ferroflux_format::{JobId, Rank};
use ferroflux_service::{Access, Caller, Context, Methods};
use ferroflux_wire::{Empty, Error, Flags, Matchtag, Message, Payload, Rpc, json_body, rpc};
use serde::{Deserialize, Serialize};

use super::{Exec, not_running};
use crate::common::check_job_access;

#[derive(Serialize, Deserialize)]
struct Enter {
    id: JobId,
    rank: Rank,
}
json_body!(Enter);
rpc!(Enter => Empty, "job-exec.shell-barrier");

/// The shells of a job that are waiting at the barrier. If one of a job's shells fails, the others are ended.
#[derive(Default)]
pub(super) struct ShellBarrier(BTreeMap<Rank, Caller<Enter>>);

/// Answers a shell. flux-core's shell marks its request as wanting no response but waits for one, so that response is
/// built by hand.
fn answer(shell: &Caller<Enter>, result: Result<Payload, Error>, cx: &mut Context<Exec>) {
    if shell.key().tag == Matchtag::NONE {
        cx.emit(Message::response(
            shell.sender().0.clone(),
            Enter::TOPIC.into(),
            shell.key().tag,
            Flags::NONE,
            result,
        ));
    } else {
        cx.respond(shell, result.map(|_| Empty));
    }
}

pub(super) fn methods(methods: &mut Methods<Exec>) {
    methods.defer(Access::Anyone, |exec: &mut Exec, Enter { id, rank }, caller, cx| {
        match exec.enter_barrier(id, rank, caller) {
            Ok(released) => {
                for shell in released.values() {
                    answer(shell, Ok(Payload::None), cx);
                }
            }
            Err(error) => answer(caller, Err(error), cx),
        }
        Ok(())
    });
}

impl Exec {
    /// Adds a shell to the barrier. Returns all shells if it was the last, and otherwise none.
    fn enter_barrier(
        &mut self,
        id: JobId,
        rank: Rank,
        caller: &Caller<Enter>,
    ) -> Result<BTreeMap<Rank, Caller<Enter>>, Error> {
        let job = self.jobs.get_mut(&id).ok_or_else(|| not_running(id))?;
        check_job_access(caller.cred(), id, job.userid, not_running)?;
        let waiting = &mut job.shell_barrier.0;
        if !job.tasks.ranks.contains(rank.0) || waiting.contains_key(&rank) {
            return Err(Error::invalid(format_args!(
                "the barrier of job {id} does not wait for rank {rank}"
            )));
        }
        waiting.insert(rank, caller.clone());
        Ok(if waiting.len() == job.tasks.ranks.len() {
            std::mem::take(waiting)
        } else {
            BTreeMap::new()
        })
    }
}
