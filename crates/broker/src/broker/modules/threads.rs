// SPDX-License-Identifier: MPL-2.0
//! The threads beside the broker's loop: one for each module that asks for it, and a pool for slow work.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use ferroflux_format::clock;
use ferroflux_wire::Error;
use mio::Waker;

use super::ModuleId;
use crate::{Effect, Input, Interface, Module, ModuleSpec, Phase, Setup, Work, WorkResult};

const MAX_WORKERS: usize = 16;
/// As much as the main thread has, so that a module may run in either place.
const STACK_BYTES: usize = 8 << 20;

/// A message from another thread to the loop, about a module.
pub enum ThreadEvent {
    Built(Result<Interface, Error>),
    Effects(Vec<Effect>),
    Worked(WorkResult),
}

/// Sends events to the loop and wakes it. A simulated loop never sleeps, so it has no waker.
#[derive(Clone)]
struct LoopSender(Sender<(ModuleId, ThreadEvent)>, Option<Arc<Waker>>);

impl LoopSender {
    fn send(&self, id: ModuleId, event: ThreadEvent) {
        // Either fails only when the loop has ended.
        let _ = self.0.send((id, event));
        if let Some(waker) = &self.1 {
            let _ = waker.wake();
        }
    }
}

#[derive(Default)]
struct WorkQueue {
    works: VecDeque<(ModuleId, Work)>,
    idle: usize,
}

pub struct Threads {
    to_loop: LoopSender,
    events: Receiver<(ModuleId, ThreadEvent)>,
    pool: Arc<(Mutex<WorkQueue>, Condvar)>,
    workers: usize,
}

impl Threads {
    pub fn new(waker: Option<Waker>) -> Threads {
        let (sender, events) = mpsc::channel();
        Threads {
            to_loop: LoopSender(sender, waker.map(Arc::new)),
            events,
            pool: Arc::default(),
            workers: 0,
        }
    }

    pub fn events(&self) -> Vec<(ModuleId, ThreadEvent)> {
        self.events.try_iter().collect()
    }

    /// Does work on an idle worker, or on a new one.
    pub fn offload(&mut self, id: ModuleId, work: Work) {
        let mut pool = self.pool.0.lock().unwrap_or_else(PoisonError::into_inner);
        pool.works.push_back((id, work));
        let all_are_busy = pool.works.len() > pool.idle;
        drop(pool);
        self.pool.1.notify_one();
        if all_are_busy && self.workers < MAX_WORKERS {
            let (pool, to_loop) = (self.pool.clone(), self.to_loop.clone());
            self.workers += usize::from(start("worker", move || serve(&pool, &to_loop)).is_ok());
        }
        // If no thread could be started, the loop does the work itself.
        if self.workers == 0 {
            let works = std::mem::take(&mut self.pool.0.lock().unwrap_or_else(PoisonError::into_inner).works);
            for (id, work) in works {
                self.to_loop.send(id, ThreadEvent::Worked(work.run()));
            }
        }
    }

    /// Builds and runs a module on a thread of its own.
    pub fn spawn(&self, id: ModuleId, spec: &'static ModuleSpec, setup: Setup) -> Result<ModuleThread, Error> {
        let ((batches, inputs), to_loop) = (mpsc::channel(), self.to_loop.clone());
        start(spec.name, move || match (spec.build)(&setup) {
            Ok(mut module) => {
                to_loop.send(id, ThreadEvent::Built(Ok(module.attach(setup.rank))));
                drop(setup);
                host(module, &inputs, |effects| {
                    to_loop.send(id, ThreadEvent::Effects(effects))
                });
            }
            Err(error) => to_loop.send(id, ThreadEvent::Built(Err(error))),
        })?;
        Ok(ModuleThread {
            batches,
            batch: Vec::new(),
        })
    }
}

fn start(name: &str, body: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let spawned = thread::Builder::new()
        .name(name.into())
        .stack_size(STACK_BYTES)
        .spawn(body);
    spawned
        .map(drop)
        .map_err(|error| Error::from(error).context("cannot start a thread"))
}

fn serve((pool, wanted): &(Mutex<WorkQueue>, Condvar), to_loop: &LoopSender) {
    loop {
        let mut pool = pool.lock().unwrap_or_else(PoisonError::into_inner);
        pool.idle += 1;
        pool = wanted
            .wait_while(pool, |pool| pool.works.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        pool.idle -= 1;
        let next = pool.works.pop_front();
        drop(pool);
        if let Some((id, work)) = next {
            to_loop.send(id, ThreadEvent::Worked(work.run()));
        }
    }
}

/// Runs a module until it has stopped or the broker has dropped it.
fn host(mut module: Box<dyn Module>, inputs: &Receiver<Vec<Input>>, emit: impl Fn(Vec<Effect>)) {
    loop {
        let timeout = module
            .deadline()
            .map_or(Duration::MAX, |deadline| deadline.since(clock::steady_now()));
        let first = match inputs.recv_timeout(timeout) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        let (batches, mut effects) = (
            first.into_iter().chain(inputs.try_iter()).collect::<Vec<_>>(),
            Vec::new(),
        );
        let now = clock::steady_now();
        for input in batches.into_iter().flatten() {
            module.handle(input, now, &mut effects);
        }
        module.flush(clock::steady_now(), &mut effects);
        let has_ended = effects
            .iter()
            .any(|effect| matches!(effect, Effect::Done(Phase::Stop) | Effect::Fail(_)));
        if !effects.is_empty() {
            emit(effects);
        }
        if has_ended {
            return;
        }
    }
}

/// The loop's end of a module's thread. Inputs cross in batches, so that a batch costs one wake-up.
pub struct ModuleThread {
    batches: Sender<Vec<Input>>,
    batch: Vec<Input>,
}

impl ModuleThread {
    pub fn push(&mut self, input: Input) {
        self.batch.push(input);
    }

    pub fn flush(&mut self) {
        // The thread has gone only if its module has ended, which an event will report.
        let _ = self.batches.send(std::mem::take(&mut self.batch));
    }
}
