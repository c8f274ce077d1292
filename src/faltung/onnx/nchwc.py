"""Undoes the blocked layout (NCHWc) into which ONNX Runtime's optimiser puts the layers of a file that it saves.

In that layout channels are padded to a multiple of a block, and a block's channels are innermost. Afterwards every
value is plain NCHW, without the channels that are only padding, and the graph's layout pass has a free hand.
"""

import math
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial

import numpy as np
import onnx
from onnx import helper

from faltung.onnx.contrib import MICROSOFT, NCHWC
from faltung.onnx.scopes import branches, unique

_MOST_CHANNELS = 1 << 20
_SAMPLED_FILTERS = 64
# In standard deviations of what chance gives. Trained models lead by about a thousand.
_DECISIVE_LEAD = 30
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_REORDERS = ("ReorderInput", "ReorderOutput")
# The optimiser hands blocked values to these, since each channel of the result depends on the same channel alone.
_BY_CHANNEL = (
    *("Add", "Sum", "Mul", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Clip", "Gelu"),
    *("QuickGelu", "Reshape", "Upsample", *_POOLS),
)


def unblock(graph: onnx.GraphProto, constants: MutableMapping[str, np.ndarray], opset: int) -> None:
    """Rewrite the blocked layers of a graph and of its branches as plain ones. What cannot be is delegated."""
    for branch in (branch for node in graph.node for branch in branches(node)):
        unblock(branch, constants, opset)
    layers = [node for node in graph.node if node.domain == NCHWC and node.op_type == "Conv"]
    blocked = _blocked_values(graph, constants, opset)
    if not blocked or not all(_has_plain_weights(layer, constants) for layer in layers):
        return
    block = _block_size([constants[layer.input[1]] for layer in layers])
    weights = {layer.output[0]: _unblocked(constants[layer.input[1]], block) for layer in layers}
    channels, taken = _useful_channels(graph, blocked, weights, block), set(constants) | blocked

    def constant(node: onnx.NodeProto, array: np.ndarray) -> str:
        constants[name := unique(f"{node.output[0]}/unblocked", taken)] = array
        return name

    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[0] in blocked:
            # It only moves a block's channels out of the way of broadcasting.
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
        elif node.domain == NCHWC and node.op_type == "Conv":
            node.domain, node.op_type = MICROSOFT, "FusedConv"
            for position, array in enumerate(_trimmed(node, weights[node.output[0]], constants, channels), 1):
                node.input[position] = constant(node, array)
        elif node.domain == NCHWC and node.op_type in _REORDERS:
            count = channels.get(node.output[0], 0) if node.op_type == "ReorderInput" else _get(node, "channels", 0)
            nodes += _plain_reorder(node, constant(node, np.arange(count)) if count else "", taken)
            continue
        elif node.domain == NCHWC and node.op_type == "Upsample":
            _as_resize(node, partial(constant, node), opset)
        elif node.domain == NCHWC:
            node.domain = ""
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _plain_reorder(node: onnx.NodeProto, kept: str, taken: set[str]) -> list[onnx.NodeProto]:
    """Return the nodes that stand for a reordering. `kept` names the indices of its channels, or is "" for all."""
    source, between, result = node.input[0], unique(f"{node.output[0]}/unblocked", taken), node.output[0]
    is_input, is_last = node.op_type == "ReorderInput", _get(node, "channels_last", 0)
    order = ((0, 3, 1, 2) if is_input else (0, 2, 3, 1)) if is_last else (0, 1, 2, 3)
    transpose = helper.make_node("Transpose", [source], [between], perm=order)
    if not kept:
        return [transpose, helper.make_node("Identity", [between], [result], node.name)]
    axis = 3 if is_last and not is_input else 1
    return [transpose, helper.make_node("Gather", [between, kept], [result], node.name, axis=axis)]


def _as_resize(node: onnx.NodeProto, constant: Callable[[np.ndarray], str], opset: int) -> None:
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    inputs = [node.input[0], constant(np.array(given.get("scales", ()), np.float32))]
    modes = {"mode": given.get("mode", "nearest")}
    if opset >= 11:
        inputs.insert(1, constant(np.empty(0, np.float32)))
        coordinates = given.get("coordinate_transformation_mode", "asymmetric")
        modes |= {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    node.CopyFrom(helper.make_node("Resize" if opset >= 10 else "Upsample", inputs, node.output, node.name, **modes))


def _blocked_values(graph: onnx.GraphProto, constants: MutableMapping[str, np.ndarray], opset: int) -> set[str] | None:
    """Return the names of the blocked values, or None if something reads them that could tell the layout."""
    blocked: set[str] = set()
    for node in graph.node:
        is_known = node.op_type in ("Conv", *_POOLS, *_REORDERS) or (node.op_type == "Upsample" and opset >= 9)
        if node.domain == NCHWC and not (is_known and node.input and len(node.output) == 1):
            return None
        if node.domain != NCHWC and blocked.isdisjoint(node.input):
            continue
        others = [name for name in node.input if name and name not in blocked]
        is_uniform = node.op_type == "Reshape" or all(np.size(constants.get(name, ())) == 1 for name in others)
        joins_channels = node.op_type == "Concat" and _get(node, "axis", 0) == 1
        if node.domain != NCHWC and not (is_uniform and (node.op_type in _BY_CHANNEL or joins_channels)):
            return None
        if not 0 <= _get(node, "channels", 0) <= _MOST_CHANNELS:
            return None
        if node.op_type != "ReorderOutput":
            blocked.update(node.output)
    return blocked if blocked.isdisjoint(each.name for each in graph.output) else None


def _has_plain_weights(layer: onnx.NodeProto, constants: MutableMapping[str, np.ndarray]) -> bool:
    if len(layer.input) < 2 or not all(name in constants for name in (layer.input[1], *filter(None, layer.input[2:3]))):
        return False
    return constants[layer.input[1]].ndim == 4 and len(constants[layer.input[1]]) % 8 == 0


def _block_size(weights: Sequence[np.ndarray]) -> int:
    """Find the block, which the file does not state. It depends on the processor that optimised the model.

    Trained channels differ in size, and the wrong block mixes them. Only where the weights cannot tell, as random ones
    do not, is it what ONNX Runtime assumes on this processor.
    """
    if any(len(weight) % 16 for weight in weights):
        return 8
    samples = [weight[:_SAMPLED_FILTERS] for weight in weights]
    lead = sum(_unevenness(_unblocked(each, 8)) - _unevenness(_unblocked(each, 16)) for each in samples)
    if abs(lead) > _DECISIVE_LEAD * math.sqrt(sum(sum(each.shape[:2]) for each in samples)):
        return 8 if lead > 0 else 16
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return 16 if features.get("AVX512F") or features.get("NEON") else 8


def _unevenness(weight: np.ndarray) -> float:
    """Return by how much the log-likelihood of OIHW weights grows if each channel has a variance of its own."""
    squares = np.square(np.nan_to_num(weight), dtype=np.float64)
    if not squares.any():
        return 0
    shares = (squares.mean(others) / squares.mean() for others in ((1, 2, 3), (0, 2, 3)))
    return float(sum(-np.log(each + 1e-6).mean() for each in shares) * weight.size / 2)


def _unblocked(weight: np.ndarray, block: int) -> np.ndarray:
    """Return OIHW weights. The file has OIHWio, or OIHWo where a group has less than a block of input channels."""
    filters, inputs, height, width = weight.shape
    inner = 1 if inputs % block else block
    blocks = weight.reshape(filters // block, inputs // inner, height, width, inner, block)
    return blocks.transpose(0, 5, 1, 4, 2, 3).reshape(weight.shape)


def _useful_channels(
    graph: onnx.GraphProto, blocked: set[str], weights: dict[str, np.ndarray], block: int
) -> dict[str, int]:
    """Return how many leading channels of a value any result depends on. A value that is absent keeps them all."""
    classes = {name: {name} for name in blocked}  # The values of a class must keep the same number.
    needs: dict[str, float] = dict.fromkeys(blocked, 1)
    for node in graph.node:
        values = [name for name in (*node.input, *node.output) if name in blocked]
        if not values:
            continue
        source, weight, groups = node.input[0], weights.get(node.output[0]), _get(node, "group", 1)
        if node.op_type == "ReorderOutput":
            needs[source] = max(needs[source], _get(node, "channels", 0))
        elif weight is not None and groups == 1:
            values = [name for name in (*node.input[3:], *node.output) if name in blocked]
            if source in blocked:
                # The padding is less than a block, so any earlier zeros are the model's own.
                last = np.flatnonzero(weight.any(axis=(0, 2, 3))).max(initial=weight.shape[1] - block)
                needs[source] = max(needs[source], last + 1)
        elif node.op_type == "Concat" or (weight is not None and weight.shape[:2] != (groups, 1)):
            needs.update(dict.fromkeys(values, np.inf))
            continue
        merged = set().union(*(classes[name] for name in values))
        classes.update(dict.fromkeys(merged, merged))
    counts = {name: max(needs[each] for each in members) for name, members in classes.items()}
    return {name: int(count) for name, count in counts.items() if count < np.inf}


def _trimmed(
    layer: onnx.NodeProto, weight: np.ndarray, constants: MutableMapping[str, np.ndarray], channels: dict[str, int]
) -> list[np.ndarray]:
    """Return a layer's weight, and its bias if it has one, for the channels that are kept."""
    filters = channels.get(layer.output[0])
    if _get(layer, "group", 1) == 1:
        weight = weight[:, : channels.get(layer.input[0])]
    elif filters:
        _set(layer, "group", filters)
    return [np.ascontiguousarray(weight[:filters]), *(constants[name][:filters] for name in layer.input[2:3] if name)]


def _get(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((int(each.i) for each in node.attribute if each.name == name), default)


def _set(node: onnx.NodeProto, name: str, value: int) -> None:
    others = [each for each in node.attribute if each.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])
