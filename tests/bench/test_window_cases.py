from dataclasses import replace

import pytest

from faltung.bench.case import Settings
from faltung.bench.race import race
from faltung.bench.window_cases import CASES, StreamCase


def small(case):
    if isinstance(case, StreamCase):
        return replace(case, layer=replace(case.layer, input=(1, 4, 1000), out_channels=4))
    size = min(case.windows.input[2], 8)
    return replace(case, windows=replace(case.windows, input=(2, 8, size, size)))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_contender_computes_the_definition(case, channels_last):
    outcome = race(small(case), Settings(channels_last=channels_last, peers=("torch",)), rounds=0, slot=0)
    assert not outcome.failures
    assert set(outcome.errors) == ({"faltung"} if case.family == "stream" else {"faltung", "torch"})
