# SPDX-License-Identifier: MPL-2.0
"""`Flux`: a connection to a broker."""

from __future__ import annotations

import base64
import errno
import os
from typing import Any

from flux.constants import FLUX_NODEID_ANY
from flux.core.reactor import Reactor
from flux.message import Message, encode_payload
from flux.rpc import RPC

_SYSTEM_URI = "local:///run/flux/local"
# A machine that belongs to a system instance has one of these.
_SYSTEM_DIRECTORIES = ("/etc/flux/system", "/run/flux")
_SYSTEM_BROKER_IS_DOWN = (
    "no instance: the broker of the system instance is not running on this node; `systemctl status flux` says why. "
    "Meanwhile `flux proxy ssh://HOST/run/flux/local` reaches it through another node, "
    "and `flux start` starts an instance of your own"
)


def chosen_uri(url: str | bytes | None = None, flags: int = 0) -> str:
    """Give the address that the arguments of `Flux`, or else FLUX_URI, name. It is empty if neither does."""
    if flags:
        raise OSError(errno.EINVAL, "a handle takes no flags")
    return os.fsdecode(url or os.environ.get("FLUX_URI", ""))


class Flux:
    """A connection to the instance at `url`, in FLUX_URI, or else the system instance.

    One thread at a time may use it. Failures raise OSError.
    """

    def __init__(self, url: str | bytes | None = None, flags: int = 0) -> None:
        uri = chosen_uri(url, flags)
        self.uri = uri or _SYSTEM_URI
        try:
            self.reactor = Reactor(self.uri)
        except (FileNotFoundError, ConnectionRefusedError) as error:
            if uri not in ("", _SYSTEM_URI):
                raise
            if uri or any(map(os.path.exists, _SYSTEM_DIRECTORIES)):
                raise OSError(error.errno, _SYSTEM_BROKER_IS_DOWN) from None
            raise OSError(errno.ENOENT, "no instance: FLUX_URI is not set; run this under `flux start`") from None
        self._owner: int | None = None

    def __enter__(self) -> Flux:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection. That also happens once nothing refers to it."""
        self.reactor.connection.close()

    def rpc(self, topic: str | bytes, payload: Any = None, nodeid: int = FLUX_NODEID_ANY, flags: int = 0) -> RPC:
        """Send a request. `get` on the result gives its response."""
        return RPC(self, topic, payload, nodeid, flags)

    def attr_get(self, attr_name: str) -> str:
        """Read an attribute of the broker, such as `size`."""
        return str(self.rpc("attr.get", {"name": attr_name}).get()["value"])

    def attr_set(self, attr: str, value: str) -> None:
        """Set an attribute of the broker."""
        self.rpc("attr.set", {"name": attr, "value": value}).get()

    def get_rank(self) -> int:
        """Give the rank of the broker."""
        return int(self.attr_get("rank"))

    def get_owner(self) -> int:
        """Give the id of the user who owns the instance."""
        if self._owner is None:
            self._owner = int(self.attr_get("security.owner"))
        return self._owner

    def conf_get(self, key: str | None = None, default: Any = None, update: bool = False) -> Any:
        """Read the configuration, or the value at a dotted key of it. It is always current, whatever `update` says."""
        value = self.rpc("config.get").get()
        for name in key.split(".") if key else ():
            if not isinstance(value, dict) or name not in value:
                return default
            value = value[name]
        return value

    def event_subscribe(self, topic: str) -> None:
        """Ask for the events whose topics begin with `topic`."""
        self.rpc("event.subscribe", {"topic": topic}).get()

    def event_unsubscribe(self, topic: str) -> None:
        """Take back one `event_subscribe`."""
        self.rpc("event.unsubscribe", {"topic": topic}).get()

    def event_send(self, topic: str, payload: Any = None) -> None:
        """Publish an event to every rank."""
        request: dict[str, Any] = {"topic": topic, "flags": 0}
        if (data := encode_payload(payload)) is not None:
            request["payload"] = base64.b64encode(data).decode()
        self.rpc("event.publish", request).get()

    def event_recv(self) -> Message:
        """Wait for the next event."""
        self.reactor.wait_until(lambda: self.reactor.events, None)
        return self.reactor.events.popleft()

    def reactor_run(self) -> int:
        """Run the callbacks of `Future.then` until no more can come. An exception in one is raised from here."""
        return self.reactor.run()

    def reactor_stop(self) -> None:
        """From a callback: make `reactor_run` return."""
        self.reactor.is_stopped = True
