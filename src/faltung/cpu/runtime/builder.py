"""Joining the stages of any number of plans into one program, and giving each of their buffers a place."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from faltung.core.dtypes import INT64, DType
from faltung.core.errors import FaltungError
from faltung.core.symbolic import Index, ShapeEnv, SymInt, maximum, minimum
from faltung.cpu.jit import Kernel, Pointer, Routine, Value, routine, where
from faltung.cpu.jit.compiler import Code
from faltung.cpu.jit.routine import flatten, unflatten
from faltung.cpu.machine import current_machine
from faltung.cpu.runtime.memory import Arena, Buffer, Region, table
from faltung.cpu.runtime.placement import Lifetime, place
from faltung.cpu.runtime.program import PackedForm, Program, ProgramOutline
from faltung.cpu.runtime.records import Base, Frame, JobState
from faltung.cpu.runtime.template import Template


class Stage(NamedTuple):
    """Work that runs `task(k, number, job)` for each number below `tasks`, in any order and at once."""

    task: Routine[...]
    job: Any
    """A tree of run-time arguments and constants, as `routine` describes, with a `Buffer` for each pointer."""
    tasks: Index
    cycles: float
    """An estimate for all tasks on one core, which tells how many threads they are worth."""
    writes: Any = None
    """What each task writes, for a later problem that would read it while it is in the cache."""
    parts: Index = 1
    """The most parts into which a task can be divided. A large team runs `tasks` times `Builder.parts` numbers."""


class Packing(NamedTuple):
    """Stages that fill an arena from the weights. Plans with equal keys can share what they leave."""

    key: Hashable
    stages: Sequence[Stage]
    arena: Arena


class Failure(NamedTuple):
    """A member of a job, through which a task makes the run raise an error. `Builder.failure` makes one."""

    word: Pointer
    number: Index

    def report(self, k: Kernel) -> None:
        """Make the run fail. The stage's other tasks still run, but no later stage does."""
        self.word.atomic("min", self.number)


_JOB_STATE = Arena(Region.SHARED)


class _PackingKey(str):
    """Names a packed form by the identities of its constants. It keeps those alive, lest others get their `id`."""

    identities: Sequence[object]


@dataclass(frozen=True)
class _JobForm:
    """A job without its run-time arguments, and whether each pointer among them is into the scratch."""

    tree: Hashable
    in_scratch: tuple[bool, ...]


@routine
def _entry(
    k: Kernel, task: Routine[...], form: _JobForm, words: Pointer, frame: Pointer, scratch: Value, number: Value
) -> None:
    """What the scheduler calls: rebuilds the job from its words, and does one task."""
    in_scratch, positions = iter(form.in_scratch), itertools.count()

    def leaf(kind: type, dtype: DType, lanes: int = 1) -> Value | Pointer:
        word = words[next(positions)]
        if kind is Value:
            return word
        if next(in_scratch):
            return k.pointer(scratch + word, dtype)
        base = words[next(positions)]
        bases = where(base < 0, frame[Frame.FUNCTIONS], (frame + Frame.BASES).address())
        return k.pointer(k.pointer(bases, INT64)[base] + word, dtype)

    task.emit(k, number, unflatten(form.tree, leaf))


def _is_scratch(buffer: Buffer) -> bool:
    return isinstance(buffer.base, Arena) and buffer.base.region is Region.SCRATCH


