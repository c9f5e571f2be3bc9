// SPDX-License-Identifier: MPL-2.0
//! Outlasting a restart of the instance: noticing that it is away, dialling again, and repeating the open requests.
//!
//! Only an instance whose store is durable can come back, and only one with the same store is the same. The client asks
//! that beside its first request, so it costs no round trip.
//!
//! A broker that is ending fails requests before it closes its connections. So an error that could mean that is held
//! back until the broker has said that it still runs.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use ferroflux_format::duration;
use ferroflux_wire::proto::broker::{AttrGet, StateWait};
use ferroflux_wire::proto::job_info::{Lookup, Pull};
use ferroflux_wire::proto::job_manager::{Drain, GetReceipt, Idle, Wait, WaitOutcomes};
use ferroflux_wire::proto::kvs::{Identify, Identity};
use ferroflux_wire::{Empty, Errno, Error, Flags, Kind, Matchtag, Message, Payload, Route, Rpc, Target, Topic};

use crate::connection::lost;
use crate::{Client, Uri};

/// The requests that submitting and waiting need, and that do no harm if they are made twice.
const REPEATED: [&str; 8] = [
    AttrGet::TOPIC,
    Pull::TOPIC,
    Lookup::TOPIC,
    WaitOutcomes::TOPIC,
    Wait::TOPIC,
    Drain::TOPIC,
    Idle::TOPIC,
    GetReceipt::TOPIC,
];

/// The pause between two attempts is a tenth of the time that has passed, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// What becomes of an open request when the connection is lost.
enum Fate {
    Repeat(Message),
    Fail(Topic),
}

/// What the client has asked on its own account.
#[derive(Clone, Copy)]
enum Question {
    /// Whether the instance could come back.
    Durability,
    /// Whether the broker that has failed a request still runs.
    Health,
    /// Whether the broker that was dialled has started.
    Readiness,
    /// Whether it has the same store.
    Sameness,
}

struct Outage {
    since: Instant,
    /// When to dial next. `None` while a broker has been dialled.
    next_attempt: Option<Instant>,
}

/// What a client needs to go on after a restart.
pub(crate) struct Vigil {
    uri: Uri,
    patience: Duration,
    announce: fn(Duration),
    /// The name of the instance's store, once that is known to be durable.
    store: Option<String>,
    open: BTreeMap<Matchtag, Fate>,
    question: Option<(Matchtag, Question)>,
    /// What has been read and not looked at.
    pub arrivals: Vec<Message>,
    /// The errors that wait for the answer to [`Question::Health`].
    suspects: Vec<Message>,
    outage: Option<Outage>,
    outages: u32,
}

impl Vigil {
    /// Notes a message that the caller sends.
    pub fn note(&mut self, message: &Message) {
        if let Kind::Request { tag, .. } = message.kind
            && tag != Matchtag::NONE
            && !message.flags.contains(Flags::NO_RESPONSE)
        {
            let repeats = REPEATED.contains(&&*message.topic);
            self.open
                .insert(tag, if repeats { Fate::Repeat(message.clone()) } else { Fate::Fail(message.topic.clone()) });
        }
    }
}

impl Client {
    /// Makes the client outlast restarts of an instance that has a `statedir`. Call it before the first request.
    ///
    /// When such an instance goes away, `announce` is called with `patience`, and the client waits that long for it to
    /// come back at the same address. Reading a job's logs, waiting for jobs and submitting them with [`Client::submit`]
    /// or in batches then go on as if nothing had happened. Any other request that is open, or is made meanwhile, fails
    /// with `ECONNRESET`, and subscriptions are lost. With any other instance this changes nothing.
    pub fn outlast_restarts(&mut self, patience: Duration, announce: fn(Duration)) -> Result<(), Error> {
        let Some(uri) = self.uri.clone().filter(|_| !patience.is_zero() && self.vigil.is_none()) else { return Ok(()) };
        let (store, open, question, arrivals, suspects, outage, outages) = Default::default();
        let vigil = Vigil { uri, patience, announce, store, open, question, arrivals, suspects, outage, outages };
        self.vigil = Some(Box::new(vigil));
        self.ask(Identify, Question::Durability)
    }

