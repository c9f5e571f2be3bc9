// SPDX-License-Identifier: MPL-2.0
//! Modules that are programs (RFC 5). Each has a connection of its own, which it finds in `FLUX_MODULE_URI`.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use ferroflux_sys::signal;
use ferroflux_sys::spawn::{Command, ProcessGroup, Strings};
use ferroflux_wire::proto::module::{LoadModule, ModuleReport, ModuleStatus, Welcome};
use ferroflux_wire::{Cred, Errno, Error, Flags, Hop, Kind, Matchtag, Message, Payload, Target};

use super::{ModuleId, ModuleSlot, OnResult, Runner};
use crate::broker::clients::{ClientId, Party};
use crate::broker::route::Provider;
use crate::broker::{Broker, Cx};
use crate::{Level, Phase};

const CHANNEL: i32 = 3;
/// How long a program has to exit once it has been asked to, or has lost its connection.
const GRACE: Duration = Duration::from_secs(10);

pub struct ModuleProcess {
    pub client: ClientId,
    pid: u32,
    /// The request that loaded it, for a reload.
    pub request: LoadModule,
    /// The failure that it has reported.
    errno: Option<Errno>,
}

/// The program that a load request names: a path, or a name in `FLUX_MODULE_PATH`, where an extension may follow it.
pub fn find(name: &str) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(name.into());
    }
    let is_it = |file: &PathBuf| file.is_file() && [file.file_name(), file.file_stem()].contains(&Some(name.as_ref()));
    let search = |directory| {
        fs::read_dir(directory)
            .ok()?
            .flatten()
            .map(|entry| entry.path())
            .filter(is_it)
            .min()
    };
    env::split_paths(&env::var_os("FLUX_MODULE_PATH")?).find_map(search)
}

/// The program and the subcommand that run a module of flux-core's, which is not executable by itself. The program is the
/// `flux` in `FLUX_MODULE_LOADER`, or else that of the installation which the module is part of.
fn loader_of(path: &Path) -> Option<(PathBuf, &'static str)> {
    let command = match path.extension()?.to_str()? {
        "so" => "module-exec",
        "py" if rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_err() => "module-python-exec",
        _ => return None,
    };
    if let Some(flux) = env::var_os("FLUX_MODULE_LOADER").filter(|flux| !flux.is_empty()) {
        return Some((flux.into(), command));
    }
    let path = path.canonicalize().ok()?;
    let prefix = path
        .ancestors()
        .find(|prefix| prefix.join("libexec/flux/cmd/flux-module-exec").is_file())?;
    Some((prefix.join("bin/flux"), command))
}

impl Broker {
    /// Starts a program as the module `name`. `then` runs when it says that it runs, or has exited.
    pub(super) fn load_program(&mut self, name: &str, path: &Path, request: LoadModule, then: OnResult, cx: &mut Cx) {
        let id = self.next_module_id();
        let (client, pid) = match self.spawn_module(id, name, path) {
            Ok(spawned) => spawned,
            Err(error) => return then(self, Err(error), cx),
        };
        let attributes = self
            .attributes
            .all()
            .iter()
            .filter(|(name, _)| self.attributes.is_fixed(name));
        let welcome = Welcome {
            args: request.args.clone(),
            attrs: attributes.map(|(name, value)| (name.clone(), value.clone())).collect(),
            conf: self.config.to_json(),
            name: name.into(),
            uuid: Hop::Client(self.rank, client.0).to_string(),
        };
        self.tell(client, "welcome".into(), Payload::of(welcome), Flags::NO_RESPONSE);
        let request = LoadModule {
            path: path.to_string_lossy().into_owned(),
            ..request
        };
        self.add_slot(
            id,
            name,
            Runner::Process(ModuleProcess {
                client,
                pid,
                request,
                errno: None,
            }),
            then,
            cx,
        );
    }

