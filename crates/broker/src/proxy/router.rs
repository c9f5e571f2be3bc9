// SPDX-License-Identifier: MPL-2.0
//! Shares one connection to a broker among many clients, so that each seems to have its own.
//!
//! A request gains a hop that names its client, and responses give it back. The broker knows only the one connection,
//! so each client's subscriptions, services and open requests are tracked here.

use std::collections::BTreeMap;

use ferroflux_wire::proto::broker::{ServiceAdd, ServiceRemove, Subscribe, Unsubscribe};
use ferroflux_wire::{Errno, Error, Flags, Hop, Kind, Matchtag, Message, Rpc, Target};

use crate::broker::tracking::{OpenRequests, Traffic};

#[derive(Default)]
pub(super) struct Router {
    clients: BTreeMap<Hop, ProxyClient>,
    /// Each service that a client offers, with that client and the tag of its `service.add`.
    services: BTreeMap<String, (Hop, Matchtag)>,
    pub to_broker: Vec<Message>,
    pub to_clients: Vec<(Hop, Message)>,
}

#[derive(Default)]
struct ProxyClient {
    traffic: Traffic,
    /// Its requests that the broker has yet to answer.
    asked: OpenRequests,
    subscriptions: Vec<String>,
}

impl Router {
    pub fn take_from_client(&mut self, name: &Hop, mut message: Message) {
        if matches!(message.kind, Kind::Request { .. }) {
            if let Err(error) = self.note_registration(name, &message) {
                return self
                    .to_clients
                    .extend(message.answer(Err(error)).map(|refusal| (name.clone(), refusal)));
            }
            message.route.push(name.clone());
        }
        let client = self.clients.entry(name.clone()).or_default();
        client.traffic.received(&message);
        client.asked.sent(&message);
        self.to_broker.push(message);
    }

    pub fn take_from_broker(&mut self, mut message: Message) {
        match message.kind {
            Kind::Response { error, tag } => {
                let Some(client) = message.route.last().and_then(|name| self.clients.get_mut(name)) else {
                    return;
                };
                client.asked.answered(&message);
                let Some(name) = message.route.pop() else { return };
                if error.is_some() && message.topic == ServiceAdd::TOPIC {
                    self.services.retain(|_, offer| (&offer.0, offer.1) != (&name, tag));
                }
                self.to_clients.push((name, message));
            }
            Kind::Request { .. } => match self.services.get(message.service()) {
                Some((name, _)) => {
                    self.clients
                        .entry(name.clone())
                        .or_default()
                        .traffic
                        .open
                        .sent(&message);
                    self.to_clients.push((name.clone(), message));
                }
                None => self.to_broker.extend(message.answer(Err(Errno::ENOSYS.into()))),
            },
            Kind::Event { .. } => {
                let wants = |client: &ProxyClient| {
                    client
                        .subscriptions
                        .iter()
                        .any(|start| message.topic.starts_with(start))
                };
                let names = self
                    .clients
                    .iter()
                    .filter(|(_, client)| wants(client))
                    .map(|(name, _)| name);
                self.to_clients
                    .extend(names.map(|name| (name.clone(), message.clone())));
            }
            Kind::Control { .. } => {}
        }
    }

    /// Cleans up after a client, as the broker would if the client had had a connection of its own.
    pub fn lose_client(&mut self, name: &Hop) {
        let Some(mut client) = self.clients.remove(name) else {
            return;
        };
        let offered = self.services.extract_if(.., |_, (provider, _)| provider == name);
        self.to_broker
            .extend(offered.map(|(service, _)| notice(ServiceRemove { service })));
        self.to_broker.extend(
            client
                .subscriptions
                .into_iter()
                .map(|topic| notice(Unsubscribe { topic })),
        );
        let departure_messages = client
            .traffic
            .departure_messages(Error::new(Errno::ENOSYS, "the client that served this has gone"));
        self.to_broker.extend(departure_messages);
    }

    /// Fails the open requests, and readies the subscriptions and services for the next connection.
    pub fn lose_broker(&mut self, error: &Error) {
        self.to_broker = self
            .services
            .keys()
            .map(|service| {
                notice(ServiceAdd {
                    service: service.clone(),
                })
            })
            .collect();
        for (name, client) in &mut self.clients {
            client.traffic = Traffic::default();
            for mut failure in client.asked.fail(error.clone()) {
                failure.route.pop();
                self.to_clients.push((name.clone(), failure));
            }
            self.to_broker.extend(
                client
                    .subscriptions
                    .iter()
                    .map(|topic| notice(Subscribe { topic: topic.clone() })),
            );
        }
    }

