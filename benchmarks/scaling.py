"""Estimates of how ONNX models scale to many cores, by counting their stages, tasks and barriers. Nothing is timed.

    python benchmarks/scaling.py [--worst N] model.onnx ...

The models need fixed sizes. A stage takes the planner's cycles for its longest share of tasks, and the scheduler's
exchanges of cache lines. Memory bandwidth, Python and nodes that ONNX Runtime runs are left out, so these are bounds.
"""

import argparse
import math
import os
from pathlib import Path
from typing import NamedTuple

import faltung.onnx
from faltung.core.symbolic import hint
from faltung.cpu.machine import current_machine
from faltung.cpu.runtime.builder import Builder

TEAMS = (2, 8, 32, 64)
# Cycles for a cache line to move between cores, and how many such moves one core overlaps.
TRANSFER, OVERLAP = 200, 8
# The share of a task that each of its parts repeats: halos, transforms of the input, and reading the weights.
REPEATED = 0.15


def barrier_cycles(threads):
    """Follow `runtime/scheduler.py`: the gate, a helper's seat and share, its probes, and the leader's three scans."""
    return 0 if threads == 1 else TRANSFER * (4 + math.log2(threads) + 3 * threads / OVERLAP)


class CountedStage(NamedTuple):
    name: str
    tasks: int
    most_parts: int
    cycles: float

    def elapsed(self, team):
        costs = current_machine().costs
        worthwhile = max(min(team, int(self.cycles // costs.share)), 1)
        parts = min(max(worthwhile // self.tasks, 1), self.most_parts)
        threads, longest = min(worthwhile, self.tasks * parts), math.ceil(self.most_parts / parts) / self.most_parts
        part = self.cycles / self.tasks * (REPEATED + (1 - REPEATED) * longest) + costs.task
        return math.ceil(self.tasks * parts / threads) * part + barrier_cycles(threads)


def stages_of(path):
    """Plan a model, and return the stages of all its programs."""
    found, finish = [], Builder.program

    def noting(builder, *facts):
        found.extend(CountedStage(s.task.name, *map(hint, (s.tasks, s.parts, s.cycles))) for s in builder.stages)
        return finish(builder, *facts)

    Builder.program = noting
    try:
        faltung.onnx.InferenceSession(path).report()
    finally:
        Builder.program = finish
    return [stage for stage in found if stage.tasks]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--worst", type=int, default=0, help="list this many stages that hold up the largest team")
    arguments = parser.parse_args()
    os.environ["FALTUNG_MODEL_CACHE_MIB"] = "0"
    print("| Model | Stages | Million cycles |", " | ".join(f"{team} threads" for team in TEAMS), "|")
    print("|---" + "|--:" * (2 + len(TEAMS)) + "|")
    for path in arguments.models:
        stages = stages_of(path)
        alone, *shared = (sum(stage.elapsed(team) for stage in stages) for team in (1, *TEAMS))
        speedups = " | ".join(f"{alone / cycles:.2f}x" for cycles in shared)
        print(f"| {path.stem} | {len(stages)} | {alone / 1e6:.1f} | {speedups} |", flush=True)
        by_loss = sorted(stages, key=lambda stage: stage.cycles / TEAMS[-1] - stage.elapsed(TEAMS[-1]))
        for stage in by_loss[: arguments.worst]:
            share, tasks = stage.elapsed(TEAMS[-1]) / shared[-1], f"{stage.tasks} tasks of {stage.most_parts} parts"
            print(f"    {stage.name}: {tasks}, {stage.cycles:,.0f} cycles, {share:.1%} of the time")


if __name__ == "__main__":
    main()
