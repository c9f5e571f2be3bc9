// SPDX-License-Identifier: MPL-2.0
//! Passes the events from a job's hosts to its parts, and closes a job whose tasks have ended.
//!
//! A host may send an event twice. Most events can safely be handled again. Those that can't, such as output, carry a
//! number by which duplicates are dropped.

use std::mem;

use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_job::{Exception, Usage, WaitStatus};
use ferroflux_service::Caller;
use ferroflux_wire::proto::exec::{ExecProgress, GetUsage, ListTasks, LiveUsage, Stdin, TaskList};
use ferroflux_wire::proto::shell::{Action, Blame, Loss, Series, StepEvent, StepId, StepInfo, StepPhase};
use ferroflux_wire::{Empty, Errno};

use super::added::INPUT_QUERY;
use super::context::JobContext;
use super::durable::Cause;
use super::job::{EXEC, ExecJob};
use super::pmi;
use super::queries::ListedTasks;
use super::record::CreditRequest;
use super::stdio::InputWriter;
use super::tasks::total_usage;

/// The reason for a query to a job's hosts, which says what to do once all have answered.
pub(super) enum Query {
    /// Waits for the tasks to accept a piece of input. Input from an earlier attempt has no writer to answer.
    Input(Option<InputWriter>),
    Tasks(Caller<ListTasks>),
    /// Asks for the job's usage. It holds the usage of the added steps that had ended when it was asked.
    Usage(Caller<GetUsage>, Option<Usage>),
    /// Waits for the shared files to be flushed, before this host gets credit to send more output.
    Room(CreditRequest),
    FilesClosed,
}

impl ExecJob {
    pub(super) fn on_notice(&mut self, step: StepId, news: StepEvent, ctx: &mut JobContext) {
        match news {
            StepEvent::Reached(StepPhase::Answer(number), contribution) if number != INPUT_QUERY => {
                self.queries.on_answer(step, number, contribution)
            }
            StepEvent::Lost { ranks, cause } if step.is_main() || cause == Loss::Node => {
                self.on_loss(&ranks, &cause, ctx)
            }
            news if step.is_main() => self.on_main_news(news, ctx),
            news => {
                if let StepEvent::Lost { ranks, .. } = &news {
                    self.queries
                        .stop_waiting_for(ranks, |query| matches!(query, Query::Usage(..)));
                }
                if let Some(usage) = self.added.on_news(step, news, ctx) {
                    self.durable.state.added_usage.get_or_insert_default().add(usage);
                    self.durable.mark_changed();
                }
            }
        }
    }

