// SPDX-License-Identifier: MPL-2.0
//! One connection to a broker, as messages in and out.
//!
//! Sending never deadlocks: while the socket is full, the client goes on reading into its inbox.

use std::collections::VecDeque;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;
use std::time::{Duration, Instant};

use ferroflux_wire::codec::{self, Decoder};
use ferroflux_wire::{Errno, Error, Matchtag, Message};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno as Os;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::Uri;
use crate::debug::DebugSettings;
use crate::parent_check::ParentCheck;
use crate::reconnect::Reconnect;

const READ_BYTES: usize = 256 << 10;
/// A machine that belongs to a system instance has one of these.
const SYSTEM_DIRECTORIES: [&str; 2] = ["/etc/flux/system", "/run/flux"];

/// A connection to a broker. When it is lost, every method fails with `ECONNRESET`, but see
/// [`Client::outlast_restarts`].
pub struct Client {
    pub(crate) socket: UnixStream,
    /// The process at the other end of `socket`, if the broker is on another host.
    ssh: Option<Child>,
    decoder: Decoder,
    scratch: Vec<u8>,
    unsent: Vec<u8>,
    debug: DebugSettings,
    pub(crate) inbox: VecDeque<Message>,
    pub(crate) last_tag: Matchtag,
    /// The next byte is a broker's greeting.
    awaits_greeting: bool,
    pub(crate) uri: Option<Uri>,
    pub(crate) reconnect: Option<Box<Reconnect>>,
    pub(crate) parent_check: ParentCheck,
}

impl Client {
    /// Connects to the instance in `FLUX_URI`, or else to the system instance.
    pub fn connect() -> Result<Client, Error> {
        let named = Uri::from_env()?;
        let uri = named.clone().unwrap_or_else(Uri::system);
        Client::connect_to(&uri).map_err(|error| {
            // A broker that was killed leaves its socket behind.
            let is_down = [Errno::ENOENT, Errno(Os::CONNREFUSED.raw_os_error() as _)].contains(&error.errno);
            if !is_down || uri != Uri::system() {
                error
            } else if named.is_some() || SYSTEM_DIRECTORIES.iter().any(|path| Path::new(path).exists()) {
                system_broker_is_down(error.errno)
            } else {
                Error::not_found("no instance: FLUX_URI is not set; run this under `flux start`")
            }
        })
    }

    /// Connects to the broker at `uri`.
    pub fn connect_to(uri: &Uri) -> Result<Client, Error> {
        let connect = || {
            let (socket, ssh) = uri.open()?;
            let mut client = Client::over(socket, ssh);
            client.debug = DebugSettings::from_env()?;
            client.uri = Some(uri.clone());
            client.parent_check = ParentCheck::begin();
            let mut greeting = [0];
            client.socket.read_exact(&mut greeting).map_err(|_| lost())?;
            match Errno(greeting[0].into()) {
                Errno(0) => Ok(client),
                Errno::EPERM => Err(Error::denied(
                    "the instance belongs to another user, and allows no guests",
                )),
                Errno::EDQUOT => Err(Error::new(
                    Errno::EDQUOT,
                    "you have as many connections to it as a guest may",
                )),
                errno => Err(errno.into()),
            }
        };
        connect().map_err(|error: Error| error.context(format_args!("cannot connect to {uri}")))
    }

    /// A client on a socket that needs no greeting.
    pub(crate) fn over(socket: UnixStream, ssh: Option<Child>) -> Client {
        Client {
            socket,
            ssh,
            decoder: Decoder::default(),
            scratch: Vec::with_capacity(READ_BYTES),
            unsent: Vec::new(),
            debug: DebugSettings::default(),
            inbox: VecDeque::new(),
            last_tag: Matchtag::NONE,
            awaits_greeting: false,
            uri: None,
            reconnect: None,
            parent_check: ParentCheck::Done,
        }
    }

    /// Goes on over a new socket, without waiting for its greeting.
    pub(crate) fn replace_socket(&mut self, socket: UnixStream, ssh: Option<Child>) {
        self.socket = socket;
        self.ssh = ssh;
        self.decoder = Decoder::default();
        self.awaits_greeting = true;
    }

    /// Closes the connection, and drops the messages that were not sent.
    pub(crate) fn hang_up(&mut self) {
        self.unsent.clear();
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        if let Some(mut ssh) = self.ssh.take() {
            let _ = ssh.kill().and_then(|()| ssh.wait());
        }
    }

    /// Sends a message, after any that were queued.
    pub fn send_message(&mut self, message: &Message) -> Result<(), Error> {
        self.queue_message(message)?;
        self.flush()
    }

    /// Holds a message back, so that many go out in one write. Sending, receiving and [`Client::flush`] release it.
    pub fn queue_message(&mut self, message: &Message) -> Result<(), Error> {
        if !self.is_away() {
            self.encode(message)?;
        }
        if let Some(reconnect) = &mut self.reconnect {
            reconnect.track(message);
            self.fail_if_away(message.tag());
        }
        Ok(())
    }

