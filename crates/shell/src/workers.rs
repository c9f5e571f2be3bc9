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
use rustix::process::Pid;
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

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
    waker: Waker,
    /// Those of the process.
    processors: CpuSet,
}

struct State<T> {
    /// What found no idle thread.
    works: VecDeque<Work<T>>,
    results: Vec<T>,
    seats: Vec<Seat<T>>,
    last_progress: Instant,
}

/// A thread.
struct Seat<T> {
    id: Pid,
    processors: CpuSet,
    is_idle: bool,
    handed: Option<Work<T>>,
    bell: Arc<Condvar>,
}

impl<T> Seat<T> {
    fn bind(&mut self, processors: &CpuSet) {
        if self.processors != *processors && sched_setaffinity(Some(self.id), processors).is_ok() {
            self.processors = *processors;
        }
    }
}

impl<T: Send + 'static> Workers<T> {
    /// A pool with one thread, which uses `waker` to say that it has results.
    pub fn new(waker: Waker) -> io::Result<Self> {
        let state =
            State { works: VecDeque::new(), results: Vec::new(), seats: Vec::new(), last_progress: Instant::now() };
        let shared = Arc::new(Shared { state: Mutex::new(state), waker, processors: sched_getaffinity(None)? });
        let mut workers = Workers { shared, threads: 0 };
        workers.add_thread().map(|()| workers)
    }

    /// The processors that the process may run on.
    pub fn processors(&self) -> CpuSet {
        self.shared.processors
    }

    pub fn submit(&mut self, work: impl FnOnce(&mut Spawner) -> T + Send + 'static) {
        self.submit_on(&self.processors(), work);
    }

    /// Has the work done on `processors` if a thread is idle. What it spawns must be given its own.
    pub fn submit_on(&mut self, processors: &CpuSet, work: impl FnOnce(&mut Spawner) -> T + Send + 'static) {
        let mut state = self.shared.lock();
        let idle = state.seats.iter_mut().filter(|seat| seat.is_idle);
        if let Some(seat) = idle.min_by_key(|seat| seat.processors != *processors) {
            seat.bind(processors);
            seat.is_idle = false;
            seat.handed = Some(Box::new(work));
            let bell = seat.bell.clone();
            drop(state);
            return bell.notify_one();
        }
        if state.works.is_empty() {
            state.last_progress = Instant::now();
        }
        state.works.push_back(Box::new(work));
        drop(state);
        if self.threads < USUAL_THREADS {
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
        if state.works.is_empty() {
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
        let (mut spawner, bell) = (Spawner::new(), Arc::new(Condvar::new()));
        let mut state = self.lock();
        let number = state.seats.len();
        let (id, processors) = (gettid(), self.processors);
        state.seats.push(Seat { id, processors, is_idle: false, handed: None, bell: bell.clone() });
        let mut next = self.take_work(&mut state, number);
        drop(state);
        loop {
            let work = next.unwrap_or_else(|| {
                let state = bell.wait_while(self.lock(), |state| state.seats[number].handed.is_none());
                state.unwrap_or_else(PoisonError::into_inner).seats[number].handed.take().expect("it was waited for")
            });
            let result = work(&mut spawner);
            let mut state = self.lock();
            state.results.push(result);
            let is_first = state.results.len() == 1;
            next = self.take_work(&mut state, number);
            drop(state);
            if is_first {
                self.waker.wake().expect("an eventfd can always be written");
            }
        }
    }

    /// The next work that waits. Without any, the thread is idle from now on.
    fn take_work(&self, state: &mut State<T>, number: usize) -> Option<Work<T>> {
        let (work, seat) = (state.works.pop_front(), &mut state.seats[number]);
        seat.is_idle = work.is_none();
        if work.is_some() {
            seat.bind(&self.processors);
            state.last_progress = Instant::now();
        }
        work
    }
}
