# SPDX-License-Identifier: MPL-2.0
"""Arrays: submitting and resuming them, listing them, and changing their bounds."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Union

from flux import _json, constants
from flux.core.handle import Flux
from flux.job.JobID import JobID
from flux.job.Jobspec import StrPath
from flux.job.submit import JobspecLike, prepare, submit_sweep, with_dependencies

Numbers = Union[str, Iterable[int]]


class SubmittedArray(NamedTuple):
    """What `submit_array` has done."""

    #: The array, which is the id of its first job. flux-core has no arrays.
    id: JobID | None
    #: The job for each copy of each input, in order.
    jobids: list[JobID]
    #: Those of them that `resume` has found, and not submitted again.
    skipped: list[JobID]


class JobsRefused(OSError):
    """The instance has refused some of many jobs. The others, in `jobids`, go ahead.

    `errors` has the cause of each refusal: by the job's position for `submit_array`, and by its old id for `rerun`.
    """

    def __init__(self, errors: Mapping[int, OSError], jobids: list[JobID]) -> None:
        first = next(iter(errors.values()))
        total = len(errors) + len(jobids)
        super().__init__(first.errno, f"{len(errors)} of {total} jobs were not submitted: {first.strerror}")
        self.errors, self.jobids = dict(errors), jobids


def split_results(results: Iterable[tuple[int, Any]]) -> tuple[dict[int, JobID], dict[int, OSError]]:
    """Sort the answers for jobs into ids and refusals, each under its key."""
    jobids, errors = {}, {}
    for key, result in results:
        if isinstance(result, int):
            jobids[key] = JobID(result)
        else:
            errors[key] = OSError(*result)
    return jobids, errors


def bounds(max_running: int | None, max_fails: int | str | None) -> dict[str, Any]:
    """Give the bounds of an array as requests have them."""
    return {"max_running": max_running, "max_fails": None if max_fails is None else str(max_fails)}


def idset_text(numbers: Numbers | None, ascending: bool = False) -> str | None:
    """Give numbers as the text of an option."""
    if numbers is None or isinstance(numbers, str):
        return numbers
    if isinstance(numbers, range) and numbers.step == 1 and len(numbers) > 1:
        return f"{numbers[0]}-{numbers[-1]}"
    return ",".join(map(str, sorted(set(numbers)) if ascending else numbers))


def _member(jobid: int | str) -> JobID:
    return JobID(jobid[1:] if isinstance(jobid, str) and jobid.startswith("@") else jobid)


def _input_list(inputs: Iterable[Any]) -> list[str]:
    if isinstance(inputs, (str, bytes)):
        raise TypeError("inputs are a list of values, not one string")
    return [os.fsdecode(item) if isinstance(item, (bytes, os.PathLike)) else str(item) for item in inputs]


def _table(table: StrPath | Iterable[Mapping[str, Any]] | None) -> dict[str, str] | None:
    if table is None:
        return None
    if isinstance(table, (str, os.PathLike)):
        return {"file": os.path.abspath(table)}
    return {"text": b"\n".join(map(_json.encode, table)).decode()}


def submit_array(
    flux_handle: Flux,
    jobspec: JobspecLike,
    *,
    cc: Numbers | None = None,
    inputs: Iterable[Any] | None = None,
    table: StrPath | Iterable[Mapping[str, Any]] | None = None,
    max_running: int | None = None,
    max_fails: int | str | None = None,
    dependencies: str | Iterable[str] = (),
    resume: bool = False,
    urgency: int = constants.FLUX_JOB_URGENCY_DEFAULT,
    waitable: bool = False,
    debug: bool = False,
) -> SubmittedArray:
    """Submit a job for each combination of a row of `table`, one of `inputs`, and a number of `cc`.

    The fields of `flux bulksubmit`, such as `{}`, `{cc}` and `{column}`, are filled in in the jobspec's command, name,
    directory and stream paths, and in the variables that differ from this process's. `table` is a file, or mappings.
    Bad input raises ValueError, and submits nothing. If the instance refuses jobs, JobsRefused is raised.
    """
    if cc is None and inputs is None and table is None:
        raise ValueError("an array needs cc, inputs or table")
    answer = submit_sweep(
        flux_handle,
        with_dependencies(prepare(jobspec, urgency, waitable, debug, False, False), dependencies),
        cc=idset_text(cc),
        lists=[] if inputs is None else [_input_list(inputs)],
        table=_table(table),
        bounds=bounds(max_running, max_fails),
        resume=bool(resume),
    )
    for text in answer["warnings"]:
        warnings.warn(text, stacklevel=2)
    jobids, errors = split_results(enumerate(answer["jobs"]))
    if errors:
        raise JobsRefused(errors, list(jobids.values()))
    array = None if answer["array"] is None else JobID(answer["array"])
    return SubmittedArray(array, list(jobids.values()), [JobID(jobid) for jobid in answer["skipped"]])


class ArrayInfo:
    """One array of a listing, with the fields of `flux jobs --arrays`. What is not known or not set is None."""

    def __init__(self, array: Mapping[str, Any]) -> None:
        tallies = array["tallies"]
        self.id = JobID(array["id"])
        self.userid: int = array["userid"]
        self.name: str = array["name"]
        self.njobs: int = sum(tallies.values())
        self.npending: int = tallies["pending"]
        self.nrunning: int = tallies["running"]
        self.ncompleted: int = tallies["completed"]
        self.nfailed: int = tallies["failed"] + tallies["timeout"]
        self.ncanceled: int = tallies["canceled"]
        self.max_running: int | None = array["bounds"].get("max_running")
        self.max_fails: str | None = array["bounds"].get("max_fails")
        self.is_complete: bool = array["is_complete"]
        self.t_submit: float = array["t_submit"]
        self.t_run: float | None = array["t_run"]
        self.t_inactive: float | None = array["t_inactive"]
        self.time_left: float | None = array["time_left"]

    def __repr__(self) -> str:
        return f"<ArrayInfo @{self.id} {json.dumps(self.name)} {self.ncompleted}/{self.njobs}>"


def list_arrays(
    flux_handle: Flux, ids: Iterable[int | str] | None = None, *, active: bool = False, userid: int | None = None
) -> list[ArrayInfo]:
    """List the arrays that have the jobs `ids`, or else this user's: the active ones first, each latest first.

    `userid` may be another user, or FLUX_USERID_UNKNOWN for all.
    """
    if userid is None and ids is None:
        userid = os.getuid()
    request = {
        "ids": None if ids is None else [_member(jobid) for jobid in ids],
        "userid": None if userid == constants.FLUX_USERID_UNKNOWN else userid,
        "only_active": bool(active),
    }
    return [ArrayInfo(array) for array in flux_handle.rpc("job-manager.array-list", request).get()["arrays"]]


def array_jobs(
    flux_handle: Flux, jobid: int | str, *, index: Numbers | None = None, statuses: Iterable[str] | None = None
) -> dict[int, JobID]:
    """Give the jobs of the array that has or had a job, by index. Purged ones are left out.

    A status is `pending`, `running`, `completed`, `failed`, `timeout` or `canceled`.
    """
    wanted = [statuses] if isinstance(statuses, str) else statuses
    chosen = {
        "indices": idset_text(index, ascending=True),
        "statuses": None if wanted is None else [status.lower() for status in wanted],
    }
    request: dict[str, Any] = {"id": _member(jobid), "filter": chosen, "from": 0}
    jobs: dict[int, JobID] = {}
    while request["from"] is not None:
        page = flux_handle.rpc("job-manager.array-members", request).get()
        jobs.update((member["index"], JobID(member["id"])) for member in page["members"])
        request["from"] = page["next"]
    return jobs


def set_array_bounds(
    flux_handle: Flux, jobid: int | str, *, max_running: int | None = None, max_fails: int | str | None = None
) -> None:
    """Change the bounds of the array that has or had a job. 0 lifts `max_running`, and `"100%"` lifts `max_fails`."""
    flux_handle.rpc("job-manager.array-bounds", {"id": _member(jobid), **bounds(max_running, max_fails)}).get()