    fn on_main_news(&mut self, news: StepEvent, ctx: &mut JobContext) {
        let step = self.step();
        match news {
            StepEvent::Opened(step_info) => self.on_opened(*step_info, ctx),
            StepEvent::Reached(StepPhase::Started, contribution) => {
                self.pmi
                    .stop_waiting_for(step, &self.tasks.ranks, &contribution.idle, ctx.outbox);
                self.tasks.on_started(&contribution, &mut self.record, ctx.wall_time());
                if self.tasks.logged.start {
                    self.resume.launch = None;
                }
            }
            StepEvent::Reached(StepPhase::Barrier, contribution) => {
                if let Err(note) = self.pmi.enter(step, &self.tasks.ranks, contribution, ctx.outbox) {
                    self.on_failure(note, 1, Blame::Job, ctx);
                }
            }
            StepEvent::Reached(StepPhase::Finished, mut contribution) => {
                // The output of a rank that will repeat its news has been ignored. So must its finish be, or the job
                // would end without that output.
                contribution.ranks.remove_all(&self.resume.repeating());
                contribution.tasks.retain(|task| !self.resume.will_repeat(task.broker));
                if contribution.ranks.is_empty() {
                    return;
                }
                let status = self
                    .tasks
                    .on_finished(contribution, &self.resources, &mut self.record, ctx.wall_time());
                self.durable.worsen_status(status);
            }
            StepEvent::Output(piece) => {
                let (_, output, mut logs) = self.stdio(ctx);
                output.write(piece, &mut logs, ctx.outbox);
            }
            StepEvent::Redirect { stream, tasks, path } => self.stdio(ctx).2.redirect_output(stream, &tasks, &path),
            StepEvent::WantCredit(rank) => self.on_want_credit(rank, ctx),
            StepEvent::Log { rank, level, message } => {
                let shell = self.tasks.ranks.position(rank.0).unwrap_or(0);
                self.stdio(ctx).2.message(shell, level, &message);
            }
            StepEvent::Exited { task, local_id } => {
                let (now, wall_time) = (ctx.now(), ctx.wall_time());
                if let Some(exception) =
                    self.tasks
                        .on_exited(task, local_id, &self.resources, &mut self.record, now, wall_time)
                {
                    self.raise(exception, ctx);
                }
            }
            StepEvent::Failed { note, exit_code, blame } => self.on_failure(note, exit_code, blame, ctx),
            StepEvent::Name {
                rank,
                local_id,
                request,
            } => {
                let result = pmi::serve_name(&mut self.durable, &request, true);
                ctx.outbox
                    .send(step, Idset::single(rank.0), Action::Named { local_id, result });
            }
            StepEvent::Numbered(rank, number, news) => self.on_numbered_news(rank, number, *news, ctx),
            StepEvent::Replaying(rank, round) => self.resume.begin_replay(rank, round),
            StepEvent::Resumed(rank, round) => {
                self.resume.end_replay(rank, round);
                self.port.repeat(step, rank, ctx.outbox);
            }
            StepEvent::Port(port) => self.port.announce(step, &self.tasks.active, port, ctx.outbox),
            StepEvent::Spooling(rank) => _ = self.resume.spooling.insert(rank.0),
            StepEvent::Warned => self.tasks.was_warned = true,
            StepEvent::Expired => self.time_out(ctx),
            StepEvent::Unfinalized(task) => self.tasks.on_unfinalized(task, &self.resources, ctx.now()),
            StepEvent::LaunchWaits(rank, is_waiting) => self.tasks.set_launch_waits(rank, is_waiting, ctx.now()),
            StepEvent::Reached(StepPhase::Answer(_), _)
            | StepEvent::Lost { .. }
            | StepEvent::Here { .. }
            | StepEvent::Gone { .. } => {}
            StepEvent::Unknown => {}
        }
    }

    /// Handles a numbered event, which may be a duplicate.
    fn on_numbered_news(&mut self, rank: Rank, number: u64, news: StepEvent, ctx: &mut JobContext) {
        if self.resume.will_repeat(rank) {
            return;
        }
        match news {
            // A duplicate is passed on too, since only the host that writes the file knows whether it has written this
            // piece.
            StepEvent::Output(output) if self.output.is_shared_file(output.stream) => {
                self.durable.mark_received(rank, number);
                let write = Action::Once(Series::Output(rank), number, Box::new(Action::Write(output)));
                ctx.outbox.send(self.step(), self.output.leader(), write);
            }
            // A duplicate is answered again, since the first answer may have been lost.
            StepEvent::Name { local_id, request, .. } => {
                let is_new = self.durable.mark_received(rank, number);
                let result = pmi::serve_name(&mut self.durable, &request, is_new);
                let answer = Action::Once(
                    Series::Name(local_id),
                    number,
                    Box::new(Action::Named { local_id, result }),
                );
                ctx.outbox.send(self.step(), Idset::single(rank.0), answer);
            }
            news => {
                if self.durable.mark_received(rank, number) {
                    self.on_main_news(news, ctx);
                }
            }
        }
    }

    fn on_opened(&mut self, step_info: StepInfo, ctx: &mut JobContext) {
        if self.tasks.step_info.is_some() {
            return;
        }
        self.output.open(&step_info);
        self.input.open(&step_info);
        if self.tasks.needs_init_event(&step_info) {
            self.stdio(ctx).2.begin(&step_info);
        }
        self.tasks
            .on_opened(step_info, self.id.job, &mut self.record, ctx.wall_time());
        for action in self.input.take_inherited(ctx.nodes.is_resumable) {
            self.ask(self.tasks.active.clone(), action, Query::Input(None), ctx);
        }
        for (piece, writer) in self.input.take_early() {
            self.write_input(piece, writer, ctx);
        }
    }

