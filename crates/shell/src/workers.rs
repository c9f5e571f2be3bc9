// SPDX-License-Identifier: MPL-2.0
//! The threads that do whatever may block.
//!
//! A few serve as long as work moves. When it stalls behind threads that hang, another is added. None ever ends,
//! because a task is killed when the thread that started it does.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use ferroflux_sys::spawn::Spawner;
use mio::Waker;

const USUAL_THREADS: usize = 4;
const MOST_THREADS: usize = 1024;
const STALL: Duration = Duration::from_millis(100);

type Work<T> = Box<dyn FnOnce(&mut Spawner) -> T + Send>;

/// A pool whose works yield a `T`.
pub struct Workers<T> {
    shared: Arc<Shared<T>>,
    threads: usize,
}

struct Shared<T> {
    state: Mutex<State<T>>,
    available: Condvar,
    waker: Waker,
}

struct State<T> {
    works: VecDeque<Work<T>>,
    results: Vec<T>,
    idle_threads: usize,
    last_progress: Instant,
}

impl<T: Send + 'static> Workers<T> {
    /// A pool with one thread, which uses `waker` to say that it has results.
    pub fn new(waker: Waker) -> io::Result<Self> {
        let state =
            State { works: VecDeque::new(), results: Vec::new(), idle_threads: 0, last_progress: Instant::now() };
        let shared = Arc::new(Shared { state: Mutex::new(state), available: Condvar::new(), waker });
        let mut workers = Workers { shared, threads: 0 };
        workers.add_thread().map(|()| workers)
    }

    pub fn submit(&mut self, work: impl FnOnce(&mut Spawner) -> T + Send + 'static) {
        let mut state = self.shared.lock();
        if state.works.is_empty() {
            state.last_progress = Instant::now();
        }
        state.works.push_back(Box::new(work));
        let has_taker = state.idle_threads >= state.works.len();
        drop(state);
        if has_taker {
            self.shared.available.notify_one();
        } else if self.threads < USUAL_THREADS {
            // Without another thread the work only waits longer.
            let _ = self.add_thread();
        }
    }

    pub fn take_results(&mut self) -> Vec<T> {
        mem::take(&mut self.shared.lock().results)
    }

    /// Adds a thread if work has stalled, and says when to look again.
    pub fn relieve(&mut self) -> Option<Duration> {
        let mut state = self.shared.lock();
        if state.works.len() <= state.idle_threads {
            return None;
        }
        if state.last_progress.elapsed() >= STALL && self.threads < MOST_THREADS {
            state.last_progress = Instant::now();
            drop(state);
            let _ = self.add_thread();
        }
        Some(STALL)
    }

    fn add_thread(&mut self) -> io::Result<()> {
        let shared = self.shared.clone();
        thread::Builder::new().name("worker".into()).spawn(move || shared.serve())?;
        self.threads += 1;
        Ok(())
    }
}

impl<T> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let mut spawner = Spawner::new();
        loop {
            let result = self.next_work()(&mut spawner);
            let mut state = self.lock();
            state.results.push(result);
            let is_first = state.results.len() == 1;
            drop(state);
            if is_first {
                self.waker.wake().expect("an eventfd can always be written");
            }
        }
    }

    fn next_work(&self) -> Work<T> {
        let mut state = self.lock();
        loop {
            if let Some(work) = state.works.pop_front() {
                state.last_progress = Instant::now();
                return work;
            }
            state.idle_threads += 1;
            state = self.available.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.idle_threads -= 1;
        }
    }
}
