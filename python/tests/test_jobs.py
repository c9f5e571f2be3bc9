# SPDX-License-Identifier: MPL-2.0
"""Submitting, following and listing jobs through a handle."""

import errno
import os
import pickle
import signal
from pathlib import Path

import pytest

import flux
import flux.job
from flux.job import JobException, JobspecV1


def shell(script, **options):
    return JobspecV1.from_command(["sh", "-c", script], cwd=".", **options)


def test_waiting(handle):
    good, bad = (flux.job.submit(handle, shell(script), waitable=True) for script in ("true", "exit 3"))
    assert flux.job.wait(handle, good) == (good, True, b"")
    assert flux.job.wait(handle) == (bad, False, b"task(s) exited with exit code 3")
    with pytest.raises(ChildProcessError):
        flux.job.wait(handle)


def test_results_and_output(handle):
    jobid = flux.job.submit(handle, shell("echo out $WORD; echo err >&2; exit 3", environment={"WORD": "ƒ"}, name="n"))
    job = flux.job.result(handle, jobid.f58)
    assert (job.id, job.result, job.returncode, job.name, job.exception.occurred) == (jobid, "FAILED", 3, "n", False)
    assert flux.job.job_output(handle, jobid)[:2] == ("out ƒ\n", "err\n")
    assert flux.job.job_kvs_lookup(handle, jobid)["jobspec"]["attributes"]["system"]["job"] == {"name": "n"}
    assert {"R", "eventlog", "guest"} <= set(flux.job.job_kvs(handle, jobid))
    assert flux.job.get_job(handle, jobid)["status"] == "FAILED"
    assert flux.job.get_job(handle, 1) is flux.job.job_kvs_lookup(handle, 1) is None


def test_events_signals_and_exceptions(handle):
    running = flux.job.submit(handle, JobspecV1.from_command(["sleep", "600"]))
    flux.job.event_wait(handle, running, "shell.start", "guest.exec.eventlog")
    flux.job.kill(handle, running, signal.SIGUSR1)
    names = [event.name for event in flux.job.event_watch(handle, running)]
    assert (names[0], names[-1], flux.job.result(handle, running).result) == ("submit", "clean", "FAILED")

    held = flux.job.submit(handle, shell("true"), urgency=0)
    flux.job.cancel_async(handle, held, reason="not needed")
    with flux.Flux() as other:
        with pytest.raises(JobException, match="type=cancel: not needed") as caught:
            flux.job.event_wait(other, held, "start")
        assert pickle.loads(pickle.dumps(caught.value)).severity == 0
        with pytest.raises(OSError, match="no event named 'start'") as caught:
            flux.job.event_wait(other, held, "start", raiseJobException=False)
        assert caught.value.errno == errno.ENODATA
        assert flux.job.result(other, held).returncode == -128
        assert flux.job.job_output(other, held) == ("", "", "")


def test_callbacks(handle):
    codes = []

    def submitted(future):
        flux.job.result_async(handle, future.get_id()).then(lambda result: codes.append(result.get_info().returncode))

    for code in range(3):
        flux.job.submit_async(handle, shell(f"exit {code}")).then(submitted)
    handle.reactor_run()
    assert sorted(codes) == [0, 1, 2]


def test_listing(handle):
    done, held = (flux.job.submit(handle, shell("true", name="listed"), urgency=urgency) for urgency in (16, 0))
    flux.job.result(handle, done)
    listing = flux.job.JobList(handle, ids=[held, "ƒ2", done])
    assert [job.status_abbrev for job in listing.jobs()] == ["S", "CD"]
    assert listing.errors == ["JobID ƒ2 unknown"]
    for filters, expected in [([], [held, done]), (["pending"], [held]), (["failed,completed"], [done])]:
        assert [job.id for job in flux.job.JobList(handle, filters=filters, name="listed").jobs()] == expected
    active = flux.job.job_list(handle, attrs=[], states=flux.constants.FLUX_JOB_STATE_ACTIVE, name="listed")
    assert active.get()["jobs"] == [{"id": held}]
    flux.job.cancel(handle, held)
    with pytest.raises(ValueError, match="neither a state nor a result"):
        flux.job.JobList(handle, filters=["sleepy"])


