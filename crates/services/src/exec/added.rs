// SPDX-License-Identifier: MPL-2.0
//! Tasks that are added to a running job (RFC 8). Their output and status go to the client that asked for them, and are
//! not recorded with the job. Their processor time and memory count toward the job's usage.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::Idset;
use ferroflux_job::{Usage, WaitStatus};
use ferroflux_jobspec::{Jobspec, shell_options};
use ferroflux_pmi::Names;
use ferroflux_service::Caller;
use ferroflux_wire::proto::exec::{RunTasks, TasksInput, TasksProgress};
use ferroflux_wire::proto::shell::{Action, Launch, Loss, StepEvent, StepId, StepPhase};
use ferroflux_wire::{Bytes, Empty, Errno, Error, Sender};

use super::context::{JobContext, OrderOutbox};
use super::job::ExecJob;
use super::pmi::{self, PmiState};
use super::start::for_hosts;
use super::tasks::total_usage;

/// The query number for an added step's input. One number is enough, since one piece is sent at a time. The job's own
/// queries begin at 1.
pub(super) const INPUT_QUERY: u32 = 0;

/// The steps of a job other than that of its jobspec.
#[derive(Default)]
pub(super) struct AddedSteps(BTreeMap<StepId, AddedStep>);

struct AddedStep {
    ranks: Idset,
    active: Idset,
    pmi: PmiState,
    names: Names,
    /// The client that asked for the step, or `None` once it has disconnected.
    caller: Option<Caller<RunTasks>>,
    status: WaitStatus,
    has_failed: bool,
    /// The request that sent the last piece of input, and the ranks that have not accepted that piece yet.
    writer: Option<(Caller<TasksInput>, Idset)>,
}

impl AddedStep {
    fn tell(&self, progress: TasksProgress, ctx: &mut JobContext) {
        if let Some(caller) = &self.caller {
            ctx.cx.reply(caller, progress);
        }
    }

    /// Kills the step's tasks. The step ends with `status`, however they exit.
    fn fail(&mut self, id: StepId, note: String, status: WaitStatus, ctx: &mut JobContext) {
        if !self.has_failed {
            self.has_failed = true;
            self.status = status;
            self.tell(TasksProgress::Note(note), ctx);
            ctx.outbox
                .send(id, self.active.clone(), Action::Terminate(libc::SIGKILL));
        }
    }
}

impl AddedSteps {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each step with the ranks on which it has not finished.
    pub fn active(&self) -> impl Iterator<Item = (StepId, &Idset)> {
        self.0.iter().map(|(id, step)| (*id, &step.active))
    }

    /// Passes a piece of input to the tasks of a step.
    pub fn write_input(
        &mut self,
        id: StepId,
        data: Bytes,
        caller: &Caller<TasksInput>,
        outbox: &mut OrderOutbox,
    ) -> Result<(), Error> {
        let is_callers = |step: &AddedStep| {
            step.caller
                .as_ref()
                .is_some_and(|first| first.sender() == caller.sender())
        };
        let Some(step) = self.0.get_mut(&id).filter(|step| is_callers(step)) else {
            return Err(Error::not_found(format_args!(
                "this connection has no step {} in job {}",
                id.number,
                id.job()
            )));
        };
        if step.writer.is_some() {
            return Err(Error::new(
                Errno::EBUSY,
                "the tasks have not taken the last piece of input",
            ));
        }
        step.writer = Some((caller.clone(), step.active.clone()));
        let action = Action::Input {
            tasks: None,
            eof: data.is_empty(),
            data,
        };
        outbox.ask(id, step.active.clone(), INPUT_QUERY, action);
        Ok(())
    }

    /// Handles an event of an added step. If it reports finished tasks, their usage is returned.
    pub fn on_news(&mut self, id: StepId, news: StepEvent, ctx: &mut JobContext) -> Option<Usage> {
        let step = self.0.get_mut(&id)?;
        let mut usage = None;
        match news {
            StepEvent::Output(output) => step.tell(TasksProgress::Output(output), ctx),
            StepEvent::Log { message, .. } => step.tell(TasksProgress::Note(message), ctx),
            StepEvent::Failed { note, exit_code, .. } => step.fail(id, note, WaitStatus::exited(exit_code), ctx),
            StepEvent::WantCredit(host) => {
                if let Some(caller) = &step.caller {
                    ctx.cx.when_drained(caller, move |exec, _| {
                        exec.outbox.send(id, Idset::single(host.0), Action::Credit)
                    });
                }
            }
            StepEvent::Reached(StepPhase::Started, contribution) => {
                step.pmi
                    .stop_waiting_for(id, &step.ranks, &contribution.idle, ctx.outbox)
            }
            StepEvent::Reached(StepPhase::Barrier, contribution) => {
                if let Err(note) = step.pmi.enter(id, &step.ranks, contribution, ctx.outbox) {
                    step.fail(id, note, WaitStatus::exited(1), ctx);
                }
            }
            StepEvent::Reached(StepPhase::Answer(INPUT_QUERY), contribution) => {
                if let Some((_, waiting)) = &mut step.writer {
                    waiting.remove_all(&contribution.ranks);
                }
            }
            StepEvent::Name {
                rank,
                local_id,
                request,
            } => {
                let request = pmi::parse_name_request(&request);
                let result = request.and_then(|request| step.names.apply(request).map_err(|code| code.0));
                ctx.outbox
                    .send(id, Idset::single(rank.0), Action::Named { local_id, result });
            }
            StepEvent::Reached(StepPhase::Finished, contribution) => {
                usage = total_usage(contribution.tasks.iter().map(|task| task.usage));
                step.active.remove_all(&contribution.ranks);
                for status in contribution.tasks.iter().filter_map(|task| task.status) {
                    if !step.has_failed && status.exit_code() > step.status.exit_code() {
                        step.status = status;
                    }
                }
            }
            StepEvent::Lost {
                ranks,
                cause: Loss::Host(why),
            } => {
                step.active.remove_all(&ranks);
                step.fail(id, format!("on rank {ranks}: {why}"), WaitStatus(libc::SIGKILL), ctx);
            }
            _ => {}
        }
        self.answer_callers(ctx);
        usage
    }

