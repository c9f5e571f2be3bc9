# SPDX-License-Identifier: MPL-2.0
"""Job requests (RFC 14 and 25)."""

from __future__ import annotations

import base64
import datetime
import functools
import json
import math
import numbers
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar, Union

from flux import _json, _native
from flux.util import parse_fsd

StrPath = Union[str, "os.PathLike[str]"]
Duration = Union[float, str, datetime.timedelta]
_Self = TypeVar("_Self", bound="Jobspec")
_V1 = TypeVar("_V1", bound="JobspecV1")

_SHELL = "system.shell.options."
# Stands for a command or a path in a template, until each job has put its own there.
_PLACEHOLDER = "-"
_MAX_RETRIES = 65535


def validate_jobspec(jobspec: Jobspec | str | bytes | Mapping[str, Any], require_version: int | None = None) -> None:
    """Raise ValueError, with the place and the cause, if an instance would call a jobspec invalid."""
    document = json.loads(jobspec) if isinstance(jobspec, (str, bytes)) else getattr(jobspec, "jobspec", jobspec)
    version = _native.call("check-jobspec", document)
    if require_version not in (None, version):
        raise ValueError(f"version: expected {require_version}, found {version}")


class Jobspec:
    """A request to run programs on resources. The instance checks it at submission; `validate_jobspec` does so now."""

    def __init__(
        self, resources: list[dict[str, Any]], tasks: list[dict[str, Any]], attributes: dict[str, Any], version: int
    ) -> None:
        # Attributes go first, so that the jobs of a batch can share the environment at their start.
        self.jobspec: dict[str, Any] = {
            "attributes": attributes,
            "resources": resources,
            "tasks": tasks,
            "version": version,
        }

    @classmethod
    def from_yaml_stream(cls: type[_Self], yaml_stream: str | bytes | IO[str] | IO[bytes]) -> _Self:
        """Read and check a jobspec in YAML or JSON."""
        text = yaml_stream if isinstance(yaml_stream, (str, bytes)) else yaml_stream.read()
        document = _native.call("parse-jobspec", text)
        return cls(document["resources"], document["tasks"], document["attributes"] or {}, document["version"])

    @classmethod
    def from_yaml_file(cls: type[_Self], filename: StrPath) -> _Self:
        """Read and check a file of YAML or JSON."""
        return cls.from_yaml_stream(Path(filename).read_bytes())

    def __str__(self) -> str:
        return self.dumps()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (resource for _, resource, _ in self.resource_walk())

    def dumps(self, **kwargs: Any) -> str:
        """Write JSON. The options are those of `json.dumps`."""
        text = _json.encode(self.jobspec).decode()
        return json.dumps(json.loads(text), **kwargs) if kwargs else text

    @property
    def resources(self) -> list[dict[str, Any]]:
        """What to allocate."""
        resources: list[dict[str, Any]] = self.jobspec["resources"]
        return resources

    @property
    def tasks(self) -> list[dict[str, Any]]:
        """What to run."""
        tasks: list[dict[str, Any]] = self.jobspec["tasks"]
        return tasks

    @property
    def attributes(self) -> dict[str, Any]:
        """Everything else, under `system` and `user`."""
        attributes: dict[str, Any] = self.jobspec["attributes"]
        return attributes

    @property
    def version(self) -> int:
        """The version of the jobspec's form."""
        return int(self.jobspec["version"])

    def resource_walk(self) -> Iterator[tuple[dict[str, Any] | None, dict[str, Any], int]]:
        """Give each resource, depth first, with its parent and how many of it there are in all."""
        return _walk(None, self.resources, 1)

    def resource_counts(self) -> dict[str, int]:
        """Give how many there are in all of each type of resource."""
        counts: dict[str, int] = {}
        for _, resource, count in self.resource_walk():
            counts[resource["type"]] = counts.get(resource["type"], 0) + count
        return counts

    def getattr(self, key: str) -> Any:
        """Read the attribute at a dotted key, or raise KeyError. The key is taken as by `setattr`."""
        value = self.attributes
        for name in _attribute_path(key):
            if not isinstance(value, Mapping) or name not in value:
                raise KeyError(key)
            value = value[name]
        return value

    def setattr(self, key: str, val: Any) -> None:
        """Set the attribute at a dotted key, which is under `system` unless it begins with that or `user`."""
        *parents, last = _attribute_path(key)
        table = self.attributes
        for name in parents:
            table = table.setdefault(name, {})
        table[last] = val

    def setattr_shell_option(self, key: str, val: Any) -> None:
        """Set an option of the job shell, as `-o` does."""
        self.setattr(_SHELL + key, val)

    def add_file(
        self,
        path: str,
        data: StrPath | bytes | Mapping[str, Any],
        perms: int | None = None,
        encoding: str | None = None,
    ) -> None:
        """Have a file named `path` made in the job's temporary directory.

        `data` is its bytes, a mapping for a file of JSON, its text if that has a newline or `encoding` is `utf-8`, or
        else the name of a file to copy.
        """
        if encoding not in (None, "utf-8", "base64"):
            raise ValueError(f"unknown encoding {encoding!r}: expected utf-8 or base64")
        entry: dict[str, Any]
        if isinstance(data, Mapping):
            entry = {"data": data}
        elif isinstance(data, str) and (encoding or "\n" in data):
            entry = {"data": data, "encoding": encoding or "utf-8"}
        else:
            if not isinstance(data, bytes):
                perms = stat.S_IMODE(os.stat(data).st_mode) if perms is None else perms
                data = Path(data).read_bytes()
            entry = {"data": base64.b64encode(data).decode(), "encoding": "base64", "size": len(data)}
        entry["mode"] = stat.S_IFREG | (0o600 if perms is None else perms)
        self.attributes.setdefault("system", {}).setdefault("files", {})[path] = entry

    @property
    def duration(self) -> float | None:
        """The time limit in seconds; 0 is none. It may be set as a timedelta, or as text such as `1.5h`."""
        seconds: float | None = self._optional("duration")
        return seconds

    @duration.setter
    def duration(self, duration: Duration) -> None:
        seconds = _seconds(duration)
        self.setattr("duration", 0 if math.isinf(seconds) else seconds)

    @property
    def environment(self) -> dict[str, Any] | None:
        """The variables of the tasks."""
        variables: dict[str, Any] | None = self._optional("environment")
        return variables

    @environment.setter
    def environment(self, environ: Mapping[str, Any]) -> None:
        if not isinstance(environ, Mapping):
            raise ValueError(f"an environment is a mapping, not {type(environ).__name__}")
        self.setattr("environment", dict(environ))

    @property
    def cwd(self) -> str | None:
        """The working directory of the tasks. A relative one is set relative to that of this process."""
        return self._optional_text("cwd")

    @cwd.setter
    def cwd(self, cwd: StrPath) -> None:
        self.setattr("cwd", str(Path(cwd).absolute()))

    @property
    def queue(self) -> str | None:
        """The queue."""
        return self._optional_text("queue")

    @queue.setter
    def queue(self, queue: str) -> None:
        self.setattr("queue", queue)

    @property
    def stdin(self) -> str | None:
        """The file that the tasks read."""
        return self._optional_text(_SHELL + "input.stdin.path")

    @stdin.setter
    def stdin(self, path: StrPath | None) -> None:
        self._redirect("input.stdin", path, "service")

    @property
    def stdout(self) -> str | None:
        """The file that their output goes to, in place of the KVS. It may hold `{{id}}` and the like."""
        return self._optional_text(_SHELL + "output.stdout.path")

    @stdout.setter
    def stdout(self, path: StrPath | None) -> None:
        self._redirect("output.stdout", path, "kvs")

    @property
    def stderr(self) -> str | None:
        """The file that their errors go to, if not where their output does."""
        return self._optional_text(_SHELL + "output.stderr.path")

    @stderr.setter
    def stderr(self, path: StrPath | None) -> None:
        self._redirect("output.stderr", path, "kvs")

    input, output, error = stdin, stdout, stderr

    def _optional(self, key: str) -> Any:
        try:
            return self.getattr(key)
        except KeyError:
            return None

    def _optional_text(self, key: str) -> str | None:
        value = self._optional(key)
        return None if value is None else str(value)

    def _redirect(self, stream: str, path: StrPath | None, default_type: str) -> None:
        options = {name: value for name, value in (self._optional(_SHELL + stream) or {}).items() if name != "path"}
        place = {"type": default_type} if path is None else {"type": "file", "path": os.fspath(path)}
        self.setattr_shell_option(stream, {**options, **place})


