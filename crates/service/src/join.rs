// SPDX-License-Identifier: MPL-2.0
//! Waits for several results, which may arrive in any order.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;
use std::time::Duration;

use ferroflux_wire::{Error, Rpc};

use crate::{Context, Timer};

type Then<S, T> = Box<dyn FnOnce(&mut S, Vec<Option<T>>, &mut Context<S>)>;

/// Collects one `T` from each of several branches. For plain requests, [`Context::call_all`] is shorter.
pub struct Join<S, T>(Rc<RefCell<JoinState<S, T>>>);

struct JoinState<S, T> {
    /// One place for each branch, in the order in which the branches were made.
    results: Vec<Option<T>>,
    missing: usize,
    timer: Option<Timer>,
    /// `None` before the wait has begun and after it has ended.
    then: Option<Then<S, T>>,
}

impl<S, T> Default for Join<S, T> {
    fn default() -> Self {
        Join(Rc::new(RefCell::new(JoinState {
            results: Vec::new(),
            missing: 0,
            timer: None,
            then: None,
        })))
    }
}

impl<S: 'static, T: 'static> Join<S, T> {
    /// Adds a branch, and returns the continuation that takes its result.
    pub fn branch(&self) -> impl FnOnce(&mut S, T, &mut Context<S>) + use<S, T> {
        let mut state = self.0.borrow_mut();
        let index = state.results.len();
        state.results.push(None);
        state.missing += 1;
        let join = Join(Rc::clone(&self.0));
        move |service, result, cx| {
            let mut state = join.0.borrow_mut();
            // After a timeout the results have been passed on already, so a late one is dropped.
            let Some(place) = state.results.get_mut(index) else {
                return;
            };
            *place = Some(result);
            state.missing -= 1;
            if state.missing == 0 {
                drop(state);
                join.finish(service, cx);
            }
        }
    }

    /// Runs `then` on the results, in the order of the branches, once all have come. It never runs inside this call.
    pub fn wait(self, cx: &mut Context<S>, then: impl FnOnce(&mut S, Vec<T>, &mut Context<S>) + 'static) {
        self.begin(
            None,
            cx,
            Box::new(|service, all, cx| then(service, all.into_iter().flatten().collect(), cx)),
        );
    }

    /// Like [`Join::wait`], but gives up after `timeout`. A result that has not come by then is `None`.
    pub fn wait_at_most(
        self,
        timeout: Duration,
        cx: &mut Context<S>,
        then: impl FnOnce(&mut S, Vec<Option<T>>, &mut Context<S>) + 'static,
    ) {
        self.begin(Some(timeout), cx, Box::new(then));
    }

    fn begin(self, timeout: Option<Duration>, cx: &mut Context<S>, then: Then<S, T>) {
        let mut state = self.0.borrow_mut();
        state.then = Some(then);
        let delay = if state.missing == 0 {
            Some(Duration::ZERO)
        } else {
            timeout
        };
        if let Some(delay) = delay {
            let join = Join(Rc::clone(&self.0));
            state.timer = Some(cx.after(delay, move |service, cx| join.finish(service, cx)));
        }
    }

    fn finish(self, service: &mut S, cx: &mut Context<S>) {
        let mut state = self.0.borrow_mut();
        let Some(then) = state.then.take() else { return };
        if let Some(timer) = state.timer.take() {
            cx.cancel(timer);
        }
        let results = mem::take(&mut state.results);
        drop(state);
        then(service, results, cx);
    }
}

impl<S: 'static> Context<S> {
    /// Sends all requests at once, and runs `then` on their responses, in the order of the requests.
    pub fn call_all<R: Rpc>(
        &mut self,
        requests: impl IntoIterator<Item = R>,
        then: impl FnOnce(&mut S, Vec<Result<R::Reply, Error>>, &mut Self) + 'static,
    ) {
        let join = Join::default();
        for request in requests {
            self.call(request, join.branch());
        }
        join.wait(self, then);
    }
}