    /// Fails the steps that have tasks on ranks that the job has given up.
    pub fn give_up_ranks(&mut self, ranks: &Idset, ctx: &mut JobContext) {
        for (&id, step) in self.0.iter_mut().filter(|(_, step)| !step.active.is_disjoint(ranks)) {
            let lost = step.active.intersection(ranks);
            let note = format!("the tasks on rank {lost} were lost");
            ctx.outbox.send(id, lost, Action::Abandon);
            step.active.remove_all(ranks);
            step.fail(id, note, WaitStatus(libc::SIGKILL), ctx);
        }
        self.answer_callers(ctx);
    }

    /// Kills the steps that `sender` asked for, or all steps if it is `None`.
    pub fn kill_steps_of(&mut self, sender: Option<&Sender>, outbox: &mut OrderOutbox) {
        for (&id, step) in &mut self.0 {
            if step
                .caller
                .take_if(|caller| sender.is_none_or(|sender| caller.sender() == sender))
                .is_some()
            {
                outbox.send(id, step.active.clone(), Action::Terminate(libc::SIGKILL));
            }
        }
    }

    /// Answers the callers whose input has been accepted, or whose step has ended.
    fn answer_callers(&mut self, ctx: &mut JobContext) {
        for step in self.0.values_mut() {
            if let Some((writer, _)) = step.writer.take_if(|(_, waiting)| waiting.is_disjoint(&step.active)) {
                ctx.cx.reply(&writer, Empty);
            }
        }
        for (_, step) in self.0.extract_if(.., |_, step| step.active.is_empty()) {
            if let Some(caller) = &step.caller {
                ctx.cx.reply(caller, TasksProgress::Finish(step.status));
                ctx.cx.end(caller);
            }
        }
    }
}

impl ExecJob {
    pub(super) fn add_step(
        &mut self,
        request: RunTasks,
        caller: &Caller<RunTasks>,
        ctx: &mut JobContext,
    ) -> Result<(), Error> {
        if self.ended_by.is_some() || self.tasks.active.is_empty() {
            return Err(Error::invalid(format_args!("job {} is ending", self.id.job)));
        }
        let held = self.resources.ranks().difference(&self.durable.state.lost);
        let ranks = request.ranks.unwrap_or_else(|| held.clone());
        if ranks.is_empty() || !ranks.is_subset(&held) {
            return Err(Error::invalid(format_args!(
                "expected some of the job's ranks, {held}, not {ranks}"
            )));
        }
        let absent = ctx.nodes.absent(&ranks);
        if !absent.is_empty() {
            return Err(Error::new(
                Errno::EHOSTUNREACH,
                format_args!("rank {absent} can't be reached for now"),
            ));
        }
        // A guest's signature is checked by the guest's own shell, which does not trust this service.
        let header = ferroflux_sign::EnvelopeHeader::of(request.signed.as_bytes()).map_err(Error::invalid)?;
        if header.userid != self.userid || (self.cgroup_needs.is_guest && header.is_unsigned()) {
            return Err(Error::denied("only a job's user may add tasks to it"));
        }
        let jobspec = ferroflux_sign::payload(request.signed.as_bytes()).map_err(Error::invalid)?;
        let jobspec = Jobspec::from_json(&jobspec).map_err(Error::invalid)?;
        shell_options::check(&jobspec).map_err(Error::invalid)?;
        let mut resources = self.resources.restrict(&ranks);
        resources.nslots = Default::default();
        resources.slots = Default::default();
        let containment = self.cgroup_needs.containment(&self.resources, ctx.settings);
        let launch = Launch {
            signed: request.signed.into(),
            containment,
            resources: for_hosts(&resources),
            ..Launch::default()
        };

        let number = self
            .durable
            .state
            .last_step
            .checked_add(1)
            .ok_or_else(|| Error::invalid("too many steps"))?;
        self.durable.state.last_step = number;
        self.durable.mark_changed();
        let id = StepId {
            attempt: self.id,
            number,
        };
        ctx.outbox.send(id, ranks.clone(), Action::Launch(Arc::new(launch)));
        self.send_lease(id, &ranks, ctx);
        if request.input {
            ctx.cx.reply(caller, TasksProgress::Listening(number));
        } else {
            let action = Action::Input {
                tasks: None,
                data: Bytes::new(),
                eof: true,
            };
            ctx.outbox.send(id, ranks.clone(), action);
        }
        // In an added step each node writes only its own output files, so the first need not keep any open for the
        // others.
        ctx.outbox.send(id, ranks.lowest(1), Action::Close);
        let step = AddedStep {
            active: ranks.clone(),
            ranks,
            pmi: PmiState::default(),
            names: Names::default(),
            caller: Some(caller.clone()),
            status: WaitStatus::SUCCESS,
            has_failed: false,
            writer: None,
        };
        self.added.0.insert(id, step);
        Ok(())
    }
}
