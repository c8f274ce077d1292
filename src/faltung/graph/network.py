"""Running a network at any size. It is described and planned once for each family of sizes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from faltung.core.algorithm import PackedWeights
from faltung.core.arrays import Array, as_numpy, memory_order, signature
from faltung.core.cache import BoundedCache
from faltung.core.dtypes import FLOAT32, DType, parse_dtype
from faltung.core.symbolic import Index, ShapeEnv
from faltung.graph.build import Graph
from faltung.graph.constants import Constants
from faltung.graph.nodes import Input
from faltung.graph.passes import PASSES, allowed
from faltung.graph.report import StepReport
from faltung.ops.arguments import MAX_INTEGER

if TYPE_CHECKING:
    from faltung.graph.plan import Plan, Run


class _Marker(enum.Enum):
    BY_VALUE = enum.auto()


BY_VALUE = _Marker.BY_VALUE
"""Declares an input of a few integers, which the description gets as an array of ints and `SymInt`s."""

Declared: TypeAlias = tuple[int | None, ...] | _Marker | None
"""An input's shape, with None for each size that may change; None if all may."""

_PLAN_BYTES, _RUN_BYTES = 48 << 20, 4 << 20
# The Python objects of a run and of its key.
_BYTES_BESIDE_WORDS = 16 << 10


class _Form(NamedTuple):
    """Of one input. A number that a trace follows is None."""

    numbers: tuple[int | None, ...]
    """Its sizes, or its values if it has a `shape`."""
    order: tuple[int, ...] = ()
    shape: tuple[int, ...] | None = None
    dtype: DType = FLOAT32


class Network:
    """`build(graph, *inputs)` returns the results. Inputs are float32, bytes or int32, as NumPy arrays or tensors.

    The results are new contiguous arrays, of the kind that the inputs are. Threads may share it.
    """

    def __init__(
        self,
        build: Callable[..., Sequence[Any]],
        declared: Sequence[Declared],
        algorithm: str = "auto",
        passes: Collection[str] = PASSES,
    ) -> None:
        self._build, self._declared, self._algorithm = build, declared, algorithm
        self._passes = allowed(passes, algorithm)
        self._constants, self._packed = Constants(), PackedWeights(0)
        self._plans: BoundedCache[tuple[tuple[_Form, ...], Plan], Plan] = BoundedCache(_PLAN_BYTES)
        self._runs: BoundedCache[Hashable, Run] = BoundedCache(_RUN_BYTES)
        self.latest: Run | None = None

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        run, arrays = self._prepare(arrays)
        return run(arrays, self._packed)

    def compile(self, arrays: Sequence[Array]) -> None:
        """All that a run on arrays like these needs. It does not read them."""
        program = self._prepare(arrays)[0].plan.program
        if not program.is_compiled:
            program.compile(range(len(program.functions)))
            program.is_compiled = True

    def timed_steps(self, arrays: Sequence[Array]) -> list[StepReport]:
        run, arrays = self._prepare(arrays)
        return list(run.timed_steps(arrays, self._packed))

    def steps(self, example: Sequence[Array] | None = None) -> list[StepReport]:
        """For arrays like these, which it does not read; or those of the latest run."""
        run = self.latest if example is None else self._prepare(example)[0]
        return list(run.steps()) if run else []

    def _prepare(self, arrays: Sequence[Array]) -> tuple[Run, Sequence[Array]]:
        pairs = zip(arrays, self._declared, strict=True)
        key = tuple([(a.shape, *a.ravel().tolist()) if declared is BY_VALUE else signature(a) for a, declared in pairs])
        if (run := self._runs.get(key)) is None:
            forms, values = zip(*map(_form, arrays, self._declared), strict=True) if arrays else ((), ())
            if None in forms:
                return self._prepare(
                    [array if form else _dense(array) for array, form in zip(arrays, forms, strict=True)]
                )
            tensor = any(type(array) is not np.ndarray for array in arrays)
            run = self._sized(forms, [value for part in values for value in part], tensor)
            self._runs.remember(key, run, run.executable.bytes + _BYTES_BESIDE_WORDS)
        self.latest = run
        return run, arrays

    def _sized(self, forms: tuple[_Form, ...], values: Sequence[int], tensor: bool) -> Run:
        for key, plan in reversed(self._plans.copy().items()):
            if key[0] == forms and (run := plan.sized(values, tensor)):
                self._plans.remember(key, plan, plan.program.bytes)
                return run
        shape_env = ShapeEnv(values) if values else None
        plan = self._plan(forms, shape_env.inputs if shape_env else (), shape_env)
        if run := plan.sized(values, tensor):
            self._plans.remember((forms, plan), plan, plan.program.bytes)
            return run
        # A trace serves no sizes whose arithmetic outgrows 64 bits.
        run = self._plan(forms, values, None).sized((), tensor)
        assert run
        return run

    def _plan(self, forms: Sequence[_Form], values: Sequence[Index], shape_env: ShapeEnv | None) -> Plan:
        from faltung.graph.plan import Plan  # It needs LLVM, which a machine that uses only its GPU may lack.

        graph, numbers = Graph(self._constants), iter(values)
        results = self._build(
            graph, *(_input(form, position, numbers, shape_env) for position, form in enumerate(forms))
        )
        results = [
            graph.constant(each) if isinstance(each, np.ndarray) and each.dtype.kind not in "iO" else each
            for each in results
        ]
        plan = Plan(results, len(forms), shape_env, self._constants, self._algorithm, self._passes)
        room = PackedWeights(sum(known.array.nbytes for known in set(plan.constants))).capacity
        self._packed.capacity = max(self._packed.capacity, room)
        return plan


def _dense(array: Array) -> Array:
    return array.copy() if type(array) is np.ndarray else array.resolve_neg().contiguous().clone()


def _form(array: Array, declared: Declared) -> tuple[_Form | None, list[int]]:
    """With the numbers that a trace follows. An array with gaps has no form."""
    if declared is BY_VALUE:
        given, free = array.ravel().tolist(), [True] * array.size
    else:
        given, free = list(array.shape), [size is None for size in declared or [None] * array.ndim]
    followed = [is_free and 1 < number <= MAX_INTEGER for number, is_free in zip(given, free, strict=True)]
    numbers = tuple(None if follows else number for number, follows in zip(given, followed, strict=True))
    values = [number for number, follows in zip(given, followed, strict=True) if follows]
    if declared is BY_VALUE:
        return _Form(numbers, shape=array.shape), values
    order = signature(array) is not False and memory_order(array if type(array) is np.ndarray else as_numpy(array))
    return None if order in (None, False) else _Form(numbers, order, dtype=parse_dtype(array.dtype, "input")), values


def _input(form: _Form, position: int, values: Iterator[Index], shape_env: ShapeEnv | None) -> Any:
    numbers = [next(values) if number is None else number for number in form.numbers]
    if shape_env and form.shape is None:
        shape_env.classify(numbers if len(numbers) > 1 else [1, *numbers])
    for number in numbers if shape_env and form.shape is not None else ():
        shape_env.classify([1, number])  # type: ignore[union-attr]
    if form.shape is None:
        return Input((), tuple(numbers), position, form.order, dtype=form.dtype)
    return np.array(numbers, object if None in form.numbers else np.int64).reshape(form.shape)
