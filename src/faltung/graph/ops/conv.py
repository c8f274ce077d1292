"""Convolution and transposed convolution, with the element-wise work that is fused before and after."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import BufferView, Views
from faltung.core.chain import Chain
from faltung.core.dtypes import FLOAT32
from faltung.core.functions import magnifies_subnormals
from faltung.core.geometry import Axis
from faltung.core.precision import Accuracy, Operands, Precision
from faltung.core.problem import ConvProblem, Pass
from faltung.core.reference import evaluate_chain
from faltung.core.tensor import TensorDesc, with_size
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced, Scattered, Windowed
from faltung.graph.ir import Gradients, Node, Order, TensorType, Value
from faltung.graph.ops.kinds import EpilogueOp, KernelOp, functions_of, fused
from faltung.graph.ops.pad import PADDING_MODES
from faltung.graph.ops.sources import constant_array, is_constant

if TYPE_CHECKING:
    from faltung.graph.build import Graph


@dataclass(frozen=True)
class Convolution(EpilogueOp):
    """Its inputs are x, weight, bias, the prologue's operands and the epilogue's, with PyTorch's order of axes."""

    axes: tuple[Axis, ...]
    groups: int
    transposed: bool
    padding_mode: str = "zeros"
    prologue: Chain = field(default=Chain())
    """What becomes of x before it is padded. Its operands vary only with batch and channel."""
    sum_bits: int | None = None
    """Only a quantised layer has it: its sums lie within ±2**sum_bits. Without an epilogue it gives those sums."""
    operands: Operands = Operands.STRICT
    """How a layer of floats may round its factors."""
    has_small_samples: bool = False
    """As in `Precision`."""

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        x, weight = inputs[:2]
        channels = int(weight.shape[1]) * self.groups if self.transposed else int(weight.shape[0])
        sizes = (axis.size if self.transposed else axis.count for axis in self.axes)
        return [TensorType((x.shape[0], channels, *sizes), self.dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, weight, bias = inputs[:3]
        x = evaluate_chain(self.prologue, [x, *inputs[3 : 2 + self.prologue.inputs]])
        grouped = _grouped(x, self.groups), weight.reshape(self.groups, -1, *weight.shape[1:])
        sums = self._scatter(*grouped) if self.transposed else self._gather(*grouped)
        y = sums.reshape(len(x), self.groups * sums.shape[2], *sums.shape[3:])
        return [self.evaluate_epilogue(y + bias.reshape(-1, *[1] * len(self.axes)), inputs)]

    def _gather(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        padded = _padded(x, self.axes, self.padding_mode)
        terms = (np.einsum("ngc...,goc->ngo...", padded[met], weight[tap]) for tap, met in _taps(self.axes))
        return np.asarray(sum(terms))

    def _scatter(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        room = (axis.before + axis.size + max(axis.after, 0) for axis in self.axes)
        padded = np.zeros((len(x), self.groups, weight.shape[2], *room))
        for tap, met in _taps(self.axes):
            padded[met] += np.einsum("ngc...,gco->ngo...", x, weight[tap])
        kept = [slice(axis.before, axis.before + axis.size) for axis in self.axes]
        return padded[tuple([slice(None)] * 3 + kept)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        def with_window(new: Axis) -> Convolution:
            return replace(self, axes=with_size(self.axes, axis - 2, new))

        if position in (1, 2):
            return Reduced("its weights follow the streamed axis")
        if axis == 0 or position >= 2 + self.prologue.inputs:
            return Pointwise(axis)
        if axis == 1:
            return Reduced("it sums over the streamed axis")
        if self.transposed:
            return Scattered(axis, self.axes[axis - 2], with_window)
        return Windowed(axis, self.axes[axis - 2], self.padding_mode, with_window)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [shapes.image_order(node.output.shape)]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        (x, weight, bias), before, (y,) = inputs[:3], inputs[3 : 2 + self.prologue.inputs], outputs
        epilogue, after = self.fused_epilogue(inputs, y)
        wide, narrow = (y, x) if self.transposed else (x, y)
        prologue = self.prologue
        if self.sum_bits is not None and is_constant(node.inputs[3]) and not constant_array(node.inputs[3]).any():
            prologue, before = Chain(), ()
        problem = ConvProblem(
            Pass.GRAD_INPUT if self.transposed else Pass.FORWARD,
            _image(wide),
            weight.desc.fixed(),
            _image(narrow),
            self.axes,
            self.groups,
            self._precision(exact),
            self.padding_mode,
            bias=bias.desc.fixed(),
            epilogue=epilogue,
            prologue=fused(prologue, before, x),
            prepared=all(map(is_constant, node.inputs[1:3])),
        )
        return BoundProblem(problem, (x, weight, bias, *(after or (None,)), *before, y))

    def _precision(self, exact: bool) -> Precision:
        precision = Precision(FLOAT32, self.operands)
        if self.sum_bits is not None:
            precision = Precision.quantized(self.sum_bits, self.has_small_samples)
        magnifies = magnifies_subnormals(self.prologue) or magnifies_subnormals(self.epilogue)
        return precision if exact or magnifies else replace(precision, accuracy=Accuracy.FLUSH_TO_ZERO)

    def describe(self) -> tuple[str, tuple[str, ...]]:
        name = _with_window("conv_transpose" if self.transposed else "conv", self.axes)
        before = (f"{function} before" for function in functions_of(self.prologue) if self.sum_bits is None)
        return name, (*before, *functions_of(self.epilogue))

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        if self.padding_mode != "zeros" or self.sum_bits is not None:
            return super().gradients(graph, node, given, wanted)
        (x, weight, _), (gradient,) = node.inputs, given
        geometry, zeros = (self.axes, self.groups), graph.constant(np.zeros(int(x.shape[1]), np.float32))
        wide, narrow = (gradient, x) if self.transposed else (x, gradient)
        return [
            graph.add(Convolution(*geometry, not self.transposed, operands=self.operands), gradient, weight, zeros),
            graph.add(ConvWeightGradient(*geometry, operands=self.operands), wide, narrow),
            graph.reduce("sum", gradient, [0, *range(2, gradient.ndim)], keepdims=False),
        ]


@dataclass(frozen=True)
class ConvWeightGradient(KernelOp):
    """The gradient of a convolution's weight. Its inputs are x, the result's gradient, and the prologue's operands."""

    axes: tuple[Axis, ...]
    groups: int
    prologue: Chain = field(default=Chain())
    """What becomes of x before it is padded with zeros, as in a `Convolution`."""
    operands: Operands = Operands.STRICT

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        channels, filters = (int(each.shape[1]) for each in inputs[:2])
        return [TensorType((filters, channels // self.groups, *(axis.taps for axis in self.axes)), FLOAT32)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, gradient = evaluate_chain(self.prologue, [inputs[0], *inputs[2:]]), inputs[1]
        x, gradient = _grouped(x, self.groups), _grouped(gradient, self.groups)
        padded, pixels = _padded(x, self.axes, "zeros"), math.prod(gradient.shape[3:])
        windows = (padded[met].reshape(*x.shape[:3], pixels) for _, met in _taps(self.axes))
        sums = [np.einsum("ngcp,ngop->goc", each, gradient.reshape(*gradient.shape[:3], pixels)) for each in windows]
        return [np.stack(sums, -1).reshape(-1, x.shape[2], *(axis.taps for axis in self.axes)).astype(FLOAT32)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Reduced("a weight's gradient sums over the whole input")

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [tuple(range(node.output.ndim))]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        (x, gradient, *before), (result,) = inputs, outputs
        arrays, prologue = (_image(x), result.desc.fixed(), _image(gradient)), fused(self.prologue, before, x)
        precision = Precision(FLOAT32, self.operands)
        problem = ConvProblem(Pass.GRAD_WEIGHT, *arrays, self.axes, self.groups, precision, prologue=prologue)
        return BoundProblem(problem, (gradient, x, None, None, *before, result))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        before = tuple(f"{function} before" for function in functions_of(self.prologue))
        return _with_window("conv_grad_weight", self.axes), before


def _with_window(name: str, axes: Sequence[Axis]) -> str:
    taps, strides = ("x".join(str(getattr(axis, option)) for axis in axes) for option in ("taps", "stride"))
    return f"{name} {taps} /{strides}" if any(axis.stride > 1 for axis in axes) else f"{name} {taps}"


def _grouped(x: np.ndarray, groups: int) -> np.ndarray:
    """Return an (N, C, *spatial) array as (N, groups, C / groups, *spatial), in float64."""
    return x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:]).astype(np.float64)


def _padded(x: np.ndarray, axes: Sequence[Axis], padding_mode: str) -> np.ndarray:
    """Pad an (N, groups, C / groups, *spatial) array."""
    mode: Any = next(name for name, ours in PADDING_MODES.items() if ours == padding_mode)
    return np.pad(x, [(0, 0)] * 3 + [(axis.before, max(axis.after, 0)) for axis in axes], mode)


def _taps(axes: Sequence[Axis]) -> list[tuple[Any, Any]]:
    """For each tap of a window: its index in the weight, and the part of the padded input that it meets."""

    def met(axis: Axis, tap: int) -> slice:
        return slice(tap * axis.dilation, tap * axis.dilation + (axis.count - 1) * axis.stride + 1, axis.stride)

    return [
        ((..., *tap), (..., *map(met, axes, tap))) for tap in itertools.product(*(range(axis.taps) for axis in axes))
    ]


def _image(view: BufferView) -> TensorDesc:
    """A plan is for one number of channels."""
    return view.desc._replace(shape=with_size(view.shape, 1, int(view.shape[1])))
