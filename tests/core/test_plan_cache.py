from typing import NamedTuple

from faltung.core.plan_cache import PlanCache

KIB = 1 << 10


class FakePlan(NamedTuple):
    """It serves the sizes in a range, and is its own call."""

    serves: range
    bytes: int

    def sized(self, values):
        return FakePlan(self.serves, KIB) if values[0] in self.serves else None


def call(cache, kind, size, plan=None):
    key = kind, size
    return cache.resized(key, kind, [size]) or (plan and cache.planned(key, kind, [size], lambda shape_env: plan))


def test_no_number_of_calls_pushes_a_plan_out():
    cache = PlanCache(400 * KIB)
    call(cache, "rare", 2, FakePlan(range(9), 100 * KIB))
    for size in range(1000):
        call(cache, "usual", size, FakePlan(range(1000), 100 * KIB))
    assert call(cache, "rare", 3) and cache.size + cache.plans.size <= 400 * KIB


def test_plans_of_one_kind_keep_to_the_bound_and_take_their_calls_with_them():
    cache = PlanCache(400 * KIB)
    for size in range(10):
        call(cache, "kind", size, FakePlan(range(size, size + 1), 100 * KIB))
    assert cache.plans.size == 300 * KIB and list(cache) == [("kind", size) for size in (7, 8, 9)]
