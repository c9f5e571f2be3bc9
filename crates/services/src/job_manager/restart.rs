// SPDX-License-Identifier: MPL-2.0
//! Takes over the jobs that an earlier job manager left in the KVS.
//!
//! The ledger says which jobs are active, and their eventlogs are replayed. With no ledger, the directory `job` is
//! walked and every eventlog is replayed. A job whose record is damaged is reported and passed over. Each active job
//! then enters the table as a new one does, and the parts rebuild their state from it in `on_transition`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::{Hostlist, JobId};
use ferroflux_job::{AttemptId, Detail, Event, JobRecord, RequestParts, State, parse_eventlog};
use ferroflux_jobspec::{Demand, Dependency, Summary};
use ferroflux_service::{Gate, Setup};
use ferroflux_store::archive::{DumpSource, RESTORED_KEY};
use ferroflux_wire::proto::broker::StateWait;
use ferroflux_wire::proto::job_manager::Started;
use ferroflux_wire::proto::kvs::{EntryKind, KvsData, ListDirectory, Read};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error};

use super::allocation::{self, Allocation};
use super::depend::Plan;
use super::history::InactiveJob;
use super::hooks::{self, HookKind};
use super::jobs::{Arrival, Job};
use super::ledger::{self, Row};
use super::lifecycle::Actions;
use super::queue::{CHECKPOINT_KEY, ManagerCheckpoint};
use super::{Cx, JobManager, array, expiration, plugin, queue_hosts, restored, resume, stored};

/// How many levels below `job` a job's directory is.
pub(super) const DIRECTORY_DEPTH: usize = 4;
/// How many bytes of the ledger or the arrays, and how many records, are held at a time. A jobspec may hold files of
/// many megabytes.
const PORTION: u64 = if cfg!(test) { 100 } else { 1 << 20 };
const RECORDS_AT_A_TIME: usize = 16;

#[derive(Default)]
pub(super) struct Restart {
    /// Requests that arrived too early.
    gate: Gate<JobManager>,
    /// The jobs whose records are yet to be read.
    unread: BTreeSet<JobId>,
    /// How many directories are being listed.
    listings: usize,
    active: BTreeMap<Arrival, Box<Job>>,
    inactive: Vec<(JobId, InactiveJob)>,
    /// The part of each allocation that housekeeping held.
    housekeeping: BTreeMap<AttemptId, Allocation>,
    /// The jobspec that was read last, which the next job most likely has too, and its parsed form.
    last_jobspec: Option<(Bytes, RequestParts, Arc<[Dependency]>)>,
    /// The host of each broker.
    hosts: Arc<Hostlist>,
    is_in_recovery: bool,
    /// The state of the instance that was dumped, if this is the first ordinary start since the dump was restored.
    restored_from: Option<DumpSource>,
}

impl Restart {
    pub fn new(setup: &Setup) -> Restart {
        Restart {
            hosts: setup.hosts.clone(),
            is_in_recovery: setup.is_in_recovery(),
            ..Restart::default()
        }
    }

    pub fn gate(&mut self) -> &mut Gate<JobManager> {
        &mut self.gate
    }
}

fn progress(manager: &mut JobManager) -> &mut Restart {
    manager
        .restart
        .as_mut()
        .expect("the restart ends only when nothing is being read")
}

pub(super) fn begin(cx: &mut Cx) {
    stored::read_keys([CHECKPOINT_KEY, RESTORED_KEY], cx, |manager, values, cx| {
        let restart = progress(manager);
        if let Ok(source) = &values[1]
            && !restart.is_in_recovery
        {
            restart.restored_from = Some(DumpSource::named(source));
        }
        match optional(values[0].clone()).and_then(|checkpoint| restore_checkpoint(manager, checkpoint)) {
            Ok(()) => read_resumed(cx),
            Err(error) => cx.fail(error.context("cannot read the job manager's state")),
        }
    });
}

fn restore_checkpoint(manager: &mut JobManager, text: Option<Bytes>) -> Result<(), Error> {
    let Some(text) = text else { return Ok(()) };
    let checkpoint: ManagerCheckpoint = stored::from_json(&text).map_err(|error| error.context(CHECKPOINT_KEY))?;
    manager.jobs.reserve_id(checkpoint.max_jobid);
    if progress(manager).is_in_recovery {
        manager.queues.preserve_unconfigured(&checkpoint);
    }
    manager
        .queues
        .restore(checkpoint, manager.settings.stop_queues_on_restart);
    Ok(())
}

