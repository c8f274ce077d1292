"""A pytest plug-in that hands every call to the CUDA back end, so that any numeric test becomes a test of it.

The kernels run in Triton's interpreter, on the host arrays themselves, with their strides, gaps and alignment.
"""

import ctypes
import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from faltung.core import arrays
from faltung.ops import calls

# Triton decides between compiling and interpreting when it is imported.
importlib.import_module("interpreter").install()
cuda = importlib.import_module("faltung.cuda")


def _as_pointer(array):
    """A tensor that begins at an ndarray's element zero. A scalar stays on the host, as it does beside a GPU."""
    if not (isinstance(array, np.ndarray) and array.ndim):
        return array
    operand = arrays.describe(array, "array")
    (first, last), dtype = operand.byte_span, getattr(torch, operand.dtype.name)
    if first == last:
        return torch.empty(16, dtype=dtype)
    memory = (ctypes.c_char * (last - first)).from_address(arrays.address(array) + first)
    return torch.frombuffer(memory, dtype=torch.uint8)[-first:].view(dtype)


class RelayedPlan:
    def __init__(self, plan):
        self.plan = plan
        self.workspace_bytes, self.bytes, self.facts = plan.workspace_bytes, plan.bytes, plan.facts

    def sized(self, values):
        return self

    def run(self, given, packed):
        self.plan.run(list(map(_as_pointer, given)), packed)


def _plan(*arguments):
    plan, explanation = cuda.plan(*arguments)
    return RelayedPlan(plan), explanation


_backend = SimpleNamespace(**vars(cuda) | {"plan": _plan})
calls.backend_for = lambda device: _backend


@pytest.fixture
def replanned():
    """For a test that changes how plans are made: it sees no earlier plan, and leaves none."""
    calls.forget()
    yield
    calls.forget()
