"""Softmax, norms, attention and recurrent layers by their definitions, in float64."""

import numpy as np


def softmax(x, axes=-1):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - np.max(x, axes, keepdims=True).astype(np.float64))
    return powers / powers.sum(axes, keepdims=True)


def normalised(kind, x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    if kind == "softmax":
        return softmax(x, axes)
    if kind == "log_softmax":
        lowered = x - x.max(axes, keepdims=True)
        return lowered - np.log(np.exp(lowered).sum(axes, keepdims=True))
    centred = x - x.mean(axes, keepdims=True) if kind == "layer_norm" else x
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + epsilon)


def attention(q, k, v, scores=lambda products: products, causal=None):
    """A row that is wholly masked gives NaN."""
    logits = scores(q.astype(np.float64) @ np.swapaxes(k, -1, -2))
    if causal is not None:
        logits = np.where(np.tri(*logits.shape[-2:], causal, bool), logits, -np.inf)
    return softmax(logits) @ v


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _cell(kind, x, weight, bias, states, linear_before_reset):
    h = states[0]
    if kind == "rnn":
        return [np.tanh(x + h @ weight.T + bias)]
    if kind == "lstm":
        i, o, f, c = np.split(x + h @ weight.T + bias, 4, -1)
        memory = _sigmoid(f) * states[1] + _sigmoid(i) * np.tanh(c)
        return [_sigmoid(o) * np.tanh(memory), memory]
    (xz, xr, xh), (wz, wr, wh), (bz, br, bh) = np.split(x, 3, -1), np.split(weight, 3), np.split(bias, 3)
    z, r = _sigmoid(xz + h @ wz.T + bz), _sigmoid(xr + h @ wr.T + br)
    candidate = np.tanh(xh + (r * (h @ wh.T + bh) if linear_before_reset else (r * h) @ wh.T + bh))
    return [(1 - z) * candidate + z * h]


def recurrence(kind, direction, inputs, weight, bias, initial, lengths=None, linear_before_reset=False):
    """The arguments are a `RecurrentProblem`'s. Return the result and the final states."""
    times, batch, directions, _ = inputs.shape
    result, final = np.zeros((times, batch, directions, weight.shape[-1])), np.array(initial, np.float64)
    for way, row in np.ndindex(directions, batch):
        length, states = times if lengths is None else lengths[row], final[:, way, row]
        for time in range(length)[:: -1 if way or direction == "reverse" else 1]:
            states = _cell(kind, inputs[time, row, way], weight[way], bias[way], states, linear_before_reset)
            result[time, row, way] = states[0]
        final[:, way, row] = states if length or lengths is None else 0
    return result, *final
