# SPDX-License-Identifier: MPL-2.0
"""The byte stream to a broker. Sending never deadlocks: while the socket is full, it goes on reading."""

from __future__ import annotations

import errno
import math
import os
import select
import socket

from flux import _native
from flux.message import Message, take_message

_READ_BYTES = 64 << 10
_LONGEST_POLL_SECONDS = 86400.0


def _lost() -> OSError:
    return OSError(errno.ECONNRESET, "the connection to the instance was lost")


class Connection:
    """A socket to the broker at a `local://` or `ssh://` address."""

    is_open = False

    def __init__(self, uri: str) -> None:
        if uri.startswith("local://"):
            self._socket = socket.socket(socket.AF_UNIX)
            self._close = self._socket.close
        elif uri.startswith("ssh://"):
            relay = _native.Child("relay", uri)
            self._socket = relay.socket
            self._close = relay.close
        else:
            raise OSError(errno.EINVAL, f"expected local://PATH or ssh://HOST/PATH, found {uri!r}")
        self.is_open = True
        self._unsent = bytearray()
        self._unread = bytearray()
        try:
            self._greet(uri)
        except OSError as error:
            self.close()
            raise OSError(error.errno or errno.EINVAL, f"cannot connect to {uri}: {error.strerror or error}") from None

    def close(self) -> None:
        """Close the socket, and wait for the process that carried it."""
        if self.is_open:
            self.is_open = False
            self._close()

    __del__ = close

    def _greet(self, uri: str) -> None:
        self._socket.settimeout(None)
        if uri.startswith("local://"):
            self._socket.connect(uri.removeprefix("local://"))
        verdict = self._socket.recv(1)
        if not verdict:
            raise _lost()
        if verdict[0]:
            raise OSError(verdict[0], os.strerror(verdict[0]))
        self._socket.setblocking(False)

    def send(self, data: bytes) -> None:
        """Send a message. If this is interrupted, the rest goes out with the next."""
        self._unsent += data
        while self._unsent:
            try:
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                self._poll(select.POLLIN | select.POLLOUT, None, None)
                self._read()
            except OSError:
                self._unsent.clear()
                raise _lost() from None

    def wait(self, timeout: float | None, wake: int | None) -> None:
        """Wait for more bytes, for `timeout` seconds, or until the descriptor `wake` can be read."""
        self.send(b"")
        self._poll(select.POLLIN, timeout, wake)
        self._read()

    def take(self) -> Message | None:
        """Give the next message that has been read."""
        try:
            return take_message(self._unread)
        except ValueError as error:
            raise OSError(errno.EPROTO, str(error)) from None

    def _poll(self, events: int, timeout: float | None, wake: int | None) -> None:
        if not self.is_open:
            raise OSError(errno.EBADF, "the handle is closed")
        poller = select.poll()
        poller.register(self._socket, events)
        if wake is not None:
            poller.register(wake, select.POLLIN)
        poller.poll(None if timeout is None else math.ceil(min(max(timeout, 0), _LONGEST_POLL_SECONDS) * 1000))

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            raise _lost() from None
        if not data:
            raise _lost()
        self._unread += data
