"""Rules for LSTMs, GRUs and plain recurrent layers, and for their cells."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from faltung.core.chain import Chain, Ref, Step
from faltung.graph import Graph, Value
from faltung.torch.capture.rules.moves import select, transpose, unsqueeze
from faltung.torch.capture.rules.sizes import require

# For each gate in the graph's order, its place in PyTorch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn": (0,)}
_OPTIONS: dict[str, tuple[Any, dict[str, Any]]] = {
    "lstm": ("lstm", {}),
    "gru": ("gru", {"linear_before_reset": True}),
    "rnn_tanh": ("rnn", {}),
    "rnn_relu": ("rnn", {"activations": [Chain(1, (Step("relu", (Ref(0),)),))]}),
}


def _layer(graph: Graph, name: str, x: Value, state: Sequence[Value], directions: Sequence[Sequence[Value]]) -> Any:
    """Each direction has its two matrices, and perhaps its two biases. Gives the outputs, and then the new state."""
    kind, options = _OPTIONS[name]
    size = state[0].shape[-1]

    def stacked(tensors: Sequence[Value]) -> Value:
        gates = ([graph.narrow(each, 0, gate * size, size) for gate in _GATES[kind]] for each in tensors)
        return graph.concat([unsqueeze(graph, graph.concat(parts, 0), 0) for parts in gates], 0)

    require(all(each.shape[0] == len(_GATES[kind]) * size for each in directions[0]), "a state of the layer's size")
    weights = map(stacked, zip(*directions, strict=True))
    options = options | dict(zip("hc", state, strict=False))
    options["direction"] = "bidirectional" if len(directions) == 2 else "forward"
    return graph.recurrent(kind, x, *weights, **options)


def _network(
    name: str,
    graph: Graph,
    input: Value,
    hx: Any,
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Value, ...]:
    require(isinstance(has_biases, bool), "sequences that are not packed")
    require(not (train and dropout and num_layers > 1), "recurrence without dropout")
    each, sides = 4 if has_biases else 2, 1 + bidirectional
    require(len(params) == each * sides * num_layers, "recurrence without projections")
    x, finals = transpose(graph, input, 0, 1) if batch_first else input, []
    require(x.shape[0] > 0, "a sequence that is not empty")
    for layer in range(num_layers):
        directions = [params[(layer * sides + side) * each :][:each] for side in range(sides)]
        state = [graph.narrow(part, 0, layer * sides, sides) for part in (hx if name == "lstm" else [hx])]
        y, *final = _layer(graph, name, x, state, directions)
        x = graph.reshape(y, (*y.shape[:2], sides * y.shape[3]))
        finals.append(final)
    return transpose(graph, x, 0, 1) if batch_first else x, *(
        graph.concat(parts, 0) for parts in zip(*finals, strict=True)
    )


def _cell(name: str, graph: Graph, input: Value, hx: Any, *params: Value | None) -> Any:
    state = [unsqueeze(graph, part, 0) for part in (hx if name == "lstm" else [hx])]
    _, *final = _layer(graph, name, unsqueeze(graph, input, 0), state, [[each for each in params if each is not None]])
    results = tuple(select(graph, part, 0, 0) for part in final)
    return results if name == "lstm" else results[0]


RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_network, name) for name in _OPTIONS},
    **{f"{name}_cell": partial(_cell, name) for name in _OPTIONS},
}
