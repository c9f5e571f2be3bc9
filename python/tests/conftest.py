# SPDX-License-Identifier: MPL-2.0
"""Instances for the tests. They are started by the `flux` that the package itself uses.

Tests that take `handle` or `uri` also run against flux-core under `pytest -m peer`, with its `flux` in FERROFLUX_PEER.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import flux
from flux._native import executable


@contextlib.contextmanager
def _instance(program, *options):
    command = [program, "start", *options, "sh", "-c", "echo $FLUX_URI; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as broker:
        yield broker.stdout.readline().strip()
        broker.communicate()


@pytest.fixture(scope="session", autouse=True)
def _surroundings():
    with pytest.MonkeyPatch.context() as patch:
        # In a job of Slurm or PBS, an instance would ask the site's batch system when that job ends.
        for name in [name for name in os.environ if name.startswith(("FLUX_", "LC_", "SLURM_", "PBS_"))]:
            patch.delenv(name)
        directories = [Path(executable()).parent, Path(sys.executable).parent, os.environ["PATH"]]
        patch.setenv("PATH", ":".join(map(str, directories)))
        patch.setenv("LANG", "C.UTF-8")
        patch.setenv("FLUX_SSH", "false")
        yield


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="session", params=["ours", pytest.param("flux-core", marks=pytest.mark.peer)])
def _shared(request):
    with _instance(executable() if request.param == "ours" else os.environ["FERROFLUX_PEER"], "-s2") as uri:
        yield uri


@pytest.fixture
def uri(_shared, monkeypatch):
    """An instance of two brokers that tests share. FLUX_URI is set to it."""
    monkeypatch.setenv("FLUX_URI", _shared)
    return _shared


@pytest.fixture
def handle(uri):
    with flux.Flux() as handle:
        yield handle


@pytest.fixture
def start(monkeypatch):
    """Start an instance of ours for this test alone, with options of `flux start`, and set FLUX_URI to it."""
    with contextlib.ExitStack() as stack:
        yield lambda *options: monkeypatch.setenv("FLUX_URI", stack.enter_context(_instance(executable(), *options)))


@pytest.fixture
def sh():
    """Run a shell script, which must succeed, and give its output."""

    def run(script):
        done = subprocess.run(["bash", "-euc", script], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        assert done.returncode == 0, done.stdout
        return done.stdout.rstrip("\n")

    return run
