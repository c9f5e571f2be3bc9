// SPDX-License-Identifier: MPL-2.0
//! One process. The helper's reports about it become responses to the client that follows it.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use bytes::Bytes;
use ferroflux_format::Rank;
use ferroflux_job::WaitStatus;
use ferroflux_service::{CallKey, Caller, Level};
use ferroflux_wire::proto::rexec::{
    HelperAction, HelperEvent, HelperOrder, HelperStream, Io, Listed, OUTPUT_WINDOW, RexecAttach, RexecProgress,
    RexecStart, RexecWait, Serial, Waited, Which,
};
use ferroflux_wire::{Errno, Error, Sender};

use super::request::ExecPlan;
use super::{Cx, Rexec};

/// How much of a background process's latest output is kept for `wait`.
const RETAINED_BYTES: usize = 8192;

/// Of one read from a background process, only the last lines are logged, so that it can't keep the broker busy.
const LOGGED_LINES: usize = 100;

pub(super) struct ManagedProcess {
    serial: Serial,
    rank: Rank,
    plan: ExecPlan,
    pid: Option<u32>,
    status: Option<WaitStatus>,
    watcher: Option<ProgressClient>,
    waiter: Option<Caller<RexecWait>>,
    retained: VecDeque<(HelperStream, Bytes)>,
    /// The output for which the helper has not had new credit.
    uncredited: usize,
}

/// The client that gets the process's [`RexecProgress`].
enum ProgressClient {
    /// The client that started it; in the background, only until it runs.
    Starter(Caller<RexecStart>),
    /// A client that attached, with the flags that choose streams.
    Attached(Caller<RexecAttach>, u32),
}

/// Does the same to either kind of caller.
macro_rules! with_caller {
    ($watcher:expr, |$caller:ident| $body:expr) => {
        match $watcher {
            ProgressClient::Starter($caller) => $body,
            ProgressClient::Attached($caller, _) => $body,
        }
    };
}

impl ManagedProcess {
    pub fn new(serial: Serial, rank: Rank, plan: ExecPlan, caller: Caller<RexecStart>, cx: &mut Cx) -> ManagedProcess {
        let watcher = Some(ProgressClient::Starter(caller));
        let process = ManagedProcess {
            serial,
            rank,
            plan,
            pid: None,
            status: None,
            watcher,
            waiter: None,
            retained: VecDeque::new(),
            uncredited: 0,
        };
        let rooms = process
            .plan
            .streams
            .iter()
            .filter_map(|stream| Some((stream.name.clone(), stream.room?)));
        process.grant(rooms.collect(), cx);
        process
    }

    pub fn serial(&self) -> Serial {
        self.serial
    }

    pub fn label(&self) -> Option<&String> {
        self.plan.command.label.as_ref()
    }

    /// Whether a request means this process. Until it runs, none can.
    pub fn is(&self, which: &Which) -> bool {
        self.pid.is_some_and(|pid| match &which.label {
            Some(label) => self.label() == Some(label),
            None => which.pid == i64::from(pid),
        })
    }

    /// Whether it has ended and closed all its output.
    pub fn is_over(&self) -> bool {
        self.status.is_some() && !self.plan.streams.iter().any(|stream| stream.is_open)
    }

    /// The id to signal, and whether it is that of a group.
    pub fn target(&self) -> Option<(u32, bool)> {
        Some((self.pid?, self.plan.own_group)).filter(|(_, group)| *group || self.status.is_none())
    }

    pub fn foreground_key(&self) -> Option<&CallKey> {
        match &self.watcher {
            Some(ProgressClient::Starter(caller)) if !self.plan.background => Some(caller.key()),
            _ => None,
        }
    }

    pub fn listed(&self) -> Option<Listed> {
        let (cmd, label) = (self.program().to_owned(), self.label().cloned().unwrap_or_default());
        Some(Listed {
            pid: self.pid?,
            cmd,
            label,
            state: if self.status.is_some() { "Z" } else { "R" }.to_owned(),
        })
    }

