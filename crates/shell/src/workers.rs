// SPDX-License-Identifier: MPL-2.0
//! The threads that do all work that may block.
//!
//! A few threads are enough while work makes progress. When it stalls behind threads that hang, another is added. No
//! thread ever exits, because the kernel kills a task when the thread that started it does.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use ferroflux_sys::affinity::CpuMask;
use ferroflux_sys::spawn::Spawner;
use mio::Waker;
use rustix::process::Pid;
use rustix::thread::gettid;

const USUAL_THREADS: usize = 4;
const MAX_THREADS: usize = 1024;
const STALL: Duration = Duration::from_millis(100);

type Work<T> = Box<dyn FnOnce(&mut Spawner) -> T + Send>;

/// A pool whose work items each yield a `T`.
pub struct Workers<T> {
    pool: Arc<WorkerPool<T>>,
    threads: usize,
}

struct WorkerPool<T> {
    state: Mutex<PoolState<T>>,
    waker: Waker,
    /// The processors of the whole process.
    processors: CpuMask,
}

struct PoolState<T> {
    /// The work that found no idle thread.
    queue: VecDeque<Work<T>>,
    results: Vec<T>,
    workers: Vec<Worker<T>>,
    last_progress: Instant,
}

/// The state of one thread.
struct Worker<T> {
    id: Pid,
    processors: CpuMask,
    is_idle: bool,
    assigned: Option<Work<T>>,
    wakeup: Arc<Condvar>,
}

impl<T> Worker<T> {
    fn bind(&mut self, processors: &CpuMask) {
        if self.processors != *processors && processors.bind(Some(self.id)).is_ok() {
            self.processors = processors.clone();
        }
    }
}

impl<T: Send + 'static> Workers<T> {
    /// A pool with one thread, which uses `waker` to say that it has results.
    pub fn new(waker: Waker) -> io::Result<Self> {
        let state = PoolState {
            queue: VecDeque::new(),
            results: Vec::new(),
            workers: Vec::new(),
            last_progress: Instant::now(),
        };
        let pool = Arc::new(WorkerPool {
            state: Mutex::new(state),
            waker,
            processors: CpuMask::of_this_thread()?,
        });
        let mut workers = Workers { pool, threads: 0 };
        workers.add_thread().map(|()| workers)
    }

    /// The processors that the process may run on.
    pub fn processors(&self) -> CpuMask {
        self.pool.processors.clone()
    }

    pub fn submit(&mut self, work: impl FnOnce(&mut Spawner) -> T + Send + 'static) {
        self.submit_on(&self.processors(), work);
    }

    /// Runs the work on `processors` if a thread is idle. A process that it spawns inherits them, unless it is given
    /// others.
    pub fn submit_on(&mut self, processors: &CpuMask, work: impl FnOnce(&mut Spawner) -> T + Send + 'static) {
        let mut state = self.pool.lock();
        let idle = state.workers.iter_mut().filter(|worker| worker.is_idle);
        if let Some(worker) = idle.min_by_key(|worker| worker.processors != *processors) {
            worker.bind(processors);
            worker.is_idle = false;
            worker.assigned = Some(Box::new(work));
            let wakeup = worker.wakeup.clone();
            drop(state);
            return wakeup.notify_one();
        }
        if state.queue.is_empty() {
            state.last_progress = Instant::now();
        }
        state.queue.push_back(Box::new(work));
        drop(state);
        if self.threads < USUAL_THREADS {
            // Without another thread the work only waits longer.
            let _ = self.add_thread();
        }
    }

    pub fn take_results(&mut self) -> Vec<T> {
        mem::take(&mut self.pool.lock().results)
    }

    /// Adds a thread if work has stalled, and returns when to check again.
    pub fn grow_if_stalled(&mut self) -> Option<Duration> {
        let mut state = self.pool.lock();
        if state.queue.is_empty() {
            return None;
        }
        if state.last_progress.elapsed() >= STALL && self.threads < MAX_THREADS {
            state.last_progress = Instant::now();
            drop(state);
            let _ = self.add_thread();
        }
        Some(STALL)
    }

    fn add_thread(&mut self) -> io::Result<()> {
        let pool = self.pool.clone();
        thread::Builder::new()
            .name("worker".into())
            .spawn(move || pool.serve())?;
        self.threads += 1;
        Ok(())
    }
}

impl<T> WorkerPool<T> {
    fn lock(&self) -> MutexGuard<'_, PoolState<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let mut spawner = Spawner::new();
        let wakeup = Arc::new(Condvar::new());
        let mut state = self.lock();
        let number = state.workers.len();
        let (id, processors) = (gettid(), self.processors.clone());
        state.workers.push(Worker {
            id,
            processors,
            is_idle: false,
            assigned: None,
            wakeup: wakeup.clone(),
        });
        let mut next = self.take_work(&mut state, number);
        drop(state);
        loop {
            let work = next.unwrap_or_else(|| {
                let state = wakeup.wait_while(self.lock(), |state| state.workers[number].assigned.is_none());
                state.unwrap_or_else(PoisonError::into_inner).workers[number]
                    .assigned
                    .take()
                    .expect("it was waited for")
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
    fn take_work(&self, state: &mut PoolState<T>, number: usize) -> Option<Work<T>> {
        let (work, worker) = (state.queue.pop_front(), &mut state.workers[number]);
        worker.is_idle = work.is_none();
        if work.is_some() {
            worker.bind(&self.processors);
            state.last_progress = Instant::now();
        }
        work
    }
}
