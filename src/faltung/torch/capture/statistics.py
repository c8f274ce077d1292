"""Moving the updates of batch norms' running statistics to the end of a trace, so that they part no regions."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from faltung.torch.capture.dataflow import memories
from faltung.torch.capture.trace import Trace, TracedCall, TraceVariable

_SIGNATURE = inspect.signature(functional.batch_norm)


def batch_norm_with_statistics(x: Tensor, weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """A batch norm in training, and the mean and the unbiased variance of its batch."""
    mean, variance = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1])
    return functional.batch_norm(x, mean, variance, weight, bias, True, 1.0, eps), mean, variance


def update_statistics(running: tuple[Tensor, Tensor], batch: tuple[Tensor, Tensor], momentum: float) -> None:
    """Autograd does not count PyTorch's own update as a write, and so must not see this one."""
    for average, latest in zip(running, batch, strict=True):
        average.data.lerp_(latest, momentum)


def with_updates_last(trace: Trace) -> Trace:
    """An equal trace, in which each update waits until a call could tell that it is missing."""
    calls, waiting, stale = list[TracedCall](), list[TracedCall](), set[int]()
    state, count = memories(trace.state), trace.variable_count
    for call in trace.calls:
        update = None
        if call.writes and memories(call.writes) <= state:
            if _counts_batches(call):
                update = call
            elif _is_batch_norm(call):
                (call, update), count = _split(call, count), count + 2
        if call is not update:
            if call.name == "hook" or not stale.isdisjoint(memories(call.reads)):
                calls, waiting, stale = calls + waiting, [], set()
            calls.append(call)
        if update:
            waiting.append(update)
            stale |= memories(update.writes)
    return replace(trace, calls=calls + waiting, variable_count=count)


def _counts_batches(call: TracedCall) -> bool:
    return call.function is Tensor.add_ and len(call.reads) == 1 and call.reads[0].example.dtype is torch.int64


def _is_batch_norm(call: TracedCall) -> bool:
    is_float32 = all(each.example.dtype is torch.float32 for each in call.reads if each.is_tensor)
    return call.function is functional.batch_norm and len(call.writes) == 2 and is_float32


def _split(call: TracedCall, index: int) -> tuple[TracedCall, TracedCall]:
    """A batch norm as a call that writes nothing, and its update. Two new variables are numbered from `index`."""
    bound = _SIGNATURE.bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    running = given["running_mean"], given["running_var"]
    batch = tuple(
        TraceVariable(n, each.example._replace(strides=(1,), identity=n, memory=n))
        for n, each in enumerate(running, index)
    )
    operands = given["input"], given["weight"], given["bias"], given["eps"]
    return (
        TracedCall(batch_norm_with_statistics, "batch_norm_with_statistics", operands, {}, (call.result, *batch)),
        TracedCall(update_statistics, "update_statistics", (running, batch, given["momentum"]), {}, None, running),
    )
