// SPDX-License-Identifier: MPL-2.0
//! Tasks that are added to a running job (RFC 8). Their output and status go to whoever asked for them, and are no
//! part of the job's.

use std::sync::Arc;

use ferroflux_format::Idset;
use ferroflux_job::WaitStatus;
use ferroflux_jobspec::{Jobspec, shell_options};
use ferroflux_service::Caller;
use ferroflux_wire::proto::exec::{RunTasks, TasksInput, TasksProgress};
use ferroflux_wire::proto::shell::{Action, Launch, Loss, News, Order, Phase, StepId};
use ferroflux_wire::{Bytes, Empty, Errno, Error, Sender};

use super::job::{Job, Turn};
use super::pmi::Pmi;
use super::start::for_hosts;

/// A step other than that of the jobspec.
pub(super) struct AddedStep {
    ranks: Idset,
    pub active: Idset,
    pmi: Pmi,
    /// `None` once it has gone.
    caller: Option<Caller<RunTasks>>,
    status: WaitStatus,
    has_failed: bool,
    /// How many pieces of input have come. It numbers the query about the last.
    pieces: u32,
    /// The writer of the last piece, and the ranks that have not taken it.
    writer: Option<(Caller<TasksInput>, Idset)>,
}

impl AddedStep {
    fn tell(&self, progress: TasksProgress, turn: &mut Turn) {
        self.caller.iter().zip([progress]).for_each(|(caller, progress)| turn.cx.reply(caller, progress));
    }

    fn worsen_status(&mut self, status: WaitStatus) {
        if !self.has_failed && status.exit_code() > self.status.exit_code() {
            self.status = status;
        }
    }

    /// Kills the tasks, whose status is `status` whatever they do.
    fn fail(&mut self, id: StepId, note: String, status: WaitStatus, turn: &mut Turn) {
        if !self.has_failed {
            (self.has_failed, self.status) = (true, status);
            self.tell(TasksProgress::Note(note), turn);
            turn.order(id, self.active.clone(), Action::Terminate(libc::SIGKILL));
        }
    }
}

impl Job {
    pub(super) fn add_step(
        &mut self,
        request: RunTasks,
        caller: &Caller<RunTasks>,
        turn: &mut Turn,
    ) -> Result<(), Error> {
        if self.ended_by.is_some() || self.run.active.is_empty() {
            return Err(Error::invalid(format_args!("job {} is ending", self.id)));
        }
        let held = self.resources.ranks().difference(&self.run.lost);
        let ranks = request.ranks.unwrap_or_else(|| held.clone());
        if ranks.is_empty() || !ranks.is_subset(&held) {
            return Err(Error::invalid(format_args!("expected some of the job's ranks, {held}, not {ranks}")));
        }
        let absent = turn.nodes.absent(&ranks);
        if !absent.is_empty() {
            return Err(Error::new(Errno::EHOSTUNREACH, format_args!("rank {absent} can't be reached for now")));
        }
        // A guest's signature is checked by the guest's own shell, which would not take our word.
        let header = ferroflux_sign::Header::of(request.signed.as_bytes()).map_err(Error::invalid)?;
        if header.userid != self.userid || (self.claim.is_guests && header.is_unsigned()) {
            return Err(Error::denied("only a job's user may add tasks to it"));
        }
        let jobspec = ferroflux_sign::payload(request.signed.as_bytes()).map_err(Error::invalid)?;
        let jobspec = Jobspec::from_json(&jobspec).map_err(Error::invalid)?;
        shell_options::check(&jobspec).map_err(Error::invalid)?;
        let mut resources = self.resources.restrict(&ranks);
        (resources.nslots, resources.slots) = Default::default();
        let (signed, containment) = (request.signed.into(), self.claim.containment(&self.resources, turn.settings));
        let launch = Launch { signed, containment, resources: for_hosts(&resources), ..Launch::default() };
        self.run.last_step = self.run.last_step.checked_add(1).ok_or_else(|| Error::invalid("too many steps"))?;
        self.unsaved.note();
        let id = StepId { attempt: ferroflux_job::AttemptId::first(self.id), number: self.run.last_step };
        turn.order(id, ranks.clone(), Action::Launch(Arc::new(launch)));
        if request.input {
            turn.cx.reply(caller, TasksProgress::Listening(id.number));
        } else {
            turn.order(id, ranks.clone(), Action::Input { tasks: None, data: Bytes::new(), eof: true });
        }
        // Their files are written by their own nodes only, so none is kept open for others.
        turn.order(id, ranks.lowest(1), Action::Close);
        let step = AddedStep {
            active: ranks.clone(),
            ranks,
            pmi: Pmi::default(),
            caller: Some(caller.clone()),
            status: WaitStatus::SUCCESS,
            has_failed: false,
            pieces: 0,
            writer: None,
        };
        self.run.added.insert(id.number, step);
        Ok(())
    }

