# SPDX-License-Identifier: MPL-2.0
"""Job ids and their encodings (RFC 19)."""

from __future__ import annotations

import operator

from flux import _native


def id_parse(jobid_str: str) -> int:
    """Read a job id in any encoding."""
    return int(_native.call("parse-job-id", jobid_str))


def id_encode(jobid: int, encoding: str = "f58") -> str:
    """Write a job id as dec, f58, f58plain, hex, dothex, kvs, words or emoji."""
    return str(_native.call("format-job-id", [int(jobid), encoding]))


class JobID(int):
    """The id of a job, from a number or from text in any encoding. `str` gives F58."""

    _text: str | None = None

    def __new__(cls, value: int | str) -> JobID:
        number = id_parse(value) if isinstance(value, str) else operator.index(value)
        if not 0 <= number < 1 << 64:
            raise ValueError(f"invalid job id {number}")
        jobid = super().__new__(cls, number)
        if isinstance(value, str):
            jobid._text = value
        return jobid

    def __str__(self) -> str:
        return self.f58

    def __repr__(self) -> str:
        return f"JobID({self.dec})"

    def encode(self, encoding: str = "dec") -> str:
        """Write the id in an encoding; see `id_encode`."""
        return id_encode(self, encoding)

    @property
    def orig(self) -> str:
        """The text that it was read from, or else its decimal form."""
        return self._text or self.dec

    @property
    def dec(self) -> str:
        """Such as `6731191091817518`."""
        return str(int(self))

    @property
    def f58(self) -> str:
        """Such as `ƒuZZybuNNy`, with a plain `f` where commands print one."""
        return self.encode("f58")

    @property
    def f58plain(self) -> str:
        """Such as `fuZZybuNNy`."""
        return self.encode("f58plain")

    @property
    def hex(self) -> str:
        """Such as `0x17e9fb8df16c2e`."""
        return self.encode("hex")

    @property
    def dothex(self) -> str:
        """Such as `0017.e9fb.8df1.6c2e`."""
        return self.encode("dothex")

    @property
    def kvs(self) -> str:
        """Such as `job.0017.e9fb.8df1.6c2e`."""
        return self.encode("kvs")

    @property
    def words(self) -> str:
        """Such as `reform-remote-galileo--heart-package-academy`."""
        return self.encode("words")

    @property
    def emoji(self) -> str:
        """An emoji for each digit of base 576."""
        return self.encode("emoji")
