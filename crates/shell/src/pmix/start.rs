// SPDX-License-Identifier: MPL-2.0
//! Starting a server process for the first client, on a worker thread.
//!
//! The server loads the libpmix that the client has loaded, and gets the client's settings for it. That finds the
//! library of any MPI, also of one that a script has chosen after its task started.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Seek, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use ferroflux_pmix::library;
use ferroflux_pmix::server::EVENT_LOOP_VARIABLES;
use ferroflux_sys::spawn::{Child, Command, ProcessGroup, SpawnEnvironment, Spawner, Strings};
use ferroflux_sys::{reap, signal};

use super::listener::Caller;
use super::{COMMAND, FIRST_CLIENT_FD, LISTENER_FD, PmixListener, STEP_FD, ServerSettings};
use crate::plan::PmixPlan;

/// The beginnings of the names of a client's variables that its server gets too. The first are settings of libpmix and
/// of what it loads. By the others a host tells which job a stray process belongs to.
const INHERITED: [&str; 9] = [
    "LD_LIBRARY_PATH=",
    "PMIX_MCA_",
    "PMIX_INSTALL_PREFIX=",
    "PMIX_PREFIX=",
    "HWLOC_",
    "HOME=",
    "FLUX_URI=",
    "FLUX_JOB_ID=",
    "FLUX_JOB_ATTEMPT=",
];

/// The inputs for starting a server.
pub struct ServerStart {
    pub plan: Arc<PmixPlan>,
    pub listener: Arc<PmixListener>,
    /// The process ids of the step's tasks.
    pub tasks: Vec<u32>,
    /// The `cgroup.procs` files of the job's cgroups.
    pub cgroups: Vec<File>,
}

/// The result of an attempt to start a server.
pub enum StartOutcome {
    /// No process of the job's user is waiting. It has the id of another user who was refused, if there was one.
    NoClient(Option<u32>),
    /// The process, and the socket to it.
    Started(ServerProcess, UnixStream),
    /// The client's connection must stay open. If it were closed, Open MPI would go on as a job of its own.
    Failed(io::Error, Option<TcpStream>),
}

/// A server process. It is killed when this is dropped, which waits for it and so is for a worker to do.
pub struct ServerProcess(Option<Child>);

impl ServerProcess {
    pub fn kill(&self) {
        if let Some(child) = &self.0 {
            let _ = signal::kill(child.id(), libc::SIGKILL);
        }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        self.kill();
        if let Some(child) = self.0.take() {
            let _ = child.wait();
        }
    }
}

impl ServerStart {
    pub fn run(&self, spawner: &mut Spawner) -> StartOutcome {
        match self.listener.accept(1).map(|mut callers| callers.pop()) {
            Ok(Some(Caller::Own(client, inode))) => match self.spawn(&client, inode, spawner) {
                Ok((process, socket)) => StartOutcome::Started(process, socket),
                Err(error) => StartOutcome::Failed(error, Some(client)),
            },
            Ok(Some(Caller::Other(user))) => StartOutcome::NoClient(Some(user)),
            Ok(None) => StartOutcome::NoClient(None),
            Err(error) => StartOutcome::Failed(error, None),
        }
    }

    fn spawn(&self, client: &TcpStream, inode: u64, spawner: &mut Spawner) -> io::Result<(ServerProcess, UnixStream)> {
        let plan = &self.plan;
        // A client that is not found, such as one in a container that a daemon has started, is stood in for by a task.
        let is_readable = |pid: &u32| !variables_of(*pid).is_empty();
        let pid = self
            .find_holder(inode)
            .or_else(|| self.tasks.iter().copied().find(is_readable))
            .unwrap_or_else(std::process::id);
        DirBuilder::new().mode(0o700).create(&plan.directory)?;
        let mut settings = tempfile::tempfile_in(&plan.directory)?;
        settings.write_all(&postcard::to_extend(&self.settings(pid), Vec::new()).map_err(io::Error::other)?)?;
        settings.rewind()?;
        let (ours, theirs) = UnixStream::pair()?;
        let arguments = Strings::from_iter([plan.program.as_os_str().as_bytes(), COMMAND.as_bytes()]);
        let child = spawner.spawn(&Command {
            directory: Some(&plan.directory),
            descriptors: &[
                (settings.as_fd(), 0),
                (theirs.as_fd(), STEP_FD),
                (self.listener.as_fd(), LISTENER_FD),
                (client.as_fd(), FIRST_CLIENT_FD),
            ],
            cgroups: &self.cgroups,
            group: ProcessGroup::Own,
            death_signal: Some(libc::SIGKILL),
            ..Command::new(&arguments, &environment_like(pid))
        });
        let child = child.map_err(|error| io::Error::other(error.to_string()))?;
        Ok((ServerProcess(Some(child)), ours))
    }

    /// The settings of a server for the process `client`.
    fn settings(&self, client: u32) -> ServerSettings {
        let libraries = match &self.plan.library {
            Some(named) => vec![named.clone()],
            None => {
                let variable = |name: &str| reap::initial_variable(client, name).map(OsString::from_vec);
                let mapped = library::mapped_by(client);
                mapped.into_iter().chain(library::candidates(variable)).collect()
            }
        };
        // The directory of a process belongs to its effective group, which a task may have changed with `sg`.
        let group = fs::metadata(format!("/proc/{client}"))
            .map_or_else(|_| rustix::process::getegid().as_raw(), |directory| directory.gid());
        ServerSettings {
            job: self.plan.job(group),
            libraries,
        }
    }

    /// The task, or descendant of one, that has the socket with this inode.
    fn find_holder(&self, inode: u64) -> Option<u32> {
        let socket = format!("socket:[{inode}]");
        let holds = |pid: u32| {
            let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == Path::new(&socket)))
        };
        self.tasks.iter().find_map(|&task| {
            let mut tree = Vec::new();
            reap::visit_tree(task, |pid| tree.push(pid));
            tree.into_iter().find(|&pid| holds(pid))
        })
    }
}

/// The variables that a process started with, each as `NAME=value` and a NUL.
fn variables_of(pid: u32) -> Vec<u8> {
    fs::read(format!("/proc/{pid}/environ")).unwrap_or_default()
}

/// The environment of a server for the process `client`.
fn environment_like(client: u32) -> SpawnEnvironment {
    let mut environment = SpawnEnvironment::default();
    for entry in variables_of(client).split(|byte| *byte == 0) {
        if INHERITED.iter().any(|start| entry.starts_with(start.as_bytes()))
            && let Some(equals) = memchr::memchr(b'=', entry)
        {
            environment.set(&entry[..equals], &entry[equals + 1..]);
        }
    }
    // The tasks were told to use this store. The others would only cost time and shared memory.
    environment.set("PMIX_MCA_gds", "hash");
    for (name, value) in EVENT_LOOP_VARIABLES {
        environment.set(name, value);
    }
    environment
}
