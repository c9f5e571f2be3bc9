# SPDX-License-Identifier: MPL-2.0
"""Runs the benchmarks and prints their tables. It fails if a goal is missed."""

import argparse
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from . import arrays, everyday, hq, mpi, scale
from .figures import Figure, rounded, spawn_floor
from .instance import scratch

MOST_GROWTH = 2


def row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(cells)
    row("---" for _ in cells)


def plain(figure: Figure | None) -> str:
    return f"{rounded(figure.value)} {figure.unit}" if figure else ""


def relative(figure: Figure, floor: float) -> str:
    ratio, unit = figure.against(floor)
    return f"{rounded(ratio)} {unit}" if unit != figure.unit else ""


def goal_of(figure: Figure, floor: float) -> str:
    return "" if figure.goal is None else f"{rounded(figure.goal)} {figure.against(floor)[1]}"


def compare(names: list[str], options: argparse.Namespace, floor: float) -> None:
    peers = dict(peer.split("=", 1) for peer in options.peer)
    heading("Workload", "Ferroflux", "Against F", *peers, *(["HyperQueue"] if options.hyperqueue else []))
    for name in names:
        columns = []
        for bindir in options.bin, *peers.values():
            with scratch(Path(bindir).absolute()) as shell:
                columns.append({figure.name: figure for figure in everyday.WORKLOADS[name](shell, options.factor)})
        if options.hyperqueue:
            with scratch(options.hyperqueue.absolute()) as shell:
                columns.append({figure.name: figure for figure in hq.measure(name, shell, options.factor)})
        for ours in columns[0].values():
            row([ours.name, plain(ours), relative(ours, floor), *(plain(peer.get(ours.name)) for peer in columns[1:])])


def grow(names: list[str], options: argparse.Namespace, floor: float) -> bool:
    heading("Workload", "Figure", "A tenth", "Full size", "Against F", "Goal")
    all_met = True
    for name in names:
        runs = []
        for factor in options.factor / 10, options.factor:
            with scratch(options.bin.absolute()) as shell:
                runs.append(list(scale.WORKLOADS[name](shell, factor)))
        for small, large in zip(*runs, strict=True):
            goal, is_met = goal_of(large, floor), large.meets_goal(floor)
            if large.unit == scale.COST:
                goal, is_met = f"{MOST_GROWTH} times a tenth's", large.value <= MOST_GROWTH * small.value
            row(
                [
                    name,
                    large.name,
                    plain(small),
                    plain(large),
                    relative(large, floor),
                    goal + ("" if is_met else ": MISSED"),
                ]
            )
            all_met &= is_met
    return all_met


def sweep(name: str, options: argparse.Namespace, floor: float) -> bool:
    count = int(arrays.JOBS * options.factor)
    runs = []
    for size in count // 10, count:
        with scratch(options.bin.absolute()) as shell:
            runs.append(list(arrays.WORKLOADS[name](shell, size)))
    sizes = f"{count // 10:,} jobs", f"{count:,} jobs"
    heading(name, *sizes, "Growth for a job", *(f"Longest wait, {size}" for size in sizes), "Goal", "Missed")
    all_met = True
    for small, large in zip(*runs, strict=True):
        if isinstance(small, arrays.Step) and isinstance(large, arrays.Step):
            figure, growth = large.time, large.time.value / small.time.value / 10
            cells = [relative(small.time, floor), relative(large.time, floor), rounded(growth)]
            cells += [relative(small.wait, floor), relative(large.wait, floor)]
            met = {"time": figure.meets_goal(floor), "growth": growth <= MOST_GROWTH}
            met["wait"] = small.wait.meets_goal(floor) and large.wait.meets_goal(floor)
        else:
            assert isinstance(small, Figure)
            assert isinstance(large, Figure)
            figure, cells = large, [plain(small), plain(large), "", "", ""]
            met = {"memory": figure.meets_goal(floor)}
        missed = [goal for goal, is_met in met.items() if not is_met]
        row([figure.name, *cells, goal_of(figure, floor), ", ".join(missed)])
        all_met &= not missed
    return all_met


def race_mpirun(options: argparse.Namespace) -> bool:
    with scratch(options.bin.absolute()) as shell:
        ours, theirs = mpi.measure(shell, options.openmpi5.absolute())
    is_met = ours.value <= theirs.value
    heading("Workload", "Ferroflux", "mpirun", "Goal")
    row([ours.name, plain(ours), plain(theirs), "no longer" + ("" if is_met else ": MISSED")])
    return is_met


def main() -> None:
    known = [*everyday.WORKLOADS, *scale.WORKLOADS, *arrays.WORKLOADS, "mpi"]
    parser = argparse.ArgumentParser(prog="python3 -m bench", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"all by default; 'everyday', 'scale', 'arrays', or any of {', '.join(known)}"
    )
    parser.add_argument("--bin", type=Path, help="the directory of the flux to measure, in place of a release build")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=DIR", help="also measure this flux")
    parser.add_argument("--hyperqueue", type=Path, metavar="DIR", help="also measure the hq in this directory")
    parser.add_argument("--openmpi5", type=Path, metavar="PREFIX", help="the Open MPI 5 that the workload mpi needs")
    parser.add_argument("--factor", type=float, default=1, help="multiply each workload's size")
    options = parser.parse_args()
    wanted = set(options.workloads or known)
    if unknown := wanted - {*known, "everyday", "scale", "arrays"}:
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    if "mpi" in options.workloads and not options.openmpi5:
        parser.error("the workload mpi needs --openmpi5")
    if options.bin is None:
        root = Path(__file__).parent.parent
        subprocess.run(["cargo", "build", "--release", "--locked", "-p", "ferroflux"], cwd=root, check=True)
        options.bin = root / "target" / "release"

    floor = spawn_floor()
    print(f"F is {rounded(floor)}/s, and T is {rounded(1000 / floor)} ms.")
    if names := [name for name in everyday.WORKLOADS if wanted & {name, "everyday"}]:
        compare(names, options, floor)
    all_met = True
    if "mpi" in wanted and options.openmpi5:
        all_met &= race_mpirun(options)
    if names := [name for name in scale.WORKLOADS if wanted & {name, "scale"}]:
        all_met &= grow(names, options, floor)
    for name in arrays.WORKLOADS:
        if wanted & {name, "arrays"}:
            all_met &= sweep(name, options, floor)
    if not all_met:
        sys.exit("a goal was missed")


main()
