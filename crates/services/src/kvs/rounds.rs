// SPDX-License-Identifier: MPL-2.0
//! Takes turns at the store's writer.
//!
//! A round commits every transaction that waits, with one write and one sync, and then runs the tasks that wait, in
//! order. It runs on another thread unless it is sure to be quick. What arrives meanwhile makes up the next round, so
//! the groups grow with the load. The queues are bounded by the requests that the broker lets be open.

use std::collections::VecDeque;
use std::mem;
use std::task::Poll;

use ferroflux_store::{Commit, Transaction, Versions, Writer};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error};

use super::{Cx, Kvs};

/// Without a sync, a round that writes no more than this is quicker than a change of thread.
const QUICK_BYTES: usize = 1 << 22;

type Then<T> = Box<dyn FnOnce(&mut Kvs, Result<T, Error>, &mut Cx) + Send>;

/// What follows a task, back in the loop.
type Sequel = Box<dyn FnOnce(&mut Kvs, &mut Cx) + Send>;

/// Work for the writer. It is called in each round until it gives its sequel.
type Task = Box<dyn FnMut(&mut Writer) -> Option<Sequel> + Send>;

/// Work for the writer after which nothing that was found in an earlier view may be given to it.
type Switch = Box<dyn FnOnce(&mut Writer) -> Result<(), Error> + Send>;

#[derive(Default)]
pub(super) struct Counts {
    pub commits: u64,
    pub failures: u64,
    pub writes: u64,
}

pub(super) struct Rounds {
    /// Absent during a round.
    writer: Option<Box<Writer>>,
    transactions: Vec<(Transaction, Then<u64>)>,
    /// One of the transactions needs a version of its own.
    pub keeps_versions: bool,
    tasks: VecDeque<Task>,
    /// What ends a garbage collection, and what follows that.
    switch: Option<(Switch, Then<u64>)>,
    /// The last commit failed because of the disk.
    is_failing: bool,
    pub counts: Counts,
    pub log_size: u64,
}

/// The end of a round.
struct Done {
    writer: Box<Writer>,
    commits: Vec<(Result<Commit, Error>, Then<u64>)>,
    unfinished: VecDeque<Task>,
    sequels: Vec<Sequel>,
}

impl Rounds {
    pub fn new(writer: Writer) -> Rounds {
        Rounds {
            log_size: writer.log_size(),
            writer: Some(Box::new(writer)),
            transactions: Vec::new(),
            keeps_versions: false,
            tasks: VecDeque::new(),
            switch: None,
            is_failing: false,
            counts: Counts::default(),
        }
    }

    /// Commits a transaction. `then` gets the new version. With [`Rounds::keeps_versions`], the view is at exactly
    /// that meanwhile.
    pub fn commit(
        &mut self,
        transaction: Transaction,
        then: impl FnOnce(&mut Kvs, Result<u64, Error>, &mut Cx) + Send + 'static,
    ) {
        self.transactions.push((transaction, Box::new(then)));
    }

    /// Has the writer do some work, over as many rounds as it takes.
    pub fn task<T: Send + 'static>(
        &mut self,
        mut work: impl FnMut(&mut Writer) -> Poll<Result<T, Error>> + Send + 'static,
        then: impl FnOnce(&mut Kvs, Result<T, Error>, &mut Cx) + Send + 'static,
    ) {
        let mut then = Some(then);
        self.tasks.push_back(Box::new(move |writer| {
            let Poll::Ready(result) = work(writer) else { return None };
            then.take().map(|then| Box::new(|kvs: &mut Kvs, cx: &mut Cx| then(kvs, result, cx)) as Sequel)
        }));
    }

    /// Ends a garbage collection. `then` gets the size of the store.
    pub fn switch(
        &mut self,
        work: impl FnOnce(&mut Writer) -> Result<(), Error> + Send + 'static,
        then: impl FnOnce(&mut Kvs, Result<u64, Error>, &mut Cx) + Send + 'static,
    ) {
        self.switch = Some((Box::new(work), Box::new(then)));
    }

    /// Gives up the writer for good, if it has nothing to do.
    pub fn retire(&mut self) -> Option<Box<Writer>> {
        if self.has_work() { None } else { self.writer.take() }
    }

    pub fn report_warnings(&mut self, cx: &mut Cx) {
        let warnings = self.writer.iter_mut().flat_map(|writer| writer.take_warnings());
        warnings.for_each(|warning| cx.log(Level::Warning, warning));
    }

    fn has_work(&self) -> bool {
        !self.transactions.is_empty() || !self.tasks.is_empty() || self.switch.is_some()
    }

    fn is_quick(&self, writer: &Writer) -> bool {
        let transactions = self.transactions.iter().map(|(transaction, _)| transaction);
        self.tasks.is_empty()
            && writer.is_quick()
            && !transactions.clone().any(Transaction::has_objects)
            && transactions.map(Transaction::size).sum::<usize>() <= QUICK_BYTES
    }
}

