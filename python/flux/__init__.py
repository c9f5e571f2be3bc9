# SPDX-License-Identifier: MPL-2.0
"""Run and follow jobs in a Flux instance, with the interface of flux-core's bindings."""

from flux import constants
from flux.core.handle import Flux

__all__ = ["Flux", "constants"]
