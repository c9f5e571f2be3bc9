# SPDX-License-Identifier: MPL-2.0
"""`flux python`, where nothing but the executable is installed."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import flux
from flux._native import executable

WHERE = "alone/flux python -c 'import flux; print(flux.__path__[0])'"


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    os.mkdir("alone")
    shutil.copy(executable(), "alone/flux")
    monkeypatch.setenv("FLUX_PYTHON", os.path.realpath(sys.executable))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in ("PYTHONPATH", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)


def contents(package):
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(package): path.read_bytes() for path in files}


def test_the_executable_carries_the_whole_package_and_mends_its_copy(sh, tmp_path):
    written = Path(sh(WHERE))
    assert written.is_relative_to(tmp_path / ".cache/ferroflux")
    (written / "job/wait.py").unlink()
    assert contents(Path(sh(WHERE))) == contents(Path(flux.__path__[0]))


def test_arguments_and_the_exit_code_pass_through(sh):
    program = "import sys, flux.job; print(flux.job.JobID(1), *sys.argv[1:]); sys.exit(3)"
    assert sh(f"PATH= alone/flux python -c '{program}' --help -- -x || echo $?") == "ƒ2 --help -- -x\n3"


def test_a_directory_that_others_can_write_is_never_used(sh, tmp_path):
    spare = tmp_path / f"ferroflux-{os.geteuid()}"
    sh("mkdir -p .cache; mkdir -m777 .cache/ferroflux")
    assert Path(sh(WHERE)).is_relative_to(spare)
    spare.chmod(0o777)
    assert "open to other users" in sh(f"! {WHERE} 2>&1")