class Builder:
    """Collects a program's stages in the order in which they run. With a shape environment, sizes may be symbolic."""

    parts = Buffer(_JOB_STATE, INT64) + JobState.PARTS.value
    """A member for a job, whose one word tells into how many parts each task of the running stage is divided."""

    def __init__(self, shape_env: ShapeEnv | None = None) -> None:
        self.shape_env = shape_env
        self.stages: list[Stage] = []
        self._packings: list[Packing] = []
        self._begun: dict[int, Code] = {}
        self._identities: dict[int, object] = {}
        self._failures: list[tuple[type[FaltungError], str]] = []

    def add(self, *stages: Stage) -> None:
        self.stages += stages

    def identify(self, constant: Buffer, identity: object) -> None:
        """Say what stands for a constant from plan to plan, so that they share its packed forms."""
        self._identities[id(constant.base)] = identity

    def failure(self, error: type[FaltungError], message: str) -> Failure:
        """Return the means for a task to make its run raise `error(message)`. Of several, the earliest made wins."""
        self._failures.append((error, message))
        return Failure(Buffer(_JOB_STATE, INT64) + JobState.FAILURE.value, len(self._failures) - 1)

    def pack(self, packing: Packing, sources: Sequence[Any] | None) -> None:
        """Have the arena filled: in every run, or once for all if the buffers that it is made from are constants."""
        if sources is None:
            self.add(*packing.stages)
        elif packing.stages:
            identities = [buffer and self._identities.get(id(buffer.base), buffer.base) for buffer in sources]
            names = [each if each is None or isinstance(each, int) else hex(id(each)) for each in identities]
            key = _PackingKey(repr((names, [buffer and buffer.offset for buffer in sources], packing.key)))
            key.identities = identities
            self._packings.append(packing._replace(key=key))

    def program(self, facts: Sequence[Index] = ()) -> Program:
        """Return the program. Each time that it is sized, it tells the values of `facts` at those sizes."""
        stages = [*self.stages, *(stage for packing in self._packings for stage in packing.stages)]
        leaves: list[list[Any]] = [[] for _ in stages]
        trees = [flatten(stage.job, found) for stage, found in zip(stages, leaves, strict=True)]
        buffers = [[leaf for leaf in found if type(leaf) is Buffer] for found in leaves]
        encoder = _BufferEncoder(self.shape_env, buffers, [packing.arena for packing in self._packings])
        records, most_slots, run_constants = list[Index](), 1, 0
        for number, (stage, found) in enumerate(zip(stages, leaves, strict=True)):
            slots = _worthwhile_slots(stage)
            records += [encoder.template.add(encoder.words(found)), stage.tasks, stage.parts, slots]
            most_slots = maximum(most_slots, slots)
            run_constants = len(encoder.constants) if number < len(self.stages) else run_constants
        summary = [most_slots, encoder.scratch_bytes, encoder.shared_bytes, *facts]
        first_record, first_summary = encoder.template.add(records), encoder.template.add(summary)
        encoder.template.close()
        summary_words, run_stages = slice(first_summary, first_summary + len(summary)), range(len(self.stages))
        outline = ProgramOutline(
            encoder.template, first_record, summary_words, run_stages, run_constants, self._failures
        )
        compilers = [_compiler(*each) for each in zip(stages, trees, leaves, strict=True)]
        return Program(outline, encoder.constants, compilers, self._packed_forms())

    def compile_ahead(self) -> None:
        """Start on the code of the stages so far, but for the last, which a later problem may still fuse with."""
        for stage in (*self.stages[:-1], *(stage for packing in self._packings for stage in packing.stages)):
            if id(stage) not in self._begun:
                leaves: list[Any] = []
                self._begun[id(stage)] = _compiler(stage, flatten(stage.job, leaves), leaves)()

    def _packed_forms(self) -> list[PackedForm]:
        edges = itertools.accumulate((len(packing.stages) for packing in self._packings), initial=len(self.stages))
        spans = zip(self._packings, itertools.pairwise(edges), strict=True)
        return [PackedForm(packing.key, packing.arena.bytes, range(*span)) for packing, span in spans]


def _compiler(stage: Stage, tree: Hashable, leaves: Sequence[Any]) -> Callable[[], Code]:
    form = _JobForm(tree, tuple(_is_scratch(leaf) for leaf in leaves if type(leaf) is Buffer))
    return partial(_entry.compile, stage.task, form, *_ENTRY_EXAMPLES)


def _worthwhile_slots(stage: Stage) -> Index:
    """Return how many threads a stage has enough work for."""
    cycles = stage.cycles if isinstance(stage.cycles, SymInt) else int(stage.cycles)
    return maximum(minimum(stage.tasks * stage.parts, cycles // current_machine().costs.share), 1)


_ENTRY_EXAMPLES = table([]), table([]), 0, 0


class _BufferEncoder:
    """Turns a buffer into words: its offset, and unless it is scratch, which of the frame's bases that counts from."""

    def __init__(self, shape_env: ShapeEnv | None, buffers: Sequence[Sequence[Buffer]], kept: Sequence[Arena]) -> None:
        self.template = Template(shape_env)
        self.constants: list[Any] = []
        self.scratch_bytes: Index = 0
        self._first_array = len(Base) + len(kept)
        self._places = {id(arena): (0, len(Base) + number) for number, arena in enumerate(kept)}
        self._places[id(_JOB_STATE)] = 0, Base.JOB_STATE
        lifetimes: dict[int, Lifetime] = {}
        for number, found in enumerate(buffers):
            for arena in {id(each.base): each.base for each in found if isinstance(each.base, Arena)}.values():
                if arena.region is Region.SCRATCH:
                    self.scratch_bytes = maximum(self.scratch_bytes, arena.bytes)
                elif id(arena) not in self._places:
                    first = lifetimes[id(arena)].first if id(arena) in lifetimes else number
                    lifetimes[id(arena)] = Lifetime(arena.bytes, first, number)
        self.scratch_bytes = maximum(self.scratch_bytes, Arena(Region.SCRATCH).bytes)
        offsets, self.shared_bytes = place(list(lifetimes.values()))
        self._places |= {key: (offset, Base.SHARED) for key, offset in zip(lifetimes, offsets, strict=True)}

    def words(self, leaves: Sequence[Any]) -> list[Index]:
        words: list[Index] = []
        for leaf in leaves:
            if type(leaf) is not Buffer:
                words.append(leaf)
            elif _is_scratch(leaf):
                words.append(leaf.offset)
            else:
                start, base = self._place(leaf.base)
                words += start + leaf.offset, base
        return words

    def _place(self, base: Any) -> tuple[Index, int]:
        if isinstance(base, int):
            return 0, self._first_array + base
        if id(base) not in self._places:
            if isinstance(base, np.ndarray):
                self.constants.append(base)
                self._places[id(base)] = 0, -len(self.constants)
            else:
                self._places[id(base)] = self.template.add(base) * INT64.itemsize, Base.WORDS
        return self._places[id(base)]
