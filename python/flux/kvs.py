# SPDX-License-Identifier: MPL-2.0
"""The key-value store (RFC 11). Keys are names joined by dots.

Changes gather in a transaction until they are committed. `put` and its kin use one that belongs to the handle.
"""

from __future__ import annotations

import base64
import json
import os
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from flux import _json
from flux.constants import FLUX_USERID_UNKNOWN
from flux.core.handle import Flux
from flux.rpc import RPC, Stream

_READDIR, _WATCH, _WAITCREATE, _TREEOBJ, _FULL, _UNIQ = 1, 4, 8, 16, 64, 128
_DIRECTORY_TYPES = ("dir", "dirref", "hdir")
_EMPTY_DIRECTORY = {"data": {}, "type": "dir", "ver": 1}

_uncommitted: weakref.WeakKeyDictionary[Flux, list[dict[str, Any]]] = weakref.WeakKeyDictionary()


def _namespace(name: str | None) -> str:
    return name or os.environ.get("FLUX_KVS_NAMESPACE") or "primary"


def _lookup(flux_handle: Flux, key: str, namespace: str | None, flags: int) -> Any:
    request = {"key": key, "namespace": _namespace(namespace), "flags": flags}
    return flux_handle.rpc("kvs.lookup", request).get()["val"]


def _decode(value: Mapping[str, Any]) -> Any:
    data = base64.b64decode(value["data"])
    try:
        text = data.removesuffix(b"\0").decode()
    except UnicodeDecodeError:
        return data
    try:
        return json.loads(text)
    except ValueError:
        return text


def join(*args: str) -> str:
    """Join names into a key. The root is `.`."""
    return ".".join(name.strip(".") for name in args if name.strip(".")) or "."


def get_key_direct(flux_handle: Flux, key: str, namespace: str | None = None) -> Any:
    """Read a value: as JSON if it is that, or else as text, or else as bytes."""
    return _decode(_lookup(flux_handle, key, namespace, 0))


def get(flux_handle: Flux, key: str, namespace: str | None = None) -> Any:
    """Read a value as `get_key_direct` does, or give a directory as a KVSDir."""
    try:
        return get_key_direct(flux_handle, key, namespace)
    except IsADirectoryError:
        return KVSDir(flux_handle, key, namespace=namespace)


def get_dir(flux_handle: Flux, key: str = ".", namespace: str | None = None) -> KVSDir:
    """Give a directory, which must exist."""
    return KVSDir(flux_handle, key, namespace=namespace)


def exists(flux_handle: Flux, key: str, namespace: str | None = None) -> bool:
    """Tell whether there is such a key."""
    try:
        _lookup(flux_handle, key, namespace, _TREEOBJ)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def isdir(flux_handle: Flux, key: str, namespace: str | None = None) -> bool:
    """Tell whether a key is a directory, or a link to one."""
    try:
        _lookup(flux_handle, key, namespace, _READDIR)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


