"""A pytest plug-in that hands every call to the CUDA back end, so that any numeric test becomes a test of it.

Host arrays are relayed byte for byte, with their strides, gaps and alignment. With FALTUNG_TEST_DEVICE=cuda the
kernels run on the GPU, and otherwise in Triton's interpreter. With cpu:0, arrays are copied there and back
as for a GPU.
"""

import ctypes
import importlib
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from faltung.core import arrays
from faltung.ops import calls

DEVICE = os.environ.get("FALTUNG_TEST_DEVICE", "cpu")
_MARGIN = 256

# Triton decides between compiling and interpreting when it is imported.
if DEVICE != "cuda":
    importlib.import_module("interpreter").install()
cuda = importlib.import_module("faltung.cuda")


class Mirror:
    """The bytes that a host array spans, on the device. On a GPU they lie between guarded margins."""

    def __init__(self, array):
        operand = arrays.describe(array, "array")
        first, last = operand.byte_span
        dtype, start = getattr(torch, operand.dtype.name), arrays.address(array) + first
        if first == last:
            self.host = self.memory = torch.empty(16, dtype=torch.uint8, device=DEVICE)
        else:
            self.host = self.memory = torch.frombuffer(
                (ctypes.c_char * (last - first)).from_address(start), dtype=torch.uint8
            )
        self.margins = []
        if self.host.device.type != DEVICE:
            begin = _MARGIN + start % 16 // dtype.itemsize * dtype.itemsize
            whole = torch.full((begin + len(self.host) + _MARGIN,), 0xFF, dtype=torch.uint8, device=DEVICE)
            self.memory, self.margins = whole[begin:-_MARGIN].copy_(self.host), [whole[:begin], whole[-_MARGIN:]]
        self.tensor = self.memory[-first:].view(dtype)

    def fetch(self):
        assert all(bool((margin == 0xFF).all()) for margin in self.margins), "bytes beside a result were written"
        if self.memory is not self.host:
            self.host.copy_(self.memory)


def _needs_mirror(array):
    if isinstance(array, np.ndarray):
        return array.ndim > 0
    return array is not None and array.device.type != DEVICE


class RelayedPlan:
    def __init__(self, plan, results):
        self.plan, self.results = plan, results
        self.workspace_bytes, self.bytes, self.facts = plan.workspace_bytes, plan.bytes, plan.facts

    def sized(self, values):
        return self

    def run(self, given, packed):
        mirrors = {id(array): Mirror(array) for array in given if _needs_mirror(array)}
        self.plan.run([mirrors[id(array)].tensor if id(array) in mirrors else array for array in given], packed)
        for array in given[-self.results :]:
            if id(array) in mirrors:
                mirrors[id(array)].fetch()


def _plan(problem, algorithm, device, trace, facts):
    plan, explanation = cuda.plan(problem, algorithm, DEVICE, trace, facts)
    return RelayedPlan(plan, 2 if getattr(problem, "indices", None) else 1), explanation


_backend = SimpleNamespace(**vars(cuda) | {"plan": _plan})
calls.backend_for = lambda device: _backend


@pytest.fixture
def replanned():
    """For a test that changes how plans are made: it sees no earlier plan, and leaves none."""
    calls.forget()
    yield
    calls.forget()
