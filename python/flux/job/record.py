# SPDX-License-Identifier: MPL-2.0
"""The record of a job in the KVS: its keys and its output."""

from __future__ import annotations

import errno
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from flux import _native
from flux.core.handle import Flux
from flux.job.event import event_watch
from flux.job.JobID import JobID
from flux.job.wait import result
from flux.kvs import KVSDir

_CURRENT = 2


def job_kvs(flux_handle: Flux, jobid: int | str) -> KVSDir:
    """Give the directory of a job. Only the owner of the instance can read it."""
    return KVSDir(flux_handle, JobID(jobid).kvs, namespace="primary")


def job_kvs_guest(flux_handle: Flux, jobid: int | str) -> KVSDir:
    """Give the directory that the tasks of a job can write."""
    return KVSDir(flux_handle, f"{JobID(jobid).kvs}.guest", namespace="primary")


def job_kvs_lookup(
    flux_handle: Flux, jobid: int | str, keys: Sequence[str] = ("jobspec",), decode: bool = True
) -> dict[str, Any] | None:
    """Read keys of a job, or give None if the job or one of them is missing. `decode` parses `jobspec` and `R`."""
    try:
        values = _look_up(flux_handle, JobID(jobid), list(keys))
    except FileNotFoundError:
        return None
    return {key: json.loads(value) if decode and key in ("jobspec", "R") else value for key, value in values.items()}


def _look_up(flux_handle: Flux, jobid: JobID, keys: list[str]) -> dict[str, Any]:
    """Read keys in one request, or else one at a time. The helper reads in parts a value that fits no response."""
    try:
        return dict(flux_handle.rpc("job-info.lookup", {"id": jobid, "keys": keys, "flags": _CURRENT}).get())
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
    if len(keys) == 1:
        value = _native.call_in_new_helper("read-job-key", {"uri": flux_handle.uri, "id": jobid, "key": keys[0]})
        return {"id": int(jobid), keys[0]: value}
    values = {}
    for key in keys:
        values.update(_look_up(flux_handle, jobid, [key]))
    return values


class JobOutput(NamedTuple):
    """The output of a job's tasks, and the messages of its shell. Bytes that are not UTF-8 read as U+FFFD."""

    stdout: str
    stderr: str
    log: str


def job_output(flux_handle: Flux, jobid: int | str) -> JobOutput:
    """Wait until a job has ended, and give its output, apart from what went to files."""
    result(flux_handle, jobid)
    try:
        events = list(event_watch(flux_handle, jobid, "guest.output"))
    except FileNotFoundError:
        events = []
    return JobOutput(*_native.call("read-output", events))
