# SPDX-License-Identifier: MPL-2.0
"""Describing jobs."""

import datetime
import json
import os
from pathlib import Path

import pytest

from flux.job import Jobspec, JobspecV1, validate_jobspec


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ("", {"num_tasks": None, "cores_per_task": None, "gpus_per_task": 0, "queue": None, "bank": None}),
        ("-n4 -c2 -g1", {"num_tasks": 4, "cores_per_task": 2, "gpus_per_task": 1}),
        ("-N2 -n5 -x", {"num_tasks": 5, "num_nodes": 2, "exclusive": True}),
    ],
)
def test_sizes_are_those_of_the_command_line(sh, options, size):
    expected = json.loads(sh(f"flux submit --dry-run {options} a b"))
    jobspec = JobspecV1.from_command(["a", Path("b")], **size)
    assert (jobspec.resources, jobspec.tasks) == (expected["resources"], expected["tasks"])
    assert jobspec.attributes == {"system": {"duration": 0, "environment": dict(os.environ)}}
    validate_jobspec(jobspec, require_version=1)


def test_a_fraction_of_a_gpu_is_beyond_version_1(sh):
    """A scheduler that knows only version 1 then refuses the job, and does not give it a whole GPU."""
    expected = json.loads(sh("flux submit --dry-run -n2 -g0.25 true"))
    jobspec = JobspecV1.from_command(["true"], num_tasks=2, gpus_per_task=0.25)
    assert (jobspec.resources, jobspec.version) == (expected["resources"], expected["version"])
    validate_jobspec(jobspec, require_version=999)


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ({"num_tasks": 0}, "num_tasks"),
        ({"cores_per_task": 1.5}, "cores_per_task"),
        ({"gpus_per_task": 1.5}, "gpus_per_task: expected a whole number, or a fraction"),
        ({"num_nodes": 2}, "spread over 2"),
        ({"exclusive": True}, "needs a number of nodes"),
        ({"memory_per_task": "lots"}, "lots"),
        ({"retry": 70000}, "retry: expected an integer from 0 to 65535"),
        ({"retry": 1, "retry_delay": "inf"}, "retry_delay"),
        ({"retry": 1, "retry_on": [0]}, "expected exit codes from 1 to 255"),
        ({"retry": 1, "retry_grow": {"cores": 2}}, "expected time=FACTOR or mem=FACTOR"),
        ({"retry": 1, "requeue": False}, "retry implies requeue"),
        ({"duration": -1}, "duration"),
        ({"duration": float("nan")}, "duration"),
    ],
)
def test_bad_requests_name_their_cause(size, cause):
    with pytest.raises(ValueError, match=cause):
        JobspecV1.from_command(["true"], **size)


@pytest.mark.parametrize(
    ("command", "build"),
    [
        (
            "submit -u -l --output=o --input=i --mem=1G --retry=2 --retry-delay=1m "
            "--retry-on=3,oom --retry-grow=time=2 app",
            lambda **common: JobspecV1.from_command(
                ["app"],
                input="i",
                output="o",
                label_io=True,
                unbuffered=True,
                memory_per_task="1G",
                retry=2,
                retry_delay="1m",
                retry_on=["oom", 3],
                retry_grow={"time": 2},
                **common,
            ),
        ),
        (
            "alloc -N1 -n1 --mem-per-node=1M --conf=a.b=1 --requeue -- -app",
            lambda **common: JobspecV1.from_nest_command(
                ["-app"], num_nodes=1, conf="a.b=1", memory_per_node=1 << 20, requeue=True, **common
            ),
        ),
        (
            "batch -n2 --output=o --wrap true",
            lambda **common: JobspecV1.from_batch_command(
                "#!/bin/sh\ntrue\n", "true", num_slots=2, output="o", **common
            ),
        ),
    ],
)
def test_jobspecs_are_those_of_the_command_line(sh, command, build):
    expected = json.loads(sh("flux " + command.replace(" ", " --dry-run --env='-*' --rlimit='-*' ", 1)))
    del expected["attributes"]["system"]["shell"]["options"]["umask"]
    assert build(cwd=".", environment={}).jobspec == expected


def test_properties():
    jobspec = JobspecV1.from_command(["true"], 6, 2, num_nodes=3, output="out", label_io=True, name="n", cwd="below")
    assert jobspec.resource_counts() == {"node": 3, "slot": 6, "core": 12}
    assert (jobspec.stdout, jobspec.stderr, jobspec.cwd) == ("out", None, os.path.abspath("below"))
    jobspec.output = Path("other")
    assert jobspec.getattr("shell.options.output.stdout") == {"type": "file", "path": "other", "label": True}
    assert jobspec.getattr("attributes.system.job.name") == "n"
    for duration, seconds in [("2m", 120), (datetime.timedelta(hours=1), 3600), ("inf", 0), (0.5, 0.5)]:
        jobspec.duration = duration
        assert jobspec.duration == seconds
    validate_jobspec(jobspec.dumps(indent=2))


def test_files_are_read_and_checked():
    Path("job.yaml").write_text(
        "version: 1\nresources: [{type: slot, count: 2, label: t, with: [{type: core, count: 1}]}]\n"
        "tasks: [{command: [app], slot: t, count: {per_slot: 1}}]\nattributes: {system: {duration: 60}}\n"
    )
    jobspec = Jobspec.from_yaml_file("job.yaml")
    assert (jobspec.duration, [resource["type"] for resource in jobspec]) == (60, ["slot", "core"])
    jobspec.tasks[0]["slot"] = "nowhere"
    with pytest.raises(ValueError, match="nowhere"):
        validate_jobspec(jobspec)