    pub fn attach(&mut self, caller: Caller<RexecAttach>, flags: u32, cx: &mut Cx) -> Result<(), Error> {
        if !self.plan.background || self.watcher.is_some() || self.waiter.is_some() {
            return Err(Error::new(Errno::EBUSY, "another client follows the process"));
        }
        self.watcher = Some(ProgressClient::Attached(caller, flags));
        let cmd = Box::new(self.plan.command.clone());
        let progress = RexecProgress::Attached {
            pid: self.pid.unwrap_or_default(),
            cmd,
        };
        self.tell(progress, cx);
        for stream in (HelperStream::STDOUT.0..self.plan.streams.len()).filter(|n| !self.plan.streams[*n].is_open) {
            self.forward(HelperStream(stream), &[], cx);
        }
        if let Some(status) = self.status {
            self.tell(RexecProgress::Finished { status }, cx);
        }
        Ok(())
    }

    pub fn wait(&mut self, caller: Caller<RexecWait>) -> Result<(), Error> {
        if self.plan.flags & RexecStart::WAITABLE == 0 {
            return Err(Error::invalid("the process was not started as waitable"));
        } else if self.waiter.is_some() || matches!(self.watcher, Some(ProgressClient::Attached(..))) {
            return Err(Error::new(Errno::EBUSY, "another client waits for the process"));
        }
        self.waiter = Some(caller);
        Ok(())
    }

    /// Drops the requests of a client that has gone.
    pub fn forget(&mut self, sender: &Sender) {
        self.watcher
            .take_if(|watcher| with_caller!(watcher, |caller| caller.sender() == sender));
        self.waiter.take_if(|caller| caller.sender() == sender);
    }

    /// The helper's actions for some input. RFC 42 lets input for an unknown stream be dropped.
    pub fn write(&mut self, mut io: Io) -> Result<Vec<HelperAction>, Error> {
        let mut streams = self
            .plan
            .streams
            .iter_mut()
            .enumerate()
            .filter(|(_, stream)| stream.name == io.stream);
        let Some((stream, Some(room))) = streams
            .next()
            .map(|(n, stream)| (HelperStream(n), stream.room.as_mut()))
        else {
            return Ok(Vec::new());
        };
        let bytes = io.take_bytes()?;
        let overrun = || {
            Error::new(
                Errno::ENOSPC,
                format_args!("more was written to {} than had credit", io.stream),
            )
        };
        *room = room.checked_sub(bytes.len()).ok_or_else(overrun)?;
        let write = (!bytes.is_empty()).then(|| HelperAction::Write(stream, bytes.into()));
        Ok(write
            .into_iter()
            .chain(io.eof.then_some(HelperAction::Close(stream)))
            .collect())
    }

    /// Takes a report of the helper. An error is the end of the process.
    pub fn on_report(&mut self, news: HelperEvent, cx: &mut Cx) -> Result<(), Error> {
        match news {
            HelperEvent::Started(pid) => {
                self.pid = Some(pid);
                self.tell(RexecProgress::Started { pid }, cx);
                self.watcher.take_if(|_| self.plan.background);
            }
            HelperEvent::Failed(errno, cause) => return Err(Error::new(Errno(errno), cause)),
            HelperEvent::Output(stream, bytes) => self.take_output(stream, bytes, cx)?,
            HelperEvent::Taken(stream, count) => {
                let stream = self.plan.streams.get_mut(stream.0).ok_or(Errno::EPROTO)?;
                stream.room = stream.room.map(|room| room.saturating_add(count));
                let credit = [(stream.name.clone(), count)].into();
                self.grant(credit, cx);
            }
            HelperEvent::Stopped => self.tell(RexecProgress::Stopped, cx),
            HelperEvent::Exited(status) => {
                self.status = Some(status);
                self.tell(RexecProgress::Finished { status }, cx);
                if self.plan.background {
                    self.log(Level::Info, format_args!("exit {}", status.exit_code()), cx);
                }
            }
        }
        Ok(())
    }

    /// Ends the requests for a process that is over, and returns whether nothing more can be asked of it.
    pub fn conclude(&mut self, cx: &mut Cx) -> bool {
        let collected = self.waiter.is_some() || matches!(self.watcher, Some(ProgressClient::Attached(..)));
        if let Some(watcher) = self.watcher.take() {
            with_caller!(&watcher, |caller| cx.end(caller));
        }
        if let Some((caller, status)) = self.waiter.take().zip(self.status) {
            let output = self
                .retained
                .iter()
                .map(|(stream, bytes)| self.io(*stream, bytes))
                .collect();
            cx.reply(&caller, Waited { status, output });
        }
        collected || self.plan.flags & RexecStart::WAITABLE == 0
    }

