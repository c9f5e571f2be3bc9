// SPDX-License-Identifier: MPL-2.0
//! A running broker. It is a [`Service`] itself, whose methods are the built-in ones, a file for each group.
//!
//! Every message waits in one queue until it is routed, so no handler runs inside another, and messages between any
//! two parties keep their order.

mod attributes;
pub(crate) mod clients;
mod configure;
mod enclosing;
mod events;
mod groups;
mod helpers;
mod life;
mod log;
mod modules;
mod overlay;
mod program;
mod reactor;
mod route;
mod service_manager;
pub mod simulated;
mod trace;
pub(crate) mod tracking;

use std::collections::VecDeque;
use std::sync::Arc;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{Rank, UserId};
use ferroflux_wire::{Json, Message, Sender};
pub use life::BrokerExit;
pub use reactor::run;

use crate::boot::TreePosition;
use crate::directories::Directories;
use crate::{Config, Context, Level, Methods, ModuleSpec, PhaseStatus, Service};

type Cx = Context<Broker>;

struct Broker {
    rank: Rank,
    owner: UserId,
    place: TreePosition,
    directories: Directories,
    specs: &'static [ModuleSpec],
    config: Arc<Config>,
    config_source: crate::options::ConfigSource,
    config_changes: configure::ConfigChanges,
    /// Messages that are ready to be routed.
    queue: VecDeque<Message>,
    /// A message that was just routed to the broker's own methods. The reactor delivers it, since routing has borrowed
    /// the broker.
    inbox: Option<Message>,
    attributes: crate::attributes::Attributes,
    clients: clients::Clients,
    access: clients::AccessControl,
    events: events::EventRouter,
    groups: groups::Groups,
    helpers: helpers::Helpers,
    life: life::Lifecycle,
    log: log::BrokerLog,
    modules: modules::Modules,
    overlay: overlay::Overlay,
    program: program::InitialProgram,
    routes: route::Routes,
    tracer: trace::Tracer,
}

impl Service for Broker {
    fn methods(methods: &mut Methods<Self>) {
        attributes::methods(methods);
        clients::methods(methods);
        configure::methods(methods);
        events::methods(methods);
        groups::methods(methods);
        helpers::methods(methods);
        life::methods(methods);
        log::methods(methods);
        modules::methods(methods);
        overlay::methods(methods);
        trace::methods(methods);
    }

    fn start(&mut self, cx: &mut Cx) -> PhaseStatus {
        self.adopt_access(cx);
        self.begin(cx);
        PhaseStatus::Done
    }

    fn disconnect(&mut self, sender: &Sender, _: &mut Cx) {
        self.groups.forget(sender);
        self.life.forget(sender);
        self.log.forget(sender);
        self.overlay.forget(sender);
        self.tracer.forget(sender);
    }

    fn clock_stepped(&mut self, step: ClockStep, cx: &mut Cx) {
        cx.log(Level::Warning, format_args!("the system's clock has jumped by {step}"));
        self.modules.wake_all();
    }

    fn stats(&self) -> Json {
        serde_json::json!({"clients": self.clients.count(), "routed": self.routes.routed, "overlay": self.overlay.counts})
    }

    fn clear_stats(&mut self) {
        self.routes.routed = 0;
        self.overlay.counts = Default::default();
    }
}
