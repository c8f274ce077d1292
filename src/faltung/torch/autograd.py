"""Records the library's operations for autograd, forward-mode derivatives and `torch.func`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from faltung.core import arrays, dtypes
from faltung.core.algorithm import PackedWeights
from faltung.core.backend import backend_for
from faltung.core.errors import DTypeError, UnsupportedError
from faltung.core.spec import Activation
from faltung.ops import front_ends
from faltung.ops.calls import Operation, Shape
from faltung.ops.dispatch import invoke, needs_gradient
from faltung.torch import internals
from faltung.torch.derivatives import RULES, BoundOperation, DerivativeContext, Product, keeps_indices


def is_recorded(inputs: Sequence[Any]) -> bool:
    """Whether a call on tensors has a gradient, a tangent or a `torch.func` transform."""
    return needs_gradient(inputs) or is_recorded_forward(inputs)


def is_recorded_forward(inputs: Sequence[Any]) -> bool:
    """Whether a call has a tangent or a transform, which a custom operator cannot take."""
    if internals.is_transforming():
        return True
    return internals.may_carry_tangents() and any(
        isinstance(array, Tensor) and forward_ad.unpack_dual(array).tangent is not None  # type: ignore[no-untyped-call]
        for array in inputs
    )


def _claims(inputs: Sequence[Any]) -> bool:
    return is_recorded(inputs) or internals.is_profiling()


def _run(
    operation: Operation, inputs: Sequence[Any], out: Any, spec: Any, shape: Shape, packed: PackedWeights | None
) -> Any:
    """Run an operation, under its own name if PyTorch is profiling."""
    if not internals.is_profiling():
        return invoke(operation, inputs, out, spec, shape, packed, recorded=True)
    with torch.profiler.record_function(f"faltung::{operation.name}"):
        return invoke(operation, inputs, out, spec, shape, packed, recorded=True)


def differentiate(
    operation: Operation, inputs: Sequence[Any], out: Any, spec: Any, shape: Shape, packed: PackedWeights | None
) -> Any:
    """Run an operation whose call PyTorch tracks, and record what its derivatives need."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(invoke)(operation, inputs, out, spec, shape, packed)  # type: ignore[no-untyped-call]
    if not is_recorded(inputs):
        return _run(operation, inputs, out, spec, shape, packed)
    if out is not None:
        raise DTypeError(f"{operation.name} must record a gradient here, which out= cannot take; leave out= away")
    if operation.name not in RULES:
        raise UnsupportedError(f"{operation.name} has no derivative; call it under torch.no_grad()")
    tensors = [*map(_as_tensor, inputs[:2], operation.inputs), *inputs[2:]]
    record = _Transformable if internals.is_transforming() else _Recorded
    activation = getattr(spec, "activation", None)
    if keeps_indices(BoundOperation(operation, spec), tensors[0]) and not spec.return_indices:
        return record.apply(BoundOperation(operation, spec._replace(return_indices=True)), *tensors)[0]  # type: ignore[no-untyped-call]
    if activation is None:
        return record.apply(BoundOperation(operation, spec, shape, packed), *tensors)  # type: ignore[no-untyped-call]
    # An activation's derivative needs its argument, so PyTorch applies it, before the one rounding.
    given = [tensor.dtype for tensor in tensors[:2]] if spec.dtype is None else [spec.dtype]
    result = dtypes.promote(*(dtypes.parse_dtype(dtype, "dtype") for dtype in given))
    wide = dtypes.accumulator_type(result)
    step = BoundOperation(
        operation, spec._replace(activation=None, dtype=wide), shape, packed, getattr(torch, result.name)
    )
    return activation_function(activation)(record.apply(step, *tensors)).to(step.rounds_to)  # type: ignore[no-untyped-call]


front_ends.register("torch", front_ends.FrontEnd(_claims, differentiate))


def activation_function(activation: Activation) -> Callable[[Tensor], Tensor]:
    if activation.name == "leaky_relu":
        return partial(functional.leaky_relu, negative_slope=activation.slope)
    return getattr(functional, activation.name)