    /// Handles a failure that a host reports.
    ///
    /// If a node is or may be to blame, the tasks are ended at once, but the exception waits until every rank has said
    /// whether it started any. A job is requeued without its user's permission only if no task started.
    fn on_failure(&mut self, note: String, exit_code: u8, blame: Blame, ctx: &mut JobContext) {
        let status = WaitStatus::exited(exit_code);
        let exception = Exception {
            wait_status: Some(status),
            ..Exception::fatal(EXEC, note)
        };
        let is_first = self.ended_by.is_none();
        if is_first {
            self.tasks.failure = Some(status);
        }
        let (rank, is_certain) = match blame {
            Blame::Job => return self.raise(exception, ctx),
            Blame::Node(rank) => (rank, true),
            Blame::MaybeNode(rank) => (rank, false),
        };
        if is_first {
            self.stop_tasks(&exception, ctx);
        }
        if is_first || self.tasks.has_fault() {
            self.tasks.add_fault(exception, rank, is_certain);
        }
    }

    fn on_want_credit(&mut self, rank: Rank, ctx: &mut JobContext) {
        if self.resume.will_repeat(rank) {
            return;
        }
        let request = CreditRequest {
            rank,
            heard: self.durable.heard(rank),
        };
        if self.output.has_open_shared_files() {
            self.ask(self.output.leader(), Action::Flush, Query::Room(request), ctx);
        } else {
            self.record.credit_when_stored(request);
        }
    }

    pub(super) fn write_input(&mut self, piece: Stdin, writer: InputWriter, ctx: &mut JobContext) {
        if self.tasks.step_info.is_none() {
            return self.input.hold_early(piece, writer);
        }
        let (input, _, mut logs) = self.stdio(ctx);
        match input.accept(piece, writer.numbering(), ctx.nodes.is_resumable, &mut logs) {
            Ok(action) => self.ask(self.tasks.active.clone(), action, Query::Input(Some(writer)), ctx),
            Err(error) => {
                writer.respond(Err(error.clone()), ctx.cx);
                if error.errno == Errno::EFBIG {
                    self.raise(Exception::fatal(EXEC, error.to_string()), ctx);
                }
            }
        }
    }

    /// Sends a signal to every task.
    pub(super) fn signal(&mut self, signum: i32, ctx: &mut JobContext) {
        self.resume.hold_signal(signum);
        for (step, ranks) in self.steps() {
            ctx.outbox.send(step, ranks.clone(), Action::Signal(signum));
        }
    }

    /// Sends a query to some hosts of the main step.
    pub(super) fn ask(&mut self, ranks: Idset, action: Action, query: Query, ctx: &mut JobContext) {
        let ranks = ranks.difference(&self.durable.state.abandoned);
        self.queries.ask(vec![(self.step(), ranks)], action, query, ctx.outbox);
    }

    fn resolve_queries(&mut self, ctx: &mut JobContext) {
        while let Some((query, listed)) = self.queries.pop_complete() {
            self.resolve(query, listed, ctx);
        }
    }

    fn resolve(&mut self, query: Query, listed: ListedTasks, ctx: &mut JobContext) {
        match query {
            Query::Input(None) => {}
            Query::Input(Some(writer)) => writer.respond(Ok(Empty), ctx.cx),
            Query::Room(request) => self.record.credit_when_stored(request),
            Query::FilesClosed => self.output.on_shared_files_closed(),
            Query::Tasks(caller) => ctx.cx.reply(
                &caller,
                TaskList {
                    usage: None,
                    tasks: self.tasks.list(listed.into_values()),
                },
            ),
            Query::Usage(caller, ended_steps) => {
                let (main, added): (ListedTasks, ListedTasks) =
                    listed.into_iter().partition(|((step, _), _)| step.is_main());
                let tasks = self
                    .tasks
                    .list(main.into_values())
                    .into_iter()
                    .chain(added.into_values());
                let usage = total_usage(tasks.map(|task| task.usage).chain([ended_steps])).unwrap_or_default();
                let reply = LiveUsage {
                    attempt: self.id.number,
                    usage,
                };
                ctx.cx.reply(&caller, reply);
            }
        }
    }

