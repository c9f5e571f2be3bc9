// SPDX-License-Identifier: MPL-2.0
//! `flux module trace` and `flux overlay trace`. While nobody follows, a message costs one test of a length.

use ferroflux_format::Rank;
use ferroflux_wire::proto::trace::{Direction, TraceFilter, TraceLinks, TraceModules, TracedMessage, type_bit};
use ferroflux_wire::{Error, Json, Kind, Message, Rpc, Sender};
use glob::Pattern;

use super::{Broker, Cx};
use crate::{Access, Caller, Methods};

/// A larger payload is not passed on.
const MAX_PAYLOAD_BYTES: usize = 1 << 20;

struct TraceSubscriber<R: Rpc, Subjects> {
    caller: Caller<R>,
    subjects: Subjects,
    selection: TraceFilter,
    topics: Pattern,
}

impl<R: Rpc<Reply = TracedMessage>, Subjects> TraceSubscriber<R, Subjects> {
    fn new(caller: &Caller<R>, subjects: Subjects, selection: TraceFilter) -> Result<Self, Error> {
        let pattern = if selection.topic_glob.is_empty() {
            "*"
        } else {
            &selection.topic_glob
        };
        let topics = Pattern::new(pattern).map_err(|error| Error::invalid(error).context("the topic"))?;
        Ok(TraceSubscriber {
            caller: caller.clone(),
            subjects,
            selection,
            topics,
        })
    }

    /// Traces are never traced: each trace message that crossed a link would cause another.
    fn show(&self, name: &str, rank: i64, direction: Direction, message: &Message, cx: &mut Cx) {
        let (type_bit, topic) = (type_bit(message.kind), &*message.topic);
        let is_trace = [TraceModules::TOPIC, TraceLinks::TOPIC].contains(&topic);
        if is_trace || self.selection.typemask & type_bit == 0 || !self.topics.matches(topic) {
            return;
        }
        let bytes = message.payload.to_bytes().unwrap_or_default();
        let text = Some(bytes.strip_suffix(b"\0").unwrap_or(&bytes)).filter(|text| text.len() <= MAX_PAYLOAD_BYTES);
        let text = text.filter(|_| self.selection.full).unwrap_or_default();
        let (errnum, errstr, payload) = match message.kind {
            Kind::Response { error: Some(errno), .. } => (errno.0, String::from_utf8_lossy(text).into(), Json::Null),
            _ => (0, String::new(), serde_json::from_slice(text).unwrap_or_default()),
        };
        let (timestamp, payload_size) = (cx.wall_time().as_secs_f64(), bytes.len());
        let (name, topic) = (name.to_owned(), topic.to_owned());
        let traced = TracedMessage {
            timestamp,
            direction,
            rank,
            name,
            type_bit,
            topic,
            payload_size,
            payload,
            errnum,
            errstr,
        };
        cx.reply(&self.caller, traced);
    }
}

/// The subscribers of the traces.
#[derive(Default)]
pub struct Tracer {
    modules: Vec<TraceSubscriber<TraceModules, Vec<String>>>,
    links: Vec<TraceSubscriber<TraceLinks, i64>>,
}

impl Tracer {
    pub fn follows_modules(&self) -> bool {
        !self.modules.is_empty()
    }

    pub(super) fn at_module(&self, name: &str, direction: Direction, message: &Message, cx: &mut Cx) {
        let is_named = |names: &[String]| names.is_empty() || names.iter().any(|wanted| wanted == name);
        for follower in self.modules.iter().filter(|follower| is_named(&follower.subjects)) {
            follower.show(name, -1, direction, message, cx);
        }
    }

    pub(super) fn at_link(&self, neighbour: Rank, direction: Direction, message: &Message, cx: &mut Cx) {
        let rank = i64::from(neighbour.0);
        for follower in self
            .links
            .iter()
            .filter(|follower| [rank, -1].contains(&follower.subjects))
        {
            follower.show("", rank, direction, message, cx);
        }
    }

    pub fn forget(&mut self, sender: &Sender) {
        self.modules.retain(|follower| follower.caller.sender() != sender);
        self.links.retain(|follower| follower.caller.sender() != sender);
    }
}

pub(super) fn methods(methods: &mut Methods<Broker>) {
    methods.defer(Access::Owner, |broker, TraceModules { selection, names }, caller, _| {
        broker
            .tracer
            .modules
            .push(TraceSubscriber::new(caller, names, selection)?);
        Ok(())
    });
    methods.defer(Access::Owner, |broker, TraceLinks { selection, nodeid }, caller, _| {
        broker
            .tracer
            .links
            .push(TraceSubscriber::new(caller, nodeid, selection)?);
        Ok(())
    });
}
