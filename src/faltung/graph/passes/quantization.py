"""Keeping a quantised network in bytes. What no rule here takes runs as its float definition."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from faltung.core.chain import Chain, Ref, Step, Table
from faltung.core.dtypes import BYTES, FLOAT32, INT16, INT32, DType
from faltung.core.elementwise import MapProblem
from faltung.core.quantization import CLIPPING, QuantParams
from faltung.core.symbolic import identical
from faltung.core.tensor import TensorDesc
from faltung.core.windows import WindowPass
from faltung.graph import shapes
from faltung.graph.integers import in_integers
from faltung.graph.nodes import Concat, Constant, Convolution, Map, Node, Pad, Permute, Reshape, Window, in_order
from faltung.graph.passes import constants, views
from faltung.graph.passes.chains import joined
from faltung.graph.passes.editor import Editor, fills, operands
from faltung.ops.calls import backend_for

# Between these, no product or quotient of three scales leaves float32's normal numbers.
_SCALES = 2.0**-40, 2.0**40
# Quantisers compute a bias's scale from the other two, each with its own rounding.
_SAME_SCALE = 3e-7
_MOST_TABULATED = 24
_CLIPPING = {**CLIPPING, "clip": ()}


class _Coded(NamedTuple):
    """What a node dequantises, with a constant positive scale and a constant zero point."""

    source: Any
    scale: np.ndarray
    zero_point: np.ndarray

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.size == self.zero_point.size == 1


def _array(operand: Any) -> np.ndarray | None:
    if isinstance(operand, Node):
        return operand.value.compute() if isinstance(operand, Constant) else None
    return np.array(operand)


def _is_tame(scale: Any) -> bool:
    return bool(np.all((scale >= _SCALES[0]) & (scale <= _SCALES[1])))


def _coded(node: Node) -> _Coded | None:
    source, *parameters = operands(node, "dequantize") or [None, node, node]
    scale, zero_point = map(_array, parameters)
    if source is None or scale is None or zero_point is None or not _is_tame(scale):
        return None
    return _Coded(source, scale.astype(FLOAT32), zero_point)


def _coded_bytes(node: Node) -> _Coded | None:
    coded = _coded(node)
    return coded if coded and fills(coded.source, node) and coded.source.dtype in BYTES else None


def _qparams(node: Map) -> QuantParams | None:
    """What it quantises to, if that is the same for all elements."""
    given = operands(node, "quantize")
    is_plain = given and fills(given[0], node) and not any(isinstance(each, Node) for each in given[1:])
    return QuantParams(node.dtype, *given[1:]) if is_plain and _is_tame(given[1]) else None


def _quantized(editor: Editor, x: Node, qparams: QuantParams) -> Node:
    return editor.apply("quantize", x, *qparams[1:], dtype=qparams.dtype)


def fold_parameters(editor: Editor, node: Node) -> Node | None:
    """Scales, and views of bytes. Float weights wait for the next sweep."""
    is_parameter = node.dtype != FLOAT32 or any(operands(each, "dequantize") for each in editor.readers[node])
    is_parameter = is_parameter or any(operands(each, "quantize") for each in editor.readers[node])
    return constants.fold_constants(editor, node) if is_parameter and not operands(node, "dequantize") else None


def dequantize_later(editor: Editor, node: Node) -> Node | None:
    """Move, pad and compare the bytes themselves."""
    if not (coded := _coded_bytes(node.inputs[0])) or shapes.is_empty(node):
        return None
    if isinstance(node, Window) and node.kind not in (WindowPass.MAX_POOL, WindowPass.UPSAMPLE):
        return None
    parameters: list[Any] = [coded.scale.ravel()[0], coded.zero_point.ravel()[0]]
    if not coded.is_per_tensor:
        parameters = [_viewed(each, node) for each in (coded.scale, coded.zero_point)]
    if any(each is None for each in parameters) or (isinstance(node, Pad) and node.value != 0):
        return None
    changes = {"value": float(parameters[1])} if isinstance(node, Pad) else {}
    return editor.apply("dequantize", editor.revised(node, inputs=(coded.source,), **changes), *parameters)


def _viewed(parameter: np.ndarray, view: Node) -> np.ndarray | None:
    """Under the views that make a matrix the weight of a convolution."""
    old = view.inputs[0].shape
    parameter = parameter.reshape(parameter.shape if parameter.size > 1 else [1] * len(old))
    if isinstance(view, Permute):
        return parameter.transpose(view.order)
    if isinstance(view, Reshape) and identical(view.shape, (*old, *[1] * (view.ndim - len(old)))):
        return parameter.reshape(*parameter.shape, *[1] * (view.ndim - len(old)))
    return None


def _by_channel(parameter: np.ndarray, layer: Convolution) -> np.ndarray | None:
    """One of the weight's, for each channel of the result, if it varies along nothing else."""
    if parameter.size > 1 and parameter.size != parameter.shape[int(layer.transposed)]:
        return None
    return np.resize(parameter, int(layer.shape[1]))