class JobspecV1(Jobspec):
    """A jobspec of version 1: one command, on equal slots."""

    def __init__(
        self, resources: list[dict[str, Any]], tasks: list[dict[str, Any]], attributes: dict[str, Any], version: int = 1
    ) -> None:
        if version != 1:
            raise ValueError(f"version: expected 1, found {version}")
        super().__init__(resources, tasks, attributes, version)

    @classmethod
    def from_command(
        cls: type[_V1],
        command: Iterable[StrPath],
        num_tasks: int | None = 1,
        cores_per_task: int | None = 1,
        gpus_per_task: float | None = None,
        num_nodes: int | None = None,
        exclusive: bool = False,
        duration: Duration | None = None,
        environment: Mapping[str, Any] | None = None,
        env_expand: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        rlimits: Mapping[str, int] | None = None,
        name: str | None = None,
        input: StrPath | None = None,
        output: StrPath | None = None,
        error: StrPath | None = None,
        label_io: bool = False,
        unbuffered: bool = False,
        queue: str | None = None,
        bank: str | None = None,
        *,
        memory_per_task: int | str | None = None,
        memory_per_node: int | str | None = None,
        retry: int | None = None,
        retry_delay: Duration | None = None,
        retry_on: str | int | Iterable[int | str] | None = None,
        retry_grow: str | Mapping[str, float] | None = None,
        requeue: bool | None = None,
        _instance: Mapping[str, Any] | None = None,
    ) -> _V1:
        """Describe a job that runs `num_tasks` copies of a command. By default it has the caller's environment.

        Memory is a number of bytes, or text such as `4G`. It takes a jobspec beyond version 1, and so does a fraction
        of a GPU. `retry`, `retry_delay`, `retry_on`, `retry_grow` and `requeue` are the options of `flux submit` that
        have those names.
        """
        if isinstance(command, (str, bytes)):
            raise TypeError("a command is a list of words, not one string")
        words = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in command]
        if not words and _instance is None:
            raise ValueError("the command is empty")
        nodes = _count("num_nodes", num_nodes, default=0, least=0)
        slots = {
            "count": _count("num_tasks", num_tasks, default=nodes or 1, least=1),
            "cores": _count("cores_per_task", cores_per_task, default=1, least=1),
            **_gpus(gpus_per_task),
            "memory": _memory("memory_per_task", memory_per_task),
            "memory_per_node": _memory("memory_per_node", memory_per_node),
            "nodes": nodes,
            "exclusive": bool(exclusive),
        }
        shell = {
            "output": None if output is None else {"file": _PLACEHOLDER},
            "error": None if error is None else {"file": _PLACEHOLDER},
            "label_io": bool(label_io),
            "unbuffered": bool(unbuffered),
            "env_expand": env_expand or {},
            "rlimits": rlimits or {},
        }
        request: dict[str, Any] = {"size": {"slots": slots}, "shell": shell}
        if retry is not None:
            request["retry"] = _count("retry", retry, default=0, least=0, most=_MAX_RETRIES)
        if retry_delay is not None:
            request["retry_delay"] = _seconds(retry_delay)
            if math.isinf(request["retry_delay"]):
                raise ValueError("retry_delay: expected a finite duration")
        if retry_on is not None:
            causes = [retry_on] if isinstance(retry_on, (str, int)) else retry_on
            request["retry_on"] = ",".join(map(str, causes))
        if isinstance(retry_grow, Mapping):
            request["retry_grow"] = ",".join(f"{limit}={factor}" for limit, factor in retry_grow.items())
        elif retry_grow is not None:
            request["retry_grow"] = retry_grow
        if requeue is not None:
            request["requeue"] = bool(requeue)
        if _instance is None:
            document = json.loads(_build_template(_json.encode(request)))
            document["tasks"][0]["command"] = words
        else:
            document = _native.call("build-jobspec", {**request, "command": words, "instance": _instance})
        jobspec = cls(document["resources"], document["tasks"], document["attributes"])
        jobspec.jobspec["version"] = document["version"]
        # These often differ from job to job, so they are left out of the template.
        jobspec.environment = os.environ if environment is None else environment
        properties = {"duration": duration, "cwd": cwd, "stdin": input, "stdout": output, "stderr": error}
        for key, value in properties.items():
            if value is not None:
                setattr(jobspec, key, value)
        for key, text in (("job.name", name), ("queue", queue), ("bank", bank)):
            if text:
                jobspec.setattr(key, text)
        return jobspec

    @classmethod
    def from_nest_command(
        cls: type[_V1],
        command: Iterable[StrPath],
        num_slots: int | None = 1,
        cores_per_slot: int | None = 1,
        gpus_per_slot: float | None = None,
        num_nodes: int | None = None,
        broker_opts: Sequence[str] | None = None,
        exclusive: bool = False,
        conf: Mapping[str, Any] | str | None = None,
        **kwargs: Any,
    ) -> _V1:
        """Describe a job that is an instance of its own, which runs a command.

        `conf` is its configuration: a mapping, or what `--conf` takes. Other options are those of `from_command`.
        """
        size = (num_slots, cores_per_slot, gpus_per_slot, num_nodes, exclusive)
        return cls.from_command(command, *size, _instance=_nested_instance(broker_opts, conf), **kwargs)

    @classmethod
    def from_batch_command(
        cls: type[_V1],
        script: str,
        jobname: str | None = None,
        args: Sequence[str] | None = None,
        num_slots: int | None = 1,
        cores_per_slot: int | None = 1,
        gpus_per_slot: float | None = None,
        num_nodes: int | None = None,
        broker_opts: Sequence[str] | None = None,
        exclusive: bool = False,
        conf: Mapping[str, Any] | str | None = None,
        **kwargs: Any,
    ) -> _V1:
        """Describe an instance that runs the text `script`, which travels with the job; see `from_nest_command`."""
        if not script.startswith("#!"):
            raise ValueError("a batch script must begin with a line such as #!/bin/sh")
        kwargs.setdefault("name", jobname)
        size = (num_slots, cores_per_slot, gpus_per_slot, num_nodes, exclusive)
        instance = {**_nested_instance(broker_opts, conf), "script": script}
        return cls.from_command(args or (), *size, _instance=instance, **kwargs)


