"""A CPU plan: stages of independent tasks, run by one native call."""

import ctypes
import itertools
import math
import struct
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from faltung.core.algorithm import PackedWeights
from faltung.core.arrays import Array, numpy_address
from faltung.core.cache import cached_property
from faltung.core.dtypes import DType
from faltung.core.settings import default_threads, get_num_threads, state
from faltung.cpu.jit import Kernel, Pointer, Routine, Value, ceil_div, routine
from faltung.cpu.jit.routine import flatten, unflatten
from faltung.cpu.runtime import scheduler, threads, workspace
from faltung.cpu.runtime.memory import Arena, Buffer, Region, table
from faltung.cpu.runtime.scheduler import Frame

# Handing work to a thread that spins costs about 2 µs, and waking one that sleeps ten times that.
PARALLEL_FROM_CYCLES = 40_000
# Python sees Ctrl-C only between native calls, so each thread gets about 0.1 s of work in one.
SLICE_CYCLES = 300_000_000
_LINE_BYTES = scheduler.LINE_WORDS * 8


class Stage(NamedTuple):
    """`task(k, number, job)` for each number below `tasks`, in any order and at once."""

    task: Routine[...]
    job: Any
    """A tree of run-time arguments and constants, as `routine` describes, with a `Buffer` for each pointer."""
    tasks: int
    cycles: float
    """An estimate for all tasks on one core."""


class Packing(NamedTuple):
    """Stages that fill the region PACKED from the weights. Plans with equal keys can share what they leave."""

    key: Hashable
    stages: Sequence[Stage]
    size: int


@dataclass(frozen=True)
class _Form:
    """A job without its run-time arguments, and the region of each pointer among them."""

    tree: Hashable
    regions: tuple[int, ...]


@routine
def _entry(
    k: Kernel, task: Routine[...], form: _Form, words: Pointer, frame: Pointer, scratch: Value, number: Value
) -> None:
    """What the scheduler calls: rebuilds the job from its words, and does one task."""
    regions, positions = iter(form.regions), itertools.count()

    def leaf(kind: type, dtype: DType, lanes: int = 1) -> Value | Pointer:
        word = words[next(positions)]
        if kind is Value:
            return word
        region = next(regions)
        if region >= Region.SHARED:
            word += frame[Frame.SHARED + region - Region.SHARED]
        return k.pointer(word + scratch if region == Region.SCRATCH else word, dtype)

    task.emit(k, number, unflatten(form.tree, leaf))


class _CompiledStage:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        leaves: list[Any] = []
        form = flatten(stage.job, leaves)
        regions = tuple(int(leaf.region) for leaf in leaves if isinstance(leaf, Buffer))
        # Strides that overflow belong to axes of one element, or to samples in the padding: none is followed.
        self.words = table(
            [(leaf.offset if isinstance(leaf, Buffer) else leaf) % 2**64 for leaf in leaves], np.dtype("u8")
        )
        self.code = _entry.compile(stage.task, _Form(form, regions), table([]), table([]), 0, 0)
        self.parallel = stage.tasks > 1 and stage.cycles >= PARALLEL_FROM_CYCLES

    def step(self, first: int, last: int) -> list[int]:
        return [self.code.address, self.words.offset, first, last, self.parallel]


