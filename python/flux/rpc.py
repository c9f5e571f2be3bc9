# SPDX-License-Identifier: MPL-2.0
"""Requests to the services of an instance (RFC 6)."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Any

from flux.constants import FLUX_NODEID_ANY, FLUX_RPC_NORESPONSE, FLUX_RPC_STREAMING
from flux.future import Future
from flux.message import NO_RESPONSE, STREAMING, encode_payload

if TYPE_CHECKING:
    from flux.core.handle import Flux

_MESSAGE_FLAGS = {0: 0, FLUX_RPC_NORESPONSE: NO_RESPONSE, FLUX_RPC_STREAMING: STREAMING}


class RPC(Future):
    """A request. It is sent at once, whether or not anyone waits for its answer."""

    def __init__(
        self, flux_handle: Flux, topic: str | bytes, payload: Any = None, nodeid: int = FLUX_NODEID_ANY, flags: int = 0
    ) -> None:
        super().__init__(flux_handle)
        if not topic:
            raise OSError(errno.EINVAL, "a request needs a topic")
        if flags not in _MESSAGE_FLAGS:
            raise OSError(errno.EINVAL, f"unknown flags {flags}: expected FLUX_RPC_NORESPONSE or FLUX_RPC_STREAMING")
        if not 0 <= nodeid <= FLUX_NODEID_ANY:
            raise OSError(errno.EINVAL, f"{nodeid} is not a rank")
        self._has_ended = flags == FLUX_RPC_NORESPONSE
        self.matchtag = self._reactor.request(
            None if self._has_ended else self,
            topic.decode() if isinstance(topic, bytes) else topic,
            encode_payload(payload),
            nodeid,
            _MESSAGE_FLAGS[flags],
        )

    def get_str(self) -> str | None:
        """Wait for a response, and give its payload as text."""
        return self._message().payload_str

    def get_raw(self) -> bytes:
        """Wait for a response, and give the bytes of its payload."""
        return self._message().payload_raw or b""


class Stream(RPC):
    """A request with many responses, which a request to `cancel_topic` ends."""

    def __init__(self, flux_handle: Flux, topic: str, payload: Any, cancel_topic: str) -> None:
        super().__init__(flux_handle, topic, payload, flags=FLUX_RPC_STREAMING)
        self._cancel_topic = cancel_topic

    def next_payload(self, autoreset: bool = True) -> Any:
        """Wait for a response and give its payload, or None at the orderly end of the stream."""
        try:
            return self._message().payload
        except OSError as error:
            if error.errno != errno.ENODATA:
                raise
            return None
        finally:
            if autoreset:
                self.reset()

    def cancel(self, stop: bool = False) -> None:
        """End the stream. Responses that are on their way still arrive, unless `stop` takes back the callback."""
        if not self._has_ended and self._reactor.connection.is_open:
            self._flux.rpc(self._cancel_topic, {"matchtag": self.matchtag}, flags=FLUX_RPC_NORESPONSE)
        if stop:
            self.stop()
