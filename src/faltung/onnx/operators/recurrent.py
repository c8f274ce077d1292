"""LSTM, GRU and plain recurrent layers."""

from typing import Any

from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import INT32
from faltung.core.errors import ShapeError
from faltung.graph import Graph
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import FLOATS, Converter, NodeCall

_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_DEFAULTS = {"lstm": ("sigmoid", "tanh", "tanh"), "gru": ("sigmoid", "tanh"), "rnn": ("tanh",)}
# For each activation: its function, and the defaults of its alpha and beta.
_ACTIVATIONS = {name: (name, ()) for name in ("sigmoid", "tanh", "relu", "softplus")} | {
    "leakyrelu": ("leaky_relu", (0.01,)),
    "elu": ("elu", (1.0,)),
    "hardsigmoid": ("hardsigmoid", (0.2, 0.5)),
}


def _kind(node: OnnxNode) -> Any:
    return node.operator.lower().removeprefix("microsoft.dynamicquantize")


def _activations(node: OnnxNode) -> list[Chain] | None:
    """Return the activations of one direction, or None if one is unknown or the directions differ in them."""
    defaults, directions = _DEFAULTS[_kind(node)], _DIRECTIONS[node.attributes["direction"]]
    names = [name.decode(errors="replace").lower() for name in node.attributes.get("activations", ())]
    names = (names or list(defaults) * directions)[: len(defaults) * directions]
    if len(names) != len(defaults) * directions or not _ACTIVATIONS.keys() >= set(names):
        return None
    given = [iter(node.attributes.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    chains = [
        Chain(1, (Step(function, (Ref(0), *map(next, given, constants))),))
        for function, constants in map(_ACTIVATIONS.__getitem__, names)
    ]
    return chains[: len(defaults)] if chains == chains[: len(defaults)] * directions else None


def supports(node: OnnxNode, model: Model) -> bool:
    """Whether a node has no peepholes, no coupled gates, and activations that a graph knows."""
    is_plain = not node.input(7) and not node.attributes.get("input_forget")
    return is_plain and node.attributes["direction"] in _DIRECTIONS and _activations(node) is not None


def recurrence(graph: Graph, call: NodeCall, **options: Any) -> list[Any]:
    (x, w, r, bias, lengths, *states), attributes = call.inputs(7), call.node.attributes
    if r.ndim != 3 or attributes.get("hidden_size", r.shape[2]) != r.shape[2]:
        raise ShapeError(f"R has shape {r.shape}, which does not fit hidden_size {attributes.get('hidden_size')}")
    order = (1, 0, 2) if attributes.get("layout") else (0, 1, 2)
    x, h, c = (each and graph.permute(each, order) for each in (x, *states))
    biases = [] if bias is None else [graph.slice(bias, 1, None, r.shape[1]), graph.slice(bias, 1, r.shape[1])]
    y, *finals = graph.recurrent(
        _kind(call.node),
        *(x, w, r, *biases),
        direction=attributes["direction"],
        h=h,
        c=c,
        lengths=lengths,
        linear_before_reset=bool(attributes.get("linear_before_reset")),
        activations=_activations(call.node),
        clip=attributes.get("clip"),
        **options,
    )
    y = graph.permute(y, (1, 0, 2, 3) if attributes.get("layout") else (0, 2, 1, 3))
    return [y, *(graph.permute(each, order) for each in finals)]


CONVERTERS = dict.fromkeys(("LSTM", "GRU", "RNN"), Converter(recurrence, (), supports, FLOATS | {INT32}, None))
