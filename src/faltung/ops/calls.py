"""From the arguments of a single operation to its plan, by way of one cache.

A call that is not there is described and planned with symbolic sizes and strides for its data. The plan then serves
every later call that passes its guards, after a few microseconds of arithmetic.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from faltung.core import arrays
from faltung.core.algorithm import Explanation
from faltung.core.allocation import allocator
from faltung.core.arrays import Adopted, ArrayLike, signature
from faltung.core.backend import DevicePlan, Executable, backend_for
from faltung.core.cache import cached_property
from faltung.core.errors import UnsupportedError
from faltung.core.plan_cache import PlanCache
from faltung.core.symbolic import Index, ShapeEnv, SymInt
from faltung.core.tensor import SHORT_STRIDE, TensorDesc

Shape: TypeAlias = tuple[Index, ...] | int | None
"""The argument that tells the size of a result, where the inputs do not."""

CACHE_BYTES = 32 << 20
_FIXED_INPUTS = ("weight", "bias", "multipliers", "zero_point", "joined", "chunk")


class Request(NamedTuple):
    """A problem, and its results in the caller's order of axes."""

    problem: Any
    results: tuple[TensorDesc, ...]
    algorithm: str = "auto"


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    inputs: tuple[str, ...]
    """The names of its array arguments, in the order in which plans take them."""
    describe: Callable[..., Request]
    """Validates. Takes a spec and a `Shape`, then an Operand or None for each input and for `out`."""
    leader: int = 0
    """The input whose kind and device the results have."""

    @cached_property
    def is_data(self) -> tuple[bool, ...]:
        """For each input, and for `out`: whether its size is likely to change from call to call."""
        return *(name not in _FIXED_INPUTS for name in self.inputs), True


class Call(NamedTuple):
    """All that is known about a call before its data is."""

    executable: Executable
    results: Sequence[TensorDesc]
    """Those that it allocates: all but `out`."""
    allocators: Sequence[Callable[[], Adopted]]
    spans: Sequence[int]
    """If there is an `out`: the first byte and the end of each input, and then its own."""
    choice: Explanation

    @property
    def bytes(self) -> int:
        return self.executable.bytes

    @property
    def explanation(self) -> Explanation:
        return replace(self.choice, flops=self.executable.facts[0], workspace_bytes=self.executable.workspace_bytes)


class _CallPlan(NamedTuple):
    """An operation's guarded plan. Its facts are the FLOPs, each new result's shape and strides, and the spans."""

    plan: DevicePlan
    choice: Explanation
    results: Sequence[tuple[int, Any]]
    """The number of axes and the type of each."""
    device: str
    tensor: bool

    @property
    def bytes(self) -> int:
        return self.plan.bytes

    def sized(self, values: Sequence[int]) -> Call | None:
        if (executable := self.plan.sized(values)) is None:
            return None
        facts, at, results, allocators = executable.facts, 1, [], []
        for axes, dtype in self.results:
            results.append(TensorDesc(tuple(facts[at : at + axes]), tuple(facts[at + axes : at + 2 * axes]), dtype))
            allocators.append(allocator(results[-1], self.device, self.tensor))
            at += 2 * axes
        return Call(executable, results, allocators, facts[at:], self.choice)


_cache: PlanCache[Call] = PlanCache(CACHE_BYTES)
forget = _cache.clear


def known(
    operation: Operation, inputs: Sequence[Any], out: Any, spec: Any, shape: Shape, in_place: bool = False
) -> Call | None:
    """The call, if it takes no planning and none of its arrays needs converting."""
    signatures = [
        None if a is None else (a.shape, a.strides, a.dtype) if type(a) is np.ndarray else signature(a)
        for a in (*inputs, out)
    ]
    key = operation, spec, in_place, shape, *signatures
    return _cache.get(key) or _cache.resized(key, *_kind_of(key))