class KVSTxn:
    """Changes below `path` that are made together or not at all. A `with` block commits them unless it raises."""

    def __init__(self, flux_handle: Flux, path: str = ".", namespace: str | None = None) -> None:
        self._flux, self._path, self._namespace = flux_handle, path, namespace
        self._ops: list[dict[str, Any]] = []

    def __enter__(self) -> KVSTxn:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.commit()

    def put(self, key: str, value: Any, raw: bool = False) -> None:
        """Set a key. Bytes, and with `raw` text, are stored as they are, and anything else as JSON."""
        if raw and isinstance(value, str):
            value = value.encode()
        if raw and not isinstance(value, bytes):
            raise TypeError(f"a raw value is bytes or text, not {type(value).__name__}")
        data = value if isinstance(value, bytes) else _json.encode(value)
        self._add(key, {"ver": 1, "type": "val", "data": base64.b64encode(data).decode()})

    def mkdir(self, key: str) -> None:
        """Set a key to an empty directory."""
        self._add(key, _EMPTY_DIRECTORY)

    def unlink(self, key: str) -> None:
        """Remove a key and all below it."""
        self._add(key, None)

    def symlink(self, key: str, target: str) -> None:
        """Set a key to a link."""
        self._add(key, {"ver": 1, "type": "symlink", "data": {"target": target}})

    def clear(self) -> None:
        """Forget the changes."""
        self._ops.clear()

    def commit_async(self, flags: int = 0) -> RPC:
        """Send the changes, and leave the transaction empty."""
        request = {"namespace": _namespace(self._namespace), "flags": flags, "ops": self._ops}
        future = self._flux.rpc("kvs.commit", request)
        self.clear()
        return future

    def commit(self, flags: int = 0) -> None:
        """Make the changes, and leave the transaction empty."""
        self.commit_async(flags).get()

    def _add(self, key: str, dirent: Mapping[str, Any] | None) -> None:
        self._ops.append({"key": join(self._path, key), "flags": 0, "dirent": dirent})


def _own(flux_handle: Flux, namespace: str | None = None) -> KVSTxn:
    transaction = KVSTxn(flux_handle, namespace=namespace)
    transaction._ops = _uncommitted.setdefault(flux_handle, [])
    return transaction


def put(flux_handle: Flux, key: str, value: Any, raw: bool = False) -> None:
    """Set a key at the next `commit`; see `KVSTxn.put`."""
    _own(flux_handle).put(key, value, raw)


def put_mkdir(flux_handle: Flux, key: str) -> None:
    """Set a key to an empty directory at the next `commit`."""
    _own(flux_handle).mkdir(key)


def put_unlink(flux_handle: Flux, key: str) -> None:
    """Remove a key at the next `commit`."""
    _own(flux_handle).unlink(key)


def put_symlink(flux_handle: Flux, key: str, target: str) -> None:
    """Set a key to a link at the next `commit`."""
    _own(flux_handle).symlink(key, target)


def commit_async(flux_handle: Flux, flags: int = 0, namespace: str | None = None) -> RPC:
    """Send the changes that were put on a handle."""
    return _own(flux_handle, namespace).commit_async(flags)


def commit(flux_handle: Flux, flags: int = 0, namespace: str | None = None) -> None:
    """Make the changes that were put on a handle."""
    commit_async(flux_handle, flags, namespace).get()


class KVSDir(MutableMapping[str, Any]):
    """A directory as a mapping. Reads see what is committed; changes wait for `commit` or the end of a `with` block."""

    def __init__(self, flux_handle: Flux, path: str = ".", *, namespace: str | None = None) -> None:
        self.path = path
        self._flux, self._namespace = flux_handle, namespace
        self._transaction = KVSTxn(flux_handle, namespace=namespace)
        self._entries()

    def __enter__(self) -> KVSDir:
        return self

    def __exit__(self, *details: object) -> None:
        self._transaction.__exit__(*details)

    def __getitem__(self, key: str) -> Any:
        try:
            value = get(self._flux, self.key_at(key), self._namespace)
        except (FileNotFoundError, NotADirectoryError):
            raise KeyError(key) from None
        if isinstance(value, KVSDir):
            value._transaction = self._transaction
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self._transaction.put(self.key_at(key), value)

    def __delitem__(self, key: str) -> None:
        self._transaction.unlink(self.key_at(key))

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries()))

    def __len__(self) -> int:
        return len(self._entries())

    def clear(self) -> None:
        """Remove every entry."""
        for name in self:
            del self[name]

    def key_at(self, key: str) -> str:
        """Give the whole key of an entry."""
        return join(self.path, key)

    def exists(self, name: str) -> bool:
        """Tell whether there is such an entry."""
        return exists(self._flux, self.key_at(name), self._namespace)

    def fill(self, contents: Mapping[str, Any]) -> None:
        """Set some entries, and commit."""
        self.update(contents)
        self.commit()

    def mkdir(self, key: str, contents: Mapping[str, Any] | None = None) -> None:
        """Make a directory with some entries, and commit."""
        self._transaction.mkdir(self.key_at(key))
        self.fill({join(key, name): value for name, value in (contents or {}).items()})

    def list_all(self) -> tuple[list[str], list[str]]:
        """Give the names of the values and links, and those of the directories."""
        entries = sorted((name, entry["type"] in _DIRECTORY_TYPES) for name, entry in self._entries().items())
        return [name for name, is_dir in entries if not is_dir], [name for name, is_dir in entries if is_dir]

    def files(self) -> Iterator[str]:
        """Give the names of the entries that are not directories."""
        return iter(self.list_all()[0])

    def directories(self) -> Iterator[str]:
        """Give the names of the directories."""
        return iter(self.list_all()[1])

    def commit_async(self, flags: int = 0) -> RPC:
        """Send the changes made through this directory and those that it gave."""
        return self._transaction.commit_async(flags)

    def commit(self, flags: int = 0) -> None:
        """Make the changes made through this directory and those that it gave."""
        self._transaction.commit(flags)

    def _entries(self) -> dict[str, Any]:
        return dict(_lookup(self._flux, self.path, self._namespace, _READDIR)["data"])


