# SPDX-License-Identifier: MPL-2.0
"""The thread of a FluxExecutor.

A `flux python-executor` process submits and follows its jobs, with the code that `flux submit` uses. The thread sends
that process the jobs that have gathered as one order, and brings its notices to the futures. The protocol is described
in crates/cli/src/python/executor.rs.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import select
import socket
import threading
from collections import deque
from typing import Any

from flux import _json, _native
from flux.eventlog import EventLogEvent
from flux.job.executor_future import FluxExecutorFuture
from flux.job.JobID import JobID
from flux.job.submit import Submission

# The size of the largest order. Its jobs can no longer be canceled, and no event is delivered while they are submitted.
_MAX_ORDER_JOBS = 512
_MAX_ORDER_BYTES = 4 << 20
_READ_BYTES = 256 << 10


class Worker(threading.Thread):
    """Owns the process. Other threads call only `hand_over`, `cancel_waiting` and `stop`."""

    def __init__(self, uri: str, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._keys = itertools.count()
        # The futures that the process knows, by key, until their jobs are inactive.
        self._futures: dict[int, FluxExecutorFuture] = {}
        # The keys of the jobs that the last order submitted, until it is answered.
        self._submitting: list[int] | None = None
        self._unread = b""
        self._is_connected = False
        # Its own session keeps the terminal's signals from the process, but ssh may need the terminal for a password.
        environment = {**os.environ, "FLUX_URI": uri}
        self._process = _native.Child("python-executor", env=environment, own_session=not uri.startswith("ssh://"))
        try:
            while not self._is_connected:
                self._read_notices()
        except BaseException:
            self._process.close()
            raise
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
            for future in self._futures.values():
                future.fail(error)
        finally:
            with self._lock:
                self._has_ended = True
                os.close(self._wake_reader)
                os.close(self._wake_writer)
            self._process.close()

    def _wake(self) -> None:
        if not self._has_ended:
            with contextlib.suppress(BlockingIOError):
                os.write(self._wake_writer, b"\0")

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._process.socket, select.POLLIN)
        poller.register(self._wake_reader, select.POLLIN)
        while True:
            # `hand_over` wakes the thread only for the first job that waits, so the others must be taken unasked.
            while self._submitting is None and self._waiting:
                self._send_order()
            with self._lock:
                if self._is_stopping and not (self._waiting or self._futures):
                    return
            for descriptor, _ in poller.poll():
                if descriptor == self._wake_reader:
                    os.read(self._wake_reader, 4096)
                else:
                    self._read_notices()

    def _next_waiting(self) -> tuple[Submission | JobID, FluxExecutorFuture] | None:
        """Take the next job whose future has not been canceled. From then on it cannot be."""
        while True:
            with self._lock:
                if not self._waiting:
                    return None
                job, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                return job, future

    def _send_order(self) -> None:
        attach: list[tuple[JobID, int]] = []
        submit: list[tuple[Submission, int]] = []
        size = 0
        while len(submit) < _MAX_ORDER_JOBS and size < _MAX_ORDER_BYTES and (waiting := self._next_waiting()):
            job, future = waiting
            key = next(self._keys)
            self._futures[key] = future
            if isinstance(job, JobID):
                attach.append((job, key))
                future.set_jobid(job)
            else:
                submit.append((job, key))
                size += len(job.text)
        self._submitting = [key for _, key in submit]
        # If the process has ended, its last notice tells why.
        with contextlib.suppress(ConnectionError):
            order = _json.encode({"attach": attach, "submit": submit})
            self._process.socket.sendall(order + b"\n", socket.MSG_NOSIGNAL)

    def _read_notices(self) -> None:
        data = self._process.socket.recv(_READ_BYTES)
        if not data:
            raise OSError(errno.ECONNRESET, "the connection to the instance was lost: `flux python-executor` has ended")
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            [(kind, content)] = json.loads(line).items()
            if kind == "event":
                self._on_event(*content)
            elif kind == "submitted":
                self._on_submitted(content)
            elif kind == "failed":
                key, number, cause = content
                self._futures.pop(key).fail(OSError(number, cause))
            elif kind == "connected":
                self._is_connected = True
            else:
                raise OSError(*content)

    def _on_event(self, key: int, event: dict[str, Any]) -> None:
        self._futures[key].record_event(EventLogEvent(event))
        if event["name"] == "clean":
            del self._futures[key]

    def _on_submitted(self, verdicts: list[Any]) -> None:
        """Take the id of each job, or the error number and the cause of its refusal."""
        for key, verdict in zip(self._submitting or (), verdicts):
            if isinstance(verdict, int):
                self._futures[key].set_jobid(JobID(verdict))
            else:
                number, cause = verdict
                self._futures.pop(key).fail(OSError(number, cause or os.strerror(number)))
        self._submitting = None
