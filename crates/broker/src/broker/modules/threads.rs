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
use crate::{Effect, Input, Interface, Module, ModuleSpec, Outcome, Phase, Setup, Work};

const MAX_WORKERS: usize = 16;
/// As much as the main thread has, so that a module may run in either place.
const STACK_BYTES: usize = 8 << 20;

/// What another thread tells the loop about a module.
pub enum Notice {
    Built(Result<Interface, Error>),
    Effects(Vec<Effect>),
    Worked(Outcome),
}

/// The way to the loop. A simulated one is never asleep.
#[derive(Clone)]
struct Post(Sender<(ModuleId, Notice)>, Option<Arc<Waker>>);

impl Post {
    fn send(&self, id: ModuleId, notice: Notice) {
        // Either fails only when the loop has ended.
        let _ = self.0.send((id, notice));
        let _ = self.1.as_deref().map(Waker::wake);
    }
}

#[derive(Default)]
struct Pool {
    works: VecDeque<(ModuleId, Work)>,
    idle: usize,
}

pub struct Threads {
    post: Post,
    notices: Receiver<(ModuleId, Notice)>,
    pool: Arc<(Mutex<Pool>, Condvar)>,
    workers: usize,
}

impl Threads {
    pub fn new(waker: Option<Waker>) -> Threads {
        let (sender, notices) = mpsc::channel();
        Threads { post: Post(sender, waker.map(Arc::new)), notices, pool: Arc::default(), workers: 0 }
    }

    pub fn notices(&self) -> Vec<(ModuleId, Notice)> {
        self.notices.try_iter().collect()
    }

    /// Does work on an idle worker, or on a new one.
    pub fn offload(&mut self, id: ModuleId, work: Work) {
        let mut pool = self.pool.0.lock().unwrap_or_else(PoisonError::into_inner);
        pool.works.push_back((id, work));
        let all_are_busy = pool.works.len() > pool.idle;
        drop(pool);
        self.pool.1.notify_one();
        if all_are_busy && self.workers < MAX_WORKERS {
            let (pool, post) = (self.pool.clone(), self.post.clone());
            self.workers += usize::from(start("worker", move || serve(&pool, &post)).is_ok());
        }
        // With no thread to be had, the loop does the work itself.
        if self.workers == 0 {
            let works = std::mem::take(&mut self.pool.0.lock().unwrap_or_else(PoisonError::into_inner).works);
            works.into_iter().for_each(|(id, work)| self.post.send(id, Notice::Worked(work.run())));
        }
    }

    /// Builds and runs a module on a thread of its own.
    pub fn spawn(&self, id: ModuleId, spec: &'static ModuleSpec, setup: Setup) -> Result<ModuleThread, Error> {
        let ((batches, inputs), post) = (mpsc::channel(), self.post.clone());
        start(spec.name, move || match (spec.build)(&setup) {
            Ok(mut module) => {
                post.send(id, Notice::Built(Ok(module.attach(setup.rank))));
                drop(setup);
                host(module, &inputs, |effects| post.send(id, Notice::Effects(effects)));
            }
            Err(error) => post.send(id, Notice::Built(Err(error))),
        })?;
        Ok(ModuleThread { batches, batch: Vec::new() })
    }
}

fn start(name: &str, body: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    let spawned = thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(body);
    spawned.map(drop).map_err(|error| Error::from(error).context("cannot start a thread"))
}

fn serve((pool, wanted): &(Mutex<Pool>, Condvar), post: &Post) {
    loop {
        let mut pool = pool.lock().unwrap_or_else(PoisonError::into_inner);
        pool.idle += 1;
        pool = wanted.wait_while(pool, |pool| pool.works.is_empty()).unwrap_or_else(PoisonError::into_inner);
        pool.idle -= 1;
        let next = pool.works.pop_front();
        drop(pool);
        next.into_iter().for_each(|(id, work)| post.send(id, Notice::Worked(work.run())));
    }
}

/// Runs a module until it has stopped or the broker has dropped it.
fn host(mut module: Box<dyn Module>, inputs: &Receiver<Vec<Input>>, emit: impl Fn(Vec<Effect>)) {
    loop {
        let patience = module.deadline().map_or(Duration::MAX, |deadline| deadline.since(clock::steady_now()));
        let first = match inputs.recv_timeout(patience) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        let (batches, mut effects) = (first.into_iter().chain(inputs.try_iter()).collect::<Vec<_>>(), Vec::new());
        let now = clock::steady_now();
        batches.into_iter().flatten().for_each(|input| module.handle(input, now, &mut effects));
        module.flush(clock::steady_now(), &mut effects);
        let has_ended = effects.iter().any(|effect| matches!(effect, Effect::Done(Phase::Stop) | Effect::Fail(_)));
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
        // The thread has gone only if its module has ended, which a notice will say.
        let _ = self.batches.send(std::mem::take(&mut self.batch));
    }
}
