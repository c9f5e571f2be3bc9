# SPDX-License-Identifier: MPL-2.0
"""Following the eventlogs of one job."""

from __future__ import annotations

import errno
from collections.abc import Generator
from contextlib import closing

from flux.core.handle import Flux
from flux.eventlog import EventLogEvent
from flux.job.JobID import JobID
from flux.rpc import Stream

MAIN_LOG = "eventlog"


class JobException(Exception):
    """An `exception` event of a job. One of severity 0 ended it."""

    def __init__(self, event: EventLogEvent) -> None:
        super().__init__(event)
        self.timestamp = event.timestamp
        self.type: str = event.context["type"]
        self.note: str = event.context.get("note", "")
        self.severity: int = event.context["severity"]

    def __str__(self) -> str:
        return f"job.exception: type={self.type}: {self.note}"


def is_fatal(event: EventLogEvent) -> bool:
    """Tell whether an event is an exception that ends its job."""
    return event.name == "exception" and event.context.get("severity") == 0


class JobEventWatchFuture(Stream):
    """The events of one eventlog."""

    def get_event(self, autoreset: bool = True) -> EventLogEvent | None:
        """Wait for the next event. None means that the log has ended, or the watch was canceled."""
        payload = self.next_payload(autoreset)
        return None if payload is None else EventLogEvent(payload["event"])


def event_watch_async(flux_handle: Flux, jobid: int | str, eventlog: str = MAIN_LOG) -> JobEventWatchFuture:
    """Start to follow an eventlog of a job, such as `guest.output`, from its first event."""
    request = {"id": JobID(jobid), "path": eventlog, "flags": 0}
    return JobEventWatchFuture(flux_handle, "job-info.eventlog-watch", request, "job-info.eventlog-watch-cancel")


def event_watch(flux_handle: Flux, jobid: int | str, eventlog: str = MAIN_LOG) -> Generator[EventLogEvent, None, None]:
    """Give every event of an eventlog of a job, waiting for each, until the log ends."""
    watch = event_watch_async(flux_handle, jobid, eventlog)
    try:
        while (event := watch.get_event()) is not None:
            yield event
    finally:
        watch.cancel()


def event_wait(
    flux_handle: Flux, jobid: int | str, name: str, eventlog: str = MAIN_LOG, raiseJobException: bool = True
) -> EventLogEvent:
    """Wait for the first event of a name.

    A fatal exception before it raises JobException. A log that ends without it raises OSError with ENODATA.
    """
    with closing(event_watch(flux_handle, jobid, eventlog)) as events:
        for event in events:
            if event.name == name:
                return event
            if raiseJobException and is_fatal(event):
                raise JobException(event)
    raise OSError(errno.ENODATA, f"the {eventlog} of job {JobID(jobid)} ended with no event named {name!r}")