impl Kvs {
    /// Starts the next round, unless one is under way.
    pub(super) fn run_rounds(&mut self, cx: &mut Cx) {
        while self.rounds.has_work()
            && let Some(writer) = self.rounds.writer.take()
        {
            let is_quick = self.rounds.is_quick(&writer);
            let tasks = mem::take(&mut self.rounds.tasks);
            if let Some((work, then)) = self.rounds.switch.take() {
                return cx.offload(move || switch(writer, tasks, work, then), Kvs::end_round);
            }
            let transactions = mem::take(&mut self.rounds.transactions);
            let is_each_seen = mem::take(&mut self.rounds.keeps_versions) || self.waiting.has_watchers();
            let versions = if is_each_seen { Versions::Each } else { Versions::Last };
            let work = move || round(writer, transactions, versions, tasks);
            if is_quick {
                self.end_round(work(), cx);
            } else {
                cx.offload(work, Kvs::end_round);
            }
        }
        self.end_if_closed(cx);
    }

    fn end_round(&mut self, Done { writer, commits, mut unfinished, sequels }: Done, cx: &mut Cx) {
        self.note_health(writer.failure(), cx);
        unfinished.append(&mut self.rounds.tasks);
        self.rounds.tasks = unfinished;
        self.rounds.counts.writes += u64::from(writer.log_size() > self.rounds.log_size);
        self.rounds.log_size = writer.log_size();
        self.rounds.writer = Some(writer);
        self.rounds.report_warnings(cx);
        for (result, then) in commits {
            self.rounds.counts.commits += 1;
            self.rounds.counts.failures += u64::from(result.is_err());
            let version = result.map(|commit| self.publish(commit, cx));
            then(self, version, cx);
        }
        sequels.into_iter().for_each(|sequel| sequel(self, cx));
    }

    /// Says in the log when the disk begins to refuse writes, and when it stops.
    fn note_health(&mut self, failure: Option<&Error>, cx: &mut Cx) {
        match (mem::replace(&mut self.rounds.is_failing, failure.is_some()), failure) {
            (false, Some(error)) => {
                // A purge alone frees no room, which nobody would guess.
                let remedy = ". To make room, use `flux job purge` and then `flux gc`";
                let remedy = if error.errno == Errno::ENOSPC { remedy } else { "" };
                cx.log(Level::Error, format_args!("{error}; changes are refused for now{remedy}"));
            }
            (true, None) => cx.log(Level::Notice, "the store can be written again"),
            _ => {}
        }
    }
}

fn round(
    mut writer: Box<Writer>,
    transactions: Vec<(Transaction, Then<u64>)>,
    versions: Versions,
    mut tasks: VecDeque<Task>,
) -> Done {
    let (transactions, thens): (Vec<_>, Vec<_>) = transactions.into_iter().unzip();
    let commits = writer.commit(&transactions, versions).into_iter().zip(thens).collect();
    let mut sequels = Vec::new();
    while let Some(sequel) = tasks.front_mut().and_then(|task| task(&mut writer)) {
        tasks.pop_front();
        sequels.push(sequel);
    }
    Done { writer, commits, unfinished: tasks, sequels }
}

/// Tasks hold parts of the old generation, so all must end first. A task that is made meanwhile holds none: only a
/// commit's sequel gives one any, and this round has no commits.
fn switch(mut writer: Box<Writer>, tasks: VecDeque<Task>, work: Switch, then: Then<u64>) -> Done {
    let finish = |mut task: Task| std::iter::repeat_with(|| task(&mut writer)).flatten().next();
    let mut sequels: Vec<Sequel> = tasks.into_iter().filter_map(finish).collect();
    let size = work(&mut writer).and_then(|()| writer.disk_size());
    let view = writer.view().clone();
    sequels.push(Box::new(move |kvs, cx| {
        kvs.view = view;
        then(kvs, size, cx);
    }));
    Done { writer, commits: Vec::new(), unfinished: VecDeque::new(), sequels }
}
