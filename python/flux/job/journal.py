# SPDX-License-Identifier: MPL-2.0
"""Following the events of all jobs, which only the owner of an instance may do."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from typing import Any, Callable

from flux.constants import FLUX_JOBID_ANY
from flux.core.handle import Flux
from flux.eventlog import EventLogEvent
from flux.job.JobID import JobID
from flux.rpc import Stream

END_OF_PAST = -1


def open_journal(flux_handle: Flux, request: Mapping[str, Any]) -> Stream:
    """Start a stream of the job manager's journal."""
    return Stream(flux_handle, "job-manager.events-journal", request, "job-manager.events-journal-cancel")


class JournalEvent(EventLogEvent):
    """An event of some job. A `submit` event brings the `jobspec`, and an `alloc` event `R`."""

    def __init__(
        self,
        jobid: int,
        event: Mapping[str, Any],
        jobspec: dict[str, Any] | None = None,
        R: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(event)
        self.jobid = JobID(jobid)
        self.jobspec = jobspec if self.name == "submit" else None
        self.R = R if self.name == "alloc" else None

    def __str__(self) -> str:
        return f"{self.jobid}: {super().__str__()}"

    def is_empty(self) -> bool:
        """Tell whether this only marks the end of the past."""
        return self.jobid == FLUX_JOBID_ANY


class JournalConsumer:
    """The events of all jobs: those of the past in order of time, and then each as it happens.

    The past is that of the active jobs, and with `full` of the inactive ones too, after the time `since`.
    """

    def __init__(self, flux_handle: Flux, full: bool = True, since: float = 0.0, include_sentinel: bool = False):
        self._flux, self._full, self._since, self._include_sentinel = flux_handle, full, since, include_sentinel
        self._stream: Stream | None = None
        self._past: list[JournalEvent] | None = []
        self._events: deque[JournalEvent] = deque()
        self._has_ended = False
        self._callback: Callable[[JournalEvent | None], object] | None = None

    def start(self) -> JournalConsumer:
        """Open the stream."""
        if self._stream is not None:
            raise RuntimeError("the consumer has been started already")
        self._stream = open_journal(self._flux, {"full": self._full})
        if self._callback is not None:
            self._stream.then(self._call_back)
        return self

    def stop(self) -> None:
        """End the stream. Events that are on their way still arrive, and then None."""
        self._started().cancel()

    def poll(self, timeout: float = -1.0) -> JournalEvent | None:
        """Wait for the next event, or raise TimeoutError. None means that the stream has ended."""
        deadline = time.monotonic() + timeout
        while not self._events and not self._has_ended:
            self._started().wait_for(timeout if timeout < 0 else max(deadline - time.monotonic(), 0))
            self._read()
        return self._events.popleft() if self._events else None

    def set_callback(self, event_cb: Callable[..., object], *args: Any, **kwargs: Any) -> JournalConsumer:
        """Have `Flux.reactor_run` call `event_cb(event, *args, **kwargs)` with what `poll` would give."""
        if self._stream is not None and self._callback is None:
            self._stream.then(self._call_back)
        self._callback = lambda event: event_cb(event, *args, **kwargs)
        return self

    def _started(self) -> Stream:
        if self._stream is None:
            raise RuntimeError("call start() first")
        return self._stream

    def _call_back(self, _: Stream) -> None:
        assert self._callback is not None
        self._read()
        while self._events:
            self._callback(self._events.popleft())
        if self._has_ended:
            self._callback(None)

    def _read(self) -> None:
        response = self._started().next_payload()
        if response is None:
            self._has_ended = True
        elif response["id"] == END_OF_PAST:
            self._events += sorted(self._past or (), key=lambda event: event.timestamp)
            self._past = None
            if self._include_sentinel:
                self._events.append(JournalEvent(FLUX_JOBID_ANY, {"name": "", "timestamp": 0.0}))
        else:
            details = response.get("jobspec"), response.get("R")
            events = (JournalEvent(response["id"], event, *details) for event in response["events"])
            (self._events if self._past is None else self._past).extend(
                event for event in events if event.timestamp > self._since
            )
