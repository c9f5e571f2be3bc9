// SPDX-License-Identifier: MPL-2.0
//! Taking over the jobs that an earlier job manager left in the KVS.
//!
//! The ledger says which jobs are active, and their eventlogs are replayed. With no ledger, the directory `job` is
//! walked and every eventlog is replayed. A job whose record is damaged is reported and passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::{Hostlist, Idset, JobId, Timestamp};
use ferroflux_job::{Event, Fold, JobEvent, Object, Released, State, object, parse_eventlog};
use ferroflux_jobspec::{Demand, Dependency, Summary};
use ferroflux_resource::ResourceSet;
use ferroflux_service::Setup;
use ferroflux_store::archive::{RESTORED_KEY, Source};
use ferroflux_wire::proto::broker::StateWait;
use ferroflux_wire::proto::job_manager::Started;
use ferroflux_wire::proto::kvs::{Data, EntryKind, List, Read};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error};

use super::exec::Launch;
use super::history::Finished;
use super::hooks::Kind;
use super::job::{self, Job};
use super::lease::Lease;
use super::ledger::{self, Row};
use super::queue::{CHECKPOINT_KEY, Checkpoint};
use super::{Cx, JobManager, Task, record};
use crate::common::unless_zero;

#[derive(Default)]
pub(super) struct Restart {
    /// Requests that arrived too early.
    pub held: Vec<Task>,
    /// The jobs whose records are yet to be read.
    unread: BTreeSet<JobId>,
    /// How many directories are being listed.
    listing: usize,
    active: Vec<Survivor>,
    inactive: Vec<(JobId, Finished)>,
    /// What housekeeping held.
    chores: BTreeMap<JobId, Lease>,
    /// The jobspec that was read last, which the next job most likely has too.
    last_jobspec: Option<(Bytes, Outline)>,
    /// The host of each broker.
    hosts: Arc<Hostlist>,
    is_in_recovery: bool,
    /// What the records were dumped from, if this is the first ordinary start since they were restored.
    restored_from: Option<Source>,
}

impl Restart {
    pub fn new(setup: &Setup) -> Restart {
        Restart { hosts: setup.hosts.clone(), is_in_recovery: setup.is_in_recovery(), ..Restart::default() }
    }
}

/// What is needed of a jobspec.
type Outline = (Arc<Demand>, Arc<Summary>, Arc<[Dependency]>);

/// What is known of an active job beyond its [`Job`].
pub(super) struct Survivor {
    pub id: JobId,
    /// The dependencies in its jobspec.
    pub declared: Arc<[Dependency]>,
    /// The descriptions of those that are not met.
    pub unmet: Vec<Arc<str>>,
    /// The ranks that the execution service has released.
    released: Idset,
}

/// A job's directory is so many levels below `job`.
pub(super) const DIRECTORY_DEPTH: usize = 4;
/// How many bytes of the ledger, and how many records, are held at a time. A jobspec may hold files of many megabytes.
const LEDGER_PORTION: u64 = if cfg!(test) { 100 } else { 1 << 20 };
const RECORDS_AT_A_TIME: usize = 16;

impl JobManager {
    pub(super) fn begin_restart(&mut self, cx: &mut Cx) {
        record::read_keys([CHECKPOINT_KEY, RESTORED_KEY], cx, |manager, values, cx| {
            let restart = manager.restart.get_or_insert_default();
            if let Ok(source) = &values[1]
                && !restart.is_in_recovery
            {
                restart.restored_from = Some(Source::named(source));
            }
            match optional(values[0].clone()).and_then(|checkpoint| manager.take_checkpoint(checkpoint)) {
                Ok(()) => manager.read_ledger(0, Vec::new(), cx),
                Err(error) => cx.fail(error.context("cannot read the job manager's state")),
            }
        });
    }

    /// Reads the ledger from `offset` on, a portion at a time. `unread` is the start of the row that is cut there.
    fn read_ledger(&mut self, offset: u64, mut unread: Vec<u8>, cx: &mut Cx) {
        cx.call(Read::range(ledger::KEY, offset, LEDGER_PORTION), move |manager, portion, cx| {
            let Data { bytes, size } = match portion {
                Ok(portion) => portion,
                Err(error) if error.errno == Errno::ENOENT => return manager.list_directory("job".to_owned(), 1, cx),
                Err(error) if error.errno == Errno::EISDIR => return manager.rebuild_ledger(error, cx),
                Err(error) => return cx.fail(error.context("cannot read the job manager's state")),
            };
            let (end, earlier) = (offset + bytes.len() as u64, unread.len());
            unread.extend_from_slice(&bytes);
            let whole = memchr::memrchr(b'\n', &bytes).map_or(0, |newline| earlier + newline + 1);
            let whole = if end < size { whole } else { unread.len() };
            match manager.take_ledger(&unread[..whole]) {
                Ok(()) if end < size => manager.read_ledger(end, unread.split_off(whole), cx),
                Ok(()) => manager.read_records(cx),
                Err(error) => manager.rebuild_ledger(error, cx),
            }
        });
    }