    pub fn fail(self, error: &Error, cx: &mut Cx) {
        if let Some(watcher) = &self.watcher {
            with_caller!(watcher, |caller| cx.reject(caller, error.clone()));
        }
        if let Some(caller) = &self.waiter {
            cx.reject(caller, error.clone());
        }
    }

    fn take_output(&mut self, stream: HelperStream, bytes: Bytes, cx: &mut Cx) -> Result<(), Error> {
        let plan = self.plan.streams.get_mut(stream.0).ok_or(Errno::EPROTO)?;
        plan.is_open = !bytes.is_empty();
        let (count, pieces) = (bytes.len(), plan.pieces(bytes));
        for piece in &pieces {
            self.forward(stream, piece, cx);
        }
        self.credit(count, cx);
        if self.plan.background {
            let level = if stream == HelperStream::STDERR {
                Level::Warning
            } else {
                Level::Info
            };
            let kept = pieces.concat();
            let text = String::from_utf8_lossy(&kept);
            let lines = text.lines().skip(text.lines().count().saturating_sub(LOGGED_LINES));
            for line in lines {
                self.log(level, line, cx);
            }
            self.retain(stream, &kept);
        }
        Ok(())
    }

    fn forward(&self, stream: HelperStream, bytes: &[u8], cx: &mut Cx) {
        let flags = match &self.watcher {
            Some(ProgressClient::Starter(_)) => self.plan.flags,
            Some(ProgressClient::Attached(_, flags)) => *flags,
            None => 0,
        };
        let flag = match stream {
            HelperStream::STDOUT => RexecStart::STDOUT,
            HelperStream::STDERR => RexecStart::STDERR,
            _ => RexecStart::CHANNELS,
        };
        if flags & flag != 0 {
            let progress = RexecProgress::Output {
                pid: self.pid.unwrap_or_default(),
                io: self.io(stream, bytes),
            };
            self.tell(progress, cx);
        }
    }

    /// Renews the helper's credit by the quarter window, once the watcher has read the earlier output.
    fn credit(&mut self, count: usize, cx: &mut Cx) {
        self.uncredited += count;
        if self.uncredited < OUTPUT_WINDOW / 4 {
            return;
        }
        let (serial, count) = (self.serial, mem::take(&mut self.uncredited));
        let renew = move |service: &mut Rexec, cx: &mut Cx| {
            if service.processes.get(&serial).is_some_and(|process| !process.is_over()) {
                service
                    .helper
                    .order(HelperOrder(serial, HelperAction::Credit(count)), cx);
            }
        };
        match &self.watcher {
            Some(watcher) => with_caller!(watcher, |caller| cx.when_drained(caller, renew)),
            None => _ = cx.soon(renew),
        }
    }

    fn retain(&mut self, stream: HelperStream, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        self.retained.push_back((
            stream,
            Bytes::copy_from_slice(&bytes[bytes.len().saturating_sub(RETAINED_BYTES)..]),
        ));
        let mut total: usize = self.retained.iter().map(|(_, bytes)| bytes.len()).sum();
        while let Some((_, oldest)) = self.retained.pop_front_if(|_| total > RETAINED_BYTES) {
            total -= oldest.len();
        }
    }

    fn grant(&self, channels: BTreeMap<String, usize>, cx: &mut Cx) {
        if self.plan.flags & RexecStart::CREDIT != 0 {
            self.tell(RexecProgress::AddCredit { channels }, cx);
        }
    }

    fn tell(&self, progress: RexecProgress, cx: &mut Cx) {
        if let Some(watcher) = &self.watcher {
            with_caller!(watcher, |caller| cx.reply(caller, progress));
        }
    }

    fn io(&self, stream: HelperStream, bytes: &[u8]) -> Io {
        Io::new(&self.plan.streams[stream.0].name, self.rank, bytes)
    }

    fn program(&self) -> &str {
        self.plan.command.cmdline.first().map_or("", String::as_str)
    }

    fn log(&self, level: Level, text: impl std::fmt::Display, cx: &mut Cx) {
        cx.log(
            level,
            format_args!("{}[{}]: {text}", self.program(), self.pid.unwrap_or_default()),
        );
    }
}
