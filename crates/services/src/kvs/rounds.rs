// SPDX-License-Identifier: MPL-2.0
//! Group commit: schedules all work on the store's one writer, in rounds.
//!
//! A round commits every transaction that waits, with one write and one sync, and then runs the tasks that wait, in
//! order. It runs on another thread unless it is sure to be quick. Work that arrives meanwhile forms the next round, so
//! the groups grow with the load. The queues are bounded by the requests that the broker lets be open.

use std::collections::VecDeque;
use std::mem;
use std::task::Poll;

use ferroflux_store::{Commit, StoreTransaction, Versions, Writer};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error};

use super::{Cx, Kvs};

/// Without a sync, a round that writes no more than this is quicker than a change of thread.
const QUICK_BYTES: usize = 1 << 22;

type OnResult<T> = Box<dyn FnOnce(&mut Kvs, Result<T, Error>, &mut Cx) + Send>;

/// The continuation of a finished task, with its result. It runs in the broker's loop.
type Completion = Box<dyn FnOnce(&mut Kvs, &mut Cx) + Send>;

/// Work for the writer. It is called once in each round until it returns its completion, so that long work never
/// holds up commits for long.
type WriterTask = Box<dyn FnMut(&mut Writer) -> Option<Completion> + Send>;

/// The last step of a garbage collection, which switches the writer to a new generation of the log. Afterwards the
/// writer must not be given anything from an earlier view, since that refers to places in the old generation.
type GenerationSwitch = Box<dyn FnOnce(&mut Writer) -> Result<(), Error> + Send>;

#[derive(Default)]
pub(super) struct CommitCounts {
    pub commits: u64,
    pub failures: u64,
    pub writes: u64,
}

pub(super) struct Rounds {
    /// Absent during a round.
    writer: Option<Box<Writer>>,
    transactions: Vec<(StoreTransaction, OnResult<u64>)>,
    /// One of the transactions needs a version of its own.
    pub keeps_versions: bool,
    tasks: VecDeque<WriterTask>,
    /// The last step of a garbage collection, and its continuation.
    switch: Option<(GenerationSwitch, OnResult<u64>)>,
    /// The last commit failed because of the disk.
    is_failing: bool,
    pub counts: CommitCounts,
    pub log_size: u64,
}

/// The results of a round, with the writer that it had taken.
struct RoundResult {
    writer: Box<Writer>,
    commits: Vec<(Result<Commit, Error>, OnResult<u64>)>,
    unfinished: VecDeque<WriterTask>,
    completions: Vec<Completion>,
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
            counts: CommitCounts::default(),
        }
    }

    /// Commits a transaction. `then` gets the new version. With [`Rounds::keeps_versions`], the view is at exactly
    /// that version while `then` runs.
    pub fn commit(
        &mut self,
        transaction: StoreTransaction,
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
            then.take()
                .map(|then| Box::new(|kvs: &mut Kvs, cx: &mut Cx| then(kvs, result, cx)) as Completion)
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
        for warning in self.writer.iter_mut().flat_map(|writer| writer.take_warnings()) {
            cx.log(Level::Warning, warning);
        }
    }

    fn has_work(&self) -> bool {
        !self.transactions.is_empty() || !self.tasks.is_empty() || self.switch.is_some()
    }

    fn is_quick(&self, writer: &Writer) -> bool {
        let transactions = self.transactions.iter().map(|(transaction, _)| transaction);
        self.tasks.is_empty()
            && writer.is_quick()
            && !transactions.clone().any(StoreTransaction::has_objects)
            && transactions.map(StoreTransaction::size).sum::<usize>() <= QUICK_BYTES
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
            // A group of commits normally makes one new view. Watches and flux-core's commits need one for each commit.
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

    fn end_round(
        &mut self,
        RoundResult {
            writer,
            commits,
            mut unfinished,
            completions,
        }: RoundResult,
        cx: &mut Cx,
    ) {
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
        for completion in completions {
            completion(self, cx);
        }
    }

    /// Says in the log when the disk begins to refuse writes, and when it stops.
    fn note_health(&mut self, failure: Option<&Error>, cx: &mut Cx) {
        match (mem::replace(&mut self.rounds.is_failing, failure.is_some()), failure) {
            (false, Some(error)) => {
                // A purge alone frees no room, which nobody would guess.
                let remedy = ". To make room, use `flux job purge` and then `flux gc`";
                let remedy = if error.errno == Errno::ENOSPC { remedy } else { "" };
                cx.log(
                    Level::Error,
                    format_args!("{error}; changes are refused for now{remedy}"),
                );
            }
            (true, None) => cx.log(Level::Notice, "the store can be written again"),
            _ => {}
        }
    }
}

fn round(
    mut writer: Box<Writer>,
    transactions: Vec<(StoreTransaction, OnResult<u64>)>,
    versions: Versions,
    mut tasks: VecDeque<WriterTask>,
) -> RoundResult {
    let (transactions, thens): (Vec<_>, Vec<_>) = transactions.into_iter().unzip();
    let commits = writer.commit(&transactions, versions).into_iter().zip(thens).collect();
    let mut completions = Vec::new();
    while let Some(completion) = tasks.front_mut().and_then(|task| task(&mut writer)) {
        tasks.pop_front();
        completions.push(completion);
    }
    RoundResult {
        writer,
        commits,
        unfinished: tasks,
        completions,
    }
}

/// The round that ends a garbage collection. Unfinished tasks may refer to the old generation, so all are run to their
/// end first. A task that is queued during this round cannot refer to it: only the continuation of a commit gives a task
/// part of a view, and this round has no commits.
fn switch(
    mut writer: Box<Writer>,
    tasks: VecDeque<WriterTask>,
    work: GenerationSwitch,
    then: OnResult<u64>,
) -> RoundResult {
    let finish = |mut task: WriterTask| std::iter::repeat_with(|| task(&mut writer)).flatten().next();
    let mut completions: Vec<Completion> = tasks.into_iter().filter_map(finish).collect();
    let size = work(&mut writer).and_then(|()| writer.disk_size());
    let view = writer.view().clone();
    completions.push(Box::new(move |kvs, cx| {
        kvs.view = view;
        then(kvs, size, cx);
    }));
    RoundResult {
        writer,
        commits: Vec::new(),
        unfinished: VecDeque::new(),
        completions,
    }
}
