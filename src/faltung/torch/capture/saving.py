"""Finding a region's plans in the cache of models, so that a later process neither plans nor packs weights."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from faltung.core import model_cache
from faltung.core.backend import graph_backend
from faltung.core.fingerprint import source_digest
from faltung.core.model_cache import ModelFolder
from faltung.graph.serialize import PlanStore
from faltung.torch.capture.trace import TracedCall, TraceVariable, map_leaves

# A region with less than this in weights is planned about as quickly as it is read.
_LEAST_BYTES = 1 << 16


@cache
def _library() -> bytes:
    return b"".join(map(source_digest, ("ops", "graph", "torch"))) + torch.__version__.encode()


def _spelled(leaf: Any) -> Any:
    """A variable as its number, its type and whether it has axes, which is all that a rule's choice depends on."""
    if type(leaf) is not TraceVariable:
        return leaf
    example = leaf.example
    return [leaf.index, (example.dtype, bool(example.shape)) if leaf.is_tensor else type(example)]


def _parts(calls: Sequence[TracedCall], constants: dict[int, Any], settings: Any) -> Iterator[Any]:
    yield _library()
    yield repr((graph_backend().plan_fingerprint(), map_leaves(_spelled, settings))).encode()
    for call in calls:
        function = call.name, type(call.function).__name__
        yield repr((function, map_leaves(_spelled, (call.args, call.kwargs, call.result)))).encode()
    for index, value in constants.items():
        if isinstance(value, np.ndarray):
            yield repr((index, value.shape, value.strides, value.dtype.name)).encode()
            yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        else:
            yield repr((index, value)).encode()


def plan_store(calls: Sequence[TracedCall], constants: dict[int, Any], settings: Any) -> PlanStore | None:
    """Where the plans of these calls on these constants are kept, if anywhere. They depend on `settings` too."""
    if not model_cache.limit_bytes() or sum(getattr(each, "nbytes", 0) for each in constants.values()) < _LEAST_BYTES:
        return None
    digest = hashlib.sha256()
    for part in _parts(calls, constants, settings):
        digest.update(part)
    return PlanStore(ModelFolder(digest.digest()), "region")
