// SPDX-License-Identifier: MPL-2.0
//! Outlasting a restart of the instance: noticing that it is away, connecting again, and repeating the open requests.
//!
//! Only an instance whose store is durable can come back, and one that comes back is the same instance only if it has
//! the same store. The client asks for the store's name along with its first request, so that costs no round trip.
//!
//! A broker that is shutting down fails requests with `ENOSYS` or `EHOSTUNREACH` before it closes its connections. A
//! healthy broker gives those errors too. So such an error is held back until the broker has said that it still runs.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use ferroflux_format::duration;
use ferroflux_wire::proto::broker::{AttrGet, StateWait};
use ferroflux_wire::proto::job_info::{Lookup, Pull};
use ferroflux_wire::proto::job_manager::{
    CloseArray, Drain, GetMembers, GetReceipt, GetReplacements, Idle, ListArrays, OpenArray, Wait, WaitOutcomes,
};
use ferroflux_wire::proto::kvs::{Identify, StoreIdentity};
use ferroflux_wire::{Empty, Errno, Error, Flags, Kind, Matchtag, Message, Payload, Route, Rpc, Target, Topic};

use crate::connection::lost;
use crate::{Client, Uri};

/// The requests that submitting and waiting need, and that do no harm if they are made twice.
const REPEATED: &[&str] = &[
    AttrGet::TOPIC,
    Pull::TOPIC,
    Lookup::TOPIC,
    WaitOutcomes::TOPIC,
    Wait::TOPIC,
    Drain::TOPIC,
    Idle::TOPIC,
    GetReceipt::TOPIC,
    OpenArray::TOPIC,
    CloseArray::TOPIC,
    ListArrays::TOPIC,
    GetMembers::TOPIC,
    GetReplacements::TOPIC,
];

/// The pause between two tries to connect is a tenth of the time that has passed, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// How an open request is treated when the connection is lost.
enum OnLoss {
    Repeat(Message),
    Fail(Topic),
}

/// A request that the client has sent for itself. Its caller never sees the answer.
#[derive(Clone, Copy)]
enum BrokerQuestion {
    /// Whether the instance could come back.
    Durability,
    /// Whether the broker that has failed a request still runs.
    Health,
    /// Whether the broker of a new connection has finished starting.
    Readiness,
    /// Whether it has the same store.
    Sameness,
}

struct Outage {
    since: Instant,
    /// When to try to connect next. `None` while a new connection is being checked.
    next_try: Option<Instant>,
}

/// The state that a client needs to go on after a restart.
pub(crate) struct Reconnect {
    uri: Uri,
    /// How long to wait for the instance to come back.
    limit: Duration,
    announce: fn(Duration),
    /// The name of the instance's store, once that is known to be durable.
    store: Option<String>,
    open: BTreeMap<Matchtag, OnLoss>,
    question: Option<(Matchtag, BrokerQuestion)>,
    /// The messages that have been read, and that [`Client::route_arrivals`] has yet to look at.
    pub arrivals: Vec<Message>,
    /// The errors that wait for the answer to [`BrokerQuestion::Health`].
    held_errors: Vec<Message>,
    outage: Option<Outage>,
    outages: u32,
}

impl Reconnect {
    /// Records a request that the caller sends, until its last response arrives.
    pub fn track(&mut self, message: &Message) {
        if let Kind::Request { tag, .. } = message.kind
            && tag != Matchtag::NONE
            && !message.flags.contains(Flags::NO_RESPONSE)
        {
            let repeats = REPEATED.contains(&&*message.topic);
            self.open.insert(
                tag,
                if repeats {
                    OnLoss::Repeat(message.clone())
                } else {
                    OnLoss::Fail(message.topic.clone())
                },
            );
        }
    }
}

impl Client {
    /// Makes the client outlast restarts of an instance that has a `statedir`. Call it before the first request.
    ///
    /// When such an instance goes away, `announce` is called with `limit`, and the client waits that long for it to
    /// come back at the same address. Reading a job's logs, waiting for jobs and submitting them with [`Client::submit`]
    /// or in batches then go on as if nothing had happened. Any other request that is open, or is made meanwhile, fails
    /// with `ECONNRESET`, and subscriptions are lost. With any other instance this changes nothing.
    pub fn outlast_restarts(&mut self, limit: Duration, announce: fn(Duration)) -> Result<(), Error> {
        let Some(uri) = self
            .uri
            .clone()
            .filter(|_| !limit.is_zero() && self.reconnect.is_none())
        else {
            return Ok(());
        };
        let reconnect = Reconnect {
            uri,
            limit,
            announce,
            store: None,
            open: BTreeMap::new(),
            question: None,
            arrivals: Vec::new(),
            held_errors: Vec::new(),
            outage: None,
            outages: 0,
        };
        self.reconnect = Some(Box::new(reconnect));
        self.ask(Identify, BrokerQuestion::Durability)
    }

