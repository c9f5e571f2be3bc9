// SPDX-License-Identifier: MPL-2.0
//! `job-ingest`: checks the jobs that are submitted to a rank, gives them ids and hands them to the job manager.
//!
//! A submission is [checked](check) when it arrives, has its signatures [verified](verify) if it has any, and then
//! waits in a queue for the scheduler to say whether its jobs could ever run. Submissions leave the queue in order, so
//! ids and queue positions follow the order of submission. The submitter is answered once the job manager has
//! recorded the jobs.

mod check;
mod ids;
mod settings;
mod submission;
#[cfg(test)]
mod tests;
mod verify;

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use ferroflux_format::{Rank, UserId};
use ferroflux_jobspec::Demand;
use ferroflux_service::{Access, Caller, Config, Context, Hosted, Methods, ModuleSpec, PhaseStatus, Ranks, Service};
use ferroflux_wire::proto::ingest::{Submit, SubmitBatch};
use ferroflux_wire::proto::job_manager::SubmitJobs;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::sched::Feasibility;
use ferroflux_wire::{Cred, Errno, Error, Json};
use rustc_hash::FxHashMap;

use self::ids::IdSource;
use self::settings::IngestSettings;
pub(crate) use self::settings::InstanceThreshold;
use self::submission::{Submission, SubmitCaller};

/// The module, which every rank loads.
pub const MODULE: ModuleSpec = ModuleSpec {
    ranks: Ranks::All,
    tables: &["ingest"],
    check: |config| IngestSettings::new(config).map(drop),
    ..ModuleSpec::new("job-ingest", |setup| {
        Ok(Hosted::boxed(Ingest::new(setup.rank, setup.owner, &setup.config)?))
    })
};

/// The result of a feasibility check, shared by the jobs that have the same demand. It is empty until the answer comes.
type SharedVerdict = Rc<OnceCell<Result<(), Error>>>;

struct Ingest {
    rank: Rank,
    owner: UserId,
    settings: IngestSettings,
    ids: IdSource,
    verifier: verify::Verifier,
    /// Submissions that wait for a verdict or for ids. Their senders wait too, which is what bounds it.
    queue: VecDeque<Submission>,
    /// The feasibility checks that are under way. Verdicts are not kept, since resources and properties change.
    feasibility_checks: FxHashMap<Arc<Demand>, SharedVerdict>,
    /// How many calls the job manager has yet to answer.
    handed_over: usize,
    accepted: u64,
    refused: u64,
}

impl Service for Ingest {
    fn methods(methods: &mut Methods<Self>) {
        methods.defer(Access::Anyone, Ingest::submit);
        methods.defer(Access::Anyone, Ingest::submit_batch);
        methods.defer(Access::Owner, Ingest::get_clock);
    }

    fn start(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        if self.rank == Rank::LEADER {
            self.start_ids(cx);
        }
        PhaseStatus::Done
    }

    /// Answers every submission first: one that failed with `ENOSYS` would be sent again, and might run twice.
    fn stop(&mut self, _: &mut Context<Self>) -> PhaseStatus {
        if self.is_idle() {
            PhaseStatus::Done
        } else {
            PhaseStatus::Later
        }
    }

    fn flush(&mut self, cx: &mut Context<Self>) {
        self.verify_next(cx);
        if !self.queue.is_empty() {
            self.start_ids(cx);
            self.hand_over(cx);
        }
        if self.is_idle() {
            cx.done();
        }
    }

    fn reconfigure(&mut self, config: &Config, cx: &mut Context<Self>) {
        match IngestSettings::new(config) {
            Ok(settings) => self.settings = settings,
            Err(error) => cx.log(Level::Error, error),
        }
    }

    fn stats(&self) -> Json {
        serde_json::json!({"accepted": self.accepted, "refused": self.refused, "waiting": self.queue.len()})
    }

    fn clear_stats(&mut self) {
        self.accepted = 0;
        self.refused = 0;
    }
}

