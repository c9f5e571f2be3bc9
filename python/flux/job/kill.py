# SPDX-License-Identifier: MPL-2.0
"""Acting on active jobs."""

from __future__ import annotations

import signal

from flux.core.handle import Flux
from flux.job.JobID import JobID
from flux.rpc import RPC


def job_raise_async(
    flux_handle: Flux, jobid: int | str, exc_type: str, severity: int = 0, note: str | None = None
) -> RPC:
    """Raise an exception on a job, without waiting. One of severity 0 ends it."""
    request = {"id": JobID(jobid), "type": exc_type, "severity": severity, **({"note": note} if note else {})}
    return flux_handle.rpc("job-manager.raise", request)


def job_raise(flux_handle: Flux, jobid: int | str, exc_type: str, severity: int = 0, note: str | None = None) -> None:
    """Raise an exception on a job. One of severity 0 ends it."""
    job_raise_async(flux_handle, jobid, exc_type, severity, note).get()


def cancel_async(flux_handle: Flux, jobid: int | str, reason: str | None = None) -> RPC:
    """Cancel a job, without waiting."""
    return job_raise_async(flux_handle, jobid, "cancel", 0, reason)


def cancel(flux_handle: Flux, jobid: int | str, reason: str | None = None) -> None:
    """Cancel a job."""
    cancel_async(flux_handle, jobid, reason).get()


def kill_async(flux_handle: Flux, jobid: int | str, signum: int | None = None) -> RPC:
    """Send a signal to the tasks of a running job, without waiting. The default is SIGKILL."""
    request = {"id": JobID(jobid), "signum": int(signal.SIGKILL if signum is None else signum)}
    return flux_handle.rpc("job-manager.kill", request)


def kill(flux_handle: Flux, jobid: int | str, signum: int | None = None) -> None:
    """Send a signal to the tasks of a running job. The default is SIGKILL."""
    kill_async(flux_handle, jobid, signum).get()