def sum_integers(editor: Editor, node: Convolution) -> Node | None:
    x, weight = map(_coded_bytes, node.inputs[:2])
    if not (x and x.is_per_tensor and weight and isinstance(weight.source, Constant)) or shapes.is_empty(node):
        return None
    scales, limits = _by_channel(weight.scale, node), np.iinfo(x.source.dtype)
    if scales is None or not limits.min <= x.zero_point.item() <= limits.max:
        return None
    layer, sums = in_integers(
        editor, node, x.source, x.zero_point.item(), weight.source, weight.zero_point.astype(INT16)
    )
    if sums.max() >= 2**31:
        return None
    scales, bias = scales * x.scale.ravel(), node.inputs[2]
    whole, along = _whole_bias(bias, scales), (len(sums), *[1] * (node.ndim - 2))
    if whole is None or (sums + np.abs(whole)).max() >= 2**31:
        return editor.apply("add", editor.apply("multiply", layer, scales.reshape(along)), editor.reshape(bias, along))
    layer.inputs = (*layer.inputs[:2], editor.constant(np.resize(whole, len(sums)).astype(INT32)), layer.inputs[3])
    return editor.apply("multiply", layer, scales.reshape(1, *along))


def _whole_bias(bias: Node, scales: np.ndarray) -> np.ndarray | None:
    """In the units of the sums, if it is given in those."""
    if (coded := _coded(bias)) is None:
        return np.zeros(1, np.int64) if (values := _array(bias)) is not None and not values.any() else None
    if (values := _array(coded.source)) is None or not np.allclose(coded.scale, scales, _SAME_SCALE, 0):
        return None
    return values.astype(np.int64) - coded.zero_point.astype(np.int64)


def tabulate(editor: Editor, node: Map) -> Node | None:
    """A byte that is a function of one other byte is looked up."""
    if not operands(node, "quantize"):
        return None
    maps, sources, pending = {node}, set[Node](), list(node.inputs)
    while pending and len(maps) <= _MOST_TABULATED:
        each = pending.pop()
        if isinstance(each, Map) and (each.dtype == FLOAT32 or operands(each, "lookup")):
            pending += each.inputs if each not in maps else ()
            maps.add(each)
        else:
            sources.add(each)
    if pending or len(sources) > 1 or (x := sources.pop()).dtype not in BYTES or not fills(x, node):
        return None
    qparams, coded = _qparams(node), _coded(node.inputs[0])
    if (
        coded
        and coded.source is x
        and qparams == QuantParams.whole(x.dtype, coded.scale.item(), coded.zero_point.item())
    ):
        return x
    ordered: list[Any] = list(in_order([node], [x]))
    editor.names = tuple(name for each in ordered for name in each.names)
    step = Step("lookup", (Ref(0), _table(joined([x], *ordered), x.dtype, node.dtype)), node.dtype)
    return editor.revised(node, inputs=(x,), chain=Chain(1, (step,)))


@lru_cache(maxsize=1024)
def _table(chain: Chain, source: DType, target: DType) -> Table:
    """By the kernels that would otherwise compute each element."""
    arrays = np.arange(256, dtype=np.uint8).view(source), np.empty(256, target)
    problem = MapProblem(chain, (TensorDesc.dense([256], source),), TensorDesc.dense([256], target))
    backend_for("cpu").plan(problem, "auto", "cpu", None, ())[0].sized(()).run(arrays, None)  # type: ignore[union-attr]
    return Table(arrays[1].tobytes())


def quantize_earlier(editor: Editor, node: Map) -> Node | None:
    """In place of a clip, for each part of a concatenation, before views, and together with the scaling of sums."""
    if not (qparams := _qparams(node)):
        return None
    (x,) = node.inputs
    editor.names = (*x.names, *node.names)
    for function, bounds in _CLIPPING.items():
        given = operands(x, function)
        if given and fills(given[0], x) and not any(isinstance(each, Node) for each in given[1:]):
            return _quantized(editor, given[0], qparams.clipped(*bounds, *given[1:]))
    if not editor.is_private(x):
        return None
    if isinstance(x, Concat):
        return editor.revised(x, inputs=tuple(_quantized(editor, part, qparams) for part in x.inputs))
    sums, scales = operands(x, "multiply") or (None, None)
    if isinstance(sums, Convolution) and sums.dtype == INT32 and qparams.scale != 1:
        multipliers = _array(scales).astype(FLOAT32) / np.float32(qparams.scale)  # type: ignore[union-attr]
        return _quantized(editor, editor.apply("multiply", sums, multipliers), qparams._replace(scale=1.0))
    return views.hoist_over_views(editor, node)
