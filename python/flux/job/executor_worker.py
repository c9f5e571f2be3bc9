# SPDX-License-Identifier: MPL-2.0
"""The thread of a FluxExecutor. It submits what has gathered since its last submission as one lot."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections import deque

from flux.core.handle import Flux
from flux.job.executor_future import FluxExecutorFuture
from flux.job.executor_tracker import Tracker
from flux.job.JobID import JobID
from flux.job.submit import SUBMIT_BATCH, Submission, seal
from flux.rpc import RPC

# A lot of this size amortizes a commit, and is still too small to delay the broker's other clients.
_FULL_JOBS = 512
_FULL_BYTES = 4 << 20

_Job = tuple[Submission, FluxExecutorFuture]


class Worker(threading.Thread):
    """Owns a handle. Other threads call only `hand_over`, `cancel_waiting` and `stop`."""

    def __init__(self, flux_handle: Flux, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._flux = flux_handle
        self._tracker = Tracker(flux_handle)
        self._lot: list[_Job] = []
        self._open_requests = 0
        self._has_batches = True
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # The lock is reentrant because the collector may stop the worker of a forgotten executor at any time.
        self._lock = threading.RLock()
        self._waiting: deque[tuple[Submission | JobID, FluxExecutorFuture]] = deque()
        self._is_stopping = False
        self._has_ended = False
        self._failure: BaseException | None = None

    def hand_over(self, job: Submission | JobID) -> FluxExecutorFuture:
        """Take a job to submit, or the id of one to follow."""
        future = FluxExecutorFuture(self)
        with self._lock:
            if self._failure is not None:
                raise RuntimeError(f"the executor can take no more jobs: {self._failure}") from self._failure
            if self._is_stopping:
                raise RuntimeError("the executor has been shut down")
            self._waiting.append((job, future))
            if len(self._waiting) == 1:
                self._wake()
        return future

    def cancel_waiting(self) -> None:
        """Cancel the futures of the jobs that have not been submitted."""
        with self._lock:
            futures = [future for _, future in self._waiting]
        for future in futures:
            future.cancel()

    def stop(self) -> None:
        """Take no more jobs, and end once those that it has are inactive."""
        with self._lock:
            self._is_stopping = True
            self._wake()

    def run(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            with self._lock:
                self._failure = error
            while job := self._next_waiting():
                job[1].fail(error)
            for future in [future for _, future in self._lot] + self._tracker.futures():
                future.fail(error)
        finally:
            with self._lock:
                self._has_ended = True
                os.close(self._wake_reader)
                os.close(self._wake_writer)
            self._flux.close()

    def _wake(self) -> None:
        if not self._has_ended:
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_writer, b"\0")

    def _serve(self) -> None:
        reactor = self._flux.reactor
        while True:
            while reactor.due:
                reactor.due.popleft()()
            with contextlib.suppress(BlockingIOError):
                os.read(self._wake_reader, 4096)
            if not self._open_requests:
                self._tracker.end_submitting()
                self._start_lot()
            with self._lock:
                if self._is_stopping and not (self._open_requests or self._waiting or self._tracker):
                    return
                can_submit = self._waiting and not self._open_requests
            if not can_submit and not reactor.due:
                reactor.turn(None, self._wake_reader)

    def _next_waiting(self) -> tuple[Submission | JobID, FluxExecutorFuture] | None:
        """Take the next job whose future has not been canceled. From then on it cannot be."""
        while True:
            with self._lock:
                if not self._waiting:
                    return None
                job, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                return job, future

    def _start_lot(self) -> None:
        self._lot, size = [], 0
        while len(self._lot) < _FULL_JOBS and size < _FULL_BYTES and (waiting := self._next_waiting()):
            job, future = waiting
            if isinstance(job, JobID):
                self._tracker.watch(job, future)
                future.set_jobid(job)
            else:
                self._lot.append((job, future))
                size += len(job.text)
        if self._lot:
            self._tracker.begin_submitting(len(self._lot))
            self._send(self._lot)

    def _send(self, jobs: list[_Job]) -> None:
        try:
            requests = seal(self._flux, [submission for submission, _ in jobs], self._has_batches)
        except OSError as error:
            for _, future in jobs:
                future.fail(error)
            return
        start = 0
        for topic, payload, count in requests:
            self._flux.rpc(topic, payload).then(self._read_answer, jobs[start : start + count], topic == SUBMIT_BATCH)
            self._open_requests += 1
            start += count

    def _read_answer(self, answer: RPC, jobs: list[_Job], is_batch: bool) -> None:
        self._open_requests -= 1
        try:
            verdicts = answer.get()["jobs"] if is_batch else [answer.get()["id"]]
        except OSError as error:
            if is_batch and error.errno == errno.ENOSYS:
                self._has_batches = False
                self._send(jobs)
                return
            verdicts = [(error.errno, error.strerror)] * len(jobs)
        if len(verdicts) != len(jobs):
            raise OSError(errno.EPROTO, "the instance did not answer for every job of a batch")
        for (_, future), verdict in zip(jobs, verdicts):
            if isinstance(verdict, int):
                future.set_jobid(JobID(verdict))
                self._tracker.follow_new(JobID(verdict), future)
            else:
                future.fail(OSError(*verdict))
