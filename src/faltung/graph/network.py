"""Running a network at any size. It is described and planned once for each bucket of sizes."""

import enum
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from faltung.core.algorithm import PackedWeights
from faltung.core.allocation import Recycler
from faltung.core.arrays import ArrayLike, memory_order, signature
from faltung.core.buckets import WIDE, Bucketing, group_inputs
from faltung.core.cache import cached_property
from faltung.core.collector import collector_paused
from faltung.core.dtypes import DType, parse_dtype
from faltung.core.plan_cache import GuardedPlan, PlanCache
from faltung.core.symbolic import MAX_INTEGER, Index, ShapeEnv
from faltung.graph.plan import GraphPlan, SizedPlan
from faltung.graph.report import StepReport
from faltung.graph.serialize import PlanStore

if TYPE_CHECKING:
    from faltung.graph.build import Graph
    from faltung.graph.constants import Constants


class _Marker(enum.Enum):
    BY_VALUE = enum.auto()
    FIXED = enum.auto()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """By value, since early releases of Python 3.11 pickle a member through `getattr`, which the cache refuses."""
        return _Marker, (self.value,)


BY_VALUE = _Marker.BY_VALUE
"""Declares an input of a few integers, which the description gets as an array of ints and `SymInt`s."""
FIXED = _Marker.FIXED
"""Declares an input whose shape is not expected to change, so that a plan is for just that shape."""

Declared: TypeAlias = tuple[int | None, ...] | _Marker | None
"""An input's expected shape, with None for each size that may change; None if all may. Any other shape runs too."""

PLAN_BYTES = 64 << 20


class _InputKind(NamedTuple):
    """What all inputs that one plan serves have in common. A size of 1 is never symbolic, since it broadcasts."""

    numbers: tuple[int | None, ...]
    """The sizes, or the values of an input that is taken by value, with None for each that is symbolic."""
    order: tuple[int, ...]
    """The order of the axes in memory, or the shape of an input that is taken by value."""
    dtype: DType | None
    """None for an input that is taken by value."""


