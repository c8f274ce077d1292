"""The problems of attention and recurrence: matrix products, normalised rows, attention itself, and recurrent layers.

All compute in float32. Operands have any strides, and one that is broadcast has strides of 0. None is empty, and a
result shares no memory with an input. `arrays` lists them in the order in which a back end is given their buffers.
"""

import enum
from dataclasses import dataclass
from typing import Literal, TypeAlias

from faltung.core.chain import Chain, Fused
from faltung.core.precision import Operands
from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc

RowKind: TypeAlias = Literal["softmax", "log_softmax", "layer_norm", "rms_norm"]
CellKind: TypeAlias = Literal["lstm", "gru", "rnn"]
Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]

_NOTHING_FUSED = Fused()
GATES = {"lstm": 4, "gru": 3, "rnn": 1}
LONGEST_ROW = 1 << 16
"""The most elements that a `RowProblem` normalises together. A row has to stay in a core's cache."""


class UndefinedRows(enum.Enum):
    """What softmax makes of a row that has no distribution: its scores are all -inf, or one is +inf or NaN."""

    NAN = "NaN, as the definition gives"
    ZERO_IF_MASKED = "zeros if all scores are -inf, and NaN otherwise"
    ZERO = "zeros, as if every NaN in the result were replaced"


@dataclass(frozen=True)
class MatmulProblem:
    """`result = epilogue(left @ right)`, for the shapes (..., M, K) and (..., K, N) with the same batch axes."""

    left: TensorDesc
    right: TensorDesc
    result: TensorDesc
    epilogue: Fused = _NOTHING_FUSED
    operands: Operands = Operands.STRICT

    @property
    def arrays(self) -> tuple[TensorDesc, ...]:
        return self.left, self.right, *self.epilogue.operands, self.result

    @property
    def flops(self) -> Index:
        return 2 * self.result.size * self.left.shape[-1]


@dataclass(frozen=True)
class RowProblem:
    """A softmax or a norm of x over `axes` together, and then an epilogue, which holds a norm's scale and shift."""

    kind: RowKind
    x: TensorDesc
    result: TensorDesc
    axes: tuple[int, ...]
    epsilon: float = 0.0
    undefined: UndefinedRows = UndefinedRows.NAN
    epilogue: Fused = _NOTHING_FUSED

    @property
    def arrays(self) -> tuple[TensorDesc, ...]:
        return self.x, *self.epilogue.operands, self.result

    @property
    def flops(self) -> Index:
        return 4 * self.x.size


@dataclass(frozen=True)
class AttentionProblem:
    """`result = epilogue(softmax(scores(queries @ keys.T)) @ values)`.

    Queries are (..., L, D), keys (..., S, D) and values (..., S, Dv), with the same batch axes.
    """

    queries: TensorDesc
    keys: TensorDesc
    values: TensorDesc
    result: TensorDesc
    scores: Fused = _NOTHING_FUSED
    """Scales, biases and masks. Its operands are (..., L, S)."""
    causal: Index | None = None
    """Query i sees only the keys up to i + `causal`."""
    undefined: UndefinedRows = UndefinedRows.NAN
    epilogue: Fused = _NOTHING_FUSED
    flushes: bool = False
    """Whether subnormal numbers may count as zero."""
    operands: Operands = Operands.STRICT

    @property
    def arrays(self) -> tuple[TensorDesc, ...]:
        return self.queries, self.keys, self.values, *self.scores.operands, *self.epilogue.operands, self.result

    @property
    def flops(self) -> Index:
        return 2 * (self.queries.size + self.result.size) * self.keys.shape[-2]


@dataclass(frozen=True)
class RecurrentCell:
    """One time step of a recurrent layer, by ONNX's equations. An LSTM's gates are i, o, f, c, and a GRU's z, r, h."""

    kind: CellKind
    activations: tuple[Chain, ...]
    """ONNX's f, g and h: an LSTM has three, a GRU two, and a plain RNN one."""
    linear_before_reset: bool = False
    clip: float | None = None
    """Bounds the sum that each gate's activation takes."""
    quantizes_state: bool = False
    """Whether the weight multiplies the hidden state as DynamicQuantizeLinear rounds it, over the whole batch."""

    @property
    def states(self) -> int:
        return 2 if self.kind == "lstm" else 1

    @property
    def resets_first(self) -> bool:
        """Whether a step takes two products in turn, since a GRU's reset gate applies before the second."""
        return self.kind == "gru" and not self.linear_before_reset


@dataclass(frozen=True)
class RecurrentProblem:
    """A cell applied to T time steps of B sequences, with H hidden units in each of D directions. T may be 0."""

    cell: RecurrentCell
    direction: Direction
    inputs: TensorDesc
    """(T, B, D, gates * H): what the layer's input adds to each gate, with its bias."""
    weight: TensorDesc
    """(D, gates * H, H), for the hidden state."""
    bias: TensorDesc
    """(D, gates * H), for the hidden state."""
    initial: tuple[TensorDesc, ...]
    """(D, B, H): the hidden state, and an LSTM's cell state."""
    lengths: TensorDesc | None
    """(B,) integers. Beyond its length a sequence gives zeros and keeps its state. An empty one ends in zeros."""
    result: TensorDesc
    """(T, B, D, H)."""
    final: tuple[TensorDesc, ...]
    prepared: bool = False
    """Whether the weight is a constant, which is packed once."""
    flushes: bool = False
    """Whether subnormal numbers may count as zero."""
    name: str = "a recurrent layer"
    """For the error that a length out of range raises."""

    @property
    def arrays(self) -> tuple[TensorDesc | None, ...]:
        return self.inputs, self.weight, self.bias, *self.initial, self.lengths, self.result, *self.final

    @property
    def flops(self) -> Index:
        return 2 * self.inputs.size * self.weight.shape[-1]