/// Takes whole rows of a value that is being read.
type RowReader = fn(&mut JobManager, &[u8], &mut Cx) -> Result<(), Error>;
/// Goes on after a value has been read. The error is `ENOENT` if it is missing, and any other if it is damaged.
type AfterRows = fn(&mut JobManager, Result<(), Error>, &mut Cx);

/// Reads a value with a row on each line from `offset` on, a portion at a time. `unread` is the start of the row that
/// is cut there.
fn read_rows(key: &'static str, offset: u64, mut unread: Vec<u8>, each: RowReader, then: AfterRows, cx: &mut Cx) {
    cx.call(Read::range(key, offset, PORTION), move |manager, portion, cx| {
        let KvsData { bytes, size } = match portion {
            Ok(portion) => portion,
            Err(error) if [Errno::ENOENT, Errno::EISDIR].contains(&error.errno) => {
                return then(manager, Err(error), cx);
            }
            Err(error) => return cx.fail(error.context("cannot read the job manager's state")),
        };
        let (end, earlier) = (offset + bytes.len() as u64, unread.len());
        unread.extend_from_slice(&bytes);
        let whole = memchr::memrchr(b'\n', &bytes).map_or(0, |newline| earlier + newline + 1);
        let whole = if end < size { whole } else { unread.len() };
        match each(manager, &unread[..whole], cx) {
            Ok(()) if end < size => read_rows(key, end, unread.split_off(whole), each, then, cx),
            result => then(manager, result, cx),
        }
    });
}

fn read_resumed(cx: &mut Cx) {
    fn report_damage(result: Result<(), Error>, cx: &mut Cx) {
        if let Err(cause) = optional(result) {
            cx.log(
                Level::Error,
                format_args!(
                    "{} is damaged, so --resume may run purged jobs again: {cause}",
                    resume::KEY
                ),
            );
        }
    }
    let each: RowReader = |manager, rows, cx| {
        report_damage(manager.resumable.index.restore(rows), cx);
        Ok(())
    };
    let then: AfterRows = |_, result, cx| {
        report_damage(result, cx);
        read_arrays(cx);
    };
    read_rows(resume::KEY, 0, Vec::new(), each, then, cx);
}

fn read_arrays(cx: &mut Cx) {
    fn report_damage(manager: &mut JobManager, result: Result<(), Error>, cx: &mut Cx) {
        if let Err(cause) = optional(result) {
            cx.log(
                Level::Error,
                format_args!("{} is damaged, so arrays may lack jobs or bounds: {cause}", array::KEY),
            );
            manager.ledger.invalidate();
        }
    }
    let each: RowReader = |manager, rows, cx| {
        let result = manager.arrays.restore(rows);
        report_damage(manager, result, cx);
        Ok(())
    };
    let then: AfterRows = |manager, result, cx| {
        report_damage(manager, result, cx);
        read_ledger(cx);
    };
    read_rows(array::KEY, 0, Vec::new(), each, then, cx);
}

fn read_ledger(cx: &mut Cx) {
    let then: AfterRows = |manager, result, cx| match optional(result) {
        Ok(Some(())) => read_records(manager, cx),
        Ok(None) => list_directory(manager, "job".to_owned(), 1, cx),
        Err(error) => rebuild_ledger(manager, error, cx),
    };
    read_rows(
        ledger::KEY,
        0,
        Vec::new(),
        |manager, rows, _| apply_ledger_rows(manager, rows),
        then,
        cx,
    );
}

fn apply_ledger_rows(manager: &mut JobManager, rows: &[u8]) -> Result<(), Error> {
    let JobManager {
        restart,
        jobs,
        history,
        waiters,
        receipts,
        ledger,
        ..
    } = manager;
    let Some(Restart {
        unread, housekeeping, ..
    }) = restart
    else {
        return Ok(());
    };
    for row in ledger::rows(rows) {
        let row = row.map_err(Error::invalid)?;
        ledger.count(&row);
        match row {
            Row::New(ids) => unread.extend(ids.iter()),
            Row::Done(id, inactive, has_result) => {
                unread.remove(&id);
                if has_result {
                    waiters.keep_result(id, inactive.outcome.clone());
                }
                jobs.reserve_id(id);
                history.add(id, inactive);
            }
            Row::Past(page) => history.add_page(page, |id, result| {
                jobs.reserve_id(id);
                if let Some(outcome) = result {
                    waiters.keep_result(id, outcome.clone());
                }
            })?,
            Row::Receipt(key, receipt) => receipts.keep(key, receipt.into_owned()),
            Row::Horizon(time) => receipts.raise_horizon(time),
            Row::Reaped(ids) => {
                for &id in ids.iter() {
                    waiters.drop_result(id);
                }
            }
            Row::Purged(ids) => {
                for &id in ids.iter() {
                    history.remove(id);
                }
                ledger.count_purged(ids.len());
            }
            Row::Housekeeping(job, Some(allocation), number) => {
                _ = housekeeping.insert(AttemptId { job, number }, allocation)
            }
            Row::Housekeeping(job, None, number) => _ = housekeeping.remove(&AttemptId { job, number }),
        }
    }
    Ok(())
}

