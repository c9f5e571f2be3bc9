// SPDX-License-Identifier: MPL-2.0
//! The fields of a job in listings (RFC 43). **A new field is one entry in this table**, and the steps below.
//!
//! An entry reads `name: Type, Visibility, heading => |job| value;`, where `job` is the [`JobRecord`].
//!
//! The entry generates the field of [`JobInfo`], the attribute of the job-list topics, the record of the job index,
//! the field of `flux jobs --format` and `--json`, and the attribute of Python's `JobInfo`. The index's version changes
//! with the number of fields, so the next start rebuilds the index. Users other than the job's own see only `Public`
//! fields. A field whose heading is `None` appears in `flux jobs` only through code in `cli/src/listing/`, as
//! `exception_type` does.
//!
//! These steps are done by hand:
//!
//! - If the [`JobRecord`] does not hold the value yet, add it there for an event, or to [`Summary`] for a part of the
//!   jobspec. `ncores` is an example that comes from the jobspec at first, and from R once the job has resources.
//! - Describe the field in `docs/reference/formats.md`, and in `docs/reference/topics.md` if RFC 43 lacks it.
//! - Python's `JobInfo` raises `AttributeError` for a job that has no value. To give the field a type and an empty
//!   default there, add a line to `__init__` in `python/flux/job/info.py`.
//!
//! A value that can be computed from other fields is not stored. It is a method in `derived.rs`.

use ferroflux_format::{ArrayId, JobId, Timestamp, UserId};
use ferroflux_job::{JobRecord, JobResult, Priority, Severity, State, Urgency, Usage, WaitStatus};
use ferroflux_jobspec::{Demand, Summary};

use super::table::job_fields;
use super::value::{Annotations, AttemptSpan};

