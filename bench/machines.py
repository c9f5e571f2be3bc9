# SPDX-License-Identifier: MPL-2.0
"""The machines that the benchmarks make up, and the option that runs a job on them."""

import json
from pathlib import Path

NODES_IN_RACK = 100

# One node that claims 32 cores, and the options of `flux start` that go with it.
WIDE = '[resource]\nnoverify = true\nconfig = [{ hosts = "wide", cores = "0-31" }]\n'
WIDE_OPTIONS = "--test-size=1 --test-hosts=wide"


def mock(duration: str) -> str:
    """Makes a job go through every state and start no process."""
    return f"--setattr=exec.test.run_duration={duration}"


def fake(nodes: int) -> str:
    return f"[fake-resources]\nnnodes = {nodes}\ncores-per-node = 64\ngpus-per-node = 4\n"


def in_racks(nodes: int, directory: Path) -> str:
    """Fake nodes in racks. Each has 64 cores, 4 GPUs and 256 GB."""
    vertices: list[dict[str, object]] = []
    edges: list[dict[str, str]] = []

    def add(parent: str | None, **metadata: object) -> str:
        vertex = str(len(vertices))
        vertices.append({"id": vertex, "metadata": metadata})
        if parent is not None:
            edges.append({"source": parent, "target": vertex})
        return vertex

    cluster = add(None, type="cluster", name="site")
    for first in range(0, nodes, NODES_IN_RACK):
        rack = add(cluster, type="rack", name=f"rack{first // NODES_IN_RACK}")
        for rank in range(first, min(first + NODES_IN_RACK, nodes)):
            node = add(rack, type="node", name=f"fake{rank}")
            add(node, type="core", size=64)
            add(node, type="gpu", size=4)
            add(node, type="memory", size=256, unit="GB")
    path = directory / "graph.json"
    path.write_text(json.dumps({"graph": {"nodes": vertices, "edges": edges}}))
    return f'{fake(nodes)}[resource]\nscheduling = "{path}"\n'
