// SPDX-License-Identifier: MPL-2.0
//! One process of the helper, and our ends of its streams, none of which blocks.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{env, io};

use bytes::{Buf, Bytes};
use ferroflux_sys::limits::Limit;
use ferroflux_sys::spawn::{Command, ProcessGroup, SpawnEnvironment, SpawnError, Strings};
use ferroflux_sys::{local, signal};
use ferroflux_wire::proto::rexec::{HelperEvent, HelperStream, OUTPUT_WINDOW, Spawn};
use ferroflux_wire::{Errno, Error};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno as Os, ioctl_fionbio};
use rustix::net::{Shutdown, shutdown};
use rustix::pipe::{PipeFlags, pipe_with};

const READ_BYTES: usize = 64 << 10;

pub(super) struct Subprocess {
    pid: u32,
    own_group: bool,
    is_running: bool,
    /// By the number of their [`HelperStream`].
    ends: Vec<StreamEnd>,
    /// How much more output may be reported.
    credit: usize,
}

/// Our end of a stream. A channel has both directions, each with its own descriptor for the one socket.
#[derive(Default)]
struct StreamEnd {
    reader: Option<OwnedFd>,
    writer: Option<OwnedFd>,
    unwritten: VecDeque<Bytes>,
    /// The input ends after `unwritten`.
    is_closing: bool,
}

impl Subprocess {
    pub fn spawn(spawn: &Spawn, open_files: Limit) -> Result<Subprocess, Error> {
        let streams = (0..HelperStream::STANDARD.len() + spawn.channels.len())
            .map(|number| StreamEnd::pair(HelperStream(number)));
        let (ends, theirs): (Vec<_>, Vec<_>) = streams.collect::<io::Result<_>>()?;
        let descriptors: Vec<_> = theirs.iter().map(AsFd::as_fd).zip(0..).collect();
        let (arguments, environment) = (Strings::from_iter(&spawn.arguments), environment(spawn));
        let command = Command {
            directory: spawn.cwd.as_deref().map(Path::new),
            descriptors: &descriptors,
            limits: &[open_files],
            group: if spawn.own_group {
                ProcessGroup::Own
            } else {
                ProcessGroup::Inherit
            },
            ..Command::new(&arguments, &environment)
        };
        let pid = command.spawn().map_err(refusal)?.id();
        let mut process = Subprocess {
            pid,
            own_group: spawn.own_group,
            is_running: true,
            ends,
            credit: OUTPUT_WINDOW,
        };
        if !spawn.has_input {
            for end in &mut process.ends {
                end.end_input();
            }
        }
        Ok(process)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn mark_exited(&mut self) {
        self.is_running = false;
    }

    /// Whether it has exited, and so has everything that held its output open.
    pub fn is_over(&self) -> bool {
        !self.is_running && self.ends.iter().all(|end| end.reader.is_none())
    }

    pub fn signal(&self, number: i32) {
        if self.own_group {
            let _ = signal::kill_group(self.pid, number);
        } else if self.is_running {
            let _ = signal::kill(self.pid, number);
        }
    }

    pub fn add_credit(&mut self, count: usize) {
        self.credit = self.credit.saturating_add(count);
    }

    /// Queues input. If the process has closed the stream, the input is dropped and counts as taken.
    pub fn write(&mut self, stream: HelperStream, bytes: Bytes) -> Option<HelperEvent> {
        match self.ends.get_mut(stream.0)? {
            StreamEnd {
                writer: Some(_),
                is_closing: false,
                unwritten,
                ..
            } => unwritten.push_back(bytes),
            _ => return Some(HelperEvent::Taken(stream, bytes.len())),
        }
        None
    }

    pub fn close_input(&mut self, stream: HelperStream) {
        match self.ends.get_mut(stream.0) {
            Some(end) if end.unwritten.is_empty() => end.end_input(),
            Some(end) => end.is_closing = true,
            None => {}
        }
    }

    /// The descriptors to poll before the next [`Subprocess::pump`].
    pub fn descriptors(&self) -> impl Iterator<Item = (HelperStream, PollFd<'_>)> {
        self.ends.iter().enumerate().flat_map(|(number, end)| {
            let reader = end
                .reader
                .as_ref()
                .filter(|_| self.credit > 0)
                .map(|fd| PollFd::new(fd, PollFlags::IN));
            let writer = end.writer.as_ref().filter(|_| !end.unwritten.is_empty());
            let both = reader
                .into_iter()
                .chain(writer.map(|fd| PollFd::new(fd, PollFlags::OUT)));
            both.map(move |descriptor| (HelperStream(number), descriptor))
        })
    }

    /// Reads and writes a stream as far as that is possible without blocking.
    pub fn pump(&mut self, stream: HelperStream) -> Vec<HelperEvent> {
        let end = &mut self.ends[stream.0];
        let taken = Some(end.flush())
            .filter(|count| *count > 0)
            .map(|count| HelperEvent::Taken(stream, count));
        let output = if self.credit > 0 {
            end.read(self.credit.min(READ_BYTES))
        } else {
            None
        };
        self.credit = self.credit.saturating_sub(output.as_ref().map_or(0, Bytes::len));
        taken
            .into_iter()
            .chain(output.map(|bytes| HelperEvent::Output(stream, bytes)))
            .collect()
    }
}

impl StreamEnd {
    /// Our end of a new stream, and the process's.
    fn pair(stream: HelperStream) -> io::Result<(StreamEnd, OwnedFd)> {
        let (reader, writer, theirs) = match stream {
            HelperStream::STDIN => pipe_with(PipeFlags::CLOEXEC).map(|(theirs, ours)| (None, Some(ours), theirs))?,
            HelperStream::STDOUT | HelperStream::STDERR => {
                pipe_with(PipeFlags::CLOEXEC).map(|(ours, theirs)| (Some(ours), None, theirs))?
            }
            _ => {
                let (ours, theirs) = UnixStream::pair()?;
                (Some(ours.try_clone()?.into()), Some(ours.into()), theirs.into())
            }
        };
        for ours in reader.iter().chain(&writer) {
            ioctl_fionbio(ours, true)?;
        }
        Ok((
            StreamEnd {
                reader,
                writer,
                ..StreamEnd::default()
            },
            theirs,
        ))
    }