fn rebuild_ledger(manager: &mut JobManager, cause: Error, cx: &mut Cx) {
    cx.log(
        Level::Error,
        format_args!("{} is damaged, and will be rebuilt: {cause}", ledger::KEY),
    );
    progress(manager).unread.clear();
    progress(manager).housekeeping.clear();
    manager.history = Default::default();
    manager.waiters = Default::default();
    manager.ledger.invalidate();
    list_directory(manager, "job".to_owned(), 1, cx);
}

/// Finds the jobs below a directory.
fn list_directory(manager: &mut JobManager, path: String, depth: usize, cx: &mut Cx) {
    progress(manager).listings += 1;
    cx.call(
        ListDirectory {
            key: path.as_str().into(),
        },
        move |manager, listing, cx| {
            let entries = match optional(listing) {
                Ok(listing) => listing.map(|listing| listing.entries).unwrap_or_default(),
                Err(error) => return cx.fail(error.context(format_args!("cannot list {path}"))),
            };
            for entry in entries.into_iter().filter(|entry| entry.kind == EntryKind::Directory) {
                let below = format!("{path}.{}", entry.name);
                if depth < DIRECTORY_DEPTH {
                    list_directory(manager, below, depth + 1, cx);
                } else if let Ok(id) = below.parse() {
                    progress(manager).unread.insert(id);
                    manager.ledger.invalidate();
                    manager.receipts.raise_horizon(cx.wall_time());
                }
            }
            progress(manager).listings -= 1;
            if progress(manager).listings == 0 {
                read_records(manager, cx);
            }
        },
    );
}

/// Reads the next records, or ends the restart.
fn read_records(manager: &mut JobManager, cx: &mut Cx) {
    let unread = &mut progress(manager).unread;
    let ids: Vec<_> = std::iter::from_fn(|| unread.pop_first())
        .take(RECORDS_AT_A_TIME)
        .collect();
    if ids.is_empty() {
        return finish(manager, cx);
    }
    let keys: Vec<_> = ids
        .iter()
        .flat_map(|id| stored::KEYS.map(|key| id.kvs_key(key)))
        .collect();
    stored::read_keys(keys, cx, |manager, values, cx| {
        for (id, values) in ids.into_iter().zip(values.as_chunks().0) {
            manager.jobs.reserve_id(id);
            if let Err(error) = replay(manager, id, values.clone()) {
                cx.log(
                    Level::Error,
                    format_args!("job {id} is passed over: {}: {error}", id.kvs_dir()),
                );
            }
        }
        read_records(manager, cx);
    });
}

fn replay(manager: &mut JobManager, id: JobId, values: [Result<Bytes, Error>; 3]) -> Result<(), Error> {
    let [eventlog, jobspec, resources] = values;
    let (mut record, mut has_submit) = (JobRecord::default(), false);
    for event in parse_eventlog(&eventlog.map_err(|error| error.context("eventlog"))?) {
        let event = event.map_err(Error::invalid)?;
        has_submit |= record.event_count() == 0 && matches!(event.event, Event::Submit { .. });
        record.apply(&event);
    }
    if !has_submit {
        return Err(Error::invalid("the eventlog does not begin with a submit event"));
    }
    if record.state() == State::Inactive {
        progress(manager).inactive.push((id, InactiveJob::of(&record)));
        return Ok(());
    }
    let size = jobspec.as_ref().map_or(0, Bytes::len);
    let jobspec = jobspec.and_then(|text| stored::with_updates(text, record.jobspec_updates()));
    let parsed = jobspec.and_then(|text| parse_jobspec(manager, text));
    let (request, dependencies) = parsed.map_err(|error| error.context("jobspec"))?;
    if record.attempt().is_some() {
        let resources = resources.and_then(|text| stored::resources_from_json(&text));
        record.learn(Detail::Resources(Arc::new(
            resources.map_err(|error| error.context("R"))?,
        )));
    }
    manager.dependencies.declare(id, Plan::of_accepted(&dependencies));
    let job = Job::new(id, record, request, size);
    progress(manager).active.insert(job.arrival(), job);
    Ok(())
}

