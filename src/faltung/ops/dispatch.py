"""The one way from a public function to a back end. A repeated call is one look-up and one run."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from faltung.core import arrays
from faltung.core.algorithm import PackedWeights
from faltung.core.arrays import Adopted
from faltung.core.errors import DTypeError
from faltung.ops.calls import Call, Operation, Shape, call_for, known
from faltung.ops.front_ends import front_end_of, is_lazy

Inputs: TypeAlias = Sequence[Adopted | None]
"""The adopted inputs of a call, with None for a bias or a residual that is left out."""


def invoke(
    operation: Operation,
    inputs: Sequence[Any],
    out: Any,
    spec: Any,
    shape: Shape = None,
    packed: PackedWeights | None = None,
    recorded: bool = False,
) -> Any:
    """Run `operation`. `packed` is the store of a layer whose weights are constants; `recorded` is autograd's call."""
    if not recorded:
        for array in inputs:
            if array is not None and type(array) is not np.ndarray:
                if is_tracked(inputs):
                    return front_end_of("torch").invoke(operation, inputs, out, spec, shape, packed)
                break
    if out is None:
        if call := known(operation, inputs, None, spec, shape):
            return run(call, inputs, packed)
    elif type(out) is np.ndarray and out.flags.writeable:
        call = known(operation, inputs, out, spec, shape)
        if call and not call.allocators and not _overlapping(call, inputs, out):
            call.executable.run((*inputs, out), packed)
            return out
    if is_lazy(inputs[0]):
        return front_end_of("dask").invoke(operation, inputs, out, spec, shape, packed)
    adopted = _adopt(operation, inputs)
    if out is not None:
        return _run_into(operation, adopted, out, spec, shape, packed)
    results = run(call_for(operation, adopted, None, spec, shape), adopted, packed)
    original = inputs[operation.leader]
    if isinstance(results, tuple):
        return tuple(arrays.like(original, result) for result in results)
    return arrays.like(original, results)


def prepare(operation: Operation, inputs: Sequence[Any], spec: Any, shape: Shape = None) -> Call:
    """Validate and plan, for a caller who then runs arrays with the signatures of `inputs`."""
    return known(operation, inputs, None, spec, shape) or call_for(
        operation, _adopt(operation, inputs), None, spec, shape
    )


def needs_gradient(inputs: Sequence[Any]) -> bool:
    for array in inputs:
        if getattr(array, "requires_grad", False) and arrays.is_tensor(array):
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


def is_tracked(inputs: Sequence[Any]) -> bool:
    """Whether PyTorch must see the call: for a gradient, a tangent, a `torch.func` transform or its compiler."""
    for array in inputs:
        if arrays.is_tensor(array):
            return bool(sys.modules["torch"].compiler.is_dynamo_compiling()) or front_end_of("torch").claims(inputs)
    return False


def run(call: Call, inputs: Inputs, packed: PackedWeights | None) -> Any:
    """Compute new results from arrays with the signatures for which `call` was prepared."""
    if len(call.allocators) == 1:
        result = call.allocators[0]()
        call.executable.run((*inputs, result), packed)
        return result
    results = tuple(allocate() for allocate in call.allocators)
    call.executable.run((*inputs, *results), packed)
    return results


def _run_into(
    operation: Operation, inputs: Inputs, out: Any, spec: Any, shape: Shape, packed: PackedWeights | None
) -> Any:
    if needs_gradient([out]):
        raise DTypeError("out requires a gradient, which writing to it would corrupt; leave out= away")
    target, usable = arrays.adopt_output(out)
    if call := _call_into(operation, inputs, target, spec, shape, usable):
        others = [allocate() for allocate in call.allocators]
        call.executable.run((*inputs, target, *others), packed)
    else:
        results = run(call_for(operation, inputs, None, spec, shape), inputs, packed)
        first, *others = results if isinstance(results, tuple) else (results,)
        arrays.assign(target, first)
    if arrays.is_tensor(out) and not out.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(out)
    elif arrays.is_tensor(target) and target is not out:
        arrays.like(out, target)  # DLPack makes the other library's stream wait for ours.
    return (out, *(arrays.like(out, other) for other in others)) if others else out


def _call_into(
    operation: Operation, inputs: Inputs, target: Adopted, spec: Any, shape: Shape, usable: bool
) -> Call | None:
    """Validate, and return None if the result must go to `target` by way of a new array."""
    if not usable:
        named = zip((*inputs, target), (*operation.inputs, "out"), strict=True)
        operation.describe(
            spec, shape, *(None if array is None else arrays.describe(array, name) for array, name in named)
        )
        return None
    call = call_for(operation, inputs, target, spec, shape)
    shared = _overlapping(call, inputs, target)
    if len(shared) == 1 and operation.inputs[shared[0]] == "residual" and _is_same_view(inputs[shared[0]], target):
        return call_for(operation, inputs, target, spec, shape, in_place=True)
    return None if shared else call


def _is_same_view(a: Adopted | None, b: Adopted) -> bool:
    if a is None or arrays.address(a) != arrays.address(b):
        return False
    return arrays.describe(a, "residual") == arrays.describe(b, "out")


def _overlapping(call: Call, inputs: Inputs, target: Adopted) -> list[int]:
    """The inputs whose range of addresses meets that of `target`."""
    start, spans = arrays.address(target), call.spans
    low, high = start + spans[-2], start + spans[-1]
    return [
        index
        for index, array in enumerate(inputs)
        if array is not None and low - spans[2 * index + 1] < arrays.address(array) < high - spans[2 * index]
    ]


def _adopt(operation: Operation, inputs: Sequence[Any]) -> Inputs:
    return [
        None if array is None and name in ("bias", "residual") else arrays.adopt(array, name)
        for name, array in zip(operation.inputs, inputs, strict=True)
    ]
