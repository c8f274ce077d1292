"""A CPU plan: stages of independent tasks, run by one native call. Running a sealed one imports no compiler."""

import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from faltung.core.algorithm import PackedWeights
from faltung.core.arrays import numpy_address
from faltung.core.dtypes import INT64
from faltung.core.errors import FaltungError
from faltung.core.progress import with_progress
from faltung.core.settings import MAX_THREADS, allowed_threads, current_limits, default_threads
from faltung.cpu.loader import Image, LoadedImage
from faltung.cpu.runtime import native, threads, workspace
from faltung.cpu.runtime.records import LINE_BYTES, NO_FAILURE, Base, Frame, JobState
from faltung.cpu.runtime.template import Template
from faltung.cpu.runtime.workspace import MemoryBlock

if TYPE_CHECKING:
    from faltung.cpu.jit.compiler import Code

# The Python objects of a stage, which are mostly its routine's constants.
_STAGE_BYTES = 8 << 10


class ProgramOutline(NamedTuple):
    """All of a program but its code and its constants. It names buffers by index and offset, never by address."""

    template: Template
    first_record: int
    """Where the stage records start among the template's words."""
    summary: slice
    """The words that hold the most thread slots, the bytes of one's scratch, the shared bytes, and the facts."""
    stages: range
    """The stages of a run. Those that pack weights once follow them."""
    run_constants: int
    """How many of the constants those stages read. Only packing reads the others."""
    failures: Sequence[tuple[type[FaltungError], str]]


class PackedForm(NamedTuple):
    """A form of some weights, which `stages` make once for a layer or a network to keep."""

    key: Hashable
    size: int
    stages: range


class Program:
    """A plan for all sizes that its template serves. It compiles when it first runs, so explaining a call is cheap."""

    def __init__(
        self,
        outline: ProgramOutline,
        constants: Sequence[np.ndarray],
        compilers: Sequence[Callable[[], "Code"]],
        packed: Sequence[PackedForm],
    ) -> None:
        self.outline, self.constants, self._compilers, self.packed = outline, constants, compilers, packed
        self.codes: dict[int, Code] = {}
        self.is_compiled = False
        stages = max(len(compilers), len(outline.stages))
        addresses = np.array([*map(numpy_address, reversed(constants)), *[0] * (stages + 1)], INT64)
        self.functions = addresses[len(constants) :][:stages]
        """The address of each stage's code. `Frame.FUNCTIONS` says what lies before them."""
        tables = sum(array.nbytes for array in constants if array.dtype == INT64)
        self.bytes = outline.template.bytes + tables + _STAGE_BYTES * len(compilers)

    def sized(self, values: Sequence[int] = ()) -> "SizedProgram | None":
        """Bind the symbolic sizes to `values`. None if those fail a guard."""
        words = self.outline.template.fill(values)
        return None if words is None else SizedProgram(self, words, *words[self.outline.summary].tolist())

    def compile(self, stages: range | None = None) -> None:
        """Compile and load some stages, or all."""
        from faltung.cpu.jit import compiler

        stages = range(len(self._compilers)) if stages is None else stages
        numbers = [number for number in stages if not self.functions[number]]
        with compiler.batch():
            codes = [self._compilers[number]() for number in with_progress(numbers, "compiling stages")]
        compiler.load(codes)
        for number, code in zip(numbers, codes, strict=True):
            self.functions[number] = self.codes.setdefault(number, code).address


class SealedProgram(Program):
    """A program with its machine code and its packed weights in it. It is plain data, and so can be saved."""

    def __init__(
        self,
        outline: ProgramOutline,
        constants: Sequence[np.ndarray],
        weights: Sequence[np.ndarray],
        image: Image,
        symbols: Sequence[str],
    ) -> None:
        super().__init__(outline, constants, (), ())
        self._weights, self._image, self._symbols = weights, image, symbols
        self.weight_addresses = [numpy_address(each) for each in weights]
        self.bytes += 2 * len(image.code) + _STAGE_BYTES // 4 * len(symbols)

    def __reduce__(self) -> tuple[Any, ...]:
        return SealedProgram, (self.outline, self.constants, self._weights, self._image, self._symbols)

    def compile(self, stages: range | None = None) -> None:
        # Of two threads that both load it, each uses the first copy.
        loaded = vars(self).get("_loaded") or vars(self).setdefault("_loaded", LoadedImage(self._image))
        self.functions[:] = [loaded.addresses[symbol] for symbol in self._symbols]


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
        """The memory that it holds beyond its program's."""
        return self.words.nbytes

    @property
    def workspace_bytes(self) -> int:
        """The memory that a run needs with the present thread count, its packed weights included."""
        slots, packed = min(allowed_threads(), self._slots), sum(each.size for each in self.program.packed)
        return (slots + 1) * LINE_BYTES + self.shared_bytes + slots * self.scratch_bytes + packed

    def run(self, arrays: Sequence[Any], packed: PackedWeights | None, only: range | None = None) -> None:
        """Compute the results, which come last in `arrays`. `only` picks some of the stages, to time them."""
        program, tensor = self.program, type(arrays[-1]) is not np.ndarray
        if not program.is_compiled:
            program.compile(program.outline.stages)
            program.is_compiled = True
        bases = [0 if a is None else numpy_address(a) if type(a) is np.ndarray else a.data_ptr() for a in arrays]
        if program.packed:
            assert packed is not None
            kept = [packed.get(each.key) or self._pack(each, packed, bases, tensor) for each in program.packed]
            bases[:0] = [block.address for block in kept]
        elif type(program) is SealedProgram:
            bases[:0] = program.weight_addresses
        self._launch(program.outline.stages if only is None else only, bases, tensor)

    def sealed(self) -> SealedProgram:
        """Compile the program and pack its weights, which must be constants. The result serves the same sizes."""
        from faltung.cpu.jit import compiler

        program, packed = self.program, PackedWeights(sys.maxsize)
        program.compile()
        blocks = [packed.get(each.key) or self._pack(each, packed, [], False) for each in program.packed]
        codes = [program.codes[number] for number in program.outline.stages]
        constants, weights = program.constants[: program.outline.run_constants], [block.array for block in blocks]
        return SealedProgram(program.outline, constants, weights, compiler.link(codes), [code.symbol for code in codes])

    def _pack(self, wanted: PackedForm, packed: PackedWeights, arrays: list[int], tensor: bool) -> MemoryBlock:
        self.program.compile(wanted.stages)
        block = workspace.new_block(wanted.size)
        self._launch(wanted.stages, [block.address] * len(self.program.packed) + arrays, tensor)
        packed.remember(wanted.key, block, wanted.size)
        return block

    def _launch(self, stages: range, bases: Sequence[int], tensor: bool) -> None:
        outline, poll = self.program.outline, current_limits.get().poll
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
                        *(outline.first_record, self._functions, stages.start, stages.stop, resume),
                        *(slots, team, openmp, start, start + scratch, self.scratch_bytes),
                        *(start, self._address, start + shared),
                        *bases,
                    )
                )
                if block.words[JobState.STAGE] >= stages.stop:
                    break
                # The scheduler comes back now and then, since Python sees Ctrl-C only between native calls.
                resume = 1
                if slots > 1 and not openmp:
                    threads.workers().wake(slots - 1)
            failure = block.words[JobState.FAILURE]
        finally:
            workspace.give_back(block)
        if failure != NO_FAILURE:
            error, message = outline.failures[failure]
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
    slots = min(slots, tasks, MAX_THREADS)
    workers.wake(slots - 1)
    return slots, workers.address, 0