    /// Passes a piece of input to the tasks of an added step.
    pub(super) fn feed_added(
        &mut self,
        TasksInput { step: number, data, .. }: TasksInput,
        caller: &Caller<TasksInput>,
        turn: &mut Turn,
    ) -> Result<(), Error> {
        let is_callers =
            |step: &&mut AddedStep| step.caller.as_ref().is_some_and(|first| first.sender() == caller.sender());
        let Some(step) = self.run.added.get_mut(&number).filter(is_callers) else {
            return Err(Error::not_found(format_args!("this connection has no step {number} in job {}", self.id)));
        };
        if step.writer.is_some() {
            return Err(Error::new(Errno::EBUSY, "the tasks have not taken the last piece of input"));
        }
        (step.pieces, step.writer) = (step.pieces.wrapping_add(1), Some((caller.clone(), step.active.clone())));
        let (id, action) = (
            StepId { attempt: ferroflux_job::AttemptId::first(self.id), number },
            Action::Input { tasks: None, eof: data.is_empty(), data },
        );
        turn.orders.push(Order { step: id, ranks: step.active.clone(), query: Some(step.pieces), action });
        Ok(())
    }

    /// Takes news of an added step.
    pub(super) fn hear_added(&mut self, id: StepId, news: News, turn: &mut Turn) {
        let Some(step) = self.run.added.get_mut(&id.number) else { return };
        match news {
            News::Output(output) => step.tell(TasksProgress::Output(output), turn),
            News::Log { message, .. } => step.tell(TasksProgress::Note(message), turn),
            News::Failed { note, exit_code, .. } => step.fail(id, note, WaitStatus::exited(exit_code), turn),
            News::WantCredit(host) => {
                let credit = Order { step: id, ranks: Idset::single(host.0), query: None, action: Action::Credit };
                step.caller.iter().zip([credit]).for_each(|(caller, credit)| {
                    turn.cx.when_drained(caller, |exec, _| exec.orders.push(credit));
                });
            }
            News::Reached(Phase::Started, tally) => step.pmi.excuse(id, &step.ranks, &tally.idle, turn),
            News::Reached(Phase::Barrier, tally) => {
                if let Some(failure) = step.pmi.enter(id, &step.ranks, tally, turn) {
                    return self.hear_added(id, failure, turn);
                }
            }
            News::Reached(Phase::Answer(piece), tally) if piece == step.pieces => {
                step.writer.iter_mut().for_each(|(_, waiting)| waiting.remove_all(&tally.ranks));
            }
            News::Name { rank, local_id, request } => {
                let result = step.pmi.serve_name(&request, true);
                turn.order(id, Idset::single(rank.0), Action::Named { local_id, result });
            }
            News::Reached(Phase::Finished, tally) => {
                step.active.remove_all(&tally.ranks);
                tally.tasks.iter().filter_map(|task| task.status).for_each(|status| step.worsen_status(status));
            }
            News::Lost { ranks, cause: cause @ Loss::Node } => self.lose(&ranks, &cause, turn),
            News::Lost { ranks, cause: Loss::Host(why) } => {
                step.active.remove_all(&ranks);
                step.fail(id, format!("on rank {ranks}: {why}"), WaitStatus(libc::SIGKILL), turn);
            }
            _ => {}
        }
        self.conclude_added(turn);
    }

    /// Fails the added steps that have tasks on ranks from which nothing more will be heard.
    pub(super) fn write_off_added(&mut self, ranks: &Idset, turn: &mut Turn) {
        for (&number, step) in self.run.added.iter_mut().filter(|(_, step)| !step.active.is_disjoint(ranks)) {
            let note = format!("the tasks on rank {} were lost", step.active.intersection(ranks));
            turn.order(
                StepId { attempt: ferroflux_job::AttemptId::first(self.id), number },
                step.active.intersection(ranks),
                Action::Abandon,
            );
            step.active.remove_all(ranks);
            step.fail(
                StepId { attempt: ferroflux_job::AttemptId::first(self.id), number },
                note,
                WaitStatus(libc::SIGKILL),
                turn,
            );
        }
        self.conclude_added(turn);
    }

    /// Kills the added steps of one caller, or of all.
    pub(super) fn orphan_added(&mut self, sender: Option<&Sender>, turn: &mut Turn) {
        for (&number, step) in &mut self.run.added {
            if step.caller.take_if(|caller| sender.is_none_or(|sender| caller.sender() == sender)).is_some() {
                turn.order(
                    StepId { attempt: ferroflux_job::AttemptId::first(self.id), number },
                    step.active.clone(),
                    Action::Terminate(libc::SIGKILL),
                );
            }
        }
    }

    fn conclude_added(&mut self, turn: &mut Turn) {
        for step in self.run.added.values_mut() {
            if let Some((writer, _)) = step.writer.take_if(|(_, waiting)| waiting.is_disjoint(&step.active)) {
                turn.cx.reply(&writer, Empty);
            }
        }
        for (_, step) in self.run.added.extract_if(.., |_, step| step.active.is_empty()) {
            step.tell(TasksProgress::Finish(step.status), turn);
            step.caller.iter().for_each(|caller| turn.cx.end(caller));
        }
    }
}
