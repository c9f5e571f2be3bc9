// SPDX-License-Identifier: MPL-2.0
//! One connection to a broker, as messages in and out.
//!
//! Sending never deadlocks: while the socket is full, the client goes on reading into its inbox.

use std::collections::VecDeque;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::{Duration, Instant};

use ferroflux_wire::codec::{self, Decoder};
use ferroflux_wire::{Errno, Error, Matchtag, Message};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno as Os;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::Uri;
use crate::probe::Probe;

const READ_BYTES: usize = 256 << 10;

/// A connection to a broker. When it is lost, every method fails with `ECONNRESET`.
pub struct Client {
    pub(crate) socket: UnixStream,
    carrier: Option<Child>,
    decoder: Decoder,
    scratch: Vec<u8>,
    unsent: Vec<u8>,
    probe: Probe,
    pub(crate) inbox: VecDeque<Message>,
    pub(crate) last_tag: Matchtag,
}

impl Client {
    /// Connects to the instance in `FLUX_URI`, or else to the system instance.
    pub fn connect() -> Result<Client, Error> {
        match Uri::from_env()? {
            Some(uri) => Client::connect_to(&uri),
            None => Client::connect_to(&Uri::system()).map_err(|error| match error.errno {
                Errno::ENOENT => Error::not_found("no instance: FLUX_URI is not set; run this under `flux start`"),
                _ => error,
            }),
        }
    }

    /// Connects to the broker at `uri`.
    pub fn connect_to(uri: &Uri) -> Result<Client, Error> {
        let connect = || {
            let (socket, carrier) = uri.open()?;
            let mut client = Client::over(socket, carrier);
            client.probe = Probe::from_env()?;
            let mut verdict = [0];
            client.socket.read_exact(&mut verdict).map_err(|_| lost())?;
            match Errno(verdict[0].into()) {
                Errno(0) => Ok(client),
                Errno::EPERM => Err(Error::denied("the instance belongs to another user, and allows no guests")),
                Errno::EDQUOT => Err(Error::new(Errno::EDQUOT, "you have as many connections to it as a guest may")),
                errno => Err(errno.into()),
            }
        };
        connect().map_err(|error: Error| error.context(format_args!("cannot connect to {uri}")))
    }

    /// A client on a socket that needs no greeting.
    pub(crate) fn over(socket: UnixStream, carrier: Option<Child>) -> Client {
        let (decoder, unsent, probe, inbox) = Default::default();
        let (scratch, last_tag) = (Vec::with_capacity(READ_BYTES), Matchtag::NONE);
        Client { socket, carrier, decoder, scratch, unsent, probe, inbox, last_tag }
    }

    /// Sends a message, after any that were queued.
    pub fn send_message(&mut self, message: &Message) -> Result<(), Error> {
        self.queue_message(message)?;
        self.flush()
    }

    /// Holds a message back, so that many go out in one write. Sending, receiving and [`Client::flush`] release it.
    pub fn queue_message(&mut self, message: &Message) -> Result<(), Error> {
        codec::encode(&self.probe.outgoing(message), &mut self.unsent)
            .map_err(|error| Error::new(Errno::EMSGSIZE, error))
    }

    /// Sends the messages that were queued.
    pub fn flush(&mut self) -> Result<(), Error> {
        let mut sent = 0;
        let result = loop {
            if sent == self.unsent.len() {
                break Ok(());
            }
            match net::send(&self.socket, &self.unsent[sent..], SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => sent += count,
                Err(Os::AGAIN | Os::INTR) => {
                    self.poll(PollFlags::IN | PollFlags::OUT, None);
                    if let Err(error) = self.read(RecvFlags::DONTWAIT) {
                        break Err(error);
                    }
                }
                Err(_) => break Err(lost()),
            }
        };
        self.unsent.clear();
        result
    }

    /// Waits for the next message of any kind.
    pub fn recv(&mut self) -> Result<Message, Error> {
        self.recv_matching(|_| true)
    }

    /// The next message, if one has arrived. Call it until it gives `None` before polling the descriptor.
    pub fn try_recv(&mut self) -> Result<Option<Message>, Error> {
        self.recv_within(Some(Duration::ZERO), |_| true)
    }

    /// Waits for the first message that `wanted` accepts. The others stay, in order.
    pub fn recv_matching(&mut self, wanted: impl Fn(&Message) -> bool) -> Result<Message, Error> {
        self.recv_within(None, wanted)?.ok_or_else(lost)
    }

    /// Like [`Client::recv_matching`], but gives `None` once `timeout` has passed.
    pub fn recv_within(
        &mut self,
        timeout: Option<Duration>,
        wanted: impl Fn(&Message) -> bool,
    ) -> Result<Option<Message>, Error> {
        self.flush()?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let (mut seen, mut expired) = (0, false);
        loop {
            if let Some(offset) = self.inbox.range(seen..).position(&wanted) {
                return Ok(self.inbox.remove(seen + offset));
            }
            if expired {
                return Ok(None);
            }
            seen = self.inbox.len();
            let Some(deadline) = deadline else {
                self.read(RecvFlags::empty())?;
                continue;
            };
            let left = deadline.saturating_duration_since(Instant::now());
            expired = left.is_zero();
            if !expired {
                self.poll(PollFlags::IN, Some(left));
            }
            self.read(RecvFlags::DONTWAIT)?;
        }
    }

    /// Whether a message has been read from the descriptor and not yet received.
    pub fn has_buffered(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Waits for the socket. It may return early; what follows finds out.
    fn poll(&self, events: PollFlags, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = poll(&mut [PollFd::new(&self.socket, events)], timeout.as_ref());
    }

    fn read(&mut self, flags: RecvFlags) -> Result<(), Error> {
        self.scratch.clear();
        match net::recv(&self.socket, spare_capacity(&mut self.scratch), flags) {
            Err(Os::AGAIN | Os::INTR) => Ok(()),
            Ok((0, _)) | Err(_) => Err(lost()),
            Ok(_) => self
                .decoder
                .feed(&self.scratch, |message| self.inbox.push_back(self.probe.incoming(message)))
                .map_err(Error::protocol),
        }
    }
}

fn lost() -> Error {
    Error::new(Errno::ECONNRESET, "the connection to the instance was lost")
}

impl AsFd for Client {
    /// The descriptor to poll for input; see [`Client::try_recv`].
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.flush();
        if let Some(mut carrier) = self.carrier.take() {
            // The relay ends when its input does, after it has passed on what was sent.
            let _ = self.socket.shutdown(std::net::Shutdown::Both);
            let _ = carrier.wait();
        }
    }
}
