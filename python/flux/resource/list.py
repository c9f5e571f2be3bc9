# SPDX-License-Identifier: MPL-2.0
"""The resources that are up, down, allocated and free, as `flux resource list` shows them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flux.core.handle import Flux
from flux.resource.ResourceSet import ResourceSet
from flux.rpc import RPC


class SchedResourceList:
    """The resources of an instance, by state."""

    def __init__(self, resp: Mapping[str, Any]) -> None:
        self.all = ResourceSet(resp["all"])
        self.down = ResourceSet(resp["down"])
        self.allocated = ResourceSet(resp["allocated"])

    def __getitem__(self, state: str) -> ResourceSet:
        if state not in ("all", "down", "allocated", "up", "free"):
            raise KeyError(state)
        resources: ResourceSet = getattr(self, state)
        return resources

    @property
    def up(self) -> ResourceSet:
        """The resources that are not down."""
        return self.all - self.down

    @property
    def free(self) -> ResourceSet:
        """The resources that are up, and not allocated."""
        return self.all.diff(self.down, self.allocated)


class ResourceListRPC(RPC):
    """The answer to `resource_list`."""

    def get(self) -> SchedResourceList:
        """Wait for the resources."""
        return SchedResourceList(super().get())


def resource_list(flux_handle: Flux) -> ResourceListRPC:
    """Ask for the state of the instance's resources."""
    return ResourceListRPC(flux_handle, "resource.sched-status", nodeid=0)
