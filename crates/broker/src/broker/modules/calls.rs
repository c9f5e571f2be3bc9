// SPDX-License-Identifier: MPL-2.0
//! The broker's own requests to its modules, with which it finds out that a change has taken effect.

use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_wire::proto::module::{CatchUp, ModuleStatus};
use ferroflux_wire::{Errno, Error, Rpc};

use super::{ModuleSlot, OnResult, Runner};
use crate::Join;
use crate::broker::{Broker, Cx};

/// How long a command waits for a module or another broker before it says which one is silent.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(45);

/// A service, and the rank that it is on.
pub type ServiceAddress = (Rank, String);

/// Sends a request to each service, and runs `then` on the responses. One that is not in time is `ETIMEDOUT`.
pub fn call_each<R: Rpc + Clone>(
    services: Vec<ServiceAddress>,
    request: R,
    timeout: Duration,
    cx: &mut Cx,
    then: impl FnOnce(&mut Broker, Vec<(ServiceAddress, Result<R::Reply, Error>)>, &mut Cx) + 'static,
) {
    let join = Join::default();
    for (rank, name) in &services {
        cx.to(*rank).service(name).call(request.clone(), join.branch());
    }
    join.wait_at_most(timeout, cx, move |broker, responses, cx| {
        let timed_out = || {
            Err(Error::new(
                Errno::ETIMEDOUT,
                format_args!("no answer after {} s", timeout.as_secs()),
            ))
        };
        let responses = responses.into_iter().map(|response| response.unwrap_or_else(timed_out));
        then(broker, services.into_iter().zip(responses).collect(), cx);
    });
}

impl Broker {
    fn running_modules(&self, wanted: impl Fn(&ModuleSlot) -> bool) -> Vec<ServiceAddress> {
        let slots = self
            .modules
            .slots
            .iter()
            .filter(|slot| slot.status == ModuleStatus::Running && wanted(slot));
        slots.map(|slot| (self.rank, slot.name.to_string())).collect()
    }

    /// The built-in modules that have declared a topic.
    pub(in crate::broker) fn modules_offering(&self, topic: &str) -> Vec<ServiceAddress> {
        self.running_modules(|slot| slot.topics.iter().any(|(offered, _)| *offered == topic))
    }

    /// The modules that are programs.
    pub(in crate::broker) fn program_modules(&self) -> Vec<ServiceAddress> {
        self.running_modules(|slot| matches!(slot.runner, Runner::Process(_)))
    }

    /// Runs `then` once the built-in modules have acted on all changes so far, so that the next command finds them made.
    pub(in crate::broker) fn catch_up(&mut self, then: OnResult, cx: &mut Cx) {
        let modules = self.modules_offering(CatchUp::TOPIC);
        call_each(modules, CatchUp, CALL_TIMEOUT, cx, |broker, answers, cx| {
            // Any other error says that the module has stopped meanwhile, and so has nothing to catch up with.
            let is_silence = |error: &Error| error.errno == Errno::ETIMEDOUT;
            let silent = answers
                .into_iter()
                .find_map(|((_, name), answer)| Some((name, answer.err().filter(is_silence)?)));
            let result = match silent {
                Some((name, error)) => Err(error.context(format_args!("module {name} has yet to follow the change"))),
                None => Ok(()),
            };
            then(broker, result, cx);
        });
    }
}