    /// Whether the client waits for the instance to restart. Its descriptor must not be polled meanwhile: call
    /// [`Client::try_recv`] now and then.
    pub fn is_away(&self) -> bool {
        self.reconnect
            .as_ref()
            .is_some_and(|reconnect| reconnect.outage.is_some())
    }

    /// How often the instance has gone away, if the client might outlast that.
    pub fn outages(&self) -> Option<u32> {
        self.reconnect.as_ref().map(|reconnect| reconnect.outages)
    }

    /// Whether the client knows that it would outlast a restart.
    pub(crate) fn is_durable(&self) -> bool {
        self.reconnect
            .as_ref()
            .is_some_and(|reconnect| reconnect.store.is_some())
    }

    /// Whether the instance has gone away since [`Client::outages`] was `outages`. A broker that is shutting down counts
    /// as gone, and its connection is closed here.
    pub(crate) fn was_interrupted(&mut self, outages: u32) -> Result<bool, Error> {
        if !self.is_durable() || (self.outages() == Some(outages) && !self.is_away() && self.call(&StateWait).is_ok()) {
            return Ok(false);
        }
        if self.outages() == Some(outages) && !self.is_away() {
            self.on_connection_lost()?;
        }
        Ok(true)
    }

    /// Has a request fail rather than be repeated, since its caller has given it up.
    pub(crate) fn abandon(&mut self, tag: Matchtag) {
        if let Some(on_loss) = self
            .reconnect
            .as_mut()
            .and_then(|reconnect| reconnect.open.get_mut(&tag))
            && let OnLoss::Repeat(request) = on_loss
        {
            *on_loss = OnLoss::Fail(request.topic.clone());
        }
        self.fail_if_away(tag);
    }

    /// Fails a request that will not be repeated, if there is nobody to answer it.
    pub(crate) fn fail_if_away(&mut self, tag: Matchtag) {
        let Some(reconnect) = self.reconnect.as_mut().filter(|reconnect| reconnect.outage.is_some()) else {
            return;
        };
        if let Some(OnLoss::Fail(topic)) = reconnect.open.get(&tag) {
            self.inbox.push_back(Message::response(
                Route::new(),
                topic.clone(),
                tag,
                Flags::NONE,
                Err(lost()),
            ));
            reconnect.open.remove(&tag);
        }
    }

    /// Routes the messages that a read or a write has brought in. `result` is how that call ended: a lost connection
    /// begins an outage, and is no error, if the instance can come back.
    pub(crate) fn route_arrivals(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        let Some(reconnect) = &mut self.reconnect else {
            return result;
        };
        let mut is_lost = result.as_ref().is_err_and(|error| error.errno == Errno::ECONNRESET);
        for message in mem::take(&mut reconnect.arrivals) {
            is_lost |= !self.route(message)?;
        }
        if is_lost { self.on_connection_lost() } else { result }
    }

    /// Puts a message in the inbox, holds it back, or takes it as an answer. Returns false if it shows that the connection
    /// must be treated as lost.
    fn route(&mut self, message: Message) -> Result<bool, Error> {
        let (Some(reconnect), Kind::Response { tag, error }) = (&mut self.reconnect, &message.kind) else {
            self.inbox.push_back(message);
            return Ok(true);
        };
        if let Some((_, question)) = reconnect.question.take_if(|(asked, _)| asked == tag) {
            return self.on_answer(question, message);
        }
        let on_loss = reconnect.open.get(tag).filter(|_| reconnect.store.is_some());
        match *error {
            // `flux proxy` answers so when it has lost its own connection to the broker.
            Some(Errno::ECONNRESET) if matches!(on_loss, Some(OnLoss::Repeat(_))) => return Ok(false),
            Some(Errno::ENOSYS | Errno::EHOSTUNREACH) if on_loss.is_some() => {
                reconnect.held_errors.push(message);
                if reconnect.question.is_none() {
                    self.ask(StateWait, BrokerQuestion::Health)?;
                }
            }
            _ => {
                if message.is_last_response() {
                    reconnect.open.remove(tag);
                }
                self.inbox.push_back(message);
            }
        }
        Ok(true)
    }

