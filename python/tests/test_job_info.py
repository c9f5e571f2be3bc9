# SPDX-License-Identifier: MPL-2.0
"""`JobInfo` computes the same values as `flux jobs`."""

import flux
import flux.job

FIELDS = ["status", "status_abbrev", "returncode", "wait_reason", "attempts", "max_rss"]
SECONDS = ["runtime", "cpu_time", "t_sched"]

JOBS = """
    flux run true; flux run sh -c 'exit 3' || true; flux run sh -c 'kill -9 $$' || true
    flux run --retry=1 false || true; flux run -N9 true || true
    id=$(flux submit --urgency=hold true); flux cancel $id; flux job wait-event $id clean
    held=$(flux submit --urgency=hold true); flux submit --dependency=afterok:$held true
    flux queue stop -m repairs; flux job wait-event $(flux submit true) priority"""


def test_computed_values_are_those_of_flux_jobs(start, sh):
    start()
    sh(f"({JOBS}) >/dev/null 2>&1")
    columns = "|".join(f"{{{name}}}" for name in FIELDS + SECONDS)
    lines = [line.split("|") for line in sh(f"flux jobs -ano '{columns}'").splitlines()]
    with flux.Flux() as handle:
        jobs = flux.job.JobList(handle).jobs()
    assert {job.status for job in jobs} == {"DEPEND", "SCHED", "COMPLETED", "FAILED", "CANCELED"}
    assert "queue stopped: repairs" in [job.wait_reason for job in jobs]
    for job, line in zip(jobs, lines, strict=True):
        assert [str(getattr(job, name)) for name in FIELDS] == line[: len(FIELDS)]
        for name, shown in zip(SECONDS, line[len(FIELDS) :], strict=True):
            assert abs((getattr(job, name, 0) or 0) - float(shown or 0)) < 1e-5, name
