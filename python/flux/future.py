# SPDX-License-Identifier: MPL-2.0
"""The answer to a request, which can be waited for or handed to a callback."""

from __future__ import annotations

import errno
import os
import time
from collections import deque
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from flux.message import Message

if TYPE_CHECKING:
    from flux.core.handle import Flux

_Self = TypeVar("_Self", bound="Future")


class Future:
    """The responses to one request. It holds each until `reset` moves on to the next."""

    def __init__(self, flux_handle: Flux) -> None:
        self._flux = flux_handle
        self._reactor = flux_handle.reactor
        self._responses: deque[Message | OSError] = deque()
        self._has_ended = False
        self._callback: Callable[[], object] | None = None
        self._is_due = False

    def get_flux(self) -> Flux:
        """Give the handle that the request was sent on."""
        return self._flux

    def is_ready(self) -> bool:
        """Tell whether a response has arrived, without waiting."""
        if not self._is_settled():
            self._reactor.turn(0)
        return self._is_settled()

    def wait_for(self: _Self, timeout: float | None = -1.0) -> _Self:
        """Wait for a response, or raise TimeoutError after `timeout` seconds. A negative timeout is none."""
        self._reactor.wait_until(self._is_settled, timeout)
        return self

    def get(self) -> Any:
        """Wait for a response, and give its payload. A failure raises OSError with the service's words."""
        return self._message().payload

    def reset(self) -> None:
        """Move on to the next response of a stream."""
        if self._responses:
            self._responses.popleft()
            self._schedule()

    def then(self: _Self, callback: Callable[..., object], *args: Any, timeout: float = -1.0, **kwargs: Any) -> _Self:
        """Have `Flux.reactor_run` call `callback(future, *args, **kwargs)` for each response.

        If none has come in `timeout` seconds, it is called all the same, and `get` raises TimeoutError.
        """
        if self._callback is not None:
            raise OSError(errno.EEXIST, "the future has a callback already")
        self._callback = lambda: callback(self, *args, **kwargs)
        if not self._has_ended:
            self._reactor.awaited.add(self)
            if timeout >= 0 and not self._responses:
                self._reactor.deadlines[self] = time.monotonic() + timeout
        self._schedule()
        return self

    def stop(self) -> None:
        """Take back the callback of `then`."""
        self._callback = None
        self._reactor.awaited.discard(self)
        self._reactor.deadlines.pop(self, None)

    def deliver(self, response: Message | OSError, is_last: bool) -> None:
        """For the reactor: take a response."""
        if self._has_ended:
            return
        self._responses.append(response)
        self._reactor.deadlines.pop(self, None)
        if is_last:
            self._has_ended = True
            self._reactor.awaited.discard(self)
        if len(self._responses) == 1:
            self._schedule()

    def expire(self) -> None:
        """For the reactor: give up waiting."""
        self.deliver(OSError(errno.ETIMEDOUT, "no answer in time"), is_last=True)

    def _is_settled(self) -> bool:
        return bool(self._responses) or self._has_ended

    def _schedule(self) -> None:
        if self._responses and self._callback is not None and not self._is_due:
            self._is_due = True
            self._reactor.due.append(self._call_back)

    def _call_back(self) -> None:
        self._is_due = False
        if self._responses and self._callback is not None:
            self._callback()
        if self._has_ended and not self._is_due:
            # The callback refers to the future, which could otherwise be freed only as a cycle.
            self._callback = None

    def _message(self) -> Message:
        if not self._responses:
            self.wait_for()
        response = self._responses[0] if self._responses else OSError(errno.ENODATA, "there are no more responses")
        if isinstance(response, OSError):
            raise OSError(response.errno, response.strerror)
        if response.errnum:
            raise OSError(response.errnum, response.payload_str or os.strerror(response.errnum))
        return response
