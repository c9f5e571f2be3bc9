// SPDX-License-Identifier: MPL-2.0
//! A host's tie to its broker, and in a resumable instance to one broker after another.

use std::env;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ferroflux_client::{Client, Pending};
use ferroflux_format::Rank;
use ferroflux_format::clock::{self, ClockOffset};
use ferroflux_wire::proto::resource::{Drain, DrainMode};
use ferroflux_wire::proto::shell::{Action, FollowOrders, HostSettings, Notice, Notices, Order, Orders};
use ferroflux_wire::{Error, Flags, Matchtag, Message, Target};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::Ledger;
use crate::home::{Call, Home};
use crate::node::Node;

/// How often a host without a broker looks whether it can still be found.
const LOOK_AROUND: Duration = Duration::from_secs(2);

/// Where a host's orders come from, and its notices go.
pub struct Uplink {
    ledger: Ledger,
    home: Option<Home>,
    registry: Registry,
    token: Token,
    broker: Option<Broker>,
    /// The broker that was connected to last, until it is taken.
    node: Option<Node>,
    orders: Vec<Order>,
    /// Whether a job's time limit may be up to the host.
    has_duties: bool,
    is_dismissed: bool,
    /// Closed when the host no longer serves the broker that started it.
    stand_in: Option<UnixStream>,
}

struct Broker {
    client: Client,
    orders: Pending<FollowOrders>,
}

impl Uplink {
    /// Connects to the broker in `FLUX_URI`; events of the uplink will have `token`. If a host of an earlier broker
    /// still runs, this has that one connect, waits until it is through, and gives `None`.
    pub fn open(settings: HostSettings, registry: &Registry, token: Token) -> Result<Option<Uplink>, Error> {
        let call = Call { uri: env::var("FLUX_URI").unwrap_or_default(), settings };
        let (home, ledger) = match call.settings.is_resumable.then(|| Home::claim(&call)).transpose()? {
            None => (None, Ledger::new(call.settings.rank, None)),
            Some(Some((home, ledger))) => (Some(home), ledger),
            Some(None) => return Ok(None),
        };
        let (broker, node, orders, has_duties, is_dismissed, stand_in) = Default::default();
        let registry = registry.try_clone()?;
        let mut uplink =
            Uplink { ledger, home, registry, token, broker, node, orders, has_duties, is_dismissed, stand_in };
        let listening = uplink.home.iter().try_for_each(|home| uplink.watch(home.as_fd()));
        match listening.and_then(|()| uplink.attach(call)) {
            Ok(()) => Ok(Some(uplink)),
            Err(error) => {
                uplink.retire();
                Err(error)
            }
        }
    }

    fn watch(&self, descriptor: BorrowedFd) -> Result<(), Error> {
        Ok(self.registry.register(&mut SourceFd(&descriptor.as_raw_fd()), self.token, Interest::READABLE)?)
    }

    fn attach(&mut self, Call { uri, settings }: Call) -> Result<(), Error> {
        let mut client = Client::connect_to(&uri.parse().map_err(Error::invalid)?)?;
        let node = Node::describe(settings, uri, &mut client)?;
        let orders = client.send(&self.ledger.follow())?;
        self.watch(client.as_fd())?;
        (self.broker, self.node) = (Some(Broker { client, orders }), Some(node));
        Ok(())
    }

    fn detach(&mut self) {
        self.stand_in = None;
        let Some(broker) = self.broker.take() else { return };
        // A task that is being spawned shares the descriptor for a moment, so closing it may not be enough.
        let _ = self.registry.deregister(&mut SourceFd(&broker.client.as_fd().as_raw_fd()));
        self.orders.extend(self.ledger.detach(clock::steady_now()));
        (self.has_duties, self.is_dismissed) = (true, self.is_dismissed || self.home.is_none());
    }

    /// What is known of the broker, if that is another one than at the last call.
    pub fn take_node(&mut self) -> Option<Node> {
        self.node.take()
    }

