// SPDX-License-Identifier: MPL-2.0
//! The broker's own requests to its modules, with which it finds out that a change has taken effect.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_wire::proto::module::{CatchUp, Status};
use ferroflux_wire::{Errno, Error, Rpc};

use super::{Body, Slot, Then};
use crate::Timer;
use crate::broker::{Broker, Cx};

/// How long a command waits for a module or another broker before it says which one is silent.
pub const PATIENCE: Duration = Duration::from_secs(45);

/// A service, and the rank that it is on.
pub type Address = (Rank, String);

type Answers<R> = Vec<(Address, Result<<R as Rpc>::Reply, Error>)>;
type Sequel<R> = Box<dyn FnOnce(&mut Broker, Answers<R>, &mut Cx)>;

/// One request that has gone to several services.
struct Calls<R: Rpc> {
    /// Each is `ETIMEDOUT` until the answer comes.
    answers: RefCell<Answers<R>>,
    unanswered: Cell<usize>,
    timer: Cell<Option<Timer>>,
    /// `None` once it has run.
    then: Cell<Option<Sequel<R>>>,
}

impl<R: Rpc> Calls<R> {
    fn finish(&self, broker: &mut Broker, cx: &mut Cx) {
        if let Some(timer) = self.timer.take() {
            cx.cancel(timer);
        }
        if let Some(then) = self.then.take() {
            then(broker, self.answers.take(), cx);
        }
    }
}

/// Sends a request to each service, and runs `then` when all have answered or `patience` is over.
pub fn call_all<R: Rpc + Clone>(
    broker: &mut Broker,
    services: Vec<Address>,
    request: R,
    patience: Duration,
    cx: &mut Cx,
    then: impl FnOnce(&mut Broker, Answers<R>, &mut Cx) + 'static,
) {
    if services.is_empty() {
        return then(broker, Vec::new(), cx);
    }
    let silence = || Err(Error::new(Errno::ETIMEDOUT, format_args!("no answer after {} s", patience.as_secs())));
    let calls = Rc::new(Calls::<R> {
        answers: RefCell::new(services.iter().map(|service| (service.clone(), silence())).collect()),
        unanswered: Cell::new(services.len()),
        timer: Cell::new(None),
        then: Cell::new(Some(Box::new(then))),
    });
    for (index, (rank, name)) in services.into_iter().enumerate() {
        let calls = Rc::clone(&calls);
        cx.to(rank).service(name).call(request.clone(), move |broker, answer, cx| {
            if let Some((_, place)) = calls.answers.borrow_mut().get_mut(index) {
                *place = answer;
            }
            calls.unanswered.set(calls.unanswered.get() - 1);
            if calls.unanswered.get() == 0 {
                calls.finish(broker, cx);
            }
        });
    }
    let overdue = Rc::clone(&calls);
    calls.timer.set(Some(cx.after(patience, move |broker, cx| overdue.finish(broker, cx))));
}

impl Broker {
    fn running_modules(&self, wanted: impl Fn(&Slot) -> bool) -> Vec<Address> {
        let slots = self.modules.slots.iter().filter(|slot| slot.status == Status::Running && wanted(slot));
        slots.map(|slot| (self.rank, slot.name.to_string())).collect()
    }

    /// The built-in modules that have declared a topic.
    pub(in crate::broker) fn modules_offering(&self, topic: &str) -> Vec<Address> {
        self.running_modules(|slot| slot.topics.iter().any(|(offered, _)| *offered == topic))
    }

    /// The modules that are programs.
    pub(in crate::broker) fn program_modules(&self) -> Vec<Address> {
        self.running_modules(|slot| matches!(slot.body, Body::Process(_)))
    }

    /// Runs `then` once the built-in modules have acted on all changes so far, so that the next command finds them made.
    pub(in crate::broker) fn catch_up(&mut self, then: Then, cx: &mut Cx) {
        let modules = self.modules_offering(CatchUp::TOPIC);
        call_all(self, modules, CatchUp, PATIENCE, cx, |broker, answers, cx| {
            // Any other error says that the module has stopped meanwhile, and so has nothing to catch up with.
            let is_silence = |error: &Error| error.errno == Errno::ETIMEDOUT;
            let silent =
                answers.into_iter().find_map(|((_, name), answer)| Some((name, answer.err().filter(is_silence)?)));
            let result = match silent {
                Some((name, error)) => Err(error.context(format_args!("module {name} has yet to follow the change"))),
                None => Ok(()),
            };
            then(broker, result, cx);
        });
    }
}