class Network:
    """Runs what `build(graph, *inputs)` describes, on NumPy arrays or tensors. Threads may share it.

    The results are new contiguous arrays, of the kind that the inputs are. With a `store`, plans are saved there and
    looked for there first. The planners are imported only when one must be made. The networks of one model can share
    one cache of `plans`, and so one bound on their memory.
    """

    def __init__(
        self,
        build: Callable[..., Sequence[Any]],
        declared: Sequence[Declared],
        algorithm: str = "auto",
        passes: Collection[str] | None = None,
        store: PlanStore | None = None,
        plans: PlanCache[SizedPlan] | None = None,
        recycled: Collection[int] = (),
        bucketing: Bucketing = WIDE,
    ) -> None:
        self._build, self.declared, self._algorithm = build, declared, algorithm
        self._passes, self.store = passes, store
        self.recyclers = {position: Recycler() for position in recycled}
        """By its position from the end, for each result that is an ndarray in memory that later runs use again."""
        self._bucketing, self.packed = bucketing, PackedWeights(0)
        self._plans = PlanCache[SizedPlan](PLAN_BYTES) if plans is None else plans
        self._token = object()
        """Starts its keys among those of other networks."""
        self.latest: SizedPlan | None = None
        self.plans_loaded, self.planned_at = 0, 0.0
        self.plans_made, self.latest_cause = 0, ""
        """How often it has planned, and what asked for the latest plan."""
        self._latest_sizes: tuple[Any, Sequence[int]] | None = None

    def run(self, arrays: Sequence[ArrayLike]) -> list[ArrayLike]:
        sized, arrays = self.prepare(arrays)
        return sized(arrays, self.packed, self.recyclers)

    def compile(self, arrays: Sequence[ArrayLike]) -> None:
        """Plan and compile all that a run on arrays like these needs, without reading them."""
        program = self.prepare(arrays)[0].plan.program
        if not program.is_compiled:
            program.compile()
            program.is_compiled = True

    def timed_steps(self, arrays: Sequence[ArrayLike]) -> list[StepReport]:
        sized, arrays = self.prepare(arrays)
        return list(sized.timed_steps(arrays, self.packed, self.recyclers))

    def steps(self, example: Sequence[ArrayLike] | None = None) -> list[StepReport]:
        """The steps for arrays like these, which it does not read, or else those of the latest run."""
        sized = self.latest if example is None else self.prepare(example)[0]
        return list(sized.steps()) if sized else []

    def prepare(self, arrays: Sequence[ArrayLike]) -> tuple[SizedPlan, Sequence[ArrayLike]]:
        """Return the plan for these inputs, and the inputs as it takes them: any that has gaps is copied."""
        pairs = zip(arrays, self.declared, strict=True)
        seen = [(a.shape, *a.ravel().tolist()) if declared is BY_VALUE else signature(a) for a, declared in pairs]
        key = self._token, *seen
        if (sized := self._plans.get(key)) is None:
            values: list[int] = []
            kinds = [_kind(array, declared, values) for array, declared in zip(arrays, self.declared, strict=True)]
            if None in kinds:
                return self.prepare([each if kind else _dense(each) for each, kind in zip(arrays, kinds, strict=True)])
            kind = self._token, *kinds
            sized = self._plans.resized(key, kind, values)
            if sized is None and self.store:
                loaded = self.store.load(kind[1:], self._plans.plans.get(kind, ()))
                self.plans_loaded += len(loaded)
                sized = self._plans.resized(key, kind, values, loaded)
            sized = sized or self._plans.planned(key, kind, values, partial(self._plan, kind, values))
            self._latest_sizes = kind, values
        self.latest = sized
        return sized, arrays

    @cached_property
    def _constants(self) -> "Constants":
        from faltung.graph.constants import Constants

        return Constants()

    @collector_paused()
    def _plan(self, kind: tuple[Any, ...], values: Sequence[int], shape_env: ShapeEnv | None) -> GuardedPlan[SizedPlan]:
        plan = self._compile_graph(kind[1:], values, shape_env)
        self.plans_made, self.latest_cause = self.plans_made + 1, self._cause(kind, shape_env)
        self.planned_at = time.monotonic()
        if self.store and shape_env and (saved := self.store.save(kind[1:], values, plan)):
            return saved
        room = PackedWeights(sum(each.array.nbytes for each in set(plan.constants))).capacity
        self.packed.capacity = max(self.packed.capacity, room)
        return plan

    def _compile_graph(self, kinds: Sequence[Any], values: Sequence[int], shape_env: ShapeEnv | None) -> GraphPlan:
        from faltung.graph.build import Graph
        from faltung.graph.compiler import compile_graph
        from faltung.graph.passes import PASSES, allowed

        graph, numbers = Graph(self._constants, shape_env), iter(shape_env.inputs if shape_env else values)
        inputs = [_input(graph, kind, position, numbers, self._bucketing) for position, kind in enumerate(kinds)]
        results = [
            graph.constant(each) if isinstance(each, np.ndarray) and each.dtype.kind not in "iO" else each
            for each in self._build(graph, *inputs)
        ]
        passes = allowed(PASSES if self._passes is None else self._passes, self._algorithm)
        return compile_graph(graph, results, len(kinds), self._algorithm, passes, compiles=self.store is not None)

    def _cause(self, kind: tuple[Any, ...], shape_env: ShapeEnv | None) -> str:
        """Why the sizes before could not share a new plan: its first guard that they fail."""
        if self._latest_sizes is None:
            return "the first run"
        if shape_env is None:
            return "sizes so large that a plan serves only those"
        if self._latest_sizes[0] != kind:
            return "an input of another type or order in memory, or with another size of 1"
        names = shape_env.blame(self._latest_sizes[1])
        return "the bound on memory for plans" if names is None else ", ".join(names[:3]) or "a new bucket of sizes"


def _dense(array: ArrayLike) -> ArrayLike:
    return array.copy() if type(array) is np.ndarray else array.resolve_neg().contiguous().clone()


def _kind(array: ArrayLike, declared: Declared, values: list[int]) -> _InputKind | None:
    """Classify an input, and add to `values` its numbers that are symbolic. None if it has gaps."""
    given = list(map(int, array.ravel().tolist()) if declared is BY_VALUE else array.shape)
    expected = given if declared is FIXED else declared if isinstance(declared, tuple) else ()
    expected = expected if len(expected) == len(given) else [None] * len(given)
    numbers = tuple(
        None if n != usual and 1 < n <= MAX_INTEGER else n for n, usual in zip(given, expected, strict=True)
    )
    values += [n for n, number in zip(given, numbers, strict=True) if number is None]
    if declared is BY_VALUE:
        return _InputKind(numbers, array.shape, None)
    if signature(array) is False or (order := memory_order(array)) is None:
        return None
    return _InputKind(numbers, order, parse_dtype(array.dtype, "input"))


def _input(graph: "Graph", kind: _InputKind, position: int, values: Iterator[Index], bucketing: Bucketing) -> Any:
    """What the description gets for an input."""
    numbers = [next(values) if number is None else number for number in kind.numbers]
    if graph.shape_env:
        is_image = kind.dtype is not None and len(numbers) > 1
        for sizes in [numbers] if is_image else ([1, number] for number in numbers):
            group_inputs(graph.shape_env, sizes, bucketing)
    if kind.dtype is None:
        return np.array(numbers, object if None in kind.numbers else np.int64).reshape(kind.order)
    return graph.argument(position, numbers, kind.dtype, kind.order)
