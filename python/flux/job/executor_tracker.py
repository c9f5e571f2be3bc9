# SPDX-License-Identifier: MPL-2.0
"""Brings the events of an executor's jobs to their futures.

A few jobs are each followed by a watch of their own. Many are followed through the journal, which costs the broker far
less for each, but carries the jobs of other clients too. A guest may not read it, and it ends when the job manager is
reloaded: then its jobs are watched one by one.
"""

from __future__ import annotations

from typing import Any

from flux.core.handle import Flux
from flux.eventlog import EventLogEvent
from flux.job.event import JobEventWatchFuture, event_watch_async
from flux.job.executor_future import FluxExecutorFuture
from flux.job.JobID import JobID
from flux.job.journal import open_journal
from flux.rpc import Stream

JOURNAL_FROM_JOBS = 64


class Tracker:
    """The jobs that have an id and are not yet inactive. It runs in the callbacks of its handle."""

    def __init__(self, flux_handle: Flux) -> None:
        self._flux = flux_handle
        self._watched: set[FluxExecutorFuture] = set()
        self._journaled: dict[int, FluxExecutorFuture] = {}
        self._journal: Stream | None = None
        self._may_use_journal = True
        # While jobs are being submitted: the events of unknown jobs, since an event can overtake the id.
        self._early: dict[int, list[dict[str, Any]]] | None = None

    def __len__(self) -> int:
        return len(self._watched) + len(self._journaled)

    def futures(self) -> list[FluxExecutorFuture]:
        """Give the future of each job."""
        return [*self._watched, *self._journaled.values()]

    def begin_submitting(self, count: int) -> None:
        """Prepare for `count` jobs. This must come before their requests are sent."""
        self._early = {}
        if self._journal is None and self._may_use_journal and len(self) + count >= JOURNAL_FROM_JOBS:
            self._journal = open_journal(self._flux, {"full": False, "deny": {"annotations": 1}})
            self._journal.then(self._read_journal)

    def end_submitting(self) -> None:
        """Note that each of those jobs has been given to `follow_new`, or was refused."""
        self._early = None

    def follow_new(self, jobid: JobID, future: FluxExecutorFuture) -> None:
        """Follow a job that has just been accepted."""
        if self._journal is None or self._early is None:
            self.watch(jobid, future)
        else:
            self._journaled[jobid] = future
            self._record(jobid, self._early.pop(jobid, []))

    def watch(self, jobid: int, future: FluxExecutorFuture) -> None:
        """Follow any job, from the first event that its future lacks."""
        self._watched.add(future)
        event_watch_async(self._flux, jobid).then(self._read_watch, future, future.past_events())

    def _read_watch(self, watch: JobEventWatchFuture, future: FluxExecutorFuture, known: list[EventLogEvent]) -> None:
        try:
            event = watch.get_event()
        except OSError as error:
            self._watched.discard(future)
            future.fail(error)
            return
        if event is None:
            self._watched.discard(future)
            if not future.done():
                future.fail(RuntimeError("the eventlog of the job ended before the job did"))
        elif event in known:
            known.remove(event)
        else:
            future.record_event(event)

    def _read_journal(self, journal: Stream) -> None:
        try:
            response = journal.next_payload()
        except OSError:
            response = None
        if response is None:
            self._journal, self._may_use_journal = None, False
            for jobid, future in list(self._journaled.items()):
                self.watch(jobid, future)
                del self._journaled[jobid]
        elif response["id"] in self._journaled:
            self._record(response["id"], response["events"])
        elif self._early is not None:
            self._early.setdefault(response["id"], []).extend(response["events"])

    def _record(self, jobid: int, events: list[dict[str, Any]]) -> None:
        future = self._journaled[jobid]
        for event in events:
            future.record_event(EventLogEvent(event))
            if event["name"] == "clean":
                del self._journaled[jobid]