def walk(
    directory: KVSDir | str, topdown: bool = False, flux_handle: Flux | None = None, namespace: str | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Give each directory from one down as `os.walk` does, with its key relative to the first."""
    if isinstance(directory, str):
        if flux_handle is None:
            raise ValueError("walking from a key needs flux_handle")
        directory = KVSDir(flux_handle, directory, namespace=namespace)
    files, directories = directory.list_all()
    if topdown:
        yield "", directories, files
    for name in directories:
        for key, *rest in walk(directory[name], topdown):
            yield join(name, key), rest[0], rest[1]
    if not topdown:
        yield "", directories, files


def namespace_create(flux_handle: Flux, namespace: str, owner: int = FLUX_USERID_UNKNOWN, flags: int = 0) -> None:
    """Make an empty namespace, which the user `owner` may use as well as the instance's owner."""
    # A blob is sent without the NUL that ends any other payload.
    stored = RPC(flux_handle, "content.store", memoryview(_json.encode(_EMPTY_DIRECTORY)))
    root = f"{flux_handle.attr_get('content.hash')}-{stored.get_raw().hex()}"
    request = {"namespace": namespace, "owner": owner, "flags": flags, "rootref": root}
    flux_handle.rpc("kvs.namespace-create", request).get()


def namespace_remove(flux_handle: Flux, namespace: str) -> None:
    """Remove a namespace and all that it holds."""
    flux_handle.rpc("kvs.namespace-remove", {"namespace": namespace}).get()


def namespace_list(flux_handle: Flux) -> list[str]:
    """Give the names of the namespaces."""
    return [entry["namespace"] for entry in flux_handle.rpc("kvs.namespace-list").get()["namespaces"]]


class KVSWatchFuture(Stream):
    """The values that a key takes."""

    def get(self, autoreset: bool = True) -> Any:
        """Wait for the next value. After `cancel` it gives None."""
        payload = self.next_payload(autoreset)
        return None if payload is None else _decode(payload["val"])


def kvs_watch_async(
    flux_handle: Flux,
    key: str,
    namespace: str | None = None,
    waitcreate: bool = False,
    uniq: bool = False,
    full: bool = False,
) -> KVSWatchFuture:
    """Follow a key: its value now, and then after each write."""
    flags = _WATCH | _WAITCREATE * waitcreate | _UNIQ * uniq | _FULL * full
    request = {"key": key, "namespace": _namespace(namespace), "flags": flags}
    return KVSWatchFuture(flux_handle, "kvs-watch.lookup", request, "kvs-watch.cancel")