job_fields! {
    /// Who submitted it.
    userid: UserId, Public, Some("UID") => |job| job.userid();
    /// Its urgency.
    urgency: Urgency, Public, Some("URG") => |job| job.urgency();
    /// Its priority, once its dependencies are met.
    priority: Option<Priority>, Public, Some("PRI") => |job| job.priority();
    /// When it was submitted.
    t_submit: Timestamp, Public, Some("T_SUBMIT") => |job| job.times().submit;
    /// When it entered DEPEND.
    t_depend: Option<Timestamp>, Public, Some("T_DEPEND") => |job| unless_zero(job.times().depend);
    /// When it first entered PRIORITY.
    t_priority: Option<Timestamp>, Public, Some("T_PRIORITY") => |job| unless_zero(job.times().priority);
    /// When it first entered SCHED.
    t_sched: Option<Timestamp>, Public, Some("T_SCHED") => |job| unless_zero(job.times().sched);
    /// When its present or last attempt entered RUN.
    t_run: Option<Timestamp>, Public, Some("T_RUN") => |job| Some(job.attempt()?.t_run);
    /// When it entered CLEANUP.
    t_cleanup: Option<Timestamp>, Public, Some("T_CLEANUP") => |job| job.t_cleanup();
    /// When it became inactive.
    t_inactive: Option<Timestamp>, Public, Some("T_INACTIVE") => |job| job.t_inactive();
    /// Its state.
    state: State, Public, Some("STATE") => |job| job.state();
    /// The name that it was given, or that of its command.
    name: Option<String>, Public, Some("NAME") => |job| Some(summary(job)?.name.clone());
    /// Its working directory.
    cwd: Option<String>, Private, Some("CWD") => |job| summary(job)?.cwd.clone();
    /// Its queue.
    queue: Option<String>, Public, Some("QUEUE") => |job| demand(job)?.queue.clone();
    /// Its accounting project.
    project: Option<String>, Private, Some("PROJECT") => |job| summary(job)?.project.clone();
    /// Its accounting bank.
    bank: Option<String>, Private, Some("BANK") => |job| summary(job)?.bank.clone();
    /// How many tasks it has.
    ntasks: Option<u64>, Public, Some("NTASKS") => task_count;
    /// How many cores it was given or, before that, asks for.
    ncores: Option<u64>, Public, Some("NCORES") => core_count;
    /// Its time limit in seconds; 0 is none.
    duration: Option<f64>, Public, Some("DURATION") =>
        |job| Some(demand(job)?.duration.unwrap_or_default().as_secs_f64());
    /// How many nodes it was given or, before that, asks for.
    nnodes: Option<u64>, Public, Some("NNODES") => node_count;
    /// The ranks that it was given, as an RFC 22 idset.
    ranks: Option<String>, Public, Some("RANKS") => |job| Some(job.resources()?.ranks().to_string());
    /// The hosts that it was given, as an RFC 29 hostlist.
    nodelist: Option<String>, Public, Some("NODELIST") => |job| Some(job.resources()?.hosts().to_string());
    /// The type of the first of its most severe exceptions.
    exception_type: Option<String>, Private, None => |job| Some(job.worst_exception()?.kind.clone());
    /// That exception's severity.
    exception_severity: Option<Severity>, Private, None => |job| Some(job.worst_exception()?.severity);
    /// That exception's note.
    exception_note: Option<String>, Private, None => |job| Some(job.worst_exception()?.note.clone());
    /// How it ended, once it is inactive.
    result: Option<JobResult>, Public, Some("RESULT") =>
        |job| (job.state() == State::Inactive).then(|| job.outcome().result());
    /// When its resources expire; zero is never.
    expiration: Option<Timestamp>, Public, Some("EXPIRATION") =>
        |job| Some(job.resources()?.expiration.unwrap_or_default());
    /// Its annotations (RFC 27), with memos under `user`. See [`JobInfo::parse_annotations`].
    annotations: Option<Annotations>, Private, None => |job| Annotations::of(job.annotations()?);
    /// The largest wait status of its shells.
    waitstatus: Option<WaitStatus>, Private, Some("WSTATUS") => |job| job.attempt()?.status;
    /// Its unmet dependencies.
    dependencies: Vec<String>, Private, Some("DEPENDENCIES") =>
        |job| job.dependencies().iter().map(ToString::to_string).collect();
    /// How many times it has been given resources.
    attempts: Option<u64>, Public, Some("ATTEMPTS") => |job| Some(job.attempt_count() as u64);
    /// When and where the attempts ran after which it went back to the queue.
    past_attempts: Vec<AttemptSpan>, Public, None => |job| job.past_attempts().iter().map(AttemptSpan::from).collect();
    /// The processor time of its last attempt, in seconds over all tasks.
    cpu_time: Option<f64>, Private, Some("CPU_TIME") => |job| job.usage().map(Usage::cpu_seconds);
    /// The peak memory of the largest task of its last attempt, in bytes.
    max_rss: Option<u64>, Private, Some("MAX_RSS") => |job| Some(job.usage()?.max_rss);
    /// The array that it was submitted in.
    array: Option<ArrayId>, Public, Some("ARRAY") => |job| Some(job.element()?.array);
    /// Its index in that array.
    index: Option<u32>, Public, Some("INDEX") => |job| Some(job.element()?.index);
    /// The number of its copy, if it was submitted with `--cc`.
    cc: Option<u32>, Public, Some("CC") => |job| job.element()?.cc;
    /// The inputs from which `flux bulksubmit` made it. A very long text is cut short.
    input: Option<String>, Private, Some("INPUT") => |job| Some(job.invocation()?.input.as_deref()?.to_owned());
    /// Its command and arguments, with a blank between them. A very long text is cut short.
    command: Option<String>, Private, Some("COMMAND") => |job| Some(job.invocation()?.command.as_ref().to_owned());
}

fn summary(job: &JobRecord) -> Option<&Summary> {
    Some(&job.request()?.summary)
}

fn demand(job: &JobRecord) -> Option<&Demand> {
    Some(&job.request()?.demand)
}

fn core_count(job: &JobRecord) -> Option<u64> {
    job.resources()
        .map(|held| held.core_count() as u64)
        .or_else(|| summary(job)?.ncores)
}

fn node_count(job: &JobRecord) -> Option<u64> {
    job.resources()
        .map(|held| held.node_count() as u64)
        .or_else(|| summary(job)?.nnodes)
}

fn task_count(job: &JobRecord) -> Option<u64> {
    let Some(held) = job.resources() else {
        return summary(job)?.ntasks;
    };
    summary(job)?.tasks_given(
        held.node_count() as u64,
        held.core_count() as u64,
        held.nslots.map(u64::from),
    )
}

fn unless_zero(time: Timestamp) -> Option<Timestamp> {
    (time != Timestamp::ZERO).then_some(time)
}
