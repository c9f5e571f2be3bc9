# SPDX-License-Identifier: MPL-2.0
"""`FluxExecutor`: jobs as the futures of `concurrent.futures`."""

from __future__ import annotations

import atexit
import itertools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from flux.constants import FLUX_JOB_URGENCY_DEFAULT
from flux.core.handle import chosen_uri
from flux.job.executor_future import FluxExecutorFuture
from flux.job.executor_worker import Worker
from flux.job.JobID import JobID
from flux.job.submit import JobspecLike, Submission, prepare


class FluxExecutor:
    """Submits jobs and follows them in the background. Any thread may use it.

    Each of its `threads` has a connection of its own, to where `Flux(*handle_args, **handle_kwargs)` would connect; one
    is usually enough. They wake when there is work, so `poll_interval` is only checked.
    """

    def __init__(
        self,
        threads: int = 1,
        thread_name_prefix: str = "",
        poll_interval: float = 0.1,
        handle_args: Sequence[Any] = (),
        handle_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if threads < 1:
            raise ValueError(f"threads: expected at least 1, not {threads}")
        if poll_interval < 0:
            raise ValueError(f"poll_interval: expected 0 or more seconds, not {poll_interval}")
        uri = chosen_uri(*handle_args, **(handle_kwargs or {}))
        prefix = thread_name_prefix or "FluxExecutor"
        self._workers = [Worker(uri, f"{prefix}-{index}") for index in range(threads)]
        self._turns = itertools.cycle(self._workers)
        self._process = os.getpid()
        for worker in self._workers:
            worker.start()
        weakref.finalize(self, _stop, self._workers, self._process)

    def __enter__(self) -> FluxExecutor:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def submit(
        self,
        jobspec: JobspecLike,
        urgency: int = FLUX_JOB_URGENCY_DEFAULT,
        waitable: bool = False,
        debug: bool = False,
        pre_signed: bool = False,
        novalidate: bool = False,
    ) -> FluxExecutorFuture:
        """Submit a job as `flux.job.submit` does, without waiting. The jobspec may be changed again at once."""
        return self._hand_over(prepare(jobspec, urgency, waitable, debug, pre_signed, novalidate))

    def attach(self, jobid: int | str) -> FluxExecutorFuture:
        """Follow a job that exists, whether or not it has ended."""
        return self._hand_over(JobID(jobid))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more jobs, and with `wait` return once all are inactive.

        `cancel_futures` cancels those that have not yet been submitted. The interpreter also waits before it exits.
        """
        _stop(self._workers, self._process)
        for worker in self._workers if cancel_futures else ():
            worker.cancel_waiting()
        for worker in self._workers if wait else ():
            worker.join()

    def _hand_over(self, job: Submission | JobID) -> FluxExecutorFuture:
        if os.getpid() != self._process:
            raise RuntimeError("an executor does not survive fork: make another in this process")
        return next(self._turns).hand_over(job)


def _stop(workers: Sequence[Worker], process: int) -> None:
    for worker in workers if os.getpid() == process else ():
        worker.stop()


@atexit.register
def _wait_for_all() -> None:
    for thread in threading.enumerate():
        if isinstance(thread, Worker):
            thread.stop()
            thread.join()
