# SPDX-License-Identifier: MPL-2.0
"""The future of a job that a FluxExecutor follows."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import os
import threading
from typing import Callable

from flux.eventlog import EventLogEvent
from flux.job.event import JobException, is_fatal
from flux.job.JobID import JobID

_LOGGER = logging.getLogger("flux.job")

EventCallback = Callable[["FluxExecutorFuture", EventLogEvent], object]


class FluxExecutorFuture(concurrent.futures.Future[int]):
    """A job. Its result is its exit code, or 128 plus the signal that killed it; a fatal exception raises JobException.

    If the job is retried or requeued, only its last attempt gives the result.

    `cancel` works only until the job is submitted. After that, give `jobid()` to `flux.job.cancel`. Callbacks run on
    the executor's thread, so they must not wait for its futures.
    """

    def __init__(self, worker: threading.Thread) -> None:
        super().__init__()
        self._worker = worker
        self._jobid: concurrent.futures.Future[JobID] = concurrent.futures.Future()
        self._events_lock = threading.Lock()
        self._events: list[EventLogEvent] = []
        self._event_callbacks: list[tuple[str, EventCallback]] = []

    def jobid(self, timeout: float | None = None) -> JobID:
        """Wait for the id of the job. If the job was refused, this raises the cause."""
        self._refuse_deadlock(self._jobid.done(), timeout)
        return self._jobid.result(timeout)

    def result(self, timeout: float | None = None) -> int:
        """Wait for the exit code of the job."""
        self._refuse_deadlock(self.done(), timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the job, and give what `result` would raise."""
        self._refuse_deadlock(self.done(), timeout)
        return super().exception(timeout)

    def cancel(self) -> bool:
        """Keep the job from being submitted, if it is not too late."""
        return super().cancel() and self._jobid.cancel()

    def add_jobid_callback(self, callback: Callable[[FluxExecutorFuture], object]) -> FluxExecutorFuture:
        """Call `callback(future)` once `jobid` has its answer, which may be now."""
        self._jobid.add_done_callback(lambda _: callback(self))
        return self

    def add_event_callback(self, event: str, callback: EventCallback) -> FluxExecutorFuture:
        """Call `callback(future, event)` for each event of this name in the job's eventlog, past ones included."""
        with self._events_lock:
            self._event_callbacks.append((event, callback))
            past = [entry for entry in self._events if entry.name == event]
        for entry in past:
            self._call(callback, entry)
        return self

    def set_jobid(self, jobid: JobID) -> None:
        """For the executor: the job has been accepted."""
        self._jobid.set_result(jobid)

    def record_event(self, event: EventLogEvent) -> None:
        """For the executor: the job has logged an event."""
        name = event.name
        with self._events_lock:
            self._events.append(event)
            callbacks = [callback for wanted, callback in self._event_callbacks if wanted == name]
        for callback in callbacks:
            self._call(callback, event)
        if name == "finish" and not self.done():
            code = os.waitstatus_to_exitcode(event.context["status"])
            self.set_result(128 - code if code < 0 else code)
        elif is_fatal(event):
            self.fail(JobException(event))
        elif name == "clean" and not self.done():
            self.fail(RuntimeError("the job ended without running"))

    def fail(self, error: BaseException) -> None:
        """For the executor: give `error` as the answer to whatever has none yet."""
        for future in (self._jobid, self):
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_exception(error)

    def _call(self, callback: EventCallback, event: EventLogEvent) -> None:
        try:
            callback(self, event)
        except Exception:
            _LOGGER.exception("a callback for the event %s failed", event.name)

    def _refuse_deadlock(self, is_answered: bool, timeout: float | None) -> None:
        if not is_answered and timeout is None and threading.current_thread() is self._worker:
            raise RuntimeError("a callback cannot wait for a future of its own executor")