    fn rebuild_ledger(&mut self, cause: Error, cx: &mut Cx) {
        cx.log(Level::Error, format_args!("{} is damaged, and will be rebuilt: {cause}", ledger::KEY));
        let restart = self.restart.get_or_insert_default();
        (restart.unread, restart.chores, self.history, self.waiters) = Default::default();
        self.commits.ledger.invalidate();
        self.list_directory("job".to_owned(), 1, cx);
    }

    fn take_checkpoint(&mut self, stored: Option<Bytes>) -> Result<(), Error> {
        let stop = self.settings.stop_queues_on_restart;
        if let Some(stored) = stored {
            let checkpoint: Checkpoint = record::from_json(&stored).map_err(|error| error.context(CHECKPOINT_KEY))?;
            self.intake.max_id = checkpoint.max_jobid;
            if self.restart.as_ref().is_some_and(|restart| restart.is_in_recovery) {
                self.queues.preserve_unconfigured(&checkpoint);
            }
            self.queues.restore(checkpoint, stop);
        }
        Ok(())
    }

    /// Takes in whole rows of the ledger.
    fn take_ledger(&mut self, rows: &[u8]) -> Result<(), Error> {
        let Restart { unread: active, chores, .. } = self.restart.get_or_insert_default();
        for row in ledger::rows(rows) {
            match row.map_err(Error::invalid)? {
                Row::New(ids) => active.extend(ids.iter()),
                Row::Done(id, finished, has_result) => {
                    active.remove(&id);
                    if has_result {
                        self.waiters.keep_result(id, finished.outcome.clone());
                    }
                    self.intake.max_id = self.intake.max_id.max(id);
                    self.history.add(id, finished);
                    self.commits.ledger.loose += 1;
                }
                Row::Past(page) => self.history.add_page(page, |id, result| {
                    self.intake.max_id = self.intake.max_id.max(id);
                    result.inspect(|&outcome| self.waiters.keep_result(id, outcome.clone()));
                })?,
                Row::Receipt(claim, receipt) => self.receipts.keep(claim, receipt.into_owned()),
                Row::Horizon(time) => self.receipts.horizon = self.receipts.horizon.max(time),
                Row::Reaped(ids) => ids.iter().for_each(|&id| self.waiters.drop_result(id)),
                Row::Purged(ids) => {
                    ids.iter().for_each(|&id| self.history.remove(id));
                    self.commits.ledger.waste += ids.len();
                }
                Row::Chore(id, lease) => {
                    chores.remove(&id);
                    chores.extend(lease.map(|lease| (id, lease)));
                    self.commits.ledger.waste += 1;
                }
            }
        }
        Ok(())
    }

    /// Finds the jobs below a directory.
    fn list_directory(&mut self, path: String, depth: usize, cx: &mut Cx) {
        self.restart.get_or_insert_default().listing += 1;
        cx.call(List { key: path.as_str().into() }, move |manager, listing, cx| {
            let entries = match optional(listing) {
                Ok(listing) => listing.map(|listing| listing.entries).unwrap_or_default(),
                Err(error) => return cx.fail(error.context(format_args!("cannot list {path}"))),
            };
            for entry in entries.into_iter().filter(|entry| entry.kind == EntryKind::Directory) {
                let below = format!("{path}.{}", entry.name);
                if depth < DIRECTORY_DEPTH {
                    manager.list_directory(below, depth + 1, cx);
                } else if let Ok(id) = below.parse() {
                    manager.restart.get_or_insert_default().unread.insert(id);
                    manager.commits.ledger.invalidate();
                    manager.receipts.horizon = cx.wall_time();
                }
            }
            let restart = manager.restart.get_or_insert_default();
            restart.listing -= 1;
            if restart.listing == 0 {
                manager.read_records(cx);
            }
        });
    }

