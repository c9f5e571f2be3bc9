# SPDX-License-Identifier: MPL-2.0
"""Submitting again the jobs that did not complete."""

from __future__ import annotations

import errno
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from flux import _native
from flux.core.handle import Flux
from flux.job.array import JobsRefused, Numbers, bounds, idset_text, split_results
from flux.job.JobID import JobID
from flux.job.Jobspec import Duration, StrPath, _gpus, _memory, _seconds
from flux.job.submit import parse_dependencies


def rerun(
    flux_handle: Flux,
    jobs: int | str | Iterable[int | str],
    *,
    index: Numbers | None = None,
    duration: Duration | None = None,
    num_tasks: int | None = None,
    cores_per_task: int | None = None,
    gpus_per_task: float | None = None,
    num_nodes: int | None = None,
    exclusive: bool | None = None,
    memory_per_task: int | str | None = None,
    memory_per_node: int | str | None = None,
    queue: str | None = None,
    name: str | None = None,
    cwd: StrPath | None = None,
    environment: Mapping[str, Any] | None = None,
    dependencies: str | Iterable[str] = (),
    attributes: Mapping[str, Any] | None = None,
    urgency: int | None = None,
    max_running: int | None = None,
    max_fails: int | str | None = None,
) -> dict[JobID, JobID]:
    """Do what `flux job rerun` does, and give the new job for each old one.

    `jobs` are ids, or `"@ID"` for an array, which `index` narrows. The other options change the jobs that are named.
    `environment` is added to theirs, and `attributes` sets any others by dotted key, as `Jobspec.setattr` does.
    If some jobs cannot be submitted, JobsRefused is raised.
    """
    named = [jobs] if isinstance(jobs, (int, str)) else jobs
    selectors = [job if isinstance(job, str) else str(int(job)) for job in named]
    if index is not None and not all(selector.startswith("@") for selector in selectors):
        raise ValueError('index chooses among the jobs of an array, which is written "@ID"')
    seconds = None if duration is None else _seconds(duration)
    size = {
        "count": num_tasks,
        "cores": cores_per_task,
        **({} if gpus_per_task is None else _gpus(gpus_per_task)),
        "nodes": num_nodes,
        "exclusive": exclusive,
        "memory": _memory("memory_per_task", memory_per_task) or None,
        "memory_per_node": _memory("memory_per_node", memory_per_node) or None,
    }
    changes = {
        "queue": queue,
        "name": name,
        "cwd": None if cwd is None else os.path.abspath(cwd),
        "environment": environment,
        "dependencies": parse_dependencies(dependencies),
        "attributes": list((attributes or {}).items()),
    }
    request = {
        "uri": flux_handle.uri,
        "jobs": selectors,
        "indices": idset_text(index, ascending=True),
        "changes": changes,
        "duration": 0 if seconds == math.inf else seconds,
        "size": size,
        "urgency": urgency,
        "bounds": bounds(max_running, max_fails),
    }
    answer = _native.call_in_new_helper("rerun", request)
    jobids, errors = split_results((JobID(old), result) for old, result in answer["jobs"])
    if answer["error"] is not None and not jobids:
        raise ValueError(answer["error"])
    if answer["error"] is not None:
        # It stopped before it came to some jobs, so their ids are not known.
        errors = {0: OSError(errno.EIO, answer["error"]), **errors}
    if errors:
        raise JobsRefused(errors, list(jobids.values()))
    return {JobID(old): new for old, new in jobids.items()}
