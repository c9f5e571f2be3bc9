# SPDX-License-Identifier: MPL-2.0
"""Waiting for jobs to end."""

from __future__ import annotations

from typing import Any, NamedTuple

from flux.constants import FLUX_JOB_STATE_INACTIVE, FLUX_JOBID_ANY
from flux.core.handle import Flux
from flux.job.info import JobInfo
from flux.job.JobID import JobID
from flux.rpc import RPC


class JobWaitResult(NamedTuple):
    """How a waitable job ended. `errstr` is bytes, as in flux-core, and is empty if the job completed."""

    jobid: JobID
    success: bool
    errstr: bytes


class JobWaitFuture(RPC):
    """The answer to `wait_async`."""

    def get_status(self) -> JobWaitResult:
        """Wait for the job to end."""
        answer = self.get()
        return JobWaitResult(JobID(answer["id"]), answer["success"], answer["errstr"].encode())


def wait_async(flux_handle: Flux, jobid: int | str = FLUX_JOBID_ANY) -> JobWaitFuture:
    """Ask how a waitable job ends, or whichever ends first."""
    number = -1 if jobid in (FLUX_JOBID_ANY, -1) else JobID(jobid)
    return JobWaitFuture(flux_handle, "job-manager.wait", {"id": number})


def wait_get_status(future: JobWaitFuture) -> JobWaitResult:
    """Wait for the answer to `wait_async`."""
    return future.get_status()


def wait(flux_handle: Flux, jobid: int | str = FLUX_JOBID_ANY) -> JobWaitResult:
    """Wait for a waitable job, or for any. Each is reported once; with none left it raises ChildProcessError."""
    return wait_async(flux_handle, jobid).get_status()


class JobResultFuture(RPC):
    """The answer to `result_async`."""

    def get_dict(self) -> dict[str, Any]:
        """Wait for the job to be inactive, and give its attributes."""
        return dict(self.get()["job"])

    def get_info(self) -> JobInfo:
        """Wait for the job to be inactive, and give what is known of it."""
        return JobInfo(self.get_dict())


def result_async(flux_handle: Flux, jobid: int | str) -> JobResultFuture:
    """Ask how any job ends."""
    request = {"id": JobID(jobid), "attrs": ["all"], "state": FLUX_JOB_STATE_INACTIVE}
    return JobResultFuture(flux_handle, "job-list.list-id", request)


def result(flux_handle: Flux, jobid: int | str) -> JobInfo:
    """Wait until a job is inactive. The answer has its `result`, `returncode` and `exception`."""
    return result_async(flux_handle, jobid).get_info()
