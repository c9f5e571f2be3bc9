// SPDX-License-Identifier: MPL-2.0
//! The link to the parent: joining, following its stage, and losing it.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_client::AWAITED_PARENT;
use ferroflux_format::{Idset, Rank};
use ferroflux_wire::codec::CodecError;
use ferroflux_wire::proto::broker::Stage;
use ferroflux_wire::proto::overlay::{Greeting, Hello, PROTOCOL, Signal};
use ferroflux_wire::{Error, Kind, Matchtag, Message, Rpc, Target};
use ferroflux_zmq::{EventKind, HandshakeFailure};

use super::{Overlay, OverlayLink};
use crate::broker::{Broker, BrokerExit, Cx};
use crate::{Config, Level};

/// A parent that dies can cut one handshake short. One that cuts this many has another key.
const MAX_CUT_HANDSHAKES: u32 = 3;

pub struct Parent {
    pub rank: Rank,
    pub link: Option<OverlayLink>,
    stage: Stage,
    is_connected: bool,
    cut_handshakes: u32,
}

impl Parent {
    pub fn new(rank: Rank) -> Parent {
        Parent {
            rank,
            link: None,
            stage: Stage::Join,
            is_connected: false,
            cut_handshakes: 0,
        }
    }
}

impl Overlay {
    /// The last stage that the parent has announced; `None` on rank 0.
    pub fn parent_stage(&self) -> Option<Stage> {
        self.parent.as_ref().map(|parent| parent.stage)
    }

    pub fn is_joined(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.link.is_some())
    }

    pub fn parent_is_running(&self) -> bool {
        self.is_joined() && self.parent_stage() < Some(Stage::Shutdown)
    }
}

impl Broker {
    pub(super) fn say_hello(&mut self) {
        if self.overlay.parent.is_some() {
            let (hostname, version) = (self.place.hostname.clone(), env!("CARGO_PKG_VERSION").into());
            let hello = Hello {
                rank: self.rank,
                size: self.place.tree.size(),
                hostname,
                protocol: PROTOCOL,
                version,
            };
            self.overlay
                .transmit(None, &Message::request(hello, Target::Any, Matchtag::NONE));
        }
    }

    pub(in crate::broker) fn say_goodbye(&mut self, cx: &mut Cx) {
        self.signal_parent(Signal::Goodbye, cx);
        if let Some(sockets) = self.overlay.sockets.as_ref().filter(|_| self.overlay.is_joined()) {
            sockets.linger();
        } else if self.may_come_back() {
            // libzmq aborts if a socket is closed with a message half sent, and its peer goes at that moment. That is
            // likely when a tree of brokers restarts, so the sockets are left to close with the process or its exec.
            std::mem::forget(self.overlay.sockets.take());
        }
    }

    pub(super) fn signal_parent(&mut self, signal: Signal, cx: &mut Cx) {
        if let Some(parent) = self.place.tree.parent(self.rank) {
            self.send_to_peer(parent, signal.into(), cx);
        }
    }

    pub(super) fn on_parent_message(&mut self, message: Result<Message, CodecError>, cx: &mut Cx) {
        let Some(parent) = &mut self.overlay.parent else { return };
        let message = match message {
            Ok(message) => message,
            Err(error) => return self.lose_parent(error, cx),
        };
        if let Some(link) = &mut parent.link {
            link.last_heard = cx.now();
        }
        let rank = parent.rank;
        match (Signal::of(&message), message.kind) {
            (Some(Signal::Stage(stage)), _) => self.follow_stage(stage, cx),
            (Some(Signal::Disconnect), _) if self.life.keeps_jobs => self.lose_parent("it has been stopped", cx),
            (Some(Signal::Disconnect), _) => self.lose_parent("it has dropped this broker", cx),
            (Some(Signal::Replaced), _) => self.leave_parent("another broker has joined as this host", false, cx),
            (Some(Signal::Challenge), _) => self.overlay.transmit(None, &Signal::Confirm.into()),
            (_, Kind::Control { .. }) => {}
            (_, Kind::Response { .. }) if self.life.stage == Stage::Join && message.topic == Hello::TOPIC => {
                if let Err(error) = message.into_result().and_then(|greeting| self.join(greeting, cx)) {
                    self.fail(
                        error.context(format_args!("cannot join {}", self.describe_parent())),
                        cx,
                    );
                }
            }
            _ => self.admit_from_peer(rank, message, cx),
        }
    }