    /// Whether the client waits for the instance to restart. Its descriptor must not be polled meanwhile: call
    /// [`Client::try_recv`] now and then.
    pub fn is_away(&self) -> bool {
        self.vigil.as_ref().is_some_and(|vigil| vigil.outage.is_some())
    }

    /// How often the instance has gone away, if the client might outlast that.
    pub fn outages(&self) -> Option<u32> {
        self.vigil.as_ref().map(|vigil| vigil.outages)
    }

    /// Whether the client knows that it would outlast a restart.
    pub(crate) fn is_durable(&self) -> bool {
        self.vigil.as_ref().is_some_and(|vigil| vigil.store.is_some())
    }

    /// Whether the instance has gone away since it had so many `outages`, or is about to.
    pub(crate) fn was_interrupted(&mut self, outages: u32) -> Result<bool, Error> {
        if !self.is_durable() || (self.outages() == Some(outages) && !self.is_away() && self.call(&StateWait).is_ok()) {
            return Ok(false);
        }
        if self.outages() == Some(outages) && !self.is_away() {
            self.lose()?;
        }
        Ok(true)
    }

    /// Has a request fail rather than be repeated, since its caller has given it up.
    pub(crate) fn abandon(&mut self, tag: Matchtag) {
        if let Some(fate) = self.vigil.as_mut().and_then(|vigil| vigil.open.get_mut(&tag))
            && let Fate::Repeat(request) = fate
        {
            *fate = Fate::Fail(request.topic.clone());
        }
        self.fail_if_away(tag);
    }

    /// Fails a request that will not be repeated, if there is nobody to answer it.
    pub(crate) fn fail_if_away(&mut self, tag: Matchtag) {
        let Some(vigil) = self.vigil.as_mut().filter(|vigil| vigil.outage.is_some()) else { return };
        if let Some(Fate::Fail(topic)) = vigil.open.get(&tag) {
            self.inbox.push_back(Message::response(Route::new(), topic.clone(), tag, Flags::NONE, Err(lost())));
            vigil.open.remove(&tag);
        }
    }

    /// Looks at what a read or a write has brought in, and at how it ended.
    pub(crate) fn settle(&mut self, result: Result<(), Error>) -> Result<(), Error> {
        let Some(vigil) = &mut self.vigil else { return result };
        let mut is_lost = result.as_ref().is_err_and(|error| error.errno == Errno::ECONNRESET);
        for message in mem::take(&mut vigil.arrivals) {
            is_lost |= !self.sift(message)?;
        }
        if is_lost { self.lose() } else { result }
    }

    /// Gives whether the connection is still of use.
    fn sift(&mut self, message: Message) -> Result<bool, Error> {
        let (Some(vigil), Kind::Response { tag, error }) = (&mut self.vigil, &message.kind) else {
            self.inbox.push_back(message);
            return Ok(true);
        };
        if let Some((_, question)) = vigil.question.take_if(|(asked, _)| asked == tag) {
            return self.hear(question, message);
        }
        let fate = vigil.open.get(tag).filter(|_| vigil.store.is_some());
        match *error {
            // A proxy says so for its own connection.
            Some(Errno::ECONNRESET) if matches!(fate, Some(Fate::Repeat(_))) => return Ok(false),
            Some(Errno::ENOSYS | Errno::EHOSTUNREACH) if fate.is_some() => {
                vigil.suspects.push(message);
                if vigil.question.is_none() {
                    self.ask(StateWait, Question::Health)?;
                }
            }
            _ => {
                if message.is_last_response() {
                    vigil.open.remove(tag);
                }
                self.inbox.push_back(message);
            }
        }
        Ok(true)
    }

