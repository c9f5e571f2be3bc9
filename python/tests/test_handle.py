# SPDX-License-Identifier: MPL-2.0
"""Connections, requests, futures and events."""

import errno
import os
import socket
from pathlib import Path

import pytest

import flux
import flux.resource
from flux.constants import FLUX_RPC_NORESPONSE


def test_requests_are_answered_in_any_order(handle):
    pings = [handle.rpc("broker.ping", {"pad": "x" * size}, nodeid=size % 2) for size in (0, 241, 255, 3_000_001)]
    assert [(len(ping.get()["pad"]), ping.get()["rank"]) for ping in reversed(pings)] == [
        (3_000_001, 1),
        (255, 1),
        (241, 1),
        (0, 0),
    ]
    handle.rpc("nobody.home", flags=FLUX_RPC_NORESPONSE)
    assert (handle.attr_get("size"), handle.get_rank(), handle.conf_get("no.such", 7)) == ("2", 0, 7)


def test_sending_much_before_reading_does_not_deadlock(handle):
    pings = [handle.rpc("broker.ping", {"pad": "x" * 100_000, "seq": seq}) for seq in range(100)]
    assert [ping.get()["seq"] for ping in pings] == list(range(100))


def test_failures_are_os_errors_with_the_words_that_maestro_reads(handle):
    with pytest.raises(OSError, match=r"\[Errno 38\] No service matching accounting.view_user is registered"):
        handle.rpc("accounting.view_user", {}).get()
    with pytest.raises(FileNotFoundError):
        handle.attr_get("no-such-attribute")


def test_the_reactor_runs_callbacks_and_passes_on_their_errors(handle):
    seen = []

    def again(future, left):
        seen.append(future.get()["seq"])
        if left:
            handle.rpc("broker.ping", {"seq": left}).then(again, left - 1)

    handle.rpc("broker.ping", {"seq": 3}).then(again, 2)
    assert (handle.reactor_run(), seen) == (0, [3, 2, 1])
    handle.rpc("nobody.home").then(lambda future: future.get())
    with pytest.raises(OSError, match="No service"):
        handle.reactor_run()


def test_waiting_can_time_out(handle):
    never = handle.rpc("kvs.wait-version", {"namespace": "primary", "rootseq": 2_000_000_000})
    with pytest.raises(TimeoutError):
        never.wait_for(0.01)
    assert not never.is_ready()
    never.then(lambda future: future.get(), timeout=0.01)
    with pytest.raises(TimeoutError):
        handle.reactor_run()


def test_events(handle):
    handle.event_subscribe("solver.")
    handle.event_send("solver.step", {"residual": 0.25})
    event = handle.event_recv()
    assert (event.topic, event.payload) == ("solver.step", {"residual": 0.25})


def test_ssh_addresses(uri, monkeypatch):
    path = uri.removeprefix("local://")
    with flux.Flux(f"ssh://{socket.gethostname()}{path}".encode()) as near:
        assert near.get_rank() == 0
    Path("ssh").write_text('#!/bin/sh\necho "$1" >host; shift; exec sh -c "$*"\n')
    os.chmod("ssh", 0o755)
    monkeypatch.setenv("FLUX_SSH", os.path.abspath("ssh"))
    with flux.Flux(f"ssh://far.invalid{path}") as far:
        assert (far.get_rank(), Path("host").read_text()) == (0, "far.invalid\n")


@pytest.mark.parametrize(
    ("url", "number"),
    [("local:///no/such", errno.ENOENT), ("ftp://x", errno.EINVAL), ("ssh://far.invalid/x", errno.ECONNRESET)],
)
def test_a_bad_address_is_named(url, number):
    with pytest.raises(OSError, match=url) as caught:
        flux.Flux(url)
    assert caught.value.errno == number


def test_a_lost_connection_fails_every_request(start, sh):
    start()
    with flux.Flux() as handle:
        sh("flux shutdown")
        for _ in range(2):
            with pytest.raises(ConnectionResetError):
                handle.get_rank()


def test_resources(start, sh):
    start("-s2")
    sh("flux resource drain 1")
    with flux.Flux() as handle:
        resources = flux.resource.resource_list(handle).get()
    assert (resources.all.nnodes, str(resources.free.ranks), str(resources["down"].ranks)) == (2, "0", "1")
    assert f"{resources.up.ncores} {resources.up.rlist}" == sh("flux resource list -s up -no '{ncores} {rlist}'")
    assert (resources.up | resources.down).ncores == resources.all.ncores
    assert (list(resources.up.nodelist), resources.allocated.ncores) == ([socket.gethostname()], 0)