    /// Keeps track of subscriptions and services, and refuses a client's request about those of another.
    fn note_registration(&mut self, name: &Hop, request: &Message) -> Result<(), Error> {
        let subscriptions = &mut self.clients.entry(name.clone()).or_default().subscriptions;
        match &*request.topic {
            Subscribe::TOPIC => subscriptions.push(request.body::<Subscribe>()?.topic),
            Unsubscribe::TOPIC => {
                let Unsubscribe { topic } = request.body()?;
                let missing = || Error::not_found(format_args!("there is no subscription to {topic:?}"));
                subscriptions.swap_remove(subscriptions.iter().position(|own| *own == topic).ok_or_else(missing)?);
            }
            ServiceAdd::TOPIC => {
                let ServiceAdd { service } = request.body()?;
                if self.services.contains_key(&service) {
                    return Err(Error::new(
                        Errno::EEXIST,
                        format_args!("the service {service} exists already"),
                    ));
                }
                self.services.insert(service, (name.clone(), request.tag()));
            }
            ServiceRemove::TOPIC => {
                let ServiceRemove { service } = request.body()?;
                if self.services.get(&service).is_none_or(|(provider, _)| provider != name) {
                    return Err(Error::not_found(format_args!(
                        "this client offers no service named {service}"
                    )));
                }
                self.services.remove(&service);
            }
            _ => {}
        }
        Ok(())
    }
}

/// A request of the proxy's own, which wants no response.
fn notice(request: impl Rpc) -> Message {
    Message {
        flags: Flags::NO_RESPONSE,
        ..Message::request(request, Target::Any, Matchtag::NONE)
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_wire::Payload;
    use ferroflux_wire::proto::broker::AttrList;

    use super::*;

    fn name(text: &str) -> Hop {
        Hop::parse(text.as_bytes())
    }

    fn ask(router: &mut Router, client: &str, request: impl Rpc) {
        router.take_from_client(&name(client), Message::request(request, Target::Any, Matchtag(1)));
    }

    fn sent_up(router: &mut Router) -> Vec<String> {
        let mut topics: Vec<_> = router
            .to_broker
            .drain(..)
            .map(|message| message.topic.into_owned())
            .collect();
        topics.sort();
        topics
    }

    fn sent_down(router: &mut Router) -> Vec<String> {
        let describe = |(name, message): (Hop, Message)| match message.kind {
            Kind::Response { error: Some(errno), .. } => format!("{name} {} {}", message.topic, errno.0),
            _ => format!("{name} {}", message.topic),
        };
        router.to_clients.drain(..).map(describe).collect()
    }

    #[test]
    fn clients_with_the_same_tag_get_their_own_responses() {
        let mut router = Router::default();
        ask(&mut router, "a", AttrList);
        ask(&mut router, "b", AttrList);
        let second = router.to_broker.pop().unwrap();
        router.take_from_broker(second.answer(Ok(Payload::None)).unwrap());
        assert!(router.to_clients[0].1.route.is_empty());
        assert_eq!(sent_down(&mut router), ["b attr.list"]);
        router.lose_broker(&Errno::ECONNRESET.into());
        assert_eq!(sent_down(&mut router), ["a attr.list 104"]);
    }

    #[test]
    fn events_and_requests_go_to_those_who_asked() {
        let mut router = Router::default();
        ask(&mut router, "a", Subscribe { topic: "x".into() });
        ask(&mut router, "b", ServiceAdd { service: "attr".into() });
        ask(&mut router, "b", Unsubscribe { topic: "x".into() });
        ask(&mut router, "a", ServiceRemove { service: "attr".into() });
        assert_eq!(sent_down(&mut router), ["b event.unsubscribe 2", "a service.remove 2"]);
        router.take_from_broker(Message::event("x.y", Payload::None));
        router.take_from_broker(Message::request(AttrList, Target::Any, Matchtag(9)));
        assert_eq!(sent_down(&mut router), ["a x.y", "b attr.list"]);
        router.lose_broker(&Errno::ECONNRESET.into());
        assert_eq!(sent_up(&mut router), ["event.subscribe", "service.add"]);
    }

    #[test]
    fn a_client_that_goes_leaves_nothing_behind() {
        let mut router = Router::default();
        ask(&mut router, "a", Subscribe { topic: "x".into() });
        ask(&mut router, "a", ServiceAdd { service: "attr".into() });
        ask(&mut router, "a", AttrList);
        router.take_from_broker(Message::request(AttrList, Target::Any, Matchtag(9)));
        sent_up(&mut router);
        router.lose_client(&name("a"));
        assert_eq!(
            sent_up(&mut router),
            [
                "attr.disconnect",
                "attr.list",
                "event.disconnect",
                "event.unsubscribe",
                "service.disconnect",
                "service.remove"
            ]
        );
    }

    #[test]
    fn a_service_that_the_broker_refused_is_not_offered() {
        let mut router = Router::default();
        ask(&mut router, "a", ServiceAdd { service: "kvs".into() });
        let request = router.to_broker.pop().unwrap();
        router.take_from_broker(request.answer(Err(Errno::EEXIST.into())).unwrap());
        assert!(router.services.is_empty());
    }
}
