// SPDX-License-Identifier: MPL-2.0
//! The loop of an attached command: a job's three logs come in, and standard input and signals go out.
//!
//! The three logs are read apart from each other, so any of them may be an attempt ahead of the others.

use std::io;
use std::os::fd::AsFd;

use anyhow::{Result, bail, ensure};
use ferroflux_client::job::{EXEC_LOG, LogReader, MAIN_LOG, OUTPUT_LOG, OutputItem};
use ferroflux_client::{Client, Message};
use ferroflux_format::JobId;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_job::{
    AttemptNumber, Event, JobEvent, JobRecord, Outcome, PastAttempt, Requeue, RequeueCause, State, attempt_key,
};
use ferroflux_wire::Matchtag;
use ferroflux_wire::proto::exec::ResizeTerminal;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::input::Forwarder;
use super::kept::KeptJobWatch;
use super::peer::{self, PeerShellInit};
use super::signals::{AfterRequeue, Reaction, Signals};
use super::status::StatusLine;
use super::terminal::{self, RawMode};
use super::{AttachOptions, tail};
use crate::output::counted;
use crate::submit::console::{Console, ConsoleSink, Sinks};
use crate::submit::output::Printer;
use crate::submit::taskmap::TaskmapContext;

/// How often to redraw the status line, and to look whether we have come to the foreground.
const TICK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// How often to look for an instance that is away.
const QUICK_TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

/// One attachment to one job.
pub struct Session<'a> {
    flux: &'a mut Client,
    id: JobId,
    options: &'a AttachOptions,
    events: LogReader,
    /// The execution eventlog and the output. They are read only once we know how far the job has come.
    guest_logs: Option<(LogReader, LogReader)>,
    job: JobRecord,
    /// The first attempt to show. It is known once the main eventlog has been read.
    first_attempt: AttemptNumber,
    /// Whether no other is shown, because the user chose it, or because the job ended before it could run again.
    shows_one_attempt: bool,
    /// The attempt that the next line of the execution eventlog belongs to.
    execution_attempt: AttemptNumber,
    /// Lines of the execution eventlog. They can overtake the job's `alloc` event, and then wait for it here.
    unread_execution: Vec<u8>,
    /// Whether the event of `--wait-event` has come, or none is waited for.
    has_awaited: bool,
    shell: Option<PeerShellInit>,
    /// The stream of a terminal that the shell serves.
    terminal: Option<Matchtag>,
    input: Option<Forwarder>,
    signals: Option<Signals>,
    status: StatusLine,
    kept: KeptJobWatch,
    printer: Printer,
    console: Console,
    raw_mode: Option<RawMode>,
    /// The terminal is to be raw again once the instance is back.
    was_raw: bool,
    /// How the attempt that the user stopped has ended. The job was canceled after it, in place of a retry.
    stopped_attempt: Option<Outcome>,
    /// The code to exit with, once the command is to leave a job that goes on.
    detach_code: Option<u8>,
}

