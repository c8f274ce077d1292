"""Keeping what is made from some weights for as long as they stay the same, without keeping them alive."""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from faltung.core.cache import BoundedCache
from faltung.core.dtypes import parse_dtype
from faltung.core.tensor import TensorDesc
from faltung.torch import internals

V = TypeVar("V")

# Reading this much of each tensor costs a fraction of a microsecond, and finds writes that leave its version alone.
_SAMPLE_BYTES = 512


class _Entry(NamedTuple):
    value: Any
    windows: Sequence[Any]
    state: Any
    storages: Sequence[weakref.ref[Any]]


class Snapshots(Generic[V]):
    """An entry goes when any of its tensors' memory does."""

    def __init__(self, capacity: int) -> None:
        self._entries: BoundedCache[Hashable, _Entry] = BoundedCache(capacity)

    def get(self, tensors: Sequence[Tensor], form: Hashable, make: Callable[[], V]) -> V | None:
        """`form` tells apart their shapes, strides and types. None says that a write to one could go unseen."""
        key = (form, *map(Tensor.data_ptr, tensors))
        entry = self._entries.get(key)
        if entry and (entry.value is None or entry.state == _state(tensors, entry.windows)):
            return entry.value
        self._entries.forget(key)
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if snapshots := owner():
                snapshots._entries.forget(key)

        windows = [_memory(tensor, _leading_bytes(tensor)) for tensor in tensors if tensor.is_cpu]
        state = None if any(map(Tensor.is_inference, tensors)) else _state(tensors, windows)
        storages = [weakref.ref(tensor.untyped_storage(), forget) for tensor in tensors]
        return self._entries.remember(key, _Entry(state and make(), windows, state, storages)).value

    def clear(self) -> None:
        self._entries.clear()


def _state(tensors: Sequence[Tensor], windows: Sequence[Any]) -> tuple[list[int], bytes] | None:
    versions = internals.versions(tensors)
    return None if versions is None else (versions, b"".join(windows))


def _memory(tensor: Tensor, size: int) -> Any:
    return (ctypes.c_char * size).from_address(tensor.data_ptr())


def _leading_bytes(tensor: Tensor) -> int:
    """The length of a sample from the first element on: elements that follow each other in memory, and no gap."""
    run = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        run *= size if stride == run else min(size, 1)
    return min(run * tensor.element_size(), _SAMPLE_BYTES)


def borrowed(tensor: Tensor) -> np.ndarray:
    """Its memory as an array that does not own it, for a value that `Snapshots` keeps."""
    shape, strides, dtype = operand = TensorDesc(
        tuple(tensor.shape), tensor.stride(), parse_dtype(tensor.dtype, "weight")
    )
    return np.ndarray(shape, dtype, _memory(tensor, operand.byte_span[1]), 0, [n * dtype.itemsize for n in strides])


def count_writes(model: nn.Module) -> None:
    """Give a version to each of its tensors that was made under inference mode, and so has none."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, nn.Parameter) and tensor.is_inference() and tensor.layout is torch.strided:
            # PyTorch refuses a tensor that is referred to weakly. Such a one is then never frozen.
            with torch.inference_mode(False), torch.no_grad(), suppress(RuntimeError):
                twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                twin.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
                twin = nn.Parameter(twin, tensor.requires_grad) if type(tensor) is nn.Parameter else twin
                vars(twin).update(vars(tensor))
                torch.utils.swap_tensors(tensor, twin)  # type: ignore[no-untyped-call]
