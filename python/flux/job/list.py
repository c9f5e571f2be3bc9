# SPDX-License-Identifier: MPL-2.0
"""Listing jobs (RFC 43)."""

from __future__ import annotations

import errno
import json
import os
import pwd
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flux import constants
from flux.core.handle import Flux
from flux.job.info import RESULTS, STATES, JobInfo
from flux.job.JobID import JobID
from flux.message import Message
from flux.rpc import RPC

_STATE_FILTERS = {
    **{name: number for number, name in STATES.items()},
    "PENDING": constants.FLUX_JOB_STATE_PENDING,
    "RUNNING": constants.FLUX_JOB_STATE_RUNNING,
    "ACTIVE": constants.FLUX_JOB_STATE_ACTIVE,
}
_RESULT_FILTERS = {name: number for number, name in RESULTS.items()}


class JobListRPC(RPC):
    """The answer to `job_list`. `get` gives all the jobs, under `jobs`."""

    def __init__(self, flux_handle: Flux, request: Mapping[str, Any]) -> None:
        # One response has room for only so many jobs, so they come as a stream, and the future is ready at its end.
        self._jobs: list[dict[str, Any]] = []
        super().__init__(flux_handle, "job-list.list", request, flags=constants.FLUX_RPC_STREAMING)

    def deliver(self, response: Message | OSError, is_last: bool) -> None:
        """For the reactor: take a part of the listing, or its end."""
        if isinstance(response, Message) and not response.errnum:
            self._jobs += response.payload["jobs"]
        if is_last:
            super().deliver(response, is_last)

    def get(self) -> dict[str, Any]:
        """Wait for the jobs."""
        try:
            self._message()
        except OSError as error:
            if error.errno != errno.ENODATA:
                raise
        return {"jobs": self._jobs}

    def get_str(self) -> str:
        """Wait for the jobs, and give them as JSON."""
        return json.dumps(self.get())

    def get_jobs(self) -> list[dict[str, Any]]:
        """Wait for the attributes of the jobs."""
        return list(self.get()["jobs"])

    def get_jobinfos(self) -> list[JobInfo]:
        """Wait for the jobs."""
        return [JobInfo(job) for job in self.get_jobs()]


def job_list(
    flux_handle: Flux,
    max_entries: int = 0,
    attrs: Sequence[str] = ("all",),
    userid: int | None = None,
    states: int = 0,
    results: int = 0,
    since: float = 0.0,
    name: str | None = None,
    queue: str | None = None,
    constraint: Mapping[str, Any] | None = None,
) -> JobListRPC:
    """Ask for the jobs that are in any of `states` or have any of `results`; with neither, for all.

    They are this user's, unless `userid` is another or FLUX_USERID_UNKNOWN. A `max_entries` of 0, the default, is
    no limit.
    """
    userid = os.getuid() if userid is None else userid
    terms: list[Mapping[str, Any]] = [constraint] if constraint else []
    if userid != constants.FLUX_USERID_UNKNOWN:
        terms.append({"userid": [userid]})
    terms += [{key: [value]} for key, value in [("name", name), ("queue", queue)] if value]
    if states or results:
        terms.append({"or": [{key: [mask]} for key, mask in [("states", states), ("results", results)] if mask]})
    request = {"max_entries": max_entries, "attrs": list(attrs), "since": since, "constraint": {"and": terms}}
    return JobListRPC(flux_handle, request)


def job_list_inactive(
    flux_handle: Flux,
    since: float = 0.0,
    max_entries: int = 0,
    attrs: Sequence[str] = ("all",),
    name: str | None = None,
    queue: str | None = None,
    constraint: Mapping[str, Any] | None = None,
) -> JobListRPC:
    """Ask for the jobs of every user that have ended since a time."""
    anyone, inactive = constants.FLUX_USERID_UNKNOWN, constants.FLUX_JOB_STATE_INACTIVE
    return job_list(flux_handle, max_entries, attrs, anyone, inactive, 0, since, name, queue, constraint)


class JobListIdRPC(RPC):
    """The answer to `job_list_id`. An unknown id raises FileNotFoundError."""

    def get_job(self) -> dict[str, Any]:
        """Wait for the attributes of the job."""
        return dict(self.get()["job"])

    def get_jobinfo(self) -> JobInfo:
        """Wait for the job."""
        return JobInfo(self.get_job())


def job_list_id(flux_handle: Flux, jobid: int | str, attrs: Sequence[str] = ("all",)) -> JobListIdRPC:
    """Ask for one job."""
    return JobListIdRPC(flux_handle, "job-list.list-id", {"id": JobID(jobid), "attrs": list(attrs)})


def get_job(flux_handle: Flux, jobid: int | str) -> dict[str, Any] | None:
    """Give the attributes of a job, or None if there is no such job."""
    try:
        return job_list_id(flux_handle, jobid).get_jobinfo().to_dict()
    except FileNotFoundError:
        return None


class JobList:
    """Jobs by their `ids`, or else by filters. After `jobs`, `errors` has a line for each id that no job has.

    A filter is a state or a result, or `pending`, `running` or `active`. `user` is a name, an id or `all`, the default.
    """

    def __init__(
        self,
        flux_handle: Flux,
        attrs: Sequence[str] = ("all",),
        filters: Iterable[str] = (),
        ids: Iterable[int | str] = (),
        user: str | int | None = None,
        max_entries: int = 0,
        since: float = 0.0,
        name: str | None = None,
        queue: str | None = None,
        constraint: Mapping[str, Any] | None = None,
    ) -> None:
        self.handle, self.attrs, self.ids = flux_handle, attrs, [JobID(jobid) for jobid in ids]
        self.max_entries, self.since, self.name, self.queue = max_entries, since, name, queue
        self.constraint = constraint
        self.states = self.results = 0
        self.errors: list[str] = []
        self.set_user(user)
        for names in filters:
            self.add_filter(names)

    def set_user(self, user: str | int | None) -> None:
        """List only the jobs of a user."""
        if user is None or user == "all":
            self.userid = constants.FLUX_USERID_UNKNOWN
            return
        try:
            self.userid = int(user) if str(user).isdecimal() else pwd.getpwnam(str(user)).pw_uid
        except KeyError:
            raise ValueError(f"there is no user named {user!r}") from None

    def add_filter(self, fname: str) -> None:
        """Also list the jobs that have these states or results, with commas between them."""
        for name in fname.upper().split(","):
            if name not in _STATE_FILTERS and name not in _RESULT_FILTERS:
                raise ValueError(f"{name.lower()!r} is neither a state nor a result")
            self.states |= _STATE_FILTERS.get(name, 0)
            self.results |= _RESULT_FILTERS.get(name, 0)

    def jobs(self) -> list[JobInfo]:
        """Fetch the jobs as they are now."""
        self.errors = []
        if not self.ids:
            selection = (self.userid, self.states, self.results, self.since, self.name, self.queue, self.constraint)
            return job_list(self.handle, self.max_entries, self.attrs, *selection).get_jobinfos()
        found = []
        for jobid, answer in [(jobid, job_list_id(self.handle, jobid, self.attrs)) for jobid in self.ids]:
            try:
                found.append(answer.get_jobinfo())
            except FileNotFoundError:
                self.errors.append(f"JobID {jobid.orig} unknown")
        return found