    fn ask<R: Rpc>(&mut self, request: R, question: BrokerQuestion) -> Result<(), Error> {
        self.last_tag = self.last_tag.next();
        if let Some(reconnect) = &mut self.reconnect {
            reconnect.question = Some((self.last_tag, question));
        }
        self.encode(&Message::request_as::<R>(
            Payload::from(request.encode()),
            Target::Any,
            self.last_tag,
        ))
    }

    /// Handles the answer to a question. Returns false if the connection must be treated as lost.
    fn on_answer(&mut self, question: BrokerQuestion, answer: Message) -> Result<bool, Error> {
        let Some(reconnect) = &mut self.reconnect else {
            return Ok(true);
        };
        match question {
            BrokerQuestion::Durability => match answer.into_result() {
                Ok(StoreIdentity { durable: true, store }) => reconnect.store = Some(store),
                _ => self.reconnect = None,
            },
            BrokerQuestion::Health | BrokerQuestion::Readiness if answer.clone().into_result::<Empty>().is_err() => {
                return Ok(false);
            }
            BrokerQuestion::Health => {
                for error in reconnect.held_errors.drain(..) {
                    reconnect.open.remove(&error.tag());
                    self.inbox.push_back(error);
                }
            }
            BrokerQuestion::Readiness => self.ask(Identify, BrokerQuestion::Sameness)?,
            BrokerQuestion::Sameness => match answer.into_result::<StoreIdentity>() {
                Ok(identity) if Some(&identity.store) == reconnect.store.as_ref() => {
                    reconnect.outage = None;
                    let repeated = |on_loss: &OnLoss| {
                        if let OnLoss::Repeat(request) = on_loss {
                            Some(request.clone())
                        } else {
                            None
                        }
                    };
                    let requests: Vec<_> = reconnect.open.values().filter_map(repeated).collect();
                    for request in &requests {
                        self.encode(request)?;
                    }
                }
                Ok(_) => return Err(self.give_up("another instance has taken its place")),
                Err(_) => return Ok(false),
            },
        }
        Ok(true)
    }

    /// Closes the connection. If the instance can come back, this schedules the next try to connect, and otherwise fails.
    fn on_connection_lost(&mut self) -> Result<(), Error> {
        let Some(reconnect) = self.reconnect.as_mut().filter(|reconnect| reconnect.store.is_some()) else {
            self.reconnect = None;
            return Err(lost());
        };
        let now = Instant::now();
        let outage = reconnect.outage.get_or_insert_with(|| {
            (reconnect.announce)(reconnect.limit);
            reconnect.outages += 1;
            Outage {
                since: now,
                next_try: None,
            }
        });
        outage.next_try = Some(now + ((now - outage.since) / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        reconnect.question = None;
        reconnect.held_errors.clear();
        let tags: Vec<_> = reconnect.open.keys().copied().collect();
        for tag in tags {
            self.fail_if_away(tag);
        }
        self.hang_up();
        Ok(())
    }

    fn give_up(&mut self, why: impl std::fmt::Display) -> Error {
        self.reconnect = None;
        self.hang_up();
        Error::new(Errno::ECONNRESET, format_args!("{}, and {why}", lost()))
    }

    /// During an outage, takes the next step within `timeout`: pauses, connects, or reads the new broker's answer.
    pub(crate) fn try_reconnect(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        let Some(Reconnect {
            outage: Some(outage),
            limit,
            uri,
            ..
        }) = self.reconnect.as_deref_mut()
        else {
            return Ok(());
        };
        // A broker that has accepted the connection may need long to load its state, so it gets twice the time.
        let limit = limit.saturating_mul(if outage.next_try.is_some() { 1 } else { 2 });
        let Some(left) = limit.checked_sub(outage.since.elapsed()) else {
            let waited = duration::format(limit.as_secs_f64());
            return Err(self.give_up(format_args!("it has not come back within {waited}")));
        };
        let timeout = timeout.unwrap_or(left).min(left);
        let Some(due) = outage.next_try else {
            return self.read_within(Some(timeout));
        };
        std::thread::sleep(due.saturating_duration_since(Instant::now()).min(timeout));
        if Instant::now() < due {
            return Ok(());
        }
        match uri.open() {
            Ok((socket, ssh)) => {
                outage.next_try = None;
                self.replace_socket(socket, ssh);
                self.ask(StateWait, BrokerQuestion::Readiness)
            }
            Err(_) if uri.is_proxy() => Err(self.give_up("the proxy has given it up")),
            Err(_) => self.on_connection_lost(),
        }
    }
}
