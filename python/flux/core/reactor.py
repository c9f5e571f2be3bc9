# SPDX-License-Identifier: MPL-2.0
"""Matches the responses of one connection to their futures, and runs the callbacks of `Future.then`."""

from __future__ import annotations

import errno
import time
from collections import deque
from typing import TYPE_CHECKING, Callable

from flux.constants import FLUX_MSGTYPE_EVENT, FLUX_MSGTYPE_RESPONSE
from flux.core.connection import Connection
from flux.message import STREAMING, Message, encode_request

if TYPE_CHECKING:
    from flux.future import Future

_LAST_MATCHTAG = 0xFFFFFFFF
# A caller that never waits would leave its responses to pile up in the broker, so some requests also read.
_REQUESTS_PER_READ = 256


class Reactor:
    """The open requests of a connection. When the connection is lost, each fails with the cause."""

    def __init__(self, uri: str) -> None:
        self.connection = Connection(uri)
        self.events: deque[Message] = deque()
        self.due: deque[Callable[[], object]] = deque()
        self.awaited: set[Future] = set()
        self.deadlines: dict[Future, float] = {}
        self.failure: OSError | None = None
        self.is_stopped = False
        self._open: dict[int, Future] = {}
        self._matchtag = 0

    def request(self, future: Future | None, topic: str, payload: bytes | None, nodeid: int, flags: int) -> int:
        """Send a request at once, and give its matchtag. Its responses go to `future`."""
        self._check()
        matchtag = 0
        if future is not None:
            matchtag = self._matchtag = self._matchtag % _LAST_MATCHTAG + 1
        self.connection.send(encode_request(topic, payload, nodeid, matchtag, flags))
        if future is not None:
            self._open[matchtag] = future
            if matchtag % _REQUESTS_PER_READ == 0:
                self.turn(0)
        return matchtag

    def turn(self, timeout: float | None, wake: int | None = None) -> None:
        """Deliver what has arrived, or else wait once as `Connection.wait` does. No callback runs."""
        self._check()
        try:
            if not self._deliver():
                self.connection.wait(timeout, wake)
                self._deliver()
        except OSError as error:
            # An error with no number is not the connection's: a signal handler raised it.
            if error.errno not in (errno.ECONNRESET, errno.EPROTO, errno.EBADF):
                raise
            self.failure = error
            while self._open:
                self._open.pop(next(iter(self._open))).deliver(error, is_last=True)

    def wait_until(self, is_done: Callable[[], object], timeout: float | None) -> None:
        """Deliver messages until `is_done`. A timeout that is negative or None is none."""
        deadline = None if timeout is None or timeout < 0 else time.monotonic() + timeout
        while not is_done():
            left = None if deadline is None else deadline - time.monotonic()
            self.turn(left)
            if left is not None and left <= 0 and not is_done():
                raise TimeoutError(errno.ETIMEDOUT, f"no answer in {timeout} s")

    def run(self) -> int:
        """Run callbacks until none can come or one stops the reactor. Give the number of futures still awaited."""
        self.is_stopped = False
        while not self.is_stopped and (self.due or self.awaited):
            if self.due:
                self.due.popleft()()
                continue
            self.turn(min(self.deadlines.values()) - time.monotonic() if self.deadlines else None)
            now = time.monotonic()
            for future in [future for future, deadline in self.deadlines.items() if deadline <= now]:
                future.expire()
        return len(self.awaited)

    def _check(self) -> None:
        if self.failure is not None:
            raise OSError(self.failure.errno, self.failure.strerror)

    def _deliver(self) -> bool:
        had_any = False
        while (message := self.connection.take()) is not None:
            had_any = True
            if message.type == FLUX_MSGTYPE_EVENT:
                self.events.append(message)
            elif message.type == FLUX_MSGTYPE_RESPONSE and message.matchtag in self._open:
                future = self._open[message.matchtag]
                is_last = bool(message.errnum) or not message.flags & STREAMING
                if is_last:
                    del self._open[message.matchtag]
                future.deliver(message, is_last)
        return had_any
