# SPDX-License-Identifier: MPL-2.0
"""The key-value store."""

import pytest

from flux import kvs


def test_values_keep_their_kind_and_wait_for_the_commit(handle):
    values = {"json": {"a": [1, None]}, "text": "ƒ", "bytes": b"\xff\0\x01", "large": "x" * 100_000}
    for name, value in values.items():
        kvs.put(handle, f"kinds.{name}", value)
    kvs.put(handle, "kinds.raw", "not json", raw=True)
    kvs.put_symlink(handle, "kinds.link", "kinds.text")
    assert not kvs.exists(handle, "kinds")
    kvs.commit(handle)
    assert dict(kvs.get(handle, "kinds")) == {**values, "raw": "not json", "link": "ƒ"}
    assert [kvs.isdir(handle, key) for key in ("kinds", "kinds.text", "kinds.none")] == [True, False, False]
    kvs.put_unlink(handle, "kinds")
    kvs.commit(handle)
    with pytest.raises(FileNotFoundError):
        kvs.get(handle, "kinds.text")


def test_directories(handle):
    kvs.get_dir(handle).mkdir("tree", {"a": 1, "sub.b": 2})
    with kvs.get_dir(handle, "tree") as tree:
        tree["sub"]["deep.c"] = 3
        del tree["a"]
    assert list(kvs.walk(tree, topdown=True)) == [("", ["sub"], []), ("sub", ["deep"], ["b"]), ("sub.deep", [], ["c"])]
    assert ("a" in tree, tree["sub.deep.c"], len(tree)) == (False, 3, 1)


def test_a_block_that_raises_commits_nothing(handle):
    def change():
        with kvs.KVSTxn(handle, "undone") as transaction:
            transaction.put("a", 1)
            transaction.put("b", object())

    with pytest.raises(TypeError):
        change()
    assert not kvs.exists(handle, "undone")


def test_namespaces(handle, monkeypatch):
    kvs.namespace_create(handle, "mine")
    monkeypatch.setenv("FLUX_KVS_NAMESPACE", "mine")
    kvs.get_dir(handle).fill({"only": 1})
    assert (kvs.get(handle, "only"), kvs.exists(handle, "only", "primary")) == (1, False)
    assert "mine" in kvs.namespace_list(handle)
    kvs.namespace_remove(handle, "mine")


def test_watching(handle):
    watch = kvs.kvs_watch_async(handle, "watched", waitcreate=True)
    for value in (1, 2):
        kvs.get_dir(handle).fill({"watched": value})
        assert watch.get() == value
    watch.cancel()
    assert watch.get() is None