def test_a_listing_has_every_job_unless_it_is_given_a_limit(start, sh):
    start()
    sh("flux submit --quiet --cc=1-1100 --urgency=hold true")
    with flux.Flux() as handle:
        assert len(flux.job.JobList(handle).jobs()) == 1100
        assert len(flux.job.job_list(handle, max_entries=1050, attrs=[]).get_jobs()) == 1050
        assert flux.job.job_list_inactive(handle).get() == {"jobs": []}
        with pytest.raises(OSError, match="nonsense"):
            flux.job.job_list(handle, attrs=["nonsense"]).get()


def test_a_lookup_gives_a_value_that_fits_no_response(start, sh):
    start()
    jobid = sh("""flux submit --wait sh -c 'head -c 65M /dev/zero | tr "\\0" x | flux kvs put --raw big=-'""")
    with flux.Flux() as handle:
        values = flux.job.job_kvs_lookup(handle, jobid, ["guest.big", "R"])
        assert (len(values["guest.big"]), values["R"]["version"]) == (65 << 20, 1)
        assert flux.job.job_kvs_lookup(handle, jobid, ["guest.big", "guest.missing"]) is None


def test_a_batch_script_runs_in_an_instance_of_its_own(handle):
    script = '#!/bin/sh\necho $1 $(flux getattr instance-level) $(flux config get tbon.topo)\ncat "${0%/*}/note"'
    jobspec = JobspecV1.from_batch_command(script, "nest", ["arg"], conf='tbon.topo="kary:3"', cwd=".", output="out")
    jobspec.add_file("note", b"carried\n")
    assert flux.job.result(handle, flux.job.submit(handle, jobspec)).result == "COMPLETED"
    assert Path("out").read_text() == "arg 1 kary:3\ncarried\n"


def test_a_refusal_names_its_cause(handle):
    with pytest.raises(OSError, match="urgency"):
        flux.job.submit(handle, shell("true"), urgency=32)
    with pytest.raises(OSError, match=r"(?i)jobspec|json"):
        flux.job.submit(handle, "{")


def test_bytes_that_are_not_utf8_reach_the_task(start):
    start()
    word = os.fsdecode(b"\xff\xfe")
    with flux.Flux() as handle:
        jobspec = shell(f"printf %s {word} $WORD >out", environment={"WORD": word})
        flux.job.result(handle, flux.job.submit(handle, jobspec))
    assert Path("out").read_bytes() == b"\xff\xfe" * 2


def test_the_journal_has_the_past_and_then_the_present(handle):
    past = flux.job.submit(handle, shell("true"))
    flux.job.result(handle, past)
    journal = flux.job.JournalConsumer(handle, include_sentinel=True).start()
    events = list(iter(lambda: event if not (event := journal.poll()).is_empty() else None, None))
    assert [event.timestamp for event in events] == sorted(event.timestamp for event in events)
    ours = {event.name: pickle.loads(pickle.dumps(event)) for event in events if event.jobid == past}
    assert ours["submit"].jobspec["tasks"][0]["command"][0] == "sh"
    assert (ours["alloc"].R["version"], ours["finish"].context, ours["finish"].R) == (1, {"status": 0}, None)

    live, names = flux.job.submit(handle, shell("true")), []

    def note(event):
        if event is not None and event.jobid == live:
            names.append(event.name)
            if event.name == "clean":
                journal.stop()

    journal.set_callback(note)
    handle.reactor_run()
    assert (names[0], names[-1], journal.poll()) == ("submit", "clean", None)


def test_an_idle_journal_times_out(start):
    start()
    with flux.Flux() as handle, pytest.raises(TimeoutError):
        flux.job.JournalConsumer(handle).start().poll(timeout=0.01)
