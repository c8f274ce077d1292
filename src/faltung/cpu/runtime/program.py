"""A CPU plan: stages of independent tasks, run by one native call."""

import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from faltung.core.algorithm import PackedWeights
from faltung.core.arrays import ArrayLike, numpy_address
from faltung.core.dtypes import INT64
from faltung.core.errors import FaltungError
from faltung.core.progress import with_progress
from faltung.core.settings import allowed_threads, current_limits, default_threads, get_num_threads
from faltung.cpu.jit import compiler
from faltung.cpu.jit.compiler import Code
from faltung.cpu.runtime import native, threads, workspace
from faltung.cpu.runtime.records import LINE_BYTES, NO_FAILURE, Base, Frame, JobState
from faltung.cpu.runtime.template import Template
from faltung.cpu.runtime.workspace import MemoryBlock

# The Python objects of a stage, which are mostly its routine's constants.
_STAGE_BYTES = 8 << 10


class PackedForm(NamedTuple):
    """Weights that the steps in `steps` pack once, for a layer to keep."""

    key: Hashable
    size: int
    steps: range


class Program:
    """For all sizes that its template serves. It compiles when it first runs, so that explaining a call is cheap."""

    def __init__(
        self,
        template: Template,
        first_step: int,
        summary: slice,
        compilers: Sequence[Callable[[], Code]],
        steps: range,
        packed: Sequence[PackedForm],
        constants: Sequence[np.ndarray],
        failures: Sequence[tuple[type[FaltungError], str]],
    ) -> None:
        self._template, self._summary, self._compilers, self.constants = template, summary, compilers, constants
        self.first_step, self.steps, self.packed, self.failures = first_step, steps, packed, failures
        self.codes: dict[int, Code] = {}
        addresses = np.array([*map(numpy_address, reversed(constants)), *[0] * (len(compilers) + 1)], INT64)
        self.functions = addresses[len(constants) :][: len(compilers)]
        self.is_compiled = False
        tables = sum(array.nbytes for array in constants if array.dtype == INT64)
        self.bytes = template.bytes + tables + _STAGE_BYTES * len(compilers)

    def sized(self, values: Sequence[int] = ()) -> "SizedProgram | None":
        """None if the program does not serve these values of its trace's inputs."""
        words = self._template.fill(values)
        return None if words is None else SizedProgram(self, words, *words[self._summary].tolist())

    def compile(self, steps: range) -> None:
        with compiler.batch():
            codes = [self._compilers[number]() for number in with_progress(steps, "compiling stages")]
        compiler.load(codes)
        for number, code in zip(steps, codes, strict=True):
            self.functions[number] = self.codes.setdefault(number, code).address


@cache
def _frame_packer(bases: int) -> Callable[..., bytes]:
    return struct.Struct(f"{Frame.BASES + len(Base) + bases}Q").pack


class SizedProgram:
    """A program for one set of sizes. Any number of threads may run it at once."""

    __slots__ = ("_address", "_functions", "_slots", "facts", "program", "scratch_bytes", "shared_bytes", "words")

    def __init__(self, program: Program, words: np.ndarray, slots: int, scratch: int, shared: int, *facts: int) -> None:
        self.program, self.words, self.facts = program, words, facts
        self._slots, self.scratch_bytes, self.shared_bytes = slots, scratch, shared
        self._address, self._functions = numpy_address(words), numpy_address(program.functions)

    @property
    def bytes(self) -> int:
        """What it holds beyond its program."""
        return self.words.nbytes

    @property
    def workspace_bytes(self) -> int:
        """With the present thread count, and with the packed weights."""
        slots, packed = min(get_num_threads(), self._slots), sum(each.size for each in self.program.packed)
        return (slots + 1) * LINE_BYTES + self.shared_bytes + slots * self.scratch_bytes + packed

    def run(self, arrays: Sequence[ArrayLike], packed: PackedWeights | None, only: range | None = None) -> None:
        """`only` picks some of the builder's stages, to time them."""
        program, tensor = self.program, type(arrays[-1]) is not np.ndarray
        if not program.is_compiled:
            program.compile(program.steps)
            program.is_compiled = True
        bases = [0 if a is None else numpy_address(a) if type(a) is np.ndarray else a.data_ptr() for a in arrays]
        if program.packed:
            assert packed is not None
            kept = [packed.get(each.key) or self._pack(each, packed, bases, tensor) for each in program.packed]
            bases[:0] = [block.address for block in kept]
        self._launch(program.steps if only is None else only, bases, tensor)

    def _pack(self, wanted: PackedForm, packed: PackedWeights, arrays: list[int], tensor: bool) -> MemoryBlock:
        self.program.compile(wanted.steps)
        block = workspace.new_block(wanted.size)
        self._launch(wanted.steps, [block.address] * len(self.program.packed) + arrays, tensor)
        packed.remember(wanted.key, block, wanted.size)
        return block

    def _launch(self, steps: range, bases: Sequence[int], tensor: bool) -> None:
        poll = current_limits.get().poll
        slots, team, openmp = _helpers(tensor, self._slots) if self._slots > 1 else (1, 0, 0)
        shared = (slots + 1) * LINE_BYTES
        scratch = shared + self.shared_bytes
        block = workspace.borrow(scratch + min(slots, self._slots) * self.scratch_bytes, self.program)
        try:
            start, pack_frame, resume = block.address, _frame_packer(len(bases)), 0
            while True:
                if poll:
                    poll()
                native.launcher()(
                    pack_frame(
                        *(self.program.first_step, self._functions, steps.start, steps.stop, resume),
                        *(slots, team, openmp, start, start + scratch, self.scratch_bytes),
                        *(start, self._address, start + shared),
                        *bases,
                    )
                )
                if block.words[JobState.STAGE] >= steps.stop:
                    break
                # The scheduler comes back now and then, since Python sees Ctrl-C only between native calls.
                resume = 1
                if slots > 1 and not openmp:
                    threads.workers().wake(slots - 1)
            failure = block.words[JobState.FAILURE]
        finally:
            workspace.give_back(block)
        if failure != NO_FAILURE:
            error, message = self.program.failures[failure]
            raise error(message)


def _helpers(tensor: bool, tasks: int) -> tuple[int, int, int]:
    """Return the number of thread slots, the address of our team's record, and OpenMP's entry if that is to be used."""
    usual = sys.modules["torch"].get_num_threads() if tensor else default_threads()
    slots = allowed_threads(usual)
    if slots == 1:
        return 1, 0, 0
    # PyTorch is held to one thread where its OpenMP would hang, as in the forked workers of a DataLoader.
    workers, openmp = threads.workers(), threads.openmp_entry() if tensor and usual > 1 else 0
    if openmp:  # Its team stays whole, since OpenMP ends the threads that a smaller one leaves out.
        return slots, workers.address, openmp
    workers.wake(min(slots, tasks) - 1)
    return min(slots, tasks), workers.address, 0
