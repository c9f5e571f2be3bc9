# SPDX-License-Identifier: MPL-2.0
"""FluxExecutor."""

import concurrent.futures
import threading
from pathlib import Path

import pytest

import flux
import flux.job
from flux.job import FluxExecutor, JobException, JobspecV1

# Twice as many jobs as make the executor read the journal.
MANY = 128
LIFE = ["submit", "validate", "depend", "priority", "alloc", "start", "finish", "release", "free", "clean"]


def shell(script, **options):
    return JobspecV1.from_command(["sh", "-c", script], cwd=".", **options)


def mock():
    jobspec = JobspecV1.from_command(["true"])
    jobspec.setattr("exec.test.run_duration", "1ms")
    return jobspec


def record(future):
    names = []
    for name in LIFE:
        future.add_event_callback(name, lambda _, event: names.append(event.name))
    return names


def hold_up(executor):
    """Keep the executor's thread in a callback until the event that this gives is set."""
    entered, release = threading.Event(), threading.Event()
    caller = threading.current_thread()

    def stall(_):
        if threading.current_thread() is not caller:
            entered.set()
            release.wait()

    while not entered.is_set():
        future = executor.submit(mock())
        future.add_done_callback(stall)
        concurrent.futures.wait([future])
        entered.wait(0.1)
    return release


def test_exit_codes_exceptions_and_refusals(uri):
    with FluxExecutor(threads=2, handle_args=(uri.encode(),)) as executor:
        codes = [executor.submit(shell(script)) for script in ("true", "exit 7", "kill -9 $$")]
        late, refused = executor.submit(shell("sleep 600", duration=0.2)), executor.submit("{}")
        assert [future.result() for future in codes] == [0, 7, 137]
        assert executor.attach(codes[1].jobid().f58).result() == 7
        assert isinstance(executor.attach(1).exception(), FileNotFoundError)
    assert (type(late.exception()), late.exception().type) == (JobException, "timeout")
    with pytest.raises(OSError, match=r"."):
        refused.jobid()
    assert (record(codes[0]), codes[0].cancel()) == (LIFE, False)
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(mock())


def test_each_job_of_a_batch_keeps_its_own_request(uri):
    with FluxExecutor() as executor:
        release = hold_up(executor)
        jobspec, futures = shell('exit "$CODE"'), []
        for code in (1, 1, 2, None, 3, "\0", 3):
            jobspec.environment = {"CODE": str(code)}
            futures.append(executor.submit(jobspec) if code else executor.submit(shell("exit 9").dumps(indent=1)))
        canceled = executor.submit(jobspec)
        assert canceled.cancel()
        release.set()
    assert isinstance(futures.pop(5).exception(), OSError)
    assert [future.result() for future in futures] == [1, 1, 2, 9, 3, 3]
    assert sorted(futures, key=lambda future: future.jobid()) == futures
    with pytest.raises(concurrent.futures.CancelledError):
        canceled.jobid()


def test_many_jobs_get_each_event_once_through_the_journal(handle):
    def listeners():
        return handle.rpc("job-manager.stats-get").get()["journal"]["listeners"]

    with FluxExecutor() as executor:
        release, before = hold_up(executor), listeners()
        futures = [executor.submit(mock()) for _ in range(MANY)]
        seen = [record(future) for future in futures]
        release.set()
        assert [future.result() for future in futures] == [0] * MANY
        assert listeners() == before + 1
    assert seen == [LIFE] * MANY


def test_jobs_are_watched_one_by_one_when_the_journal_ends(start, sh):
    start()
    sh("flux queue stop")
    with FluxExecutor() as executor:
        futures = [executor.submit(mock()) for _ in range(MANY)]
        seen = [record(future) for future in futures]
        futures[-1].jobid()
        sh("flux module reload job-manager; flux queue start")
    assert [future.result() for future in futures] == [0] * MANY
    # After a reload a job is given its priority again.
    assert [[name for name in names if name != "priority"] for names in seen] == [LIFE[:3] + LIFE[4:]] * MANY


def test_callbacks_can_fail_and_submit_but_not_wait(handle, caplog):
    outcome = concurrent.futures.Future()

    def on_exception(future, _):
        try:
            executor.submit(mock()).result()
        except RuntimeError as error:
            outcome.set_result(str(error))
        raise KeyError("careless")

    with FluxExecutor() as executor:
        held = executor.submit(mock(), urgency=0).add_event_callback("exception", on_exception)
        flux.job.cancel(handle, held.jobid())
        assert "cannot wait" in outcome.result()
    assert (held.exception().type, "careless" in caplog.text) == ("cancel", True)


def test_a_lost_instance_fails_every_future(start, sh):
    start()
    with FluxExecutor() as executor:
        futures = [executor.submit(mock(), urgency=0) for _ in range(MANY)]
        futures[-1].jobid()
        sh("kill -9 $(flux getattr broker.pid)")
    assert {type(future.exception()) for future in futures} == {ConnectionResetError}
    with pytest.raises(RuntimeError, match="lost"):
        executor.submit(mock())


def test_a_bad_address_raises_at_once():
    with pytest.raises(FileNotFoundError, match="cannot connect"):
        FluxExecutor(handle_kwargs={"url": f"local://{Path.cwd()}/missing"})


def test_jobs_outlast_a_restart(start, sh, tmp_path):
    options = (f"-Sstatedir={tmp_path}/state", f"-Slocal-uri=local://{tmp_path}/socket")
    start(*options)
    with FluxExecutor() as executor:
        futures = [executor.submit(mock(), urgency=0) for _ in range(MANY)]
        seen = [record(future) for future in futures]
        futures[-1].jobid()
        sh("pid=$(flux getattr broker.pid); kill -9 $pid; while [ -e /proc/$pid/fd/0 ]; do sleep 0.02; done")
        meanwhile = executor.submit(mock())
        start(*options)
        with flux.Flux() as handle:
            for future in futures:
                handle.rpc("job-manager.urgency", {"id": future.jobid(), "urgency": 16}).get()
    assert [future.result() for future in [*futures, meanwhile]] == [0] * (MANY + 1)
    assert [[name for name in names if name != "priority"] for names in seen] == [LIFE[:3] + LIFE[4:]] * MANY
    assert sh("flux jobs -ac0 -no {id} | wc -l") == str(MANY + 1)


@pytest.mark.parametrize("others", [0, MANY])
def test_only_the_last_attempt_gives_the_result(start, others):
    start()
    with FluxExecutor() as executor:
        for _ in range(others):
            executor.submit(mock())
        mended = executor.submit(shell("exit $((2 - FLUX_JOB_ATTEMPT))", retry=3, retry_delay="1ms"))
        failed = executor.submit(shell("exit $((FLUX_JOB_ATTEMPT + 5))", retry=1))
        late = executor.submit(shell("sleep 600", duration=0.2, retry=1))
        severities = []
        late.add_event_callback("exception", lambda _, event: severities.append(event.context["severity"]))
    assert (mended.result(), failed.result(), late.exception().type, severities) == (0, 6, "timeout", [1, 0])
    assert record(mended).count("start") == 3


def test_the_interpreter_waits_for_a_forgotten_executor(uri, sh):
    job = "j.JobspecV1.from_command(['touch', 'ran'], cwd='.')"
    assert sh(f'python -X dev -c "import flux.job as j; j.FluxExecutor().submit({job})" 2>&1') == ""
    assert Path("ran").exists()
