// SPDX-License-Identifier: MPL-2.0
//! Keeps the configured plug-ins running.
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

use super::{Plugins, on_plugins_changed};
use crate::job_manager::process::{Process, ProcessExit, ProcessOwner};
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

impl ProcessOwner for ProgramId {
    fn process<'a>(&self, manager: &'a mut JobManager) -> Option<&'a mut Process> {
        let PluginPrograms {
            configured, stopping, ..
        } = &mut manager.plugins.programs;
        match configured
            .get_mut(&self.name)
            .filter(|program| program.number == self.number)
        {
            Some(program) => program.process.as_mut(),
            None => stopping.get_mut(&self.number),
        }
    }

    fn ended(&self, manager: &mut JobManager, exit: ProcessExit, cx: &mut Cx) {
        if manager.plugins.programs.stopping.remove(&self.number).is_some() {
            supervise(manager, cx);
        } else {
            on_failure(
                manager,
                self.clone(),
                exit.failure.unwrap_or_else(|| "exited".to_owned()),
                cx,
            );
        }
    }
}

struct PluginProgram {
    number: u64,
    command: Vec<String>,
    process: Option<Process>,
    /// Why it last ended, unless it has said hello since.
    failure: Option<String>,
    restart_delay: Duration,
    /// The timer for its hello's timeout, or for its restart.
    timer: Option<Timer>,
}

/// The plug-ins that the job manager has started.
#[derive(Default)]
pub struct PluginPrograms {
    configured: BTreeMap<String, PluginProgram>,
    /// The processes of those that are no longer configured, by number, until they have ended.
    stopping: BTreeMap<u64, Process>,
    last_number: u64,
}

impl PluginPrograms {
    /// Whether a plug-in that is no longer configured still runs, and so could still say hello.
    pub fn is_stopping(&self) -> bool {
        !self.stopping.is_empty()
    }

    pub fn on_hello(&mut self, name: &str, cx: &mut Cx) {
        if let Some(program) = self
            .configured
            .get_mut(name)
            .filter(|program| program.process.is_some())
        {
            if let Some(timer) = program.timer.take() {
                cx.cancel(timer);
            }
            program.failure = None;
            program.restart_delay = RESTART_DELAYS.0;
        }
    }

    fn start(&mut self, id: ProgramId, cx: &mut Cx) {
        let Some(program) = self.configured.get_mut(&id.name) else {
            return;
        };
        program.process = Some(Process::start(Rank::LEADER, program.command.clone(), id.clone(), cx));
        program.timer = Some(cx.after(START_TIMEOUT, move |manager, cx| {
            let program = manager.plugins.programs.configured.get_mut(&id.name);
            if let Some(process) = program.and_then(|program| program.process.take()) {
                process.abandon(cx);
            }
            on_failure(manager, id, "did not say hello under that name".to_owned(), cx);
        }));
    }
}

impl Plugins {
    /// Whether every configured plug-in has said hello. It is an error if one has failed.
    pub fn are_ready(&self) -> Result<bool, Error> {
        let mut are_ready = true;
        for name in self.commands.keys().filter(|name| !self.registered.contains_key(*name)) {
            if let Some(failure) = self
                .programs
                .configured
                .get(name)
                .and_then(|program| program.failure.as_ref())
            {
                return Err(Error::new(
                    Errno::EAGAIN,
                    format_args!("the site's plug-in {name} {failure}"),
                ));
            }
            are_ready = false;
        }
        Ok(are_ready)
    }

    /// Fails unless every configured plug-in has said hello.
    pub fn check_ready(&self) -> Result<(), Error> {
        if self.are_ready()? {
            Ok(())
        } else {
            Err(Error::new(Errno::EAGAIN, "a plug-in of the site is starting"))
        }
    }
}

/// Starts and stops programs until those of the configuration run.
pub fn supervise(manager: &mut JobManager, cx: &mut Cx) {
    let Plugins {
        commands,
        registered,
        programs,
        ..
    } = &mut manager.plugins;
    let is_outdated = |name: &String, program: &mut PluginProgram| commands.get(name) != Some(&program.command);
    for (name, program) in programs.configured.extract_if(.., is_outdated) {
        if let Some(timer) = program.timer {
            cx.cancel(timer);
        }
        if let Some(mut process) = program.process {
            process.signal(libc::SIGKILL, cx);
            programs.stopping.insert(program.number, process);
        }
        registered.remove(&name);
    }
    for (name, command) in commands.clone() {
        // A new program waits for the old ones to end, since one of them may hold its name.
        if !programs.configured.contains_key(&name) && !programs.is_stopping() {
            programs.last_number += 1;
            let (number, restart_delay) = (programs.last_number, RESTART_DELAYS.0);
            let program = PluginProgram {
                number,
                command,
                process: None,
                failure: None,
                restart_delay,
                timer: None,
            };
            programs.configured.insert(name.clone(), program);
            programs.start(ProgramId { name, number }, cx);
        }
    }
    on_plugins_changed(manager, cx);
}

fn on_failure(manager: &mut JobManager, id: ProgramId, failure: String, cx: &mut Cx) {
    let Some(program) = manager.plugins.programs.configured.get_mut(&id.name) else {
        return;
    };
    if program.failure.as_ref() != Some(&failure) {
        cx.log(Level::Error, format_args!("{id} {}", text::escape(&failure)));
    }
    program.process = None;
    program.failure = Some(failure);
    let restart = cx.after(program.restart_delay, move |manager, cx| {
        manager.plugins.programs.start(id, cx)
    });
    if let Some(hello_timeout) = program.timer.replace(restart) {
        cx.cancel(hello_timeout);
    }
    program.restart_delay = RESTART_DELAYS.1.min(2 * program.restart_delay);
    on_plugins_changed(manager, cx);
}