def _attribute_path(key: str) -> list[str]:
    names = key.removeprefix("attributes.").lstrip(".").split(".")
    return names if names[0] in ("system", "user") else ["system", *names]


def _walk(
    parent: dict[str, Any] | None, resources: list[dict[str, Any]], times: int
) -> Iterator[tuple[dict[str, Any] | None, dict[str, Any], int]]:
    for resource in resources:
        count = resource["count"]
        total = times * (count["min"] if isinstance(count, Mapping) else count)
        yield parent, resource, total
        yield from _walk(resource, resource.get("with", []), total)


def _count(name: str, value: object, default: int, least: int, most: float = math.inf) -> int:
    if value is None:
        return default
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if math.isinf(most) else f"from {least} to {most}"
        raise ValueError(f"{name}: expected an integer {bounds}, not {value!r}")
    return int(value)


def _gpus(amount: float | None) -> dict[str, float]:
    """The keys of a request for a whole number of GPUs, or for a fraction of one."""
    if amount is None or isinstance(amount, numbers.Integral):
        return {"gpus": _count("gpus_per_task", amount, default=0, least=0)}
    if isinstance(amount, numbers.Real):
        number = float(amount)
        if number >= 0 and number.is_integer():
            return {"gpus": int(number)}
        if 0.0001 <= number < 1:
            return {"gpus": 1, "gpu_fraction": number}
    raise ValueError(f"gpus_per_task: expected a whole number, or a fraction from 0.0001 to 1, not {amount!r}")