fn parse_jobspec(manager: &mut JobManager, text: Bytes) -> Result<(RequestParts, Arc<[Dependency]>), Error> {
    if let Some((last, request, dependencies)) = &progress(manager).last_jobspec
        && *last == text
    {
        return Ok((request.clone(), dependencies.clone()));
    }
    let jobspec = stored::jobspec_from_json(&text)?;
    let request = manager
        .jobs
        .intern(Demand::of(&jobspec).into(), Summary::of(&jobspec).into());
    let dependencies: Arc<[_]> = jobspec.attributes.system.dependencies.into();
    progress(manager).last_jobspec = Some((text, request.clone(), dependencies.clone()));
    Ok((request, dependencies))
}

fn finish(manager: &mut JobManager, cx: &mut Cx) {
    let Some(restart) = manager.restart.take() else { return };
    let Restart {
        gate,
        active,
        mut inactive,
        housekeeping,
        hosts,
        restored_from,
        ..
    } = restart;
    inactive.sort_by_key(|(_, job)| job.time);
    for (id, job) in inactive {
        manager.history.add(id, job);
    }
    let ids: Vec<_> = active.values().map(|job| job.id()).collect();
    let mut actions = Actions::new();
    for job in active.into_values() {
        actions.extend(resume(manager, job, cx));
    }
    manager.arrays.finish_restart(&manager.jobs, &manager.history, cx.now());
    restore_allocations(manager, housekeeping, cx);
    if let Some(source) = restored_from {
        restored::finish_restore(manager, source, &hosts, cx);
    }
    resume_programs(manager, cx);
    manager.carry_out(actions, cx);
    queue_hosts::refresh_all(manager, cx);
    for id in ids {
        manager.advance(id, cx);
    }
    // This forces a transaction, so that a rebuilt ledger is written now and not with the next job.
    manager.commits.after_commit(|_, _| {});
    cx.done();
    cx.publish(Started);
    gate.release(manager, cx);
}

fn resume(manager: &mut JobManager, job: Box<Job>, cx: &mut Cx) -> Actions {
    let (id, state) = (job.id(), job.state());
    if let Err(error) = manager.settings.policies.queue(job.queue())
        && state.is_pending()
    {
        cx.log(
            Level::Warning,
            format_args!("job {id} waits until it is moved to another queue: {error}"),
        );
    }
    let actions = manager.add_job(job, cx);
    manager.jobs.mark_committed(id);
    if state == State::Sched {
        manager.post(id, Event::FluxRestart, cx);
    }
    actions
}

/// Adds to the allocations the ranks that housekeeping held, and takes from them the ranks that had gone back already.
fn restore_allocations(manager: &mut JobManager, housekeeping: BTreeMap<AttemptId, Allocation>, cx: &mut Cx) {
    for (attempt, part) in housekeeping {
        manager.hooks.restore_housekeeping(attempt, part.held().ranks());
        if let Err(error) = manager.allocations.restore(attempt, part) {
            cx.log(Level::Error, format_args!("housekeeping of job {attempt}: {error}"));
        }
    }
    // With an epilog, no rank goes back before the others.
    if manager.hooks.has(HookKind::Epilog) {
        return;
    }
    for attempt in manager.allocations.attempts() {
        let Some(present) = manager.jobs.with_attempt(attempt).and_then(|job| job.attempt()) else {
            continue;
        };
        let kept = manager.hooks.housekeeping_ranks(attempt).cloned().unwrap_or_default();
        allocation::free(manager, attempt, &present.released_ranks.difference(&kept));
    }
}

/// Starts the plug-ins and reruns the interrupted hooks, once the instance has its quorum.
fn resume_programs(manager: &JobManager, cx: &mut Cx) {
    if manager.may_expire {
        expiration::follow_instance_end(cx);
    }
    if manager.hooks.has_interrupted() || !manager.settings.plugins.is_empty() {
        cx.call(StateWait, |manager, _, cx| {
            hooks::rerun_interrupted(manager, cx);
            plugin::supervise(manager, cx);
        });
    }
}

/// Turns the error for a missing key into `None`.
fn optional<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.errno == Errno::ENOENT => Ok(None),
        other => other.map(Some),
    }
}