impl<'a> Session<'a> {
    pub fn open(flux: &'a mut Client, id: JobId, options: &'a AttachOptions) -> Result<Session<'a>> {
        Ok(Session {
            events: flux.follow_log(id, MAIN_LOG)?,
            flux,
            id,
            options,
            guest_logs: None,
            job: JobRecord::default(),
            first_attempt: AttemptNumber::FIRST,
            shows_one_attempt: options.attempt.is_some(),
            execution_attempt: AttemptNumber::FIRST,
            unread_execution: Vec::new(),
            has_awaited: options.wait_event.is_none(),
            shell: None,
            terminal: None,
            input: None,
            signals: (!options.read_only).then(Signals::catch).transpose()?,
            status: StatusLine::new(options),
            kept: KeptJobWatch::new(),
            printer: Printer::new(options.label_io.then(String::new), !options.quiet),
            console: Console::new(),
            raw_mode: None,
            was_raw: false,
            stopped_attempt: None,
            detach_code: None,
        })
    }

    /// Runs until the job is over or the user detaches, and gives the exit code.
    pub fn run(mut self) -> Result<u8> {
        while !self.is_over() {
            // Signals and input get their turn after each read of the socket, however much output there is.
            if self.detach_code.is_none()
                && !self.flux.has_buffered()
                && let Reaction::Detach(code) = self.wait()?
            {
                self.detach_code = Some(code);
            }
            if let Some(code) = self.detach_code {
                return self
                    .say(format!("flux-job: detached; job {} goes on", self.id))
                    .map(|()| code);
            }
            if let Some(message) = self.flux.try_recv()? {
                self.accept(message)?;
            }
        }
        self.status.clear(&mut self.console)?;
        let outcome = self.outcome()?;
        if let Some(status) = outcome.status.filter(|status| status.exit_code() != 0) {
            let subject = self
                .chosen_past_attempt()
                .map_or("the job".into(), |past| format!("attempt {}", past.requeue.attempt));
            self.say(format!("flux-job: {subject} {}", crate::output::ending::status(status)))?;
        }
        self.console.flush()?;
        if let Some(name) = self
            .options
            .wait_event
            .as_ref()
            .filter(|_| !self.has_awaited && outcome.is_success())
        {
            bail!("the job ended with no {name} event");
        }
        Ok(outcome.exit_code())
    }

    /// The attempt of `--attempt`, if the job went back to the queue after it.
    fn chosen_past_attempt(&self) -> Option<&PastAttempt> {
        self.job.past_attempts().get(usize::from(self.options.attempt?.0))
    }

    /// How the job ended, or the attempt of `--attempt`.
    fn outcome(&self) -> Result<Outcome> {
        let count = self.job.attempt_count();
        if let Some(chosen) = self
            .options
            .attempt
            .filter(|chosen| usize::from(chosen.0) >= count.max(1))
        {
            bail!(
                "job {} has no attempt {chosen}: it had {}, counted from 0",
                self.id,
                counted(count, "attempt")
            );
        }
        if let Some(outcome) = &self.stopped_attempt {
            return Ok(outcome.clone());
        }
        Ok(self
            .chosen_past_attempt()
            .map_or_else(|| self.job.outcome(), |past| past.requeue.outcome()))
    }

    fn is_over(&self) -> bool {
        let Some((execution, output)) = &self.guest_logs else {
            return false;
        };
        let has_finished = self.events.has_ended()
            || self.chosen_past_attempt().is_some()
            || (self.job.outcome().status.is_some() && self.has_awaited);
        let needs_execution = self.options.show_exec || !self.has_awaited;
        has_finished && output.has_ended() && self.terminal.is_none() && (execution.has_ended() || !needs_execution)
    }

    /// Waits for a message, and meanwhile serves signals and standard input.
    fn wait(&mut self) -> Result<Reaction> {
        self.status.draw(self.flux, self.id, &self.job, &mut self.console)?;
        self.console.flush()?;
        self.follow_outage(self.flux.is_away())?;
        self.kept.ask_if_due(self.flux, self.id, &self.job)?;
        self.flux.flush()?;
        if self.flux.has_buffered() {
            return Ok(Reaction::None);
        }
        let is_away = self.flux.is_away();
        if is_away && let Some(code) = self.signals.as_ref().and_then(Signals::exit_code) {
            return Ok(Reaction::Detach(code));
        }
        let wants_input = !is_away && self.input.as_ref().is_some_and(Forwarder::wants_more);
        let stdin = io::stdin();
        let sources = [
            (wants_input && !terminal::is_in_background()).then(|| stdin.as_fd()),
            self.signals.as_ref().map(AsFd::as_fd),
            (!is_away).then(|| self.flux.as_fd()),
        ];
        let mut polled: Vec<_> = sources
            .iter()
            .flatten()
            .map(|source| PollFd::new(source, PollFlags::IN))
            .collect();
        let ticks = self.status.is_active() || self.kept.is_active(&self.job) || (wants_input && sources[0].is_none());
        match poll(
            &mut polled,
            if is_away {
                Some(&QUICK_TICK)
            } else {
                ticks.then_some(&TICK)
            },
        ) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut ready = polled.iter().map(|source| !source.revents().is_empty());
        let [has_input, has_signal, _] = sources.map(|source| source.is_some() && ready.next() == Some(true));
        if let Some(input) = self.input.as_mut().filter(|_| has_input) {
            input.read(self.flux)?;
        }
        if has_signal {
            self.take_signals()
        } else {
            Ok(Reaction::None)
        }
    }

    /// Gives the terminal back while the instance is away, so that Ctrl-C works, and sends input that has waited.
    fn follow_outage(&mut self, is_away: bool) -> Result<()> {
        if is_away {
            self.was_raw |= self.raw_mode.take().is_some();
        } else {
            if std::mem::take(&mut self.was_raw) {
                self.raw_mode = RawMode::enter();
                self.send_size()?;
            }
            self.input.as_mut().map_or(Ok(()), |input| input.repeat(self.flux))?;
        }
        Ok(())
    }

    fn take_signals(&mut self) -> Result<Reaction> {
        let Some(signals) = &mut self.signals else {
            return Ok(Reaction::None);
        };
        for reaction in signals.serve(self.flux, self.id, &self.job) {
            match reaction {
                Reaction::Say(message) => self.say(format!("flux-job: {message}"))?,
                Reaction::Resize if self.raw_mode.is_some() => self.send_size()?,
                Reaction::Detach(_) => return Ok(reaction),
                Reaction::Resize | Reaction::None => {}
            }
        }
        Ok(Reaction::None)
    }

    fn accept(&mut self, message: Message) -> Result<()> {
        if self.events.matches(&message) {
            let lines = self.events.accept(self.flux, message)?;
            let is_first = self.guest_logs.is_none() && !lines.is_empty();
            if is_first {
                self.choose_first_attempt(&lines)?;
                self.execution_attempt = self.first_attempt;
            }
            for line in eventlog::lines(&lines) {
                self.read_event(line)?;
            }
            self.read_execution()?;
            return if is_first { self.open_guest_logs() } else { Ok(()) };
        }
        if self.kept.matches(&message) {
            self.status.clear(&mut self.console)?;
            self.console.flush()?;
            return self.kept.accept(self.id, message);
        }
        if self.terminal == Some(message.tag()) {
            let output = peer::terminal_output(message);
            self.terminal = self.terminal.filter(|_| output.is_some());
            return self.console.write(&ConsoleSink::Stdout, &output.unwrap_or_default());
        }
        match (&mut self.guest_logs, &mut self.input) {
            (Some((execution, _)), _) if execution.matches(&message) => {
                self.unread_execution
                    .extend_from_slice(&execution.accept(self.flux, message)?);
                self.read_execution()
            }
            (Some((_, output)), _) if output.matches(&message) => {
                let lines = output.accept(self.flux, message)?;
                self.show_output(&lines)
            }
            (_, Some(input)) if input.matches(&message) => {
                match input.accept(self.flux, message, self.shell.as_ref()) {
                    Err(error) => self.say(format!("flux-job: cannot send input: {error}")),
                    Ok(()) => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    fn show_output(&mut self, lines: &[u8]) -> Result<()> {
        self.status.clear(&mut self.console)?;
        for line in eventlog::lines(lines) {
            let Some(item) = self.printer.read(line)? else { continue };
            // This notice follows the last output of its attempt, so none of that is lost if we leave here.
            if let OutputItem::Requeued(notice) = &item {
                match self.after_requeue(&notice.requeue) {
                    AfterRequeue::Follow => {}
                    AfterRequeue::Cancel(_) => continue,
                    AfterRequeue::Detach(code) => self.detach_code = Some(code),
                }
            }
            self.printer.show(item, &Sinks::STANDARD, &mut self.console)?;
        }
        Ok(())
    }

    fn after_requeue(&self, requeue: &Requeue) -> AfterRequeue {
        // The user's keys can't have reached an attempt that we have not attached to.
        let has_terminal = self.input.is_some() && self.shell.as_ref().is_some_and(PeerShellInit::is_interactive);
        match &self.signals {
            Some(signals) => signals.after_requeue(requeue, has_terminal),
            None => AfterRequeue::Follow,
        }
    }

    /// Decides which attempt to begin with, given the job's events so far.
    fn choose_first_attempt(&mut self, events: &[u8]) -> Result<()> {
        if self.options.attempt.is_some() || self.options.owns_job {
            self.first_attempt = self.options.attempt.unwrap_or(AttemptNumber::FIRST);
            return Ok(());
        }
        let job = JobRecord::replay(events)?;
        self.first_attempt = job.attempt_number();
        // A job that ended while it waited to run again has no present attempt, and its last is the one before.
        if let Some(last) = job.past_attempts().last()
            && job.attempt().is_none()
            && job.fatal_exception().is_some()
        {
            self.first_attempt = last.requeue.attempt;
            self.shows_one_attempt = true;
        }
        Ok(())
    }

    fn open_guest_logs(&mut self) -> Result<()> {
        let (id, first) = (self.id, self.first_attempt);
        let shown = match self.options.tail {
            Some(lines) => tail::show(self.flux, id, first, lines, &mut self.printer, &mut self.console)?,
            None => 0,
        };
        let path = |name: &str| {
            if self.shows_one_attempt {
                attempt_key(first, name)
            } else {
                name.to_owned()
            }
        };
        let execution = self.flux.follow_attempt_log(id, &path(EXEC_LOG), first, 0)?;
        self.guest_logs = Some((
            execution,
            self.flux.follow_attempt_log(id, &path(OUTPUT_LOG), first, shown)?,
        ));
        Ok(())
    }

    fn read_event(&mut self, line: &[u8]) -> Result<()> {
        let entry = JobEvent::parse(line)?;
        let attempt = self.job.attempt_number();
        let transition = self.job.apply(&entry);
        self.has_awaited |= self.options.wait_event.as_deref() == Some(entry.event.name());
        if let Some(input) = self.input.as_mut().filter(|_| transition.to != State::Run) {
            input.pause();
        }
        if let Event::Requeue(requeue) = &entry.event {
            self.end_attempt(requeue)?;
        }
        if transition.is_requeue() {
            self.status.clear(&mut self.console)?;
            self.status = StatusLine::new(self.options);
        }
        let is_shown = self
            .options
            .attempt
            .map_or(attempt >= self.first_attempt, |chosen| attempt == chosen);
        match entry.event {
            _ if self.options.show_events => self.show("job", &RawEntry::parse(line)?),
            // The notice between two attempts names this exception. After a lost node, though, that may be long in coming.
            Event::Exception(exception)
                if !self.shows_one_attempt
                    && exception.requeue.is_some_and(|cause| cause != RequeueCause::NodeLost) =>
            {
                Ok(())
            }
            Event::Exception(exception) if is_shown => {
                let (id, kind, severity, note) = (self.id, &exception.kind, exception.severity, &exception.note);
                self.say(format!("flux-job: job.exception {id} type={kind} severity={severity} {note}").trim_end())
            }
            _ => Ok(()),
        }
    }

    /// Gives the terminal back until the next attempt starts.
    fn end_attempt(&mut self, requeue: &Requeue) -> Result<()> {
        self.console.flush()?;
        self.raw_mode = None;
        self.was_raw = false;
        self.console.is_raw = false;
        if let AfterRequeue::Cancel(note) = self.after_requeue(requeue) {
            self.stopped_attempt.get_or_insert_with(|| requeue.outcome());
            // It fails only if the job has ended anyway.
            let _ = self.flux.cancel_job(self.id, &note);
        }
        Ok(())
    }

    /// Reads the lines of the execution eventlog whose attempt the main eventlog has reached.
    fn read_execution(&mut self) -> Result<()> {
        let mut lines = std::mem::take(&mut self.unread_execution);
        let mut done = 0;
        for line in eventlog::lines(&lines) {
            if (self.job.attempt_number(), self.job.state()) < (self.execution_attempt, State::Run) {
                break;
            }
            self.read_execution_event(line)?;
            done += line.len();
        }
        lines.drain(..done);
        self.unread_execution = lines;
        Ok(())
    }

    fn read_execution_event(&mut self, line: &[u8]) -> Result<()> {
        let entry = RawEntry::parse(line)?;
        if entry.name == "requeue" {
            self.execution_attempt.0 = self.execution_attempt.0.saturating_add(1);
            return Ok(());
        }
        let awaited = self
            .options
            .wait_event
            .as_deref()
            .and_then(|name| name.strip_prefix("exec."));
        self.has_awaited |= awaited == Some(&entry.name);
        if self.options.show_exec {
            self.show("exec", &entry)?;
        }
        let is_running = self.job.state() == State::Run && self.job.attempt_number() == self.execution_attempt;
        if !is_running || self.options.read_only {
            return Ok(());
        }
        match &*entry.name {
            "shell.init" => {
                self.shell = entry.context_as().ok();
                if let Some(shell) = self.shell.as_ref().filter(|shell| shell.serves_terminal()) {
                    self.terminal = Some(shell.watch_terminal(self.flux, terminal::size())?);
                }
            }
            "shell.start" if !self.options.keep_stdin => {
                self.start_input(entry.context_as::<TaskmapContext>()?.taskmap.task_count())?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives the job's terminal the size of ours. The answer is of no interest.
    fn send_size(&mut self) -> Result<()> {
        match (terminal::size(), &self.shell) {
            (Some(size), Some(shell)) if shell.serves_terminal() => shell.resize(self.flux, size)?,
            (Some(size), _) => {
                _ = self.flux.send(&ResizeTerminal {
                    id: self.id,
                    rows: size.rows,
                    cols: size.cols,
                })?
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn start_input(&mut self, task_count: u32) -> Result<()> {
        let ranks = self.options.stdin_ranks.clone();
        let highest = ranks.as_ref().and_then(|ranks| ranks.last()).unwrap_or(0);
        if highest >= task_count && self.options.owns_job {
            self.flux
                .cancel_job(self.id, "its input was for a task that it does not have")?;
        }
        ensure!(
            highest < task_count,
            "input is for task {highest}, but the job's last is {}",
            task_count.saturating_sub(1)
        );
        if self.shell.as_ref().is_some_and(PeerShellInit::is_interactive) {
            self.status.clear(&mut self.console)?;
            self.console.flush()?;
            self.raw_mode = RawMode::enter();
            self.console.is_raw = self.raw_mode.is_some();
            self.send_size()?;
        }
        match &mut self.input {
            Some(input) => input.resume(),
            None => self.input = Some(Forwarder::start(self.flux, self.id, ranks, task_count)?),
        }
        Ok(())
    }

    fn show(
        &mut self,
        log: &str,
        RawEntry {
            timestamp,
            name,
            context,
        }: &RawEntry,
    ) -> Result<()> {
        let context = context.map(|context| format!(" {context}")).unwrap_or_default();
        self.say(format!(
            "{:.3}s: {log}.{name}{context}",
            timestamp.since(self.job.times().submit).as_secs_f64()
        ))
    }

    fn say(&mut self, message: impl std::fmt::Display) -> Result<()> {
        self.status.clear(&mut self.console)?;
        self.console.say(&ConsoleSink::Stderr, message)
    }
}
