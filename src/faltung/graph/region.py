"""A part of a model that runs as one network, with a fallback for the sizes at which the graph cannot take it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from faltung.core.arrays import ArrayLike
from faltung.core.cache import BoundedCache
from faltung.core.errors import FaltungError
from faltung.graph.network import BY_VALUE, Network

Fallback = TypeVar("Fallback")
_REMEMBERED_REFUSALS = 64


class GraphRegion(Generic[Fallback]):
    """When describing or planning raises an error, `fall_back(error)` returns what runs instead, or raises.

    A refusal is remembered for its sizes, so that no later call plans again only to fail.
    """

    def __init__(self, network: Network, fall_back: Callable[[FaltungError], Fallback]) -> None:
        self.network, self._fall_back = network, fall_back
        self._refusals: BoundedCache[Hashable, Fallback] = BoundedCache(_REMEMBERED_REFUSALS)

    def run(self, arrays: Sequence[ArrayLike]) -> list[ArrayLike] | Fallback:
        """Return the results, or else the fallback, for the caller to run."""
        if self._refusals and (fallback := self._refusals.get(self._sizes(arrays))) is not None:
            return fallback
        try:
            sized, usable = self.network.prepare(arrays)
        except FaltungError as error:
            return self._refusals.remember(self._sizes(arrays), self._fall_back(error))
        return sized(usable, self.network.packed, self.network.recyclers)

    def _sizes(self, arrays: Sequence[ArrayLike]) -> Hashable:
        pairs = zip(arrays, self.network.declared, strict=True)
        return tuple(
            (a.shape, *a.ravel().tolist()) if declared is BY_VALUE else tuple(a.shape) for a, declared in pairs
        )
