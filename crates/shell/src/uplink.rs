// SPDX-License-Identifier: MPL-2.0
//! The source of a host's orders and the destination of its notices: one broker, or in a resumable instance one broker
//! after another. Both pass through the [`Ledger`].

use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{env, mem};

use ferroflux_client::Client;
use ferroflux_format::clock::{self, ClockOffset};
use ferroflux_wire::Error;
use ferroflux_wire::proto::shell::{Action, HostSettings, Notice, Notices, Order, Orders, TimeLimit};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::Ledger;
use crate::broker_link::{BrokerLink, Incoming};
use crate::host_files::{AttachRequest, HostFiles};
use crate::node::LocalNode;

/// How often a host without a broker checks that its files are still there.
const FILE_CHECK_PERIOD: Duration = Duration::from_secs(2);

pub struct Uplink {
    ledger: Ledger,
    /// Only a host that outlives its broker has them.
    files: Option<HostFiles>,
    registry: Registry,
    token: Token,
    broker: Option<BrokerLink>,
    /// The description of the broker that was connected to last, until it is taken.
    node: Option<LocalNode>,
    orders: Vec<Order>,
    /// Whether the ledger may have a deadline. This spares an ordinary job the search for one.
    may_have_deadline: bool,
    must_exit: bool,
    /// The connection to the present broker's stand-in, which exits when this is closed.
    stand_in: Option<UnixStream>,
}

impl Uplink {
    /// Connects to the broker in `FLUX_URI`; events of the uplink will have `token`. If the host of an earlier broker
    /// still runs, this process is only its stand-in, and returns `None` when that host has exited.
    pub fn open(settings: HostSettings, registry: &Registry, token: Token) -> Result<Option<Uplink>, Error> {
        let request = AttachRequest {
            uri: env::var("FLUX_URI").unwrap_or_default(),
            settings,
        };
        let (files, ledger) = if request.settings.is_resumable {
            let Some((files, ledger)) = HostFiles::claim(&request)? else {
                return Ok(None);
            };
            (Some(files), ledger)
        } else {
            (None, Ledger::new(request.settings.rank, None))
        };
        let mut uplink = Uplink {
            ledger,
            files,
            registry: registry.try_clone()?,
            token,
            broker: None,
            node: None,
            orders: Vec::new(),
            may_have_deadline: false,
            must_exit: false,
            stand_in: None,
        };
        if let Err(error) = uplink.listen().and_then(|()| uplink.attach(request)) {
            uplink.save_if_idle();
            return Err(error);
        }
        Ok(Some(uplink))
    }

    fn listen(&self) -> Result<(), Error> {
        if let Some(files) = &self.files {
            self.registry.register(
                &mut SourceFd(&files.as_fd().as_raw_fd()),
                self.token,
                Interest::READABLE,
            )?;
        }
        Ok(())
    }

    fn attach(&mut self, AttachRequest { uri, settings }: AttachRequest) -> Result<(), Error> {
        let mut client = Client::connect_to(&uri.parse().map_err(Error::invalid)?)?;
        let node = LocalNode::describe(settings, uri, &mut client)?;
        self.broker = Some(BrokerLink::open(
            client,
            &self.ledger.follow(),
            &self.registry,
            self.token,
        )?);
        self.node = Some(node);
        Ok(())
    }

    fn detach(&mut self) {
        self.stand_in = None;
        let Some(broker) = self.broker.take() else { return };
        broker.close(&self.registry);
        self.orders.extend(self.ledger.detach(clock::steady_now()));
        self.may_have_deadline = true;
        self.must_exit |= self.files.is_none();
    }

    /// The description of the broker, if that is another one than at the last call.
    pub fn take_node(&mut self) -> Option<LocalNode> {
        self.node.take()
    }

    /// How long the host may sleep before it calls [`Uplink::receive`].
    pub fn timeout(&self) -> Option<Duration> {
        if !self.orders.is_empty() || self.has_buffered() {
            return Some(Duration::ZERO);
        }
        let deadline = if self.may_have_deadline {
            self.ledger.deadline()
        } else {
            None
        };
        let until_deadline = deadline.map(|time| time.since(clock::steady_now()));
        until_deadline
            .into_iter()
            .chain(self.broker.is_none().then_some(FILE_CHECK_PERIOD))
            .min()
    }

    fn has_buffered(&self) -> bool {
        self.broker.as_ref().is_some_and(BrokerLink::has_buffered)
    }

    /// The orders for the steps. `has_event` tells whether the poll has reported the uplink's token.
    pub fn receive(&mut self, has_event: bool) -> Vec<Order> {
        if (has_event || self.has_buffered()) && self.read_orders().is_err() {
            self.detach();
        }
        if has_event {
            self.accept_brokers();
        }
        if self.may_have_deadline {
            self.orders.extend(self.ledger.expire(clock::steady_now()));
            self.may_have_deadline = self.ledger.deadline().is_some();
        }
        self.must_exit |= self.broker.is_none() && self.files.as_ref().is_none_or(HostFiles::are_removed);
        mem::take(&mut self.orders)
    }

    fn read_orders(&mut self) -> Result<(), Error> {
        while let Some(broker) = &mut self.broker {
            match broker.receive()? {
                Incoming::Orders(Orders(orders)) => {
                    for order in orders {
                        self.admit(order);
                    }
                }
                Incoming::NothingYet => break,
                Incoming::End => {
                    self.must_exit = true;
                    break;
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, mut order: Order) {
        self.may_have_deadline |= matches!(order.action, Action::RunUntil(_));
        // The host keeps these times by itself, whatever happens to the wall clock meanwhile.
        if let Action::RunUntil(time) | Action::Limit(Some(TimeLimit { expiration: time, .. })) = &mut order.action {
            *time = ClockOffset::measure().to_steady(*time);
        }
        self.orders.extend(self.ledger.admit(order));
    }

    /// Attaches to each broker whose stand-in has called.
    fn accept_brokers(&mut self) {
        while !self.must_exit
            && let Some((mut stand_in, request)) = self.files.as_ref().and_then(HostFiles::accept)
        {
            self.detach();
            if stand_in.write_all(b"\n").is_ok() && self.attach(request).is_ok() {
                self.stand_in = Some(stand_in);
            }
        }
    }

    /// Sends the steps' notices, and any earlier ones for which the socket had no room.
    pub fn send(&mut self, notices: impl IntoIterator<Item = Notice>) {
        for Notice { step, news } in notices {
            self.ledger.tell(step, news);
        }
        let notices = Notices(self.ledger.take_notices());
        if let Some(broker) = &mut self.broker
            && broker.send(notices, &self.registry).is_err()
        {
            self.detach();
        }
    }

    /// Whether the host is to kill all its tasks and exit.
    pub fn must_exit(&self) -> bool {
        self.must_exit
    }

    /// For a host that has no step. If it has no broker either, this saves the ledger for the next host, and returns
    /// true: the host must then exit.
    pub fn save_if_idle(&mut self) -> bool {
        let is_idle = self.broker.is_none()
            && !self
                .orders
                .iter()
                .any(|order| matches!(order.action, Action::Launch(_)));
        is_idle
            && self
                .files
                .as_ref()
                .is_some_and(|files| files.save(&self.ledger).is_ok())
    }

    /// Removes the host's files, once all its tasks have ended.
    pub fn close(self) {
        if let Some(files) = self.files {
            files.remove();
        }
    }
}
