"""The weight gradient by direct summation: operands that are read in place or exchanged, and sums in parts."""

import numpy as np
import pytest

import faltung
from faltung.cpu.blocks import weight_gradient
from faltung.cpu.blocks.pack import Patch
from faltung.cpu.blocks.weight_gradient import WeightGradient
from faltung.cpu.conv.direct import Direct
from faltung.cpu.micro.gemm import Lanes
from support.accuracy import assert_close
from support.cases import Case

LAST = ("channels_last", "channels_last")


@pytest.mark.parametrize(
    ("x", "w", "options", "form", "packed"),
    [
        ((2, 7, 9, 11), (64, 7, 1, 1), {}, {}, (False, False)),
        ((2, 64, 9, 11), (7, 64, 1, 1), {}, {"exchanged": True}, (False, False)),
        ((2, 63, 9, 11), (7, 63, 1, 1), {}, {"exchanged": True}, (False, True)),
        ((2, 7, 9, 11), (64, 7, 3, 2), {"stride": 2}, {}, (False, False)),
        ((2, 7, 9, 11), (64, 7, 3, 2), {"padding": 1}, {}, (True, False)),
        ((2, 7, 9, 11), (63, 7, 3, 2), {}, {}, (False, True)),
        ((2, 32, 9, 11), (32, 1, 3, 2), {"groups": 32}, {"lanes": Lanes.BATCH}, (False, False)),
    ],
)
def test_operands_are_read_in_place_only_inside_their_arrays(x, w, options, form, packed, monkeypatch, new_choices):
    jobs, plan = [], WeightGradient._job
    monkeypatch.setattr(Direct, "weight_schedules", lambda _, c: [WeightGradient(c, **{"lanes": Lanes.COLUMNS} | form)])
    monkeypatch.setattr(WeightGradient, "_job", lambda *args: jobs.append(plan(*args)) or jobs[-1])
    for seed in range(4):
        Case("conv_grad_weight", x, w, options, views=LAST, seed=seed).check("direct")
    assert {(isinstance(job.x, Patch), isinstance(job.gradient, Patch)) for job in jobs} == {packed}


@pytest.mark.parametrize(("limit", "value", "channels"), [("_MAX_ADDITIONS", 1, 5), ("_ROUND_CYCLES", 20_000, 6)])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_long_sum_is_carried_from_task_to_task(limit, value, channels, dtype, monkeypatch):
    monkeypatch.setattr(weight_gradient, limit, value)
    x, gradient = (np.random.default_rng(n).integers(-3, 4, (1, channels, 700_000)).astype(dtype) for n in (0, 1))
    found = faltung.conv_grad_weight(gradient, x, (channels, channels, 1), algorithm="direct")
    assert_close(found, (gradient[0].astype(float) @ x[0].T)[..., None].astype(dtype))