    /// Reads the next records, or ends the restart.
    fn read_records(&mut self, cx: &mut Cx) {
        let unread = &mut self.restart.get_or_insert_default().unread;
        let ids: Vec<_> = std::iter::from_fn(|| unread.pop_first()).take(RECORDS_AT_A_TIME).collect();
        if ids.is_empty() {
            return self.end_restart(cx);
        }
        let keys: Vec<_> = ids.iter().flat_map(|id| record::KEYS.map(|key| id.kvs_key(key))).collect();
        record::read_keys(keys, cx, |manager, values, cx| {
            for (id, values) in ids.into_iter().zip(values.as_chunks().0) {
                manager.intake.max_id = manager.intake.max_id.max(id);
                if let Err(error) = manager.replay(id, values.clone()) {
                    cx.log(Level::Error, format_args!("job {id} is passed over: {}: {error}", id.kvs_dir()));
                }
            }
            manager.read_records(cx);
        });
    }

    fn replay(&mut self, id: JobId, [eventlog, jobspec, resources]: [Result<Bytes, Error>; 3]) -> Result<(), Error> {
        let events: Result<Vec<_>, _> = parse_eventlog(&eventlog.map_err(|error| error.context("eventlog"))?).collect();
        let events = events.map_err(Error::invalid)?;
        if !events.first().is_some_and(|first| matches!(first.event, Event::Submit { .. })) {
            return Err(Error::invalid("the eventlog does not begin with a submit event"));
        }
        let mut fold = Fold::default();
        if let Some(end) = events.iter().find(|event| fold.apply(event) == Some(State::Inactive)) {
            self.restart.get_or_insert_default().inactive.push((id, Finished::of(&fold, end.timestamp)));
            return Ok(());
        }
        let past = Past::of(&events);
        let size = jobspec.as_ref().map_or(0, Bytes::len);
        let jobspec = jobspec.and_then(|stored| record::with_updates(stored, past.updates.as_deref()));
        let (demand, summary, declared) =
            jobspec.and_then(|jobspec| self.outline(jobspec)).map_err(|error| error.context("jobspec"))?;
        let mut job = Job::new(demand, summary);
        if fold.was_allocated() {
            let resources = resources.and_then(|stored| record::resources_from_json(&stored));
            let mut resources: ResourceSet = resources.map_err(|error| error.context("R"))?;
            past.expiration.inspect(|&time| resources.expiration = unless_zero(time));
            job.resources = Some(Arc::new(resources));
        }
        // A job that had neither started nor been held up by a prolog may have been started just before the end.
        let held_up = !fold.has_started() && (fold.prologs > 0 || past.had_epilog);
        if fold.holds_resources() && !fold.is_released() && !held_up {
            job.launch = Launch::Detached;
        }
        (job.fold, job.updates, job.recorded) = (fold, past.updates, true);
        (job.had_epilog, job.was_resized) = (past.had_epilog, past.was_resized);
        job.annotate(&past.annotations);
        self.count_job(id, job.fold.userid, size);
        self.jobs.insert(id, job);
        let survivor = Survivor { id, declared, unmet: past.unmet, released: past.released };
        self.restart.get_or_insert_default().active.push(survivor);
        Ok(())
    }

    fn outline(&mut self, text: Bytes) -> Result<Outline, Error> {
        let last = &mut self.restart.get_or_insert_default().last_jobspec;
        if let Some((_, outline)) = last.as_ref().filter(|(last, _)| *last == text) {
            return Ok(outline.clone());
        }
        let jobspec = record::jobspec_from_json(&text)?;
        let demand = self.intake.demands.intern(Demand::of(&jobspec).into());
        let summary = self.intake.summaries.intern(Summary::of(&jobspec).into());
        let outline = (demand, summary, jobspec.attributes.system.dependencies.into());
        Ok(last.insert((text, outline)).1.clone())
    }

    fn end_restart(&mut self, cx: &mut Cx) {
        let Restart { held, mut active, mut inactive, chores, hosts, restored_from, .. } =
            self.restart.take().unwrap_or_default();
        inactive.sort_by_key(|(_, finished)| finished.time);
        inactive.into_iter().for_each(|(id, finished)| self.history.add(id, finished));
        active.sort_by_key(|survivor| self.jobs[&survivor.id].fold.t_submit);
        active.iter().for_each(|survivor| self.resume(survivor, cx));
        self.restore_leases(&active, chores, cx);
        if let Some(source) = restored_from {
            self.finish_restore(source, &hosts, cx);
        }
        self.reattach_jobs(restored_from.is_some());
        self.resume_programs(cx);
        self.restore_dependencies(&active, cx);
        self.follow_queues(cx);
        active.iter().for_each(|survivor| self.advance(survivor.id, cx));
        // This has a ledger that was rebuilt written now, and not with the next job.
        self.after_commit(|_, _| {});
        cx.done();
        cx.publish(Started);
        held.into_iter().for_each(|task| task(self, cx));
    }

