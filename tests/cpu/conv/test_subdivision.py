"""Tasks that a large team divides into parts give the bits of whole ones."""

import random

import numpy as np
import pytest

import faltung
from faltung.cpu.runtime import builder
from faltung.ops import calls
from support.generator import random_case


@pytest.fixture
def divided(monkeypatch):
    """Every stage is worth all threads. The list gets the most parts of each one's tasks."""
    parts = []

    def slots(stage):
        parts.append(stage.parts)
        return stage.tasks * stage.parts

    calls.forget()
    monkeypatch.setattr(builder, "_worthwhile_slots", slots)
    yield parts
    calls.forget()


def bits(call):
    results = set()
    for threads in (1, 5, 24):
        faltung.set_num_threads(threads)
        results.add(call().tobytes())
    return results


@pytest.mark.parametrize(
    ("algorithm", "groups", "data"),
    [("direct", 1, "random"), ("depthwise", 16, "random"), ("winograd", 1, "spiky"), ("winograd", 1, "partly whole")],
)
def test_parts_give_the_bits_of_whole_tasks(algorithm, groups, data, divided):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 27, 21, 16), "f4"), rng.standard_normal((16, 16 // groups, 3, 3), "f4")
    if data == "spiky":
        x[0, 3, 4, 0], x[0, 17, 9, 1], x[0, 20:25] = 1e20, np.nan, 0
    if data == "partly whole":
        x[0, :18], weight = np.rint(9 * x[0, :18]), np.rint(9 * weight)
    assert len(bits(lambda: faltung.conv(x, weight, padding=1, groups=groups, layout="NHWC", algorithm=algorithm))) == 1
    assert divided[-1] > 1


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["direct", "im2col", "depthwise", "winograd", "col2im"])
def test_parts_of_random_layers_give_the_bits_of_whole_tasks(algorithm, divided):
    source, found = random.Random(algorithm), 0
    while found < 12:
        case = random_case(source, "large")
        divided.clear()
        if "grad_weight" not in case.function and case.check(algorithm, may_decline=True) and divided:
            found += 1
            assert len(bits(lambda case=case: case.run(algorithm))) == 1, case
