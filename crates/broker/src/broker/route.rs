// SPDX-License-Identifier: MPL-2.0
//! Where each message goes next (RFC 3 and 6).
//!
//! A request gains a hop as it enters a broker, and its responses give the hops back one by one.

use ferroflux_format::Rank;
use ferroflux_wire::proto::broker::{GroupGet, Publish};
use ferroflux_wire::{Errno, Error, Hop, Kind, Message, Rpc, Target};
use rustc_hash::FxHashMap;

use super::clients::{ClientId, takes_turns};
use super::modules::ModuleId;
use super::{Broker, Cx};
use crate::Input;

/// Built-in topics that rank 0 answers for all.
const LEADER_TOPICS: [&str; 2] = [Publish::TOPIC, GroupGet::TOPIC];

/// The receiver of the requests for a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// The broker's built-in methods.
    Own,
    Module(ModuleId),
    Client(ClientId),
}

/// The services of this broker.
#[derive(Default)]
pub struct Routes {
    providers: FxHashMap<String, Provider>,
    /// Services whose module is being reloaded, and the requests that wait for them.
    held: FxHashMap<String, Vec<Message>>,
    pub routed: u64,
}

impl Routes {
    /// Gives a service to a provider, unless another has it.
    pub fn add(&mut self, service: &str, provider: Provider) -> Result<(), Error> {
        if *self.providers.entry(service.into()).or_insert(provider) != provider {
            return Err(Error::new(
                Errno::EEXIST,
                format_args!("the service {service} exists already"),
            ));
        }
        Ok(())
    }

    pub fn provider(&self, service: &str) -> Option<Provider> {
        self.providers.get(service).copied()
    }

    pub fn remove(&mut self, service: &str) {
        self.providers.remove(service);
    }

    /// The services of a provider, in order.
    pub fn services_of(&self, provider: Provider) -> Vec<String> {
        let mut services: Vec<_> = self
            .providers
            .iter()
            .filter(|(_, other)| **other == provider)
            .map(|(name, _)| name.clone())
            .collect();
        services.sort();
        services
    }

    pub fn remove_all_of(&mut self, provider: Provider) {
        self.providers.retain(|_, other| *other != provider);
    }

    /// Holds the requests for these services until [`Broker::release`]. Returns false if one of them is held already.
    pub fn hold(&mut self, services: &[String]) -> bool {
        if services.iter().any(|service| self.held.contains_key(service)) {
            return false;
        }
        self.held
            .extend(services.iter().map(|service| (service.clone(), Vec::new())));
        true
    }
}

impl Broker {
    /// Routes the requests that were held for these services, ahead of any that came later.
    pub(super) fn release(&mut self, services: &[String]) {
        let held = services
            .iter()
            .filter_map(|service| self.routes.held.remove(service))
            .flatten();
        for request in held.rev() {
            if takes_turns(&request) {
                self.clients.requeue_first(request)
            } else {
                self.queue.push_front(request)
            }
        }
    }

    /// Routes a message to its next hop. A guest's request first waits for that guest's turn.
    pub(super) fn route(&mut self, message: Message, cx: &mut Cx) {
        match message.kind {
            Kind::Request { .. } if takes_turns(&message) => self.enqueue_for_guest(message),
            _ => self.route_at_once(message, cx),
        }
    }

    pub(super) fn route_at_once(&mut self, message: Message, cx: &mut Cx) {
        self.routes.routed += 1;
        if self.tracer.follows_modules() {
            self.trace_programs(&message, cx);
        }
        match message.kind {
            Kind::Request { target, .. } => self.route_request(message, target, cx),
            Kind::Response { .. } => self.route_response(message, cx),
            Kind::Event { .. } => self.route_event(message, cx),
            Kind::Control { .. } => {}
        }
    }

    fn route_request(&mut self, mut request: Message, target: Target, cx: &mut Cx) {
        let parent = self.place.tree.parent(self.rank);
        // Whether this broker may serve the request. If it may not, or has no such service, the request goes up.
        let may_stay = match target {
            Target::Rank(rank) if rank != self.rank => return self.route_toward(rank, request, cx),
            Target::Rank(_) => true,
            Target::Upstream(rank) if rank == self.rank => false,
            Target::Any | Target::Upstream(_) => parent.is_none() || !LEADER_TOPICS.contains(&&*request.topic),
        };
        if may_stay && let Some(held) = self.routes.held.get_mut(request.service()) {
            return held.push(request);
        }
        match (self.routes.provider(request.service()).filter(|_| may_stay), parent) {
            (Some(Provider::Own), _) => self.inbox = Some(request),
            (Some(Provider::Module(module)), _) => {
                request.cred = self.access.policy.confine(request.cred);
                self.give(module, Input::Message(request), cx);
            }
            // An outside program may not check roles, and the enclosing instance treats every request as the owner's.
            // So a guest reaches only the topics that `[access]` opens.
            (Some(Provider::Client(_)), _) if !request.cred.is_owner() && !self.access.policy.opens(&request.topic) => {
                let error = Error::denied(format_args!("{} is only for the instance owner", request.topic));
                self.refuse(request, error);
            }
            (Some(Provider::Client(client)), _) => self.clients.send(client, request),
            (None, Some(parent)) if target != Target::Rank(self.rank) => self.send_to_peer(parent, request, cx),
            (None, None) if !may_stay => self.refuse(request, Error::new(Errno::EHOSTUNREACH, "rank 0 has no parent")),
            (None, _) => {
                // Maestro looks for these words of flux-core's.
                let error = Error::new(
                    Errno::ENOSYS,
                    format_args!("No service matching {} is registered", request.topic),
                );
                self.refuse(request, error);
            }
        }
    }

    fn route_toward(&mut self, rank: Rank, request: Message, cx: &mut Cx) {
        let tree = &self.place.tree;
        match tree
            .child_toward(self.rank, rank)
            .or(tree.parent(self.rank))
            .filter(|_| rank.0 < tree.size())
        {
            Some(next) => self.send_to_peer(next, request, cx),
            None => {
                let cause = format_args!(
                    "there is no rank {rank}: the instance has ranks 0 to {}",
                    tree.size() - 1
                );
                self.refuse(request, Error::new(Errno::EHOSTUNREACH, cause));
            }
        }
    }

    /// A response whose next hop no longer exists is dropped, since its caller has gone.
    fn route_response(&mut self, mut response: Message, cx: &mut Cx) {
        match response.route.pop() {
            Some(Hop::Module(_, number)) if ModuleId(number) == ModuleId::OWN => self.inbox = Some(response),
            Some(Hop::Module(_, number)) => self.give(ModuleId(number), Input::Message(response), cx),
            Some(Hop::Client(_, number)) => self.clients.send(ClientId(number), response),
            Some(Hop::Broker(rank)) => self.send_to_peer(rank, response, cx),
            Some(Hop::Foreign(_)) | None => {}
        }
    }

    /// Fails a message, if it is a request that wants a response.
    pub(super) fn refuse(&mut self, message: Message, error: Error) {
        self.queue.extend(message.answer(Err(error)));
    }
}
