// SPDX-License-Identifier: MPL-2.0
//! Keeping the configured plug-ins running.
//!
//! A site's rules must not lapse, so while such a plug-in is away no job is accepted and none is given a priority.
//! Submissions wait for one that is starting, and are refused with the cause if it has failed.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use ferroflux_format::{Rank, text};
use ferroflux_service::Timer;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error};

use crate::job_manager::process::{Exit, Owner, Process};
use crate::job_manager::{Cx, JobManager};

/// How long a plug-in has to say hello.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// The first and the longest wait before a plug-in that has ended is started again.
const RESTART_DELAYS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(60));

/// Identifies a configured plug-in. One that is removed and then configured again has a new number.
#[derive(Clone)]
struct ProgramId {
    name: String,
    number: u64,
}

impl fmt::Display for ProgramId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "plug-in {}", self.name)
    }
}

impl Owner for ProgramId {
    fn process<'a>(&self, manager: &'a mut JobManager) -> Option<&'a mut Process> {
        let Programs { configured, stopping, .. } = &mut manager.plugins.programs;
        match configured.get_mut(&self.name).filter(|program| program.number == self.number) {
            Some(program) => program.process.as_mut(),
            None => stopping.get_mut(&self.number),
        }
    }

    fn ended(&self, manager: &mut JobManager, exit: Exit, cx: &mut Cx) {
        if manager.plugins.programs.stopping.remove(&self.number).is_some() {
            manager.supervise_plugins(cx);
        } else {
            manager.plugin_failed(self.clone(), exit.failure.unwrap_or_else(|| "exited".to_owned()), cx);
        }
    }
}

struct Program {
    number: u64,
    command: Vec<String>,
    process: Option<Process>,
    /// Why it last ended, unless it has said hello since.
    failure: Option<String>,
    restart_delay: Duration,
    /// Its time to say hello, or its next start.
    timer: Option<Timer>,
}

/// The plug-ins that the job manager has started.
#[derive(Default)]
pub struct Programs {
    configured: BTreeMap<String, Program>,
    /// The processes of those that are no longer configured, by number, until they have ended.
    stopping: BTreeMap<u64, Process>,
    last_number: u64,
}

impl Programs {
    /// Whether a plug-in that is no longer configured still runs, and so could still say hello.
    pub fn is_stopping(&self) -> bool {
        !self.stopping.is_empty()
    }

    pub fn greeted(&mut self, name: &str, cx: &mut Cx) {
        if let Some(program) = self.configured.get_mut(name).filter(|program| program.process.is_some()) {
            program.timer.take().inspect(|&timer| cx.cancel(timer));
            (program.failure, program.restart_delay) = (None, RESTART_DELAYS.0);
        }
    }
}

impl JobManager {
    /// Whether every configured plug-in has said hello. The error is that one has failed.
    pub(in crate::job_manager) fn plugins_ready(&self) -> Result<bool, Error> {
        let mut absent = self.settings.plugins.keys().filter(|name| !self.plugins.registered.contains_key(*name));
        absent.try_fold(true, |_, name| {
            match self.plugins.programs.configured.get(name).and_then(|it| it.failure.as_ref()) {
                Some(failure) => Err(Error::new(Errno::EAGAIN, format_args!("the site's plug-in {name} {failure}"))),
                None => Ok(false),
            }
        })
    }

    /// Fails unless every configured plug-in has said hello.
    pub(in crate::job_manager) fn check_plugins(&self) -> Result<(), Error> {
        self.plugins_ready()?
            .then_some(())
            .ok_or_else(|| Error::new(Errno::EAGAIN, "a plug-in of the site is starting"))
    }

    /// Starts and stops programs until those of the configuration run.
    pub(in crate::job_manager) fn supervise_plugins(&mut self, cx: &mut Cx) {
        let wanted = self.settings.plugins.clone();
        let Programs { configured, stopping, .. } = &mut self.plugins.programs;
        for (name, program) in configured.extract_if(.., |name, it| wanted.get(name) != Some(&it.command)) {
            if let Some(timer) = program.timer {
                cx.cancel(timer);
            }
            if let Some(mut process) = program.process {
                process.signal(libc::SIGKILL, cx);
                stopping.insert(program.number, process);
            }
            self.plugins.registered.remove(&name);
        }
        for (name, command) in wanted {
            let programs = &mut self.plugins.programs;
            // A new program waits for the old ones to end, since one of them may hold its name.
            if !programs.configured.contains_key(&name) && !programs.is_stopping() {
                programs.last_number += 1;
                let (number, restart_delay) = (programs.last_number, RESTART_DELAYS.0);
                let program = Program { number, command, process: None, failure: None, restart_delay, timer: None };
                programs.configured.insert(name.clone(), program);
                self.start_plugin(ProgramId { name, number }, cx);
            }
        }
        self.plugins_changed(cx);
    }

    fn start_plugin(&mut self, id: ProgramId, cx: &mut Cx) {
        let Some(program) = self.plugins.programs.configured.get_mut(&id.name) else { return };
        program.process = Some(Process::start(Rank::LEADER, program.command.clone(), id.clone(), cx));
        program.timer = Some(cx.after(START_TIMEOUT, move |manager, cx| {
            let program = manager.plugins.programs.configured.get_mut(&id.name);
            program.and_then(|program| program.process.take()).into_iter().for_each(|process| process.abandon(cx));
            manager.plugin_failed(id, "did not say hello under that name".to_owned(), cx);
        }));
    }

    fn plugin_failed(&mut self, id: ProgramId, failure: String, cx: &mut Cx) {
        let Some(program) = self.plugins.programs.configured.get_mut(&id.name) else { return };
        if program.failure.as_ref() != Some(&failure) {
            cx.log(Level::Error, format_args!("{id} {}", text::escape(&failure)));
        }
        (program.process, program.failure) = (None, Some(failure));
        let restart = cx.after(program.restart_delay, move |manager, cx| manager.start_plugin(id, cx));
        program.timer.replace(restart).inspect(|&timer| cx.cancel(timer));
        program.restart_delay = RESTART_DELAYS.1.min(2 * program.restart_delay);
        self.plugins_changed(cx);
    }
}
