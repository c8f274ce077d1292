"""The cache of plans, for single operations and whole networks alike."""

import bisect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from faltung.core.cache import BoundedCache
from faltung.core.symbolic import ShapeEnv

# The Python objects of a call and of its key.
_CALL_BYTES = 3 << 10
# A call is made again in microseconds, so calls get only this part of the room, and never push a plan out.
_SHARE_OF_CALLS = 4
MOST_PLANS_OF_A_KIND = 64


class _Sized(Protocol):
    @property
    def bytes(self) -> int: ...


C = TypeVar("C", bound=_Sized, covariant=True)
CallT = TypeVar("CallT", bound=_Sized)


class GuardedPlan(Protocol[C]):
    """A plan that was made on symbolic sizes, and serves all sizes that pass its guards."""

    @property
    def bytes(self) -> int: ...

    def sized(self, values: Sequence[int]) -> C | None:
        """The call for these values of its symbolic sizes, or None if they fail a guard."""


class PlanCache(BoundedCache[Hashable, Any], Generic[CallT]):
    """Holds calls that are ready for just their arguments, and the guarded plans that they come from.

    A call's `key` tells all about its arguments but their data. Its `kind` is that without the `values`, which are the
    sizes and strides that a plan may leave symbolic. `get(key)` finds a call that has been made before.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity // _SHARE_OF_CALLS)
        self.plans: BoundedCache[Hashable, list[GuardedPlan[CallT]]] = BoundedCache(capacity - self.capacity)
        """The plans of each kind, the latest to be sized first."""
        self._owners: dict[Hashable, GuardedPlan[CallT]] = {}

    def resized(
        self, key: Hashable, kind: Hashable, values: Sequence[int], loaded: Sequence[GuardedPlan[CallT]] = ()
    ) -> CallT | None:
        """Size a known or a newly `loaded` plan for a new call, in microseconds. None if none serves the values."""
        if loaded:
            self._keep(kind, loaded)
        for plan in loaded or self.plans.get(kind, ()):
            if call := self._sized(key, kind, values, plan):
                return call
        return None

    def planned(
        self,
        key: Hashable,
        kind: Hashable,
        values: Sequence[int],
        make: Callable[[ShapeEnv | None], GuardedPlan[CallT]],
    ) -> CallT:
        """Make a plan for a new call. Without a shape environment, `make` plans for the call's very sizes."""
        if call := self._sized(key, kind, values, make(ShapeEnv(values))):
            return call
        # No guarded plan serves sizes whose arithmetic outgrows 64 bits.
        return self.fixed(key, make(None))

    def fixed(self, key: Hashable | None, plan: GuardedPlan[CallT]) -> CallT:
        """The one call of a plan without symbolic sizes. It is kept if there is a `key`."""
        call = plan.sized(()) if key is None else self._sized(key, key, (), plan)
        assert call
        return call

    def forget(self, key: Hashable) -> None:
        super().forget(key)
        self._owners.pop(key, None)

    def clear(self) -> None:
        super().clear()
        self.plans.clear()
        self._owners.clear()

    def _sized(self, key: Hashable, kind: Hashable, values: Sequence[int], plan: GuardedPlan[CallT]) -> CallT | None:
        if (call := plan.sized(values)) is None:
            return None
        self._keep(kind, [plan])
        self.remember(key, call, call.bytes + _CALL_BYTES)
        self._owners[key] = plan
        return call

    def _keep(self, kind: Hashable, first: Sequence[GuardedPlan[CallT]]) -> None:
        """Put plans first among those of their kind. Those that no longer fit go, and their calls with them."""
        others = self.plans.get(kind, [])
        plans = [*first, *(other for other in others if other not in first)]
        totals = list(itertools.accumulate(plan.bytes for plan in plans[:MOST_PLANS_OF_A_KIND]))
        count = max(bisect.bisect_right(totals, self.plans.capacity), 1)
        kinds = len(self.plans) + (not others)
        self.plans.remember(kind, plans[:count], totals[count - 1])
        if count < len(plans) or len(self.plans) < kinds:
            kept = {id(plan) for each in list(self.plans.values()) for plan in each}
            for key in [key for key, plan in self._owners.copy().items() if id(plan) not in kept]:
                self.forget(key)
