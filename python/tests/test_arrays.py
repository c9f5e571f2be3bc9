# SPDX-License-Identifier: MPL-2.0
"""Arrays, reruns and resuming."""

from pathlib import Path

import pytest

import flux
import flux.job
from flux.job import JobspecV1


@pytest.fixture
def own(start):
    start()
    with flux.Flux() as handle:
        yield handle


def shell(script, **options):
    return JobspecV1.from_command(["sh", "-c", script], cwd=".", **options)


def results(handle, jobids):
    return [flux.job.result(handle, jobid).result for jobid in jobids]


def test_a_table_is_run_and_mended(own):
    jobspec = shell('echo {name} $FLUX_JOB_CC; [ {name} != pear -o -n "$RIPE" ]', output="out/{name}")
    array = flux.job.submit_array(own, jobspec, table=[{"Name": "fig"}, {"Name": "pear"}], cc=[7], urgency=0)
    gather = flux.job.submit(own, shell("cat out/* >all"), dependencies=f"afterok:@{array.id}")
    for jobid in array.jobids:
        own.rpc("job-manager.urgency", {"id": jobid, "urgency": 16}).get()
    assert results(own, [*array.jobids, gather]) == ["COMPLETED", "FAILED", "FAILED"]
    assert flux.job.array_jobs(own, array.id, statuses="failed") == {1: array.jobids[1]}
    info = flux.job.job_list_id(own, array.jobids[1]).get_jobinfo()
    assert (info.array, info.index, info.cc, info.input) == (array.id, 1, 7, "Name=pear")

    new = flux.job.rerun(own, f"@{array.id}", environment={"RIPE": "1"}, duration="5m")
    assert list(new) == [array.jobids[1], gather]
    assert results(own, new.values()) == ["COMPLETED"] * 2
    assert Path("all").read_text() == "fig 7\npear 7\n"
    assert [flux.job.get_job(own, jobid).get("duration", 0) for jobid in new.values()] == [300, 0]
    [listed] = flux.job.list_arrays(own)
    assert (listed.id, listed.njobs, listed.ncompleted, listed.nfailed) == (array.id, 2, 2, 0)
    assert flux.job.rerun(own, f"@{array.id}") == {}


def test_python_and_the_commands_resume_each_other(own, sh):
    first = sh("flux bulksubmit --wait sh -c 'echo {} >>log' ::: a b").split()
    array = flux.job.submit_array(own, shell("echo {} >>log"), inputs=["c", "b", "a"], resume=True)
    assert array.skipped == array.jobids[1:] == [flux.job.JobID(jobid) for jobid in reversed(first)]
    assert array.id == array.jobids[2]
    sh("flux bulksubmit --resume --wait sh -c 'echo {} >>log' ::: a b c")
    assert sorted(Path("log").read_text().split()) == ["a", "b", "c"]

    jobspec = shell("true")
    once = flux.job.submit(own, jobspec, resume=True)
    assert flux.job.submit(own, jobspec, resume=True) == once
    jobspec.environment["SEED"] = "1"
    assert flux.job.submit(own, jobspec, resume=True) != once


def test_bounds_are_set_and_changed(own):
    array = flux.job.submit_array(own, shell("true"), cc="1-5%2", max_fails="10%", urgency=0)
    flux.job.set_array_bounds(own, f"@{array.id}", max_running=3)
    [listed] = flux.job.list_arrays(own, [array.jobids[-1]], active=True)
    assert (listed.npending, listed.max_running, listed.max_fails) == (5, 3, "10%")
    assert list(flux.job.array_jobs(own, array.id, index=[4, 2])) == [2, 4]
    for jobid in array.jobids:
        flux.job.cancel(own, jobid)


def test_bad_input_submits_nothing_and_refusals_are_named(own):
    with pytest.raises(ValueError, match="no column"):
        flux.job.submit_array(own, shell("echo {rate}"), table=[{"name": 1}])
    with pytest.raises(ValueError, match="not used"):
        flux.job.submit_array(own, shell("true"), inputs=[1, 2])
    assert flux.job.JobList(own).jobs() == []
    with pytest.raises(flux.job.JobsRefused, match="2 of 2") as refused:
        flux.job.submit_array(own, shell("true", num_nodes=9, num_tasks=9), cc=range(2))
    assert list(refused.value.errors) == [0, 1]


def test_a_resumed_sweep_warns_of_jobs_outside_its_array_and_outdates_its_dependents(own):
    def campaign(*inputs):
        array = flux.job.submit_array(own, shell("echo {}"), inputs=inputs, resume=True)
        gather = flux.job.submit(own, shell("true"), dependencies=f"afterok:@{array.id}", resume=True)
        assert results(own, [gather]) == ["COMPLETED"]
        return gather

    assert campaign("a", "b") == campaign("b", "a") != campaign("a", "b", "c")
    campaign("d")
    with pytest.warns(UserWarning, match="1 of the 4 jobs were found outside"):
        campaign("a", "b", "c", "d")