impl Ingest {
    fn new(rank: Rank, owner: UserId, config: &Config) -> Result<Ingest, Error> {
        Ok(Ingest {
            rank,
            owner,
            settings: IngestSettings::new(config)?,
            verifier: verify::Verifier::default(),
            ids: IdSource::Unknown,
            queue: VecDeque::new(),
            feasibility_checks: FxHashMap::default(),
            handed_over: 0,
            accepted: 0,
            refused: 0,
        })
    }

    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.handed_over == 0 && self.verifier.is_idle()
    }

    fn submit(&mut self, request: Submit, caller: &Caller<Submit>, cx: &mut Context<Self>) -> Result<(), Error> {
        let job = check::single(request, self.submitter(caller.cred()), &self.settings);
        log_denial(caller.cred().userid, job.as_ref().err(), cx);
        self.enqueue(Submission::new(SubmitCaller::Single(caller.clone()), vec![job]), cx);
        Ok(())
    }

    fn submit_batch(
        &mut self,
        request: SubmitBatch,
        caller: &Caller<SubmitBatch>,
        cx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let (ticket, user) = (request.ticket, caller.cred().userid);
        let jobs = check::batch(request, self.submitter(caller.cred()), &self.settings);
        log_denial(user, jobs.as_ref().err(), cx);
        let jobs = jobs?;
        log_denial(user, jobs.iter().filter_map(|job| job.as_ref().err()), cx);
        self.enqueue(Submission::new(SubmitCaller::Batch(caller.clone(), ticket), jobs), cx);
        Ok(())
    }

    fn submitter(&self, cred: Cred) -> check::SubmitterIdentity {
        check::SubmitterIdentity {
            cred,
            runs_as_owner: cred.userid == self.owner,
        }
    }

    fn enqueue(&mut self, submission: Submission, cx: &mut Context<Self>) {
        match submission.signatures() {
            Some((user, envelopes)) => self.verifier.push(user, submission, envelopes),
            None => self.check_feasibility(submission, cx),
        }
    }

    fn check_feasibility(&mut self, mut submission: Submission, cx: &mut Context<Self>) {
        submission.ask_feasibility(|demand| self.judge(demand, cx));
        self.queue.push_back(submission);
    }

    /// Asks the scheduler whether a demand could ever be met, unless that is being asked already.
    fn judge(&mut self, demand: &Arc<Demand>, cx: &mut Context<Self>) -> SharedVerdict {
        let ask = || {
            let demand = Arc::clone(demand);
            cx.to(Rank::LEADER).call(
                Feasibility {
                    jobspec: Arc::clone(&demand),
                },
                move |ingest, answer, _| {
                    let verdict = match answer {
                        // With no scheduler the job waits, and the next scheduler denies it if it can never run.
                        Err(error) if error.errno != Errno::ENOSYS => Err(error),
                        _ => Ok(()),
                    };
                    if let Some(feasible) = ingest.feasibility_checks.remove(&demand) {
                        feasible.get_or_init(|| verdict);
                    }
                },
            );
            SharedVerdict::default()
        };
        Rc::clone(self.feasibility_checks.entry(Arc::clone(demand)).or_insert_with(ask))
    }

    /// Sends the job manager, in one message, the submissions at the head of the queue that have their verdicts.
    fn hand_over(&mut self, cx: &mut Context<Self>) {
        let IdSource::Ready(generator) = &mut self.ids else {
            return;
        };
        let (mut jobs, mut admitted) = (Vec::new(), Vec::new());
        while let Some(submission) = self.queue.pop_front_if(|submission| submission.is_judged()) {
            admitted.push(submission.admit(|| generator.next(cx.now()), &mut jobs));
        }
        if jobs.is_empty() {
            return self.answer(admitted, |_| None, cx);
        }
        self.handed_over += 1;
        let tickets = admitted
            .iter()
            .filter_map(submission::AdmittedSubmission::ticket)
            .collect();
        cx.to(Rank::LEADER)
            .call(SubmitJobs { jobs, tickets }, |ingest, answer, cx| {
                ingest.handed_over -= 1;
                match answer {
                    Ok(submitted) => {
                        let refused = submitted
                            .refused
                            .into_iter()
                            .map(|refusal| (refusal.id, refusal.into_error()));
                        let mut refused: FxHashMap<_, _> = refused.collect();
                        ingest.answer(admitted, |id| refused.remove(&id), cx);
                    }
                    Err(error) => ingest.answer(admitted, |_| Some(error.clone()), cx),
                }
            });
    }
}

/// Logs the first `EPERM` among a request's errors, such as that of a bad signature.
fn log_denial<'a>(user: UserId, errors: impl IntoIterator<Item = &'a Error>, cx: &mut Context<Ingest>) {
    if let Some(error) = errors.into_iter().find(|error| error.errno == Errno::EPERM) {
        cx.log(
            Level::Notice,
            format_args!("refused a job of user {user}: {}", error.text),
        );
    }
}