    /// How long the host may sleep before it calls [`Uplink::receive`].
    pub fn patience(&self) -> Option<Duration> {
        // Sending may have read messages, and then no event tells of them.
        if !self.orders.is_empty() || self.broker.as_ref().is_some_and(|broker| broker.client.has_buffered()) {
            return Some(Duration::ZERO);
        }
        let duty =
            self.has_duties.then(|| self.ledger.deadline()).flatten().map(|time| time.since(clock::steady_now()));
        duty.into_iter().chain(self.broker.is_none().then_some(LOOK_AROUND)).min()
    }

    /// The orders for the steps. `has_event` tells whether the uplink's token has come up.
    pub fn receive(&mut self, has_event: bool) -> Vec<Order> {
        if has_event || self.broker.as_ref().is_some_and(|broker| broker.client.has_buffered()) {
            if self.read_orders().is_err() {
                self.detach();
            }
            if has_event {
                self.take_calls();
            }
        }
        if self.has_duties {
            self.orders.extend(self.ledger.expire(clock::steady_now()));
            self.has_duties = self.ledger.deadline().is_some();
        }
        self.is_dismissed |= self.broker.is_none() && self.home.as_ref().is_none_or(Home::is_lost);
        std::mem::take(&mut self.orders)
    }

    fn read_orders(&mut self) -> Result<(), Error> {
        let Some(Broker { client, orders: stream }) = &mut self.broker else { return Ok(()) };
        while let Some(message) = client.try_recv()? {
            let Some(Orders(orders)) = stream.decode(message)? else {
                self.is_dismissed = true;
                break;
            };
            match self.home {
                None => self.orders.extend(orders),
                Some(_) => {
                    for mut order in orders {
                        // The host may have to keep this limit itself, whatever happens to the wall clock meanwhile.
                        if let Action::Limit(Some(limit)) = &mut order.action {
                            limit.expiration = ClockOffset::measure().to_steady(limit.expiration);
                        }
                        self.orders.extend(self.ledger.admit(order));
                    }
                }
            }
        }
        Ok(())
    }

    fn take_calls(&mut self) {
        while let Some((mut stand_in, call)) = self.home.as_ref().filter(|_| !self.is_dismissed).and_then(Home::accept)
        {
            self.detach();
            // A host that can't serve this version of the broker makes room for one that can.
            let Some(call) = call else { return self.is_dismissed = true };
            if stand_in.write_all(b"\n").is_ok() && self.attach(call).is_ok() {
                self.stand_in = Some(stand_in);
            }
        }
    }

    /// Passes on what the steps have to say.
    pub fn send(&mut self, notices: impl IntoIterator<Item = Notice>) {
        notices.into_iter().for_each(|Notice { step, news }| self.ledger.tell(step, news));
        let notices = self.ledger.take_notices();
        if let Some(broker) = self.broker.as_mut().filter(|_| !notices.is_empty())
            && broker.client.send(&Notices(notices)).is_err()
        {
            self.detach();
        }
    }

    /// Asks for this node to be drained. Without a broker it does nothing: the next job will find the same fault.
    pub fn drain_node(&mut self, rank: Rank, reason: String) {
        let drain = Drain { targets: rank.to_string(), reason: Some(reason), mode: Some(DrainMode::Update) };
        let request = Message { flags: Flags::NO_RESPONSE, ..Message::request(drain, Target::Any, Matchtag::NONE) };
        if self.broker.as_mut().is_some_and(|broker| broker.client.send_message(&request).is_err()) {
            self.detach();
        }
    }

    /// Whether the host is to end all that it runs, and exit.
    pub fn is_dismissed(&self) -> bool {
        self.is_dismissed
    }

    /// For a host that has no step: if it has no broker either, leaves the ledger to the next host, and tells it to exit.
    pub fn retire(&mut self) -> bool {
        let is_idle =
            self.broker.is_none() && !self.orders.iter().any(|order| matches!(order.action, Action::Launch(_)));
        is_idle && self.home.as_ref().is_some_and(|home| home.bequeath(&self.ledger).is_ok())
    }

    /// Removes the host's files, once all that it ran has ended.
    pub fn close(mut self) {
        self.home.take().into_iter().for_each(Home::remove);
    }
}
