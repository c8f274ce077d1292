"""The one way from a public function to a back end. A repeated call is one look-up and one run."""

import importlib
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from faltung.core import arrays
from faltung.core.algorithm import Backend, Explanation, PackedWeights, Plan, choose
from faltung.core.allocation import allocator
from faltung.core.arrays import Array, signature
from faltung.core.cache import BoundedCache
from faltung.core.errors import DTypeError, ShapeError, UnsupportedError
from faltung.core.operand import Operand
from faltung.ops.arguments import is_array, is_sequence
from faltung.ops.fronts import front_of, is_lazy

Options: TypeAlias = dict[str, Any]


class Request(NamedTuple):
    """A problem, and its results in the caller's order of axes."""

    problem: Any
    results: tuple[Operand, ...]
    algorithm: str = "auto"


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    inputs: tuple[str, ...]
    """The names of its array arguments, in the order in which plans take them."""
    describe: Callable[..., Request]
    """Validates. Takes an Operand or None for each input and for `out`, then the options by name."""
    leader: int = 0
    """The input whose kind and device the results have."""


class Call(NamedTuple):
    """All that is known about a call before its data is."""

    plan: Plan
    explanation: Explanation
    allocators: tuple[Callable[[], Array], ...]
    operands: tuple[Operand | None, ...]
    """The inputs, then `out`."""
    spans: tuple[tuple[int, int], ...]
    """Their bytes, if there is an `out` that they might overlap."""


_calls: BoundedCache[Hashable, Call] = BoundedCache(2048)


def backend_for(device: str) -> Backend:
    backend: Any = importlib.import_module("faltung." + device.partition(":")[0])
    return backend  # type: ignore[no-any-return]


def invoke(
    operation: Operation,
    inputs: Sequence[Any],
    out: Any,
    options: Options,
    packed: PackedWeights | None = None,
    recorded: bool = False,
) -> Any:
    """Run `operation`. `packed` is the store of a layer whose weights are constants; `recorded` is autograd's call."""
    if not recorded:
        for array in inputs:
            if array is not None and type(array) is not np.ndarray:
                if is_tracked(inputs):
                    return front_of("torch").invoke(operation, inputs, out, options, packed)
                break
    if out is None:
        if call := known(operation, inputs, None, options):
            return run(call, inputs, packed)
    elif type(out) is np.ndarray and out.flags.writeable:
        call = known(operation, inputs, out, options)
        if call and len(call.allocators) == 1 and not _overlapping(call, inputs, out):
            call.plan.run((*inputs, out), packed)
            return out
    if is_lazy(inputs[0]):
        return front_of("dask").invoke(operation, inputs, out, options, packed)
    adopted = _adopt(operation, inputs)
    if out is not None:
        return _run_into(operation, adopted, out, options, packed)
    results = run(_call_for(operation, adopted, None, options), adopted, packed)
    original = inputs[operation.leader]
    if isinstance(results, tuple):
        return tuple(arrays.like(original, result) for result in results)
    return arrays.like(original, results)


def known(operation: Operation, inputs: Sequence[Any], out: Any, options: Options) -> Call | None:
    """A call that was prepared for just these arguments, none of which then needed converting."""
    signatures = [
        None if a is None else (a.shape, a.strides, a.dtype) if type(a) is np.ndarray else signature(a)
        for a in (out, *inputs)
    ]
    try:
        return _calls.get((operation, False, *options, *options.values(), *signatures))
    except TypeError:
        return None


def explain(operation: Operation, inputs: Sequence[Any], options: Options) -> Explanation:
    return prepare(operation, inputs, options).explanation


def prepare(operation: Operation, inputs: Sequence[Any], options: Options) -> Call:
    """Validate and plan, for a caller who then runs arrays with the signatures of `inputs`."""
    return _call_for(operation, _adopt(operation, inputs), None, options)