    fn resume(&mut self, &Survivor { id, .. }: &Survivor, cx: &mut Cx) {
        let job = &self.jobs[&id];
        let state = job.fold.state;
        self.intake.last_arrival = self.intake.last_arrival.max(job.fold.t_submit);
        self.running += usize::from(state.is_running());
        self.waiters.expect(job.fold.flags);
        if let Err(error) = self.settings.policies.queue(job.demand.queue.as_deref())
            && state.is_pending()
        {
            cx.log(Level::Warning, format_args!("job {id} waits until it is moved to another queue: {error}"));
        }
        if let Some(resources) = job.resources.clone().filter(|_| job.fold.holds_resources()) {
            self.leases.open(id, &job.fold, resources);
        }
        if state == State::Sched {
            self.post(id, Event::FluxRestart, cx);
        }
    }

    /// Has the execution service take up the jobs that may be running. After a restore it must first be able to read
    /// that they are lost.
    fn reattach_jobs(&mut self, is_restored: bool) {
        for id in self.select(|job| job.launch == Launch::Detached) {
            if is_restored {
                self.after_commit(move |manager, _| manager.executor.start_soon(id));
            } else {
                self.executor.start_soon(id);
            }
        }
    }

    /// Adds what housekeeping held to the leases of the jobs, and takes from them what had gone back already.
    fn restore_leases(&mut self, active: &[Survivor], chores: BTreeMap<JobId, Lease>, cx: &mut Cx) {
        for (id, lease) in chores {
            self.hooks.chores.entry(id).or_default().ranks = lease.held.ranks().clone();
            if let Err(error) = self.leases.rejoin(id, &lease.held) {
                cx.log(Level::Error, format_args!("housekeeping of job {id}: {error}"));
            }
            self.leases.0.entry(id).or_insert(lease);
        }
        if self.settings.epilog.is_none() {
            for Survivor { id, released, .. } in active.iter().filter(|survivor| !survivor.released.is_empty()) {
                let kept = self.hooks.chores.get(id).map(|chore| chore.ranks.clone()).unwrap_or_default();
                self.free(*id, &released.difference(&kept));
            }
        }
    }

    /// Runs the plug-ins, and again the hooks that were cut short, once the instance's brokers are there.
    fn resume_programs(&mut self, cx: &mut Cx) {
        let prologs = self.select(|job| job.fold.prologs > 0).into_iter().map(|id| (id, Kind::Prolog));
        let epilogs = self.select(|job| job.fold.epilogs > 0).into_iter().map(|id| (id, Kind::Epilog));
        let perilogs: Vec<_> = prologs.chain(epilogs).collect();
        let chores: Vec<_> = self.hooks.chores.iter().map(|(id, chore)| (*id, chore.ranks.clone())).collect();
        if self.is_nested {
            self.follow_instance_end(cx);
        }
        if !(perilogs.is_empty() && chores.is_empty() && self.settings.plugins.is_empty()) {
            cx.call(StateWait, |manager, _, cx| {
                perilogs.into_iter().for_each(|(id, kind)| manager.run_perilog(id, kind, cx));
                chores.into_iter().for_each(|(id, ranks)| manager.keep_house(id, &ranks, cx));
                manager.supervise_plugins(cx);
            });
        }
    }
}

/// What an eventlog says beyond its [`Fold`].
#[derive(Default)]
struct Past {
    updates: Option<Box<Object>>,
    expiration: Option<Timestamp>,
    annotations: Object,
    unmet: Vec<Arc<str>>,
    released: Idset,
    had_epilog: bool,
    was_resized: bool,
}

impl Past {
    fn of(events: &[JobEvent]) -> Past {
        let (mut past, mut unmet) = (Past::default(), BTreeSet::new());
        for JobEvent { event, .. } in events {
            match event {
                Event::JobspecUpdate(updates) => past.updates.get_or_insert_default().extend(Object::clone(updates)),
                Event::ResourceUpdate { expiration } => past.expiration = Some(*expiration),
                Event::Alloc { annotations: Some(annotations) } => past.annotations = Object::clone(annotations),
                Event::Memo(memo) => object::merge(&mut past.annotations, &job::as_annotations(memo)),
                Event::DependencyAdd(description) => _ = unmet.insert(description),
                Event::DependencyRemove(description) => _ = unmet.remove(description),
                Event::Release { ranks: Released::Ranks(ranks), is_final: false } => past.released.insert_all(ranks),
                Event::EpilogStart(_) => past.had_epilog = true,
                Event::Resize(_) => past.was_resized = true,
                _ => {}
            }
        }
        Past { unmet: unmet.into_iter().cloned().collect(), ..past }
    }
}

/// A key that does not exist is no error.
fn optional<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.errno == Errno::ENOENT => Ok(None),
        other => other.map(Some),
    }
}