    fn join(
        &mut self,
        Greeting {
            stage,
            hosts,
            config,
            attributes,
        }: Greeting,
        cx: &mut Cx,
    ) -> Result<(), Error> {
        if let Some(parent) = &mut self.overlay.parent {
            parent.link = Some(OverlayLink::new(cx.now()));
        }
        self.adopt_config(Config::from_json(config)?, cx)?;
        for (name, value) in &attributes {
            self.attributes.set(name, value);
        }
        self.attributes.set("hostlist", &hosts);
        self.attributes.set(AWAITED_PARENT, "");
        self.place.hosts = Arc::new(hosts);
        self.signal_parent(Signal::Health(self.overlay.health.0), cx);
        self.follow_stage(stage, cx);
        self.enter(Stage::Init, cx);
        Ok(())
    }

    fn follow_stage(&mut self, stage: Stage, cx: &mut Cx) {
        if let Some(parent) = &mut self.overlay.parent {
            parent.stage = stage;
        }
        if stage >= Stage::Shutdown {
            self.end(0, cx)
        } else {
            self.check_progress(cx)
        }
    }

    pub(super) fn on_parent_event(&mut self, event: EventKind, cx: &mut Cx) {
        let Some(parent) = &mut self.overlay.parent else { return };
        match event {
            EventKind::Connected => {
                parent.is_connected = true;
                parent.cut_handshakes = 0;
            }
            EventKind::Disconnected if !std::mem::take(&mut parent.is_connected) => {}
            // The hello was lost with the connection, so the next connection needs a new one.
            EventKind::Disconnected if self.life.stage == Stage::Join && !self.place.is_launched() => self.say_hello(),
            EventKind::Disconnected => self.lose_parent("the connection has closed", cx),
            EventKind::HandshakeFailed(_) if self.life.stage != Stage::Join => {}
            EventKind::HandshakeFailed(HandshakeFailure::Closed) if parent.cut_handshakes + 1 < MAX_CUT_HANDSHAKES => {
                parent.cut_handshakes += 1;
            }
            EventKind::HandshakeFailed(failure) => {
                let parent = self.describe_parent();
                let cause = format_args!("cannot join {parent}: {failure}; do both have the same certificate?");
                self.fail(Error::denied(cause), cx);
            }
        }
    }

    pub(super) fn watch_parent(&mut self, stall: Duration, cx: &mut Cx) {
        let Some(link) = self.overlay.parent.as_mut().and_then(|parent| parent.link.as_mut()) else {
            return;
        };
        let (silence, timing) = (link.measure_silence(cx.now(), stall), self.overlay.timing);
        if timing.timeout.is_some_and(|timeout| silence > timeout) {
            self.lose_parent(format_args!("it has been silent for {} s", silence.as_secs()), cx);
        } else if cx.now().since(link.last_sent).saturating_add(timing.period) >= timing.torpid_min {
            self.signal_parent(Signal::Heartbeat, cx);
        }
    }

    /// A broker that joins by configuration restarts itself. One that a launcher started cannot join again, so it stops.
    fn lose_parent(&mut self, cause: impl Display, cx: &mut Cx) {
        self.leave_parent(cause, !self.place.is_launched() && self.life.stage < Stage::Cleanup, cx);
    }

    fn leave_parent(&mut self, cause: impl Display, restarts: bool, cx: &mut Cx) {
        let Some(parent) = &mut self.overlay.parent else { return };
        match (parent.rank, parent.link.take()) {
            (rank, Some(link)) => self.fail_link(rank, link),
            (_, None) if self.life.stage != Stage::Join => return,
            (_, None) => {}
        }
        // A broker that was being stopped anyway has not failed.
        let code = if self.life.is_interrupted { 0 } else { 1 };
        let (ending, next) = if restarts {
            (BrokerExit::Restart, "restarts")
        } else {
            (BrokerExit::Exit(code), "stops")
        };
        cx.log(
            Level::Critical,
            format_args!("lost {}: {cause}; this broker {next}", self.describe_parent()),
        );
        self.drop_children(cx);
        self.keep_jobs(cx);
        self.end_with(ending, cx);
    }

    pub(in crate::broker) fn describe_parent(&self) -> String {
        self.place
            .describe(&self.place.tree.parent(self.rank).into_iter().collect::<Idset>())
    }
}
