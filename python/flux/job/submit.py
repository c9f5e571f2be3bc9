# SPDX-License-Identifier: MPL-2.0
"""Submitting jobs."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Union

from flux import _json, _native, constants
from flux.core.handle import Flux
from flux.job.JobID import JobID
from flux.job.Jobspec import Jobspec
from flux.rpc import RPC

JobspecLike = Union[Jobspec, str, bytes, Mapping[str, Any]]


class Submission(NamedTuple):
    """A job as it was when it was handed over. Later changes to its jobspec do not reach it."""

    text: str
    urgency: int
    flags: int
    is_signed: bool


def prepare(
    jobspec: JobspecLike, urgency: int, waitable: bool, debug: bool, pre_signed: bool, novalidate: bool
) -> Submission:
    """Freeze a job and its options."""
    if isinstance(jobspec, (Jobspec, Mapping)):
        jobspec = _json.encode(jobspec.jobspec if isinstance(jobspec, Jobspec) else jobspec)
    if not isinstance(jobspec, (str, bytes)):
        raise TypeError(f"expected a Jobspec or its JSON, not {type(jobspec).__name__}")
    if not isinstance(urgency, int) or not 0 <= urgency <= constants.FLUX_JOB_URGENCY_MAX:
        raise OSError(errno.EINVAL, f"an urgency goes from 0 to {constants.FLUX_JOB_URGENCY_MAX}, unlike {urgency!r}")
    flags = (
        constants.FLUX_JOB_WAITABLE * bool(waitable)
        | constants.FLUX_JOB_DEBUG * bool(debug)
        | constants.FLUX_JOB_NOVALIDATE * bool(novalidate)
    )
    # Text that has no UTF-8 form fails here, alone, and not among the others of its batch.
    text = (jobspec if isinstance(jobspec, bytes) else jobspec.encode()).decode()
    return Submission(text, int(urgency), flags, bool(pre_signed))


def _sign(flux_handle: Flux, jobspec: str) -> str:
    """Give the J of a jobspec, signed as the instance's owner or as a guest."""
    owner = flux_handle.get_owner()
    call = _native.call if os.geteuid() == owner else _native.call_in_new_helper
    try:
        return str(call("sign-job", {"jobspec": jobspec, "owner": owner}))
    except ValueError as error:
        raise OSError(errno.EINVAL, str(error)) from None


class SubmitFuture(RPC):
    """The answer to `submit_async`."""

    def get_id(self) -> JobID:
        """Wait for the id of the job. A job that was refused raises OSError."""
        return JobID(self.get()["id"])


def submit_async(
    flux_handle: Flux,
    jobspec: JobspecLike,
    urgency: int = constants.FLUX_JOB_URGENCY_DEFAULT,
    waitable: bool = False,
    debug: bool = False,
    pre_signed: bool = False,
    novalidate: bool = False,
) -> SubmitFuture:
    """Submit a job without waiting. With `pre_signed`, `jobspec` is a signed J."""
    job = prepare(jobspec, urgency, waitable, debug, pre_signed, novalidate)
    envelope = job.text if job.is_signed else _sign(flux_handle, job.text)
    return SubmitFuture(flux_handle, "job-ingest.submit", {"J": envelope, "urgency": job.urgency, "flags": job.flags})


def submit_get_id(future: SubmitFuture) -> JobID:
    """Wait for the id of a job."""
    return future.get_id()


def submit(
    flux_handle: Flux,
    jobspec: JobspecLike,
    urgency: int = constants.FLUX_JOB_URGENCY_DEFAULT,
    waitable: bool = False,
    debug: bool = False,
    pre_signed: bool = False,
    novalidate: bool = False,
) -> JobID:
    """Submit a job, and give its id once it is recorded. Only a `waitable` job can be given to `wait`."""
    return submit_async(flux_handle, jobspec, urgency, waitable, debug, pre_signed, novalidate).get_id()