def _memory(name: str, size: int | str | None) -> int:
    return _count(name, _parse_size(size) if isinstance(size, str) else size, default=0, least=1)


@functools.lru_cache(maxsize=256)
def _parse_size(text: str) -> int:
    return int(_native.call("parse-size", text))


def _seconds(duration: Duration) -> float:
    if isinstance(duration, datetime.timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, str):
        seconds = parse_fsd(duration)
    elif isinstance(duration, numbers.Real):
        seconds = float(duration)
    else:
        raise TypeError(f"a duration is a number, a string or a timedelta, not {duration!r}")
    if not seconds >= 0:
        raise ValueError(f"a duration is 0 or more seconds, not {duration!r}")
    return seconds


def _nested_instance(broker_opts: Sequence[str] | None, conf: Mapping[str, Any] | str | None) -> dict[str, Any]:
    config = _native.call_in_new_helper("read-config", conf) if conf and isinstance(conf, str) else conf or None
    return {"flux": _native.command_name(), "broker_options": list(broker_opts or ()), "config": config}


@functools.lru_cache(maxsize=256)
def _build_template(request: bytes) -> str:
    """Give the jobspec that the Rust code builds for a JobRequest without a command. Like jobs share one call."""
    return json.dumps(_native.call("build-jobspec", {**json.loads(request), "command": [_PLACEHOLDER]}))
