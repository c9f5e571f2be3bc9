// SPDX-License-Identifier: MPL-2.0
//! Processes that the broker starts for its modules, and the reaping of all its children.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use ferroflux_sys::signal;
use ferroflux_sys::spawn::{Child, Command, ProcessGroup, Strings};
use ferroflux_wire::proto::broker::{Helper, HelperSignal, HelperStart};
use ferroflux_wire::{Empty, Errno, Error};

use super::{Broker, Cx};
use crate::{Access, Caller, Methods};

/// Runs when a child has exited, with its wait status.
type OnExit = Box<dyn FnOnce(&mut Broker, i32, &mut Cx)>;

/// The broker's children.
#[derive(Default)]
pub struct Helpers(Vec<WatchedChild>);

struct WatchedChild {
    child: Child,
    on_exit: OnExit,
    /// Whether it is the parent of the processes of many jobs. If one of them stops it, the broker continues it.
    is_host: bool,
}

impl Helpers {
    pub fn contains(&self, pid: u32) -> bool {
        self.0.iter().any(|watched| watched.child.id() == pid)
    }

    /// Runs `then` on the wait status of `child`.
    pub(super) fn watch(&mut self, child: Child, then: impl FnOnce(&mut Broker, i32, &mut Cx) + 'static) {
        self.0.push(WatchedChild {
            child,
            on_exit: Box::new(then),
            is_host: false,
        });
    }
}

pub(super) fn methods(methods: &mut Methods<Broker>) {
    methods.defer(Access::Owner, Broker::start_helper);
    methods.answer(Access::Owner, |_, HelperSignal { pid, group, signum }, _, _| {
        if group {
            signal::kill_group(pid, signum)
        } else {
            signal::kill(pid, signum)
        }?;
        Ok(Empty)
    });
}

impl Broker {
    fn start_helper(&mut self, request: HelperStart, caller: &Caller<HelperStart>, cx: &mut Cx) -> Result<(), Error> {
        let is_host = request.program.is_none();
        let program = request.program.unwrap_or_else(|| self.directories.executable());
        let arguments = request.arguments.iter().map(String::as_bytes);
        let arguments = Strings::from_iter([program.as_os_str().as_bytes()].into_iter().chain(arguments));
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let descriptors = [0, 1, 2].map(|number| (null.as_fd(), number));
        let command = Command {
            descriptors: &descriptors,
            group: ProcessGroup::Session,
            ..self.program.command(&arguments)
        };
        let child = command
            .spawn()
            .map_err(|error| Error::new(Errno(error.errno().cast_unsigned()), error))?;
        cx.reply(caller, Helper::Started { pid: child.id() });
        let caller = caller.clone();
        let on_exit: OnExit = Box::new(move |_, status, cx| {
            cx.reply(&caller, Helper::Exited { status });
            cx.end(&caller);
        });
        self.helpers.0.push(WatchedChild {
            child,
            on_exit,
            is_host,
        });
        Ok(())
    }

    /// Reaps the watched children that have exited. A module reaps any that it has started itself.
    pub(super) fn reap(&mut self, cx: &mut Cx) {
        use std::os::unix::process::ExitStatusExt;
        for watched in std::mem::take(&mut self.helpers.0) {
            if let Ok(Some(status)) = watched.child.try_wait() {
                (watched.on_exit)(self, status.into_raw(), cx);
                continue;
            }
            if watched.is_host && watched.child.has_stopped() {
                let _ = signal::kill(watched.child.id(), libc::SIGCONT);
            }
            self.helpers.0.push(watched);
        }
    }
}
