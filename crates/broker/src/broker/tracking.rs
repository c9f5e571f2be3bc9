// SPDX-License-Identifier: MPL-2.0
//! Tracks the requests to and from a party: a client, a module or a neighbouring broker. When it goes away, each service
//! that it called gets a disconnect, and each request that it had not answered gets an error (RFC 6).

use std::collections::BTreeMap;

use ferroflux_wire::{Cred, Error, Flags, Kind, Matchtag, Message, Payload, Route, Sender, Target, Topic};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::CallKey;
use ferroflux_service::request::{DISCONNECT, is_disconnect};

#[derive(PartialEq, Eq, Hash)]
struct Callee {
    route: Route,
    target: Target,
    service: SmallVec<[u8; 24]>,
}

/// The services that were called by, or through, one party.
#[derive(Default)]
pub struct Callees(FxHashMap<Callee, Cred>);

impl Callees {
    /// Notes a request that came from the party. A guest's counts even if it wants no response, since a service may
    /// keep it all the same.
    pub fn note(&mut self, request: &Message) {
        let Kind::Request { target, .. } = request.kind else {
            return;
        };
        let callee = || Callee {
            route: request.route.clone(),
            target,
            service: request.service().as_bytes().into(),
        };
        if is_disconnect(request) {
            self.0.remove(&callee());
        } else if !request.flags.contains(Flags::NO_RESPONSE) || !request.cred.is_owner() {
            self.0.insert(callee(), request.cred);
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// A disconnect request for each service.
    pub fn disconnects(&mut self) -> impl Iterator<Item = Message> + use<> {
        std::mem::take(&mut self.0)
            .into_iter()
            .map(|(Callee { route, target, service }, cred)| {
                let topic = format!("{}.{DISCONNECT}", String::from_utf8_lossy(&service));
                let kind = Kind::Request {
                    target,
                    tag: Matchtag::NONE,
                };
                let request = Message::new(kind, topic, Payload::None);
                Message {
                    flags: Flags::NO_RESPONSE,
                    cred,
                    route,
                    ..request
                }
            })
    }
}

/// The requests that were sent to one party and have not had their last response.
#[derive(Default)]
pub struct OpenRequests(BTreeMap<CallKey, (Topic, Target)>);

impl OpenRequests {
    /// Notes a request that goes to the party.
    pub fn sent(&mut self, request: &Message) {
        let Kind::Request { target, tag } = request.kind else {
            return;
        };
        let sender = || Sender(request.route.clone());
        if is_disconnect(request) {
            let ended = |_: &CallKey, (topic, to): &mut (Topic, Target)| {
                *to == target && topic.split('.').next() == Some(request.service())
            };
            self.0.extract_if(CallKey::all_of(sender()), ended).for_each(drop);
        } else if tag != Matchtag::NONE && !request.flags.contains(Flags::NO_RESPONSE) {
            self.0
                .insert(CallKey { sender: sender(), tag }, (request.topic.clone(), target));
        }
    }

    /// Whether a message is a response to one of them.
    pub fn awaits(&self, message: &Message) -> bool {
        let Kind::Response { tag, .. } = message.kind else {
            return false;
        };
        self.0.contains_key(&CallKey {
            sender: Sender(message.route.clone()),
            tag,
        })
    }

    /// Notes a response that came from the party.
    pub fn answered(&mut self, response: &Message) {
        if response.is_last_response() {
            self.0.remove(&CallKey {
                sender: Sender(response.route.clone()),
                tag: response.tag(),
            });
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// An error response for each open request.
    pub fn fail(&mut self, error: Error) -> impl Iterator<Item = Message> + use<> {
        std::mem::take(&mut self.0)
            .into_iter()
            .map(move |(CallKey { sender, tag }, (topic, _))| {
                Message::response(sender.0, topic, tag, Flags::NONE, Err(error.clone()))
            })
    }
}

/// Both directions of the traffic with a party in another process.
#[derive(Default)]
pub struct Traffic {
    pub callees: Callees,
    pub open: OpenRequests,
}

impl Traffic {
    /// Notes a message that came from the party. A request has its hop already.
    pub fn received(&mut self, message: &Message) {
        self.callees.note(message);
        self.open.answered(message);
    }

    /// The messages to route when the party has gone: `error` for its callers, and a disconnect for its callees.
    pub fn departure_messages(&mut self, error: Error) -> impl Iterator<Item = Message> + use<> {
        self.open.fail(error).chain(self.callees.disconnects())
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_format::Rank;
    use ferroflux_wire::{Errno, Hop};

    use super::*;

    fn request(topic: &'static str, tag: u32) -> Message {
        let kind = Kind::Request {
            target: Target::Any,
            tag: Matchtag(tag),
        };
        Message {
            route: [Hop::Client(Rank(0), 1)].into_iter().collect(),
            ..Message::new(kind, topic, Payload::None)
        }
    }

    fn topics(messages: impl Iterator<Item = Message>) -> Vec<String> {
        let mut topics: Vec<_> = messages.map(|message| message.topic.into_owned()).collect();
        topics.sort();
        topics
    }

    #[test]
    fn each_service_hears_of_a_departure_once() {
        let mut callees = Callees::default();
        for topic in ["a.x", "a.y", "b.x", "c.x", "c.disconnect"] {
            callees.note(&request(topic, 1));
        }
        assert_eq!(topics(callees.disconnects()), ["a.disconnect", "b.disconnect"]);
    }

    #[test]
    fn only_requests_that_are_still_awaited_are_failed() {
        let mut open = OpenRequests::default();
        for (tag, topic) in (1..).zip(["a.answered", "a.open", "b.abandoned", "b.disconnect"]) {
            open.sent(&request(topic, tag));
        }
        open.answered(&request("a.answered", 1).answer(Ok(Payload::None)).unwrap());
        assert_eq!(topics(open.fail(Errno::ENOSYS.into())), ["a.open"]);
    }
}
