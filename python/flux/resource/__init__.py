# SPDX-License-Identifier: MPL-2.0
"""The resources of an instance."""

from flux.resource.list import SchedResourceList, resource_list
from flux.resource.ResourceSet import ResourceSet

__all__ = ["ResourceSet", "SchedResourceList", "resource_list"]