class _Steps:
    """Stages, compiled and laid out for the scheduler."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = [_CompiledStage(stage) for stage in stages if stage.tasks]
        self.table = table([stage.step(0, stage.stage.tasks) for stage in self.stages])
        self.parallel = any(stage.parallel for stage in self.stages)
        self.long = sum(stage.cycles for stage in stages) > SLICE_CYCLES

    def slices(self, seats: int) -> Iterator[Buffer]:
        for stage in self.stages:
            tasks = stage.stage.tasks
            length = seats * math.ceil(tasks * SLICE_CYCLES / max(stage.stage.cycles, 1))
            length = ceil_div(tasks, ceil_div(tasks, length))
            for first in range(0, tasks, length):
                yield table(stage.step(first, min(first + length, tasks)))


@cache
def _launcher() -> Callable[[bytes], None]:
    code = scheduler.launch.compile(table([]))
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(code.address)
    function.code = code
    return function  # type: ignore[no-any-return]


@cache
def _frame_packer(arrays: int) -> Callable[..., bytes]:
    return struct.Struct(f"{Frame.ARRAYS + arrays}Q").pack


class Program:
    """Compiles when it first runs, so that explaining a call is cheap."""

    def __init__(
        self,
        stages: Sequence[Stage],
        scratch: Arena | None = None,
        shared: Arena | None = None,
        packing: Packing | None = None,
    ) -> None:
        self.stages, self.packing = stages, packing
        self._scratch_bytes = (scratch or Arena(Region.SCRATCH)).bytes
        self._shared_bytes = shared.bytes if shared else 0
        self._packed_bytes = packing.size if packing else 0

    @property
    def workspace_bytes(self) -> int:
        """With the present thread count, and with the packed weights."""
        seats = get_num_threads()
        return (seats + 1) * _LINE_BYTES + self._shared_bytes + seats * self._scratch_bytes + self._packed_bytes

    def between(self, before: Sequence[Stage], after: Sequence[Stage]) -> "Program":
        """The same with more stages, which need no scratch."""
        longer = Program([*before, *self.stages, *after], packing=self.packing)
        longer._scratch_bytes, longer._shared_bytes = self._scratch_bytes, self._shared_bytes
        return longer

    @cached_property
    def _whole(self) -> _Steps:
        return _Steps([*(self.packing.stages if self.packing else ()), *self.stages])

    @cached_property
    def _without_packing(self) -> _Steps:
        return _Steps(self.stages)

    def run(self, arrays: Sequence[Array], packed: PackedWeights | None) -> None:
        if packed is None or self.packing is None:
            self._launch(self._whole, arrays, None)
            return
        weights = packed.get(self.packing.key)
        if weights is None:
            weights = workspace.new_block(self.packing.size)
            self._launch(_Steps(self.packing.stages), arrays, weights)
            packed.remember(self.packing.key, weights)
        self._launch(self._without_packing, arrays, weights)

    def _launch(self, steps: _Steps, arrays: Sequence[Array], weights: workspace.Block | None) -> None:
        seats, team, openmp = _helpers(type(arrays[-1]) is not np.ndarray) if steps.parallel else (1, 0, 0)
        shared = (seats + 1) * _LINE_BYTES
        scratch = shared + self._shared_bytes
        packed = scratch + seats * self._scratch_bytes
        size = packed if weights else packed + self._packed_bytes
        # A signal handler that runs between slices could call us, and overwrite what the stages hand on.
        block = workspace.new_block(size) if steps.long else workspace.reserve(size)
        base = block.address
        words = [seats, team, openmp, base, base + scratch, self._scratch_bytes, base + shared]
        words.append(weights.address if weights else base + packed)
        for array in arrays:
            words.append(
                0 if array is None else numpy_address(array) if type(array) is np.ndarray else array.data_ptr()
            )
        frame = _frame_packer(len(arrays))
        if not steps.long:
            _launcher()(frame(steps.table.offset, len(steps.stages), *words))
            return
        for step in steps.slices(seats):
            if seats > 1 and not openmp:
                threads.workers().wake(seats - 1)
            _launcher()(frame(step.offset, 1, *words))


def _helpers(tensor: bool) -> tuple[int, int, int]:
    """The number of seats, the address of our team's record, and OpenMP's entry if that is to be used instead."""
    usual = sys.modules["torch"].get_num_threads() if tensor else default_threads()
    seats = state.threads or usual
    if seats == 1 or threads.alone.get():
        return 1, 0, 0
    # PyTorch is held to one thread where its OpenMP would hang, as in the forked workers of a DataLoader.
    workers, openmp = threads.workers(), threads.openmp_entry() if tensor and usual > 1 else 0
    if not openmp:
        workers.wake(seats - 1)
    return seats, workers.address, openmp
