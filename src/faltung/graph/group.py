"""The networks that make up one model."""

from collections.abc import Callable, Sequence
from typing import Any

from faltung.core.model_cache import ModelFolder
from faltung.core.plan_cache import PlanCache
from faltung.core.precision import Numerics
from faltung.graph.network import PLAN_BYTES, Declared, Network
from faltung.graph.plan import SizedPlan
from faltung.graph.serialize import PlanStore


class NetworkGroup:
    """Makes networks whose plans share one bound on memory, and that are saved in `folder` if there is one."""

    def __init__(self, numerics: Numerics, folder: ModelFolder | None) -> None:
        self.numerics, self._folder = numerics, folder
        self._plans = PlanCache[SizedPlan](PLAN_BYTES)
        self.networks: list[Network] = []

    def variant(self) -> "NetworkGroup":
        """Return an empty group under the same bound, whose plans are not saved."""
        other = NetworkGroup(self.numerics, None)
        other._plans = self._plans
        return other

    def add(self, name: str, build: Callable[..., Sequence[Any]], declared: Sequence[Declared]) -> Network:
        """Return a new network. `name` must tell what it computes from all else in the folder."""
        store = PlanStore(self._folder, name) if self._folder else None
        network = Network(build, declared, self.numerics.algorithm, store=store, plans=self._plans)
        self.networks.append(network)
        return network
