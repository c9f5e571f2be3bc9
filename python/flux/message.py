# SPDX-License-Identifier: MPL-2.0
"""Messages, and their form on a byte stream (RFC 3)."""

from __future__ import annotations

import json
import struct
from typing import Any

from flux import _json
from flux.constants import FLUX_MSGTYPE_REQUEST, FLUX_MSGTYPE_RESPONSE, FLUX_USERID_UNKNOWN

_STREAM_MAGIC = struct.pack("=I", 0xFFEE0012)
_LENGTH = struct.Struct(">I")
_HEADER = struct.Struct(">BBBBIIII")
_LONG_FRAME = 0xFF
_HAS_TOPIC, _HAS_PAYLOAD, _HAS_ROUTE = 0x01, 0x02, 0x08

NO_RESPONSE = 0x04
STREAMING = 0x40


class Message:
    """A response or an event, as it arrived."""

    __slots__ = ("errnum", "flags", "matchtag", "payload_raw", "topic", "type", "userid")

    def __init__(self, frames: list[bytes]) -> None:
        _, _, kind, flags, userid, _, errnum, matchtag = _HEADER.unpack(frames.pop())
        self.type: int = kind
        self.flags: int = flags
        self.userid: int = userid
        self.errnum: int = errnum if kind == FLUX_MSGTYPE_RESPONSE else 0
        self.matchtag: int = matchtag
        self.payload_raw: bytes | None = frames.pop() if flags & _HAS_PAYLOAD else None
        self.topic: str = frames.pop().rstrip(b"\0").decode(errors="replace") if flags & _HAS_TOPIC else ""

    @property
    def payload_str(self) -> str | None:
        """The payload as text, if there is one."""
        return None if self.payload_raw is None else self.payload_raw.removesuffix(b"\0").decode(errors="replace")

    @property
    def payload(self) -> Any:
        """The payload as JSON, or None."""
        text = self.payload_str
        return None if text is None else json.loads(text)


def encode_payload(payload: Any) -> bytes | None:
    """Text and bytes are sent as they are, and anything else as JSON. Each ends in NUL, but for a memoryview."""
    if payload is None:
        return None
    if isinstance(payload, memoryview):
        return bytes(payload)
    if isinstance(payload, str):
        payload = payload.encode()
    data = payload if isinstance(payload, bytes) else _json.encode(payload)
    return data if data.endswith(b"\0") else data + b"\0"


def encode_request(topic: str, payload: bytes | None, nodeid: int, matchtag: int, flags: int) -> bytes:
    """Write a request as it goes on a stream."""
    frames = [b"", topic.encode()]
    flags |= _HAS_ROUTE | _HAS_TOPIC
    if payload is not None:
        frames.append(payload)
        flags |= _HAS_PAYLOAD
    frames.append(_HEADER.pack(0x8E, 1, FLUX_MSGTYPE_REQUEST, flags, FLUX_USERID_UNKNOWN, 0, nodeid, matchtag))
    parts = []
    for frame in frames:
        size = len(frame)
        parts += [bytes([size]) if size < _LONG_FRAME else bytes([_LONG_FRAME]) + _LENGTH.pack(size), frame]
    return b"".join([_STREAM_MAGIC, _LENGTH.pack(sum(map(len, parts))), *parts])


def take_message(stream: bytearray) -> Message | None:
    """Remove the first message from the bytes of a stream, if all of it is there."""
    if len(stream) < 8:
        return None
    if not stream.startswith(_STREAM_MAGIC):
        raise ValueError("the bytes are not a Flux message")
    end = 8 + _LENGTH.unpack_from(stream, 4)[0]
    if len(stream) < end:
        return None
    body = bytes(stream[8:end])
    del stream[:end]
    frames, at = [], 0
    try:
        while at < len(body):
            size, at = body[at], at + 1
            if size == _LONG_FRAME:
                size, at = _LENGTH.unpack_from(body, at)[0], at + _LENGTH.size
            frames.append(body[at : at + size])
            at += size
        return Message(frames)
    except (IndexError, struct.error) as error:
        raise ValueError("a message is malformed") from error
