# SPDX-License-Identifier: MPL-2.0
"""Describing, submitting, following and listing jobs."""

# Workflow tools reach flux.resource after importing only this package.
import flux.resource  # noqa: F401
from flux.eventlog import EventLogEvent
from flux.job.array import (
    ArrayInfo,
    JobsRefused,
    SubmittedArray,
    array_jobs,
    list_arrays,
    set_array_bounds,
    submit_array,
)
from flux.job.event import JobEventWatchFuture, JobException, event_wait, event_watch, event_watch_async
from flux.job.executor import FluxExecutor
from flux.job.executor_future import FluxExecutorFuture
from flux.job.info import JobInfo
from flux.job.JobID import JobID, id_encode, id_parse
from flux.job.Jobspec import Jobspec, JobspecV1, validate_jobspec
from flux.job.journal import JournalConsumer, JournalEvent
from flux.job.kill import cancel, cancel_async, job_raise, job_raise_async, kill, kill_async
from flux.job.list import JobList, get_job, job_list, job_list_id, job_list_inactive
from flux.job.record import JobOutput, job_kvs, job_kvs_guest, job_kvs_lookup, job_output
from flux.job.rerun import rerun
from flux.job.submit import SubmitFuture, submit, submit_async, submit_get_id
from flux.job.wait import JobWaitResult, result, result_async, wait, wait_async, wait_get_status

__all__ = [
    "ArrayInfo",
    "EventLogEvent",
    "FluxExecutor",
    "FluxExecutorFuture",
    "JobEventWatchFuture",
    "JobException",
    "JobID",
    "JobInfo",
    "JobList",
    "JobOutput",
    "JobWaitResult",
    "JobsRefused",
    "Jobspec",
    "JobspecV1",
    "JournalConsumer",
    "JournalEvent",
    "SubmitFuture",
    "SubmittedArray",
    "array_jobs",
    "cancel",
    "cancel_async",
    "event_wait",
    "event_watch",
    "event_watch_async",
    "get_job",
    "id_encode",
    "id_parse",
    "job_kvs",
    "job_kvs_guest",
    "job_kvs_lookup",
    "job_list",
    "job_list_id",
    "job_list_inactive",
    "job_output",
    "job_raise",
    "job_raise_async",
    "kill",
    "kill_async",
    "list_arrays",
    "rerun",
    "result",
    "result_async",
    "set_array_bounds",
    "submit",
    "submit_array",
    "submit_async",
    "submit_get_id",
    "validate_jobspec",
    "wait",
    "wait_async",
    "wait_get_status",
]
