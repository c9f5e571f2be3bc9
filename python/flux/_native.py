# SPDX-License-Identifier: MPL-2.0
"""Calls into the Rust code of `flux`, so that each format, and the building and signing of jobs, are written once.

A call is one line of JSON to a `flux python-helper` process, and one line back. Helpers keep no state. Each call takes
an idle one or starts another, so threads, signal handlers and forked children need no lock.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path
from typing import Any

from flux import _json

_MOST_IDLE = 2


@functools.cache
def executable() -> str:
    """Find the `flux` that was installed with this package, or else the one on PATH."""
    site = Path(__file__).absolute().parent.parent
    # The layouts of `pip install --target DIR`, and of PREFIX/lib/python3/site-packages.
    beside = [prefix / "bin" / "flux" for prefix in (site, site.parent.parent.parent)]
    found = next((str(path) for path in beside if path.is_file()), None) or shutil.which("flux")
    if found is None:
        raise FileNotFoundError(f"the flux command is neither installed with the package in {site} nor on PATH")
    return os.path.abspath(found)


def command_name() -> str:
    """Name this package's `flux` for a job: plainly if PATH leads to it, and otherwise by its path."""
    found = shutil.which("flux")
    return "flux" if found and os.path.isabs(found) and os.path.samefile(found, executable()) else executable()


class Child:
    """A `flux` command whose standard input and output are a socket of ours. It ends when that is closed."""

    def __init__(
        self, *arguments: str, cwd: str | None = None, env: dict[str, str] | None = None, own_session: bool = False
    ) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(None)
        self._parent = os.getpid()
        with theirs:
            theirs.setblocking(True)
            end = theirs.fileno()
            command = [executable(), *arguments]
            self._process = subprocess.Popen(
                command, stdin=end, stdout=end, cwd=cwd, env=env, start_new_session=own_session
            )

    def close(self) -> None:
        """End it. In a forked process, only let go of it."""
        if os.getpid() == self._parent:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
            self._process.wait()
        else:
            self._process.returncode = 0
        self.socket.close()


_idle: list[Child] = []


def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


atexit.register(_close_idle)
os.register_at_fork(after_in_child=_close_idle)


def _exchange(helper: Child, request: bytes) -> dict[str, Any]:
    """Ask a helper. One that fails or is interrupted is out of step, and is closed."""
    try:
        helper.socket.sendall(request, socket.MSG_NOSIGNAL)
        parts = [helper.socket.recv(1 << 16)]
        while parts[-1] and not parts[-1].endswith(b"\n"):
            parts.append(helper.socket.recv(1 << 16))
        if not parts[-1]:
            raise ConnectionResetError(f"`{executable()} python-helper` gave no answer")
        reply: dict[str, Any] = json.loads(b"".join(parts))
    except BaseException:
        helper.close()
        raise
    return reply


def _unwrap(reply: dict[str, Any]) -> Any:
    if "Err" in reply:
        raise ValueError(reply["Err"])
    return reply["Ok"]


def call(function: str, argument: Any) -> Any:
    """Call a function that depends on its argument alone. Bad input raises ValueError."""
    request = _json.encode({function: argument}) + b"\n"
    try:
        helper = _idle.pop()
        reply = _exchange(helper, request)
    except (IndexError, ConnectionError):
        # Its own session keeps the terminal's signals from it.
        helper = Child("python-helper", cwd="/", own_session=True)
        reply = _exchange(helper, request)
    if len(_idle) < _MOST_IDLE:
        _idle.append(helper)
    else:
        helper.close()
    return _unwrap(reply)


def call_in_new_helper(function: str, argument: Any) -> Any:
    """Call a function that must see the user, directory and environment that this process has now."""
    request = _json.encode({function: argument}) + b"\n"
    helper = Child("python-helper")
    reply = _exchange(helper, request)
    helper.close()
    return _unwrap(reply)