def _as_tensor(array: Any, name: str) -> Tensor:
    """Return an operand as a tensor. An ndarray is copied, as autograd cannot tell whether it changes later."""
    if not isinstance(array, Tensor):
        array = arrays.adopt(array, name)
    return arrays.as_tensor(array.copy(order="K")) if isinstance(array, np.ndarray) else array


def _remember(ctx: Any, step: BoundOperation, inputs: Sequence[Any], result: Any) -> None:
    saved = inputs[: RULES[step.operation.name].saved_count]
    if isinstance(result, tuple):
        result, indices = result
        ctx.mark_non_differentiable(indices)
        saved = (*saved, indices) if keeps_indices(step, inputs[0]) else saved
    ctx.step, ctx.dtype, ctx.device = step, result.dtype, result.device
    ctx.shapes = [getattr(array, "shape", ()) for array in (*inputs, result)]
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)


def _builds_a_graph() -> bool:
    return torch.is_grad_enabled() or internals.is_transforming()


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_of_indices: Tensor) -> tuple[Tensor | None, ...]:
        rule, context = (
            RULES[ctx.step.operation.name],
            DerivativeContext(ctx.step, ctx.saved_tensors, ctx.shapes, ctx.dtype),
        )
        wanted = ctx.needs_input_grad[1:]
        gradients: list[Tensor | None] = []
        if gradient.is_cuda and isinstance(rule, Product) and all(wanted[:2]) and not _builds_a_graph():
            cuda: Any = backend_for("cuda")
            gradients += cuda.overlap(
                *(partial(rule.vjp, context, index, gradient) for index in (0, 1)), gradient.device
            )
        for index in range(len(gradients), len(wanted)):
            gradients.append(rule.vjp(context, index, gradient) if wanted[index] else None)
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _of_step: None, *tangents: Tensor | None) -> Any:
        rule, context = (
            RULES[ctx.step.operation.name],
            DerivativeContext(ctx.step, ctx.saved_tensors, ctx.shapes, ctx.dtype),
        )
        total = torch.zeros(ctx.shapes[-1], dtype=ctx.dtype, device=ctx.device)
        for index, tangent in enumerate(tangents):
            if tangent is not None and (part := rule.jvp(context, index, tangent)) is not None:
                total = total + part
        return (total, None) if getattr(ctx.step.spec, "return_indices", False) else total


class _Recorded(_Differentiable):
    """The classic form of a function, which costs a fifth of the one that `torch.func` needs."""

    @staticmethod
    def forward(ctx: Any, step: BoundOperation, *inputs: Any) -> Any:
        result = _run(step.operation, inputs, None, step.spec, step.shape, step.packed)
        _remember(ctx, step, inputs, result)
        return result


class _Transformable(_Differentiable):
    @staticmethod
    def forward(step: BoundOperation, *inputs: Any) -> Any:
        return _run(step.operation, inputs, None, step.spec, step.shape, step.packed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], step: BoundOperation, *inputs: Any) -> tuple[Any, Any]:
        axes = in_dims[1:]
        inputs = tuple(
            array if axis is None else array.movedim(axis, 0) for array, axis in zip(inputs, axes, strict=True)
        )
        if _joins_the_batch(step, inputs, axes):
            first = inputs[0]
            shape = (first.shape[0] * first.shape[1], *step.shape[1:]) if isinstance(step.shape, tuple) else None
            joined = BoundOperation(step.operation, step.spec, shape, step.packed)(first.flatten(0, 1), *inputs[1:])
            return joined.unflatten(0, first.shape[:2]), 0
        results = [
            step(*(array if axis is None else array[item] for array, axis in zip(inputs, axes, strict=True)))
            for item in range(info.batch_size)
        ]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0)
        return torch.stack(results), 0


def _joins_the_batch(step: BoundOperation, inputs: Sequence[Any], axes: Sequence[int | None]) -> bool:
    """Whether a convolution is mapped over its data alone, whose batch axis comes first."""
    rule = RULES[step.operation.name]
    if not isinstance(rule, Product) or rule.role == "w" or step.spec.layout is not None:
        return False
    return all(axis is None for axis in axes[1:]) and inputs[3] is None and inputs[0].ndim == inputs[1].ndim + 1