def _kind_of(key: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[int]]:
    """Part a call's key into the kind of its plans and the numbers that are symbolic in them."""
    shape = key[3]
    values = list(shape) if type(shape) is tuple else []
    kinds: list[Any] = [len(shape) if type(shape) is tuple else (shape,)]
    for is_data, seen in zip(key[0].is_data, key[4:], strict=True):
        if is_data and seen:
            values += seen[0]
            values += seen[1]
        kinds.append((len(seen[0]), seen[2:]) if is_data and seen else seen)
    return (key[:3], *kinds), values


def call_for(
    operation: Operation, inputs: Sequence[ArrayLike], out: ArrayLike, spec: Any, shape: Shape, in_place: bool = False
) -> Call:
    """Validate and plan, for arrays that a back end can use as they lie."""
    if call := known(operation, inputs, out, spec, shape, in_place):
        return call
    key = operation, spec, in_place, shape, *map(signature, (*inputs, out))
    named = dict(zip((*operation.inputs, "out"), (*inputs, out), strict=True))
    operands = [None if array is None else arrays.describe(array, name) for name, array in named.items()]
    place = _common_device(named, operation.inputs[operation.leader]), arrays.is_tensor(inputs[operation.leader])

    def make(shape_env: ShapeEnv | None) -> _CallPlan:
        if shape_env is None:
            return _plan(operation.describe(spec, shape, *operands), operands, in_place, None, *place)
        numbers = iter(shape_env.inputs)
        symbolic = tuple(_sizes(numbers, len(shape))) if isinstance(shape, tuple) else shape
        data = [
            _followed(operand, array, numbers) if operand and is_data else operand
            for operand, array, is_data in zip(operands, named.values(), operation.is_data, strict=True)
        ]
        return _plan(operation.describe(spec, symbolic, *data), data, in_place, shape_env, *place)

    if False in key[4:]:
        return _cache.fixed(None, make(None))
    return (
        _cache.planned(key, *_kind_of(key), make)
        if backend_for(place[0]).FOLLOWS_SIZES
        else _cache.fixed(key, make(None))
    )


def _sizes(numbers: Iterator[SymInt], count: int) -> list[Index]:
    """The next symbolic sizes. An axis with one element or none takes a plan of its own."""
    return [size if size > 1 else int(size) for size in itertools.islice(numbers, count)]


def _followed(operand: TensorDesc, array: Adopted, numbers: Iterator[SymInt]) -> TensorDesc:
    shape, unit = _sizes(numbers, len(operand.shape)), operand.dtype.itemsize if type(array) is np.ndarray else 1
    strides = []
    for stride in itertools.islice(numbers, len(shape)):
        step, rest = divmod(stride, unit)
        # The guard on `rest` keeps out strides that split elements, which need a copy.
        strides.append(int(step) if rest or abs(step) <= SHORT_STRIDE else step)
    return TensorDesc(tuple(shape), tuple(strides), operand.dtype)


def _plan(
    request: Request,
    operands: Sequence[TensorDesc | None],
    in_place: bool,
    shape_env: ShapeEnv | None,
    device: str,
    tensor: bool,
) -> _CallPlan:
    problem, results, algorithm = request
    results, facts = results[1:] if operands[-1] else results, [problem.flops]
    for result in results:
        facts += *result.shape, *result.strides
    for operand in operands if operands[-1] else ():
        facts += operand.byte_span if operand else (0, 0)
    problem = replace(problem, in_place=True) if in_place else problem
    plan, choice = backend_for(device).plan(problem, algorithm, device, shape_env, facts)
    forms = [(len(result.shape), result.dtype) for result in results]
    return _CallPlan(plan, replace(choice, flops=0), forms, device, tensor)


def _common_device(named: dict[str, Adopted], leader: str) -> str:
    device = arrays.device_of(named[leader])
    for name, array in named.items():
        host_scalar = name == "bias" and isinstance(array, np.ndarray) and array.ndim == 0
        if array is not None and not host_scalar and arrays.device_of(array) != device:
            raise UnsupportedError(
                f"{leader} is on {device} but {name} is on {arrays.device_of(array)}; move them to one device"
            )
    return device