    pub(crate) fn encode(&mut self, message: &Message) -> Result<(), Error> {
        codec::encode(&self.debug.outgoing(message), &mut self.unsent)
            .map_err(|error| Error::new(Errno::EMSGSIZE, error))
    }

    /// Sends the messages that were queued.
    pub fn flush(&mut self) -> Result<(), Error> {
        while !self.unsent.is_empty() {
            let result = self.write();
            // Read the broker's last messages: they tell whether it can come back, and which requests are still open.
            while result.is_err() && self.reconnect.is_some() && self.read(RecvFlags::DONTWAIT) == Ok(true) {}
            self.route_arrivals(result)?;
        }
        Ok(())
    }

    fn write(&mut self) -> Result<(), Error> {
        let mut sent = 0;
        let result = loop {
            if sent == self.unsent.len() {
                break Ok(());
            }
            match net::send(
                &self.socket,
                &self.unsent[sent..],
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(count) => sent += count,
                Err(Os::AGAIN | Os::INTR) => {
                    // The system may refuse, which costs only speed.
                    let _ = net::sockopt::set_socket_send_buffer_size(&self.socket, codec::SOCKET_BYTES);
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
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            expired = left.is_some_and(|left| left.is_zero());
            if self.is_away() {
                self.try_reconnect(left)?;
            } else {
                let wait = self.check_parent(left)?;
                self.read_within(wait)?;
                // A read that filled the buffer may have left part of a message in the socket. An edge-triggered poll
                // would never report that part, so read on even if the time is up.
                expired &= self.inbox.len() > seen || self.scratch.len() < self.scratch.capacity();
            }
            self.flush()?;
        }
    }

    /// Reads once.
    pub(crate) fn read_within(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        if timeout.is_some_and(|timeout| !timeout.is_zero()) {
            self.poll(PollFlags::IN, timeout);
        }
        let result = self.read(if timeout.is_some() {
            RecvFlags::DONTWAIT
        } else {
            RecvFlags::empty()
        });
        self.route_arrivals(result.map(drop))
    }

    /// Whether a message has been read from the descriptor and not yet received.
    pub fn has_buffered(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Waits for the socket. It may return early, so the caller must check again.
    fn poll(&self, events: PollFlags, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let _ = poll(&mut [PollFd::new(&self.socket, events)], timeout.as_ref());
    }

    /// Reads and decodes what the socket has. Returns false if it had nothing.
    fn read(&mut self, flags: RecvFlags) -> Result<bool, Error> {
        self.scratch.clear();
        match net::recv(&self.socket, spare_capacity(&mut self.scratch), flags) {
            Err(Os::AGAIN | Os::INTR) => return Ok(false),
            Ok((0, _)) | Err(_) => return Err(lost()),
            Ok(_) => {}
        }
        let (greeting, bytes) = self.scratch.split_at(std::mem::take(&mut self.awaits_greeting).into());
        if greeting.iter().any(|&errno| errno != 0) {
            return Err(lost());
        }
        let take = |message| {
            let Some(message) = self.parent_check.intercept(self.debug.incoming(message)) else {
                return;
            };
            match &mut self.reconnect {
                Some(reconnect) => reconnect.arrivals.push(message),
                None => self.inbox.push_back(message),
            }
        };
        self.decoder.feed(bytes, take).map(|()| true).map_err(Error::protocol)
    }
}

fn system_broker_is_down(errno: Errno) -> Error {
    let system = Uri::system();
    let socket = system.path().display();
    let text = format_args!(
        "no instance: the broker of the system instance is not running on this node ({socket}). \
         `systemctl status flux` says why, and `systemctl start flux` starts it. \
         Meanwhile `flux proxy ssh://HOST{socket}` reaches it through another node, \
         and `flux start` starts an instance of your own"
    );
    Error::new(errno, text)
}

pub(crate) fn lost() -> Error {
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
        let _ = self.write();
        if let Some(mut ssh) = self.ssh.take() {
            // The relay ends when its input does, after it has passed on what was sent.
            let _ = self.socket.shutdown(std::net::Shutdown::Both);
            let _ = ssh.wait();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use ferroflux_wire::{Kind, Payload, Raw};

    use super::*;

    #[test]
    fn a_message_that_has_arrived_is_given_though_it_takes_several_reads() {
        let (socket, mut broker) = UnixStream::pair().unwrap();
        let mut client = Client::over(socket, None);
        client.scratch = Vec::with_capacity(100);
        let message = Message::new(
            Kind::Event { sequence: 1 },
            "a.b",
            Payload::of(Raw(vec![7; 1000].into())),
        );
        let mut stream = Vec::new();
        codec::encode(&message, &mut stream).unwrap();
        broker.write_all(&[&stream[..], &stream[..300]].concat()).unwrap();
        assert_eq!(client.try_recv().unwrap().as_ref(), Some(&message));
        assert_eq!(client.try_recv().unwrap(), None);
        broker.write_all(&stream[300..]).unwrap();
        assert_eq!(client.try_recv().unwrap(), Some(message));
    }
}