    /// Closes every open query without waiting for answers, at the end of the job or of this service. The hosts still
    /// carry out the orders.
    pub(super) fn drop_queries(&mut self, ctx: &mut JobContext) {
        self.resolve_queries(ctx);
        let is_running = !self.tasks.active.is_empty();
        for query in self.queries.remove(|_| true) {
            match query {
                // These callers get the error that the service has stopped, and ask its successor.
                Query::Tasks(_) | Query::Usage(..) if is_running => {}
                Query::Input(_) if is_running && !self.resume.is_in_sync() => {}
                // The host gets credit, but must keep its output, which may not have reached the file.
                Query::Room(request) => self.record.credit_when_stored(CreditRequest { heard: 0, ..request }),
                Query::FilesClosed if !self.resume.is_in_sync() => self.output.reopen_shared_files(),
                other => self.resolve(other, ListedTasks::new(), ctx),
            }
        }
    }

    /// When the `exit-timeout` ends the remaining tasks, if it is running.
    pub(super) fn exit_deadline(&self) -> Option<Timestamp> {
        let deadline = self.tasks.exit_deadline()?;
        (self.ended_by.is_none() && !self.resume.may_have_ended(&self.tasks.active)).then_some(deadline)
    }

    /// Takes every step that is due for a running job, and closes it when its tasks have ended and their output is
    /// written.
    pub(super) fn advance_tasks(&mut self, ctx: &mut JobContext) {
        if let Some((_, signum)) = self.warning(ctx).filter(|(time, _)| *time <= ctx.now()) {
            self.tasks.was_warned = true;
            self.signal(signum, ctx);
        }
        self.tasks.set_in_barrier(self.pmi.is_in_barrier(), ctx.now());
        if self.exit_deadline().is_some_and(|deadline| deadline <= ctx.now())
            && let Some(exception) = self.tasks.exit_timeout_exception(&self.resources)
        {
            self.raise(exception, ctx);
        }
        self.advance_termination(ctx);
        if let Some(raised) = self.tasks.take_settled_fault() {
            self.manager.send(ExecProgress::Exception(raised.clone()), ctx.cx);
            self.save_cause(Cause {
                raised,
                no_rerun: None,
                not_before: None,
            });
        }
        // A host that has finished may still have to repeat output for the shared files.
        if self.tasks.active.is_empty() && self.resume.is_in_sync() && self.output.begin_closing_shared_files() {
            self.ask(self.output.leader(), Action::Close, Query::FilesClosed, ctx);
        }
        self.resolve_queries(ctx);
        let is_over = self.tasks.active.is_empty() && self.output.file_writer().is_empty() && self.added.is_empty();
        if is_over && !self.awaits_shutdown_check(ctx) {
            self.close_after_lease(true, ctx);
        }
    }

    /// Ends the output, and records the usage and the status of each task.
    pub(super) fn record_results(&mut self, ctx: &mut JobContext) {
        if self.cgroup_needs.is_guest && self.tasks.ranks.len() > 1 {
            // The guest's shell is not trusted to have said whether it has shared files, so it is always told to close
            // them.
            ctx.outbox.send(self.step(), self.tasks.ranks.lowest(1), Action::Close);
        }
        self.drop_queries(ctx);
        for (_, writer) in self.input.take_early() {
            writer.respond(Err(super::not_running(self.id.job)), ctx.cx);
        }
        let (_, output, mut logs) = self.stdio(ctx);
        output.end(&mut logs, ctx.outbox);
        let mut tasks = mem::take(&mut self.tasks.finished);
        self.usage = total_usage(
            tasks
                .iter()
                .map(|task| task.usage)
                .chain([self.durable.state.added_usage]),
        );
        if tasks.is_empty() {
            self.durable
                .worsen_status(WaitStatus::exited(WaitStatus(self.ended_by.unwrap_or(0)).exit_code()));
        } else {
            tasks.sort_unstable_by_key(|task| task.rank);
            let list = serde_json::to_vec(&TaskList {
                usage: self.usage,
                tasks,
            })
            .expect("a task's keys are strings");
            self.record.put(self.id.job, TaskList::KEY, list);
        }
        self.durable.state.status = self.tasks.failure.or(self.durable.state.status);
    }
}
