# SPDX-License-Identifier: MPL-2.0
"""A job in a listing (RFC 43). The computed values are those of Rust's `JobInfo`, and a test compares the two."""

from __future__ import annotations

import pwd
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from flux import constants
from flux.job.JobID import JobID

STATES = {
    constants.FLUX_JOB_STATE_NEW: "NEW",
    constants.FLUX_JOB_STATE_DEPEND: "DEPEND",
    constants.FLUX_JOB_STATE_PRIORITY: "PRIORITY",
    constants.FLUX_JOB_STATE_SCHED: "SCHED",
    constants.FLUX_JOB_STATE_RUN: "RUN",
    constants.FLUX_JOB_STATE_CLEANUP: "CLEANUP",
    constants.FLUX_JOB_STATE_INACTIVE: "INACTIVE",
}
RESULTS = {
    constants.FLUX_JOB_RESULT_COMPLETED: "COMPLETED",
    constants.FLUX_JOB_RESULT_FAILED: "FAILED",
    constants.FLUX_JOB_RESULT_CANCELED: "CANCELED",
    constants.FLUX_JOB_RESULT_TIMEOUT: "TIMEOUT",
}
_ABBREVIATIONS = {"COMPLETED": "CD", "FAILED": "F", "CANCELED": "CA", "TIMEOUT": "TO"}
_NEVER_RAN = -128


class ExceptionInfo(NamedTuple):
    """The first of the most severe exceptions of a job."""

    occurred: bool
    severity: int | str
    type: str
    note: str


class JobInfo:
    """One job of a listing. As in flux-core, a time that is not known is 0, and anything else the empty string.

    Any other attribute that the listing has for the job is available under its own name.
    """

    def __init__(self, info_resp: Mapping[str, Any]) -> None:
        self._attributes = dict(info_resp)
        get = info_resp.get
        self.id = JobID(info_resp["id"])
        self.userid: int = get("userid", constants.FLUX_USERID_UNKNOWN)
        self.state_id: int = get("state", 0)
        self.state = STATES.get(self.state_id, "")
        self.result = RESULTS.get(get("result", 0), "")
        self.name: str = get("name", "")
        self.cwd: str = get("cwd", "")
        self.queue: str = get("queue", "")
        self.project: str = get("project", "")
        self.bank: str = get("bank", "")
        self.ranks: str = get("ranks", "")
        self.nodelist: str = get("nodelist", "")
        self.urgency: int | str = get("urgency", "")
        self.priority: int | str = get("priority", "")
        self.ntasks: int | str = get("ntasks", "")
        self.ncores: int | str = get("ncores", "")
        self.nnodes: int | str = get("nnodes", "")
        self.success: bool | str = get("success", "")
        self.waitstatus: int | str = get("waitstatus", "")
        self.attempts: int | str = get("attempts", "")
        self.cpu_time: float | str = get("cpu_time", "")
        self.max_rss: int | str = get("max_rss", "")
        self.array: int | str = get("array", "")
        self.index: int | str = get("index", "")
        self.cc: int | str = get("cc", "")
        self.input: str = get("input", "")
        self.command: str = get("command", "")
        self.duration: float = get("duration", 0.0)
        self.expiration: float = get("expiration", 0.0)
        self.t_submit: float = get("t_submit", 0.0)
        self.t_depend: float = get("t_depend", 0.0)
        self.t_run: float = get("t_run", 0.0)
        self.t_cleanup: float = get("t_cleanup", 0.0)
        self.t_inactive: float = get("t_inactive", 0.0)
        self.dependencies: list[str] = get("dependencies", [])
        self.annotations: dict[str, Any] = get("annotations", {})
        details = (get(f"exception_{name}", "") for name in ("severity", "type", "note"))
        self.exception = ExceptionInfo(bool(get("exception_occurred")), *details)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_attributes"][name]
        except KeyError:
            raise AttributeError(f"the listing has no attribute {name!r} for this job") from None

    def __repr__(self) -> str:
        return f"<JobInfo {self.id} {self.status}>"

    @property
    def username(self) -> str:
        """The name of the user who submitted it."""
        try:
            return pwd.getpwuid(self.userid).pw_name
        except KeyError:
            return str(self.userid)

    @property
    def state_single(self) -> str:
        """The first letter of its state."""
        return self.state[:1]

    @property
    def result_abbrev(self) -> str:
        """CD, F, CA or TO, once it is inactive."""
        return _ABBREVIATIONS.get(self.result, "")

    @property
    def status(self) -> str:
        """Its result if it has one, or else its state."""
        return self.result or self.state

    @property
    def status_abbrev(self) -> str:
        """Its status as `flux jobs` shows it."""
        return self.result_abbrev or self.state_single

    @property
    def runtime(self) -> float:
        """For how many seconds its present or last attempt has run."""
        return max((self.t_cleanup or time.time()) - self.t_run, 0.0) if self.t_run else 0.0

    @property
    def t_remaining(self) -> float:
        """The seconds until its time limit, while it runs."""
        return max(self.expiration - time.time(), 0.0) if self.state == "RUN" else 0.0

    @property
    def returncode(self) -> int | str:
        """The exit code of its tasks, or the negated signal that killed them."""
        if isinstance(self.waitstatus, int):
            signal = self.waitstatus & 0x7F
            return -signal if signal else self.waitstatus >> 8 & 0xFF
        if self.result != "COMPLETED" and self.exception.severity == "":
            # Only another user's job fails with neither a status nor an exception to show.
            return ""
        return {"COMPLETED": 0, "CANCELED": _NEVER_RAN}.get(self.result, 1) if self.result else ""

    @property
    def wait_reason(self) -> str:
        """Why it waits, in a few words, if that is known."""
        if self.state == "DEPEND" and self.dependencies:
            return "depends:" + ",".join(self.dependencies)
        if self.state == "PRIORITY":
            return "priority-wait"
        if self.state != "SCHED":
            return ""
        if self.urgency == 0:
            return "held"
        if self.priority == 0:
            return "priority-hold"
        return str(self.annotations.get("sched", {}).get("reason_pending", ""))

    @property
    def uri(self) -> str | None:
        """The address of the instance that it runs, if it is one."""
        uri: str | None = self.annotations.get("user", {}).get("uri")
        return uri

    def to_dict(self) -> dict[str, Any]:
        """Give the attributes, with names for states and results."""
        names = ("state", "result", "status", "username", "runtime", "returncode")
        derived = {name: value for name in names if (value := getattr(self, name)) != ""}
        return {**self._attributes, **derived}