    fn spawn_module(&mut self, id: ModuleId, name: &str, path: &Path) -> Result<(ClientId, u32), Error> {
        let loader = loader_of(path);
        if path.extension() == Some("so".as_ref()) && loader.is_none() {
            let cause = "C libraries cannot be loaded, except by flux-core: start the broker with its flux in FLUX_MODULE_LOADER";
            return Err(Error::new(Errno::ENOTSUP, cause));
        }
        if self.routes.provider(name).is_some() {
            return Err(Error::new(
                Errno::EEXIST,
                format_args!("the service {name} exists already"),
            ));
        }
        let ((ours, theirs), null) = (UnixStream::pair()?, fs::File::open("/dev/null")?);
        ours.set_nonblocking(true)?;
        if loader.is_some() {
            // flux-core's library waits for the byte with which a broker accepts a client.
            (&ours).write_all(&[0])?;
        }
        let loader = loader
            .iter()
            .flat_map(|(flux, command)| [flux.as_os_str().as_bytes(), command.as_bytes()]);
        let arguments = Strings::from_iter(loader.chain([path.as_os_str().as_bytes()]));
        let command = self.program.command(&arguments);
        let mut environment = command.environment.clone();
        environment.set("FLUX_MODULE_URI", format!("fd://{CHANNEL}"));
        let (environment, descriptors) = (&environment, &[(null.as_fd(), 0), (theirs.as_fd(), CHANNEL)]);
        let command = Command {
            environment,
            descriptors,
            group: ProcessGroup::Own,
            death_signal: Some(libc::SIGKILL),
            ..command
        };
        let child = command
            .spawn()
            .map_err(|error| Error::new(Errno(error.errno().cast_unsigned()), error))?;
        let pid = child.id();
        self.helpers
            .watch(child, move |broker, status, cx| broker.module_exited(id, status, cx));
        let client = self.clients.add(
            mio::net::UnixStream::from_std(ours),
            Party::Module,
            Cred::owner(self.owner),
        )?;
        self.routes.add(name, Provider::Client(client))?;
        Ok((client, pid))
    }

    /// Sends a request straight to a module's connection. Any response is dropped.
    fn tell(&mut self, client: ClientId, topic: String, payload: Payload, flags: Flags) {
        let kind = Kind::Request {
            target: Target::Any,
            tag: Matchtag::NONE,
        };
        let request = Message::new(kind, topic, payload);
        let route = [Hop::Module(self.rank, ModuleId::OWN.0)].into_iter().collect();
        let message = Message {
            flags,
            route,
            cred: Cred::owner(self.owner),
            ..request
        };
        self.clients.send(client, message);
    }

    fn processes(&self) -> Vec<(ModuleId, ClientId, Arc<str>)> {
        let process = |slot: &ModuleSlot| match &slot.runner {
            Runner::Process(process) => Some((slot.id, process.client, slot.name.clone())),
            _ => None,
        };
        self.modules.slots.iter().filter_map(process).collect()
    }

    pub(super) fn on_report(&mut self, client: ClientId, report: ModuleReport, cx: &mut Cx) -> Result<(), Error> {
        let found = self.processes().into_iter().find(|(_, other, _)| *other == client);
        let slot = found
            .and_then(|(id, ..)| self.modules.get(id))
            .ok_or_else(|| Error::invalid("this is no module"))?;
        if let (Runner::Process(process), 1..) = (&mut slot.runner, report.errnum) {
            process.errno = Some(Errno(report.errnum));
        }
        let id = slot.id;
        match report.status {
            ModuleStatus::Init => return Err(Error::protocol("status: expected 1, 2 or 3")),
            ModuleStatus::Running => self.finish_phase(id, Phase::Start, cx),
            ModuleStatus::Finalizing | ModuleStatus::Exited => {
                slot.status = report.status;
                self.routes.remove_all_of(Provider::Client(client));
            }
        }
        Ok(())
    }

    pub(super) fn stop_process(&mut self, id: ModuleId, cx: &mut Cx) {
        if let Some((_, client, name)) = self.processes().into_iter().find(|(other, ..)| *other == id) {
            self.tell(client, format!("{name}.shutdown"), Payload::None, Flags::NO_RESPONSE);
            self.await_exit(client, cx);
        }
    }

    /// Kills the module that has this connection, unless it exits soon.
    pub(in crate::broker) fn await_exit(&mut self, client: ClientId, cx: &mut Cx) {
        cx.after(GRACE, move |broker, cx| {
            if let Some((id, _, name)) = broker.processes().into_iter().find(|(_, other, _)| *other == client) {
                cx.log(
                    Level::Error,
                    format_args!("module {name} has not exited after {GRACE:?}, and is killed"),
                );
                broker.kill_process(id);
            }
        });
    }

    pub(super) fn kill_process(&mut self, id: ModuleId) {
        if let Some(Runner::Process(process)) = self.modules.get(id).map(|slot| &slot.runner) {
            let _ = signal::kill_group(process.pid, libc::SIGKILL);
        }
    }

    fn module_exited(&mut self, id: ModuleId, status: i32, cx: &mut Cx) {
        let Some(slot) = self.modules.get(id) else { return };
        let Runner::Process(ModuleProcess { client, errno, .. }) = slot.runner else {
            return;
        };
        let status = ExitStatus::from_raw(status);
        match errno {
            _ if slot.is_awaited_in(Phase::Stop) => self.finish_phase(id, Phase::Stop, cx),
            None if status.success() && !slot.is_awaited_in(Phase::Start) => self.finish_phase(id, Phase::Stop, cx),
            None => self.lose_module(
                id,
                Error::new(Errno::EIO, format_args!("its program has ended ({status})")),
                cx,
            ),
            Some(errno) => self.lose_module(id, errno.into(), cx),
        }
        self.close_when_read(client);
    }
}
