// SPDX-License-Identifier: MPL-2.0
//! Starting and stopping the service with no job lost (RFC 32).
//!
//! The tasks belong to the hosts, and keep running through a reload. The old service tells the relay to buffer their
//! notices, finishes its writes, and saves its jobs in the relay. The new service loads them from there, and the job
//! manager repeats its start requests after the hello. A job is handed over with its `Durable`, which is all that a
//! restart would have, and with the parts that a restart would rebuild from the events that the hosts resend.

use ferroflux_service::Context;
use ferroflux_wire::proto::exec::SERVICE;
use ferroflux_wire::proto::job_manager::ExecHello;
use ferroflux_wire::proto::shell::{FollowNotices, Notices, PauseNotices, SaveExecState, TakeExecState};
use ferroflux_wire::{Errno, Error, Raw};

use super::Exec;
use super::job::ExecJob;

/// How far the service has come in stopping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ServiceState {
    Serving,
    /// The relay has been told to pause, and its last notices are still to arrive.
    Pausing,
    /// The last writes are under way.
    Flushing,
    Stopped,
}

impl Exec {
    pub(super) fn take_over(&mut self, cx: &mut Context<Self>) {
        cx.call(TakeExecState, |exec, saved_state, cx| {
            if let Err(error) = saved_state.and_then(|saved_state| exec.restore(&saved_state, cx)) {
                return cx.fail(error.context("can't take over the running jobs"));
            }
            cx.stream(FollowNotices, |exec, notices, cx| match notices {
                Ok(Notices(notices)) => exec.on_notices(notices, cx),
                Err(_) if exec.state == ServiceState::Pausing => exec.state = ServiceState::Flushing,
                Err(error) => cx.fail(error.context("the shell relay")),
            });
            exec.say_hello(cx);
        });
    }

    fn restore(&mut self, Raw(saved_state): &Raw, cx: &mut Context<Self>) -> Result<(), Error> {
        if !saved_state.is_empty() {
            let (jobs, hosts): (Vec<ExecJob>, Vec<_>) = serde_json::from_slice(saved_state).map_err(Error::protocol)?;
            for (rank, host) in hosts {
                self.nodes.add(rank, host);
            }
            for job in jobs {
                let id = job.id.job;
                self.jobs.insert(id, Box::new(job));
                self.with_job(id, cx, |_, _| {});
            }
            self.watch_grown_jobs(cx);
        }
        Ok(())
    }

    /// Sends the hello of RFC 32 to the job manager.
    pub(super) fn say_hello(&mut self, cx: &mut Context<Self>) {
        cx.call(
            ExecHello {
                service: SERVICE.into(),
            },
            |exec, result, cx| match result {
                // `ENOSYS` means that no job manager is loaded. One that starts later publishes `Started`, and gets
                // another hello.
                Err(error) if error.errno != Errno::ENOSYS => {
                    exec.refusal = Some(error.context("the job manager refuses this execution service"));
                    exec.hand_over(cx);
                }
                _ if exec.state == ServiceState::Serving => cx.done(),
                _ => {}
            },
        );
    }

    pub(super) fn hand_over(&mut self, cx: &mut Context<Self>) {
        self.state = ServiceState::Pausing;
        cx.send(PauseNotices);
    }

    /// Saves the jobs in the relay and stops, once none of them waits for a response from the KVS.
    pub(super) fn save_jobs_when_idle(&mut self, cx: &mut Context<Self>) {
        for id in self.job_ids(|_| true) {
            self.with_job(id, cx, |job, ctx| {
                job.added.kill_steps_of(None, ctx.outbox);
                job.drop_queries(ctx);
            });
        }
        self.outbox.0.append(&mut self.deferred_orders);
        self.send_batch(cx);
        // An instance that ends with its jobs left running does not wait for writes, since the disk may be full. Its
        // next start reads the jobs from the KVS, and not from the relay.
        if !self.nodes.keeps_jobs && !self.jobs.values().all(|job| job.can_be_handed_over()) {
            return;
        }
        let jobs: Vec<_> = std::mem::take(&mut self.jobs).into_values().collect();
        cx.send(SaveExecState(
            serde_json::to_vec(&(jobs, self.nodes.hosts()))
                .expect("a job's keys are strings")
                .into(),
        ));
        self.state = ServiceState::Stopped;
        match &self.refusal {
            Some(error) => cx.fail(error),
            None => cx.done(),
        }
    }
}