    fn end_input(&mut self) {
        if let Some(writer) = self.writer.take() {
            // Closing is enough for a pipe, but a channel's socket stays open for reading.
            let _ = shutdown(writer, Shutdown::Write);
        }
    }

    /// Writes as much as the stream takes, and returns the number of bytes that have left the queue.
    fn flush(&mut self) -> usize {
        let mut taken = 0;
        while let Some((writer, bytes)) = self.writer.as_ref().zip(self.unwritten.front_mut()) {
            match rustix::io::write(writer, bytes) {
                Ok(count) => {
                    taken += count;
                    bytes.advance(count);
                    self.unwritten.pop_front_if(|bytes| bytes.is_empty());
                }
                Err(Os::AGAIN | Os::INTR) => return taken,
                Err(_) => {
                    taken += self.unwritten.drain(..).map(|bytes| bytes.len()).sum::<usize>();
                    self.is_closing = true;
                }
            }
        }
        if self.is_closing {
            self.end_input();
        }
        taken
    }

    /// The process's output, if there is any. It is empty at the end of the stream.
    fn read(&mut self, most: usize) -> Option<Bytes> {
        let reader = self.reader.as_ref()?;
        let mut bytes = Vec::with_capacity(most);
        match rustix::io::read(reader, spare_capacity(&mut bytes)) {
            Err(Os::AGAIN | Os::INTR) => return None,
            Ok(0) | Err(_) => self.reader = None,
            Ok(_) => {}
        }
        Some(bytes.into())
    }
}

fn environment(spawn: &Spawn) -> SpawnEnvironment {
    let mut environment = if spawn.environment.is_empty() {
        SpawnEnvironment::inherited()
    } else {
        SpawnEnvironment::default()
    };
    for (name, value) in &spawn.environment {
        environment.add(name, value);
    }
    environment.set("FLUX_URI", env::var_os("FLUX_URI").unwrap_or_default().as_bytes());
    local::correct_hostname(&mut environment);
    // The protocol has no place for a warning, and the process works with the replacement.
    let _ = local::prepare_tmpdir(&mut environment, spawn.cwd.as_deref().map(Path::new));
    for (name, number) in spawn.channels.iter().zip(HelperStream::STANDARD.len()..) {
        environment.set(name, number.to_string());
    }
    environment
}

/// Clients take `ENOENT` and `EACCES` to be about the program, so a bad directory gets another number.
fn refusal(error: SpawnError) -> Error {
    match error {
        SpawnError::Directory(..) => Error::new(Errno::ENOTDIR, error),
        _ => Error::new(Errno(error.errno().cast_unsigned()), error),
    }
}