def needs_gradient(inputs: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and torch.is_grad_enabled():
        for array in inputs:
            if getattr(array, "requires_grad", False):
                return True
    return False


def is_tracked(inputs: Sequence[Any]) -> bool:
    """Whether PyTorch must see the call: for a gradient, a tangent, a `torch.func` transform or its compiler."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    for array in inputs:
        if isinstance(array, torch.Tensor):
            return bool(torch.compiler.is_dynamo_compiling()) or front_of("torch").claims(inputs)
    return False


def run(call: Call, inputs: Sequence[Array], packed: PackedWeights | None) -> Any:
    """Compute new results from arrays with the signatures for which `call` was prepared."""
    if len(call.allocators) == 1:
        result = call.allocators[0]()
        call.plan.run((*inputs, result), packed)
        return result
    results = tuple(allocate() for allocate in call.allocators)
    call.plan.run((*inputs, *results), packed)
    return results


def _run_into(
    operation: Operation, inputs: list[Array], out: Any, options: Options, packed: PackedWeights | None
) -> Any:
    if needs_gradient([out]):
        raise DTypeError("out requires a gradient, which writing to it would corrupt; leave out= away")
    target, usable = arrays.adopt_output(out)
    call = _call_for(operation, inputs, target, options)
    shared = _overlapping(call, inputs, target)
    if len(shared) == 1 and operation.inputs[shared[0]] == "residual":
        same_start = arrays.address(inputs[shared[0]]) == arrays.address(target)
        if same_start and call.operands[shared[0]] == call.operands[-1]:
            call, shared = _call_for(operation, inputs, target, options, in_place=True), []
    if usable and not shared:
        others = [allocate() for allocate in call.allocators[1:]]
        call.plan.run((*inputs, target, *others), packed)
    else:
        results = run(_call_for(operation, inputs, None, options), inputs, packed)
        first, *others = results if isinstance(results, tuple) else (results,)
        arrays.assign(target, first)
    if arrays.is_tensor(out) and not out.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(out)
    return (out, *(arrays.like(out, other) for other in others)) if others else out


def _overlapping(call: Call, inputs: Sequence[Array], target: Array) -> list[int]:
    """The inputs whose range of addresses meets that of `target`."""
    start = arrays.address(target)
    low, high = start + call.spans[-1][0], start + call.spans[-1][1]
    return [
        index
        for index, (array, (first, last)) in enumerate(zip(inputs, call.spans, strict=False))
        if array is not None and low - last < arrays.address(array) < high - first
    ]


def _adopt(operation: Operation, inputs: Sequence[Any]) -> list[Array]:
    return [
        None if array is None and name in ("bias", "residual") else arrays.adopt(array, name)
        for name, array in zip(operation.inputs, inputs, strict=True)
    ]


def frozen(value: Any) -> Any:
    """An option as a hashable value that its owner cannot change."""
    if is_sequence(value):
        return tuple(map(frozen, value))
    return value.item() if is_array(value) else value


def _call_for(
    operation: Operation, inputs: Sequence[Array], out: Array, options: Options, in_place: bool = False
) -> Call:
    key = (operation, in_place, *options, *map(frozen, options.values()), signature(out), *map(signature, inputs))
    try:
        call = _calls.get(key)
    except TypeError:
        return _prepare(operation, inputs, out, options, in_place)
    if call is None:
        call = _prepare(operation, inputs, out, options, in_place)
        if False not in key[-1 - len(inputs) :] and (out is None or arrays.adopt_output(out)[1]):
            _calls.remember(key, call)
    return call


def _prepare(operation: Operation, inputs: Sequence[Array], out: Array, options: Options, in_place: bool) -> Call:
    named = dict(zip((*operation.inputs, "out"), (*inputs, out), strict=True))
    operands = tuple(None if array is None else arrays.describe(array, name) for name, array in named.items())
    device = _common_device(named, operation.inputs[operation.leader])
    problem, results, algorithm = operation.describe(*operands, **options)
    if in_place:
        problem = replace(problem, in_place=True)
    plan, explanation = choose(backend_for(device).algorithms_for(problem, device), problem, algorithm)
    tensor = arrays.is_tensor(inputs[operation.leader])
    allocators = tuple(allocator(result, device, tensor) for result in results)
    spans = () if out is None else tuple(operand.byte_span if operand else (0, 0) for operand in operands)
    return Call(plan, explanation, allocators, operands, spans)


def _common_device(named: dict[str, Array], leader: str) -> str:
    device = arrays.device_of(named[leader])
    for name, array in named.items():
        host_scalar = name == "bias" and isinstance(array, np.ndarray) and array.ndim == 0
        if array is not None and not host_scalar and arrays.device_of(array) != device:
            raise UnsupportedError(
                f"{leader} is on {device} but {name} is on {arrays.device_of(array)}; move them to one device"
            )
    return device


def check_out(out: Operand | None, result: Operand) -> Operand:
    """Return where the result goes: `out` if there is one and it fits."""
    if out is None:
        return result
    if out.shape != result.shape:
        raise ShapeError(f"out has shape {out.shape} but the result has shape {result.shape}")
    if out.dtype != result.dtype:
        raise DTypeError(f"out has type {out.dtype} but the result has type {result.dtype}; pass a matching out")
    if out.may_overlap_itself:
        raise ShapeError(f"out has strides {out.strides}, under which elements may share memory; pass a plain array")
    return out
