# SPDX-License-Identifier: MPL-2.0
"""Submitting jobs."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterable, Mapping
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


def parse_dependencies(dependencies: str | Iterable[str]) -> list[dict[str, Any]]:
    """Read dependencies as `--dependency` takes them, such as `afterok:@ID`, into the form that a jobspec has."""
    texts = [dependencies] if isinstance(dependencies, str) else dependencies
    return [dependency for text in texts for dependency in _native.call("parse-dependency", text)]


def with_dependencies(job: Submission, dependencies: str | Iterable[str]) -> Submission:
    """Give a job that also waits for `dependencies`."""
    parsed = parse_dependencies(dependencies)
    if not parsed:
        return job
    if job.is_signed:
        raise ValueError("a job that is signed already cannot be given dependencies")
    document = json.loads(job.text)
    document["attributes"].setdefault("system", {}).setdefault("dependencies", []).extend(parsed)
    return job._replace(text=_json.encode(document).decode())


def submit_sweep(flux_handle: Flux, job: Submission, **options: Any) -> dict[str, Any]:
    """Have the Rust code submit the copies of a job, or resume it. The options are fields of its `SweepRequest`."""
    document = json.loads(job.text)
    environment = ((document.get("attributes") or {}).get("system") or {}).get("environment") or {}
    # A variable that this process has too is taken to be inherited.
    inherited = json.loads(_json.encode(os.environ))
    request = {
        "uri": flux_handle.uri,
        "jobspec": document,
        "variables": {name: value for name, value in environment.items() if inherited.get(name) != value},
        "lists": [],
        "bounds": {},
        "urgency": job.urgency,
        "flags": job.flags,
        **options,
    }
    return dict(_native.call_in_new_helper("submit-sweep", request))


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
    *,
    dependencies: str | Iterable[str] = (),
    resume: bool = False,
) -> JobID:
    """Submit a job, and give its id once it is recorded. Only a `waitable` job can be given to `wait`.

    `dependencies` are those of `--dependency`, such as `afterok:@ID`. With `resume`, a job that is active or has
    completed already is not submitted again, and its id is given.
    """
    job = with_dependencies(prepare(jobspec, urgency, waitable, debug, pre_signed, novalidate), dependencies)
    if not resume:
        return submit_async(flux_handle, job.text, urgency, waitable, debug, pre_signed, novalidate).get_id()
    if pre_signed:
        raise ValueError("a job that is signed already cannot be resumed")
    [result] = submit_sweep(flux_handle, job, resume=True)["jobs"]
    if not isinstance(result, int):
        raise OSError(*result)
    return JobID(result)
