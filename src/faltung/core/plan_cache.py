"""The cache of plans, for single operations and whole networks alike."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from faltung.core.cache import BoundedCache
from faltung.core.symbolic import ShapeEnv

# The Python objects of a call and of its key.
_CALL_BYTES = 3 << 10
# A call is made again in microseconds, so it counts as larger than it is, and leaves the room to plans.
_CALL_WEIGHT = 8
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

    def resized(self, key: Hashable, kind: Hashable, values: Sequence[int]) -> CallT | None:
        """Size a known plan for a new call, in microseconds. None if no plan of that kind serves the values."""
        for plan in self.get(kind, ()):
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

    def add(self, kind: Hashable, plans: Sequence[GuardedPlan[CallT]]) -> None:
        """Put plans first among those of their kind."""
        plans = [*plans, *(other for other in self.get(kind, ()) if other not in plans)][:MOST_PLANS_OF_A_KIND]
        self.remember(kind, plans, sum([each.bytes for each in plans]))

    def fixed(self, key: Hashable | None, plan: GuardedPlan[CallT]) -> CallT:
        """The one call of a plan without symbolic sizes. It is kept if there is a `key`."""
        call = plan.sized(())
        assert call
        return call if key is None else self.remember(key, call, plan.bytes + _CALL_BYTES)

    def _sized(self, key: Hashable, kind: Hashable, values: Sequence[int], plan: GuardedPlan[CallT]) -> CallT | None:
        if (call := plan.sized(values)) is None:
            return None
        # A plan is as new as its newest call, so that no call holds on to a plan that the cache has stopped counting.
        self.add(kind, [plan])
        self.remember(key, call, _CALL_WEIGHT * call.bytes + _CALL_BYTES)
        return call