    fn ask<R: Rpc>(&mut self, request: R, question: Question) -> Result<(), Error> {
        self.last_tag = self.last_tag.next();
        self.vigil.iter_mut().for_each(|vigil| vigil.question = Some((self.last_tag, question)));
        self.encode(&Message::request_as::<R>(Payload::from(request.encode()), Target::Any, self.last_tag))
    }

    /// Takes the answer to a question, and gives whether the connection is still of use.
    fn hear(&mut self, question: Question, answer: Message) -> Result<bool, Error> {
        let Some(vigil) = &mut self.vigil else { return Ok(true) };
        match question {
            Question::Durability => match answer.into_result() {
                Ok(Identity { durable: true, store }) => vigil.store = Some(store),
                _ => self.vigil = None,
            },
            Question::Health | Question::Readiness if answer.clone().into_result::<Empty>().is_err() => {
                return Ok(false);
            }
            Question::Health => {
                vigil.suspects.iter().for_each(|error| drop(vigil.open.remove(&error.tag())));
                self.inbox.extend(vigil.suspects.drain(..));
            }
            Question::Readiness => self.ask(Identify, Question::Sameness)?,
            Question::Sameness => match answer.into_result::<Identity>() {
                Ok(identity) if Some(&identity.store) == vigil.store.as_ref() => {
                    vigil.outage = None;
                    let repeated =
                        |fate: &Fate| if let Fate::Repeat(request) = fate { Some(request.clone()) } else { None };
                    let requests: Vec<_> = vigil.open.values().filter_map(repeated).collect();
                    requests.iter().try_for_each(|request| self.encode(request))?;
                }
                Ok(_) => return Err(self.give_up("another instance has taken its place")),
                Err(_) => return Ok(false),
            },
        }
        Ok(true)
    }

    /// Closes the connection, and begins or goes on to wait if the instance can come back.
    fn lose(&mut self) -> Result<(), Error> {
        let Some(vigil) = self.vigil.as_mut().filter(|vigil| vigil.store.is_some()) else {
            self.vigil = None;
            return Err(lost());
        };
        let now = Instant::now();
        let outage = vigil.outage.get_or_insert_with(|| {
            (vigil.announce)(vigil.patience);
            vigil.outages += 1;
            Outage { since: now, next_attempt: None }
        });
        outage.next_attempt = Some(now + ((now - outage.since) / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        (vigil.question, vigil.suspects) = Default::default();
        let tags: Vec<_> = vigil.open.keys().copied().collect();
        tags.into_iter().for_each(|tag| self.fail_if_away(tag));
        self.hang_up();
        Ok(())
    }

    fn give_up(&mut self, why: impl std::fmt::Display) -> Error {
        self.vigil = None;
        self.hang_up();
        Error::new(Errno::ECONNRESET, format_args!("{}, and {why}", lost()))
    }

    /// Takes one step towards an instance that is away, in at most `timeout`.
    pub(crate) fn await_return(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        let Some(Vigil { outage: Some(outage), patience, uri, .. }) = self.vigil.as_deref_mut() else { return Ok(()) };
        // One that has been dialled may take long to read its state, and is given as long again.
        let limit = patience.saturating_mul(if outage.next_attempt.is_some() { 1 } else { 2 });
        let Some(left) = limit.checked_sub(outage.since.elapsed()) else {
            let waited = duration::format(limit.as_secs_f64());
            return Err(self.give_up(format_args!("it has not come back within {waited}")));
        };
        let timeout = timeout.unwrap_or(left).min(left);
        let Some(due) = outage.next_attempt else { return self.read_within(Some(timeout)) };
        std::thread::sleep(due.saturating_duration_since(Instant::now()).min(timeout));
        if Instant::now() < due {
            return Ok(());
        }
        match uri.open() {
            Ok((socket, carrier)) => {
                outage.next_attempt = None;
                self.redial(socket, carrier);
                self.ask(StateWait, Question::Readiness)
            }
            Err(_) if uri.is_proxy() => Err(self.give_up("the proxy has given it up")),
            Err(_) => self.lose(),
        }
    }
}
