"""The schedule of `direct` that multiplies no padding."""

import numpy as np
import pytest

from faltung.cpu.conv.tapwise import TapwiseSchedule
from faltung.cpu.jit import current_target
from faltung.graph import Network
from support import definition
from support.accuracy import assert_close
from support.cases import Case
from support.onnx_models import normal

CHANNELS = 2 * current_target().vector_bytes // 4
LAST = ("channels_last", "contiguous")


@pytest.fixture
def calls(prefer):
    return prefer(TapwiseSchedule)


def layer(function, sizes, taps, outputs=19, inputs=CHANNELS, groups=1, **options):
    fields = {name: options.pop(name) for name in list(options) if name in Case.__dataclass_fields__}
    channels = (outputs, inputs) if function == "conv_grad_input" else (inputs, outputs)
    w = channels if function == "conv_transpose" else channels[::-1]
    x = (2, groups * channels[0], *sizes)
    return Case(function, x, (groups * w[0], w[1], *taps), options | {"groups": groups}, **fields)


@pytest.mark.parametrize(
    ("case", "in_place"),
    [
        (layer("conv", (5, 4), (3, 3), padding=1, bias="vector", activation="relu"), False),
        (layer("conv", (5, 6), (3, 3), padding=1, views=LAST, residual="out", out="channels_last"), True),
        (layer("conv", (13, 9), (3, 3), padding=7, dilation=7, prepared=True), True),
        (layer("conv", (5, 6), (3, 2), padding=[(4, 3), (0, 2)], stride=2, groups=2, views=LAST), True),
        (layer("conv", (3, 2, 4), (3, 3, 3), padding=1, types=("float16", "float16")), False),
        (layer("conv", (9,), (5,), inputs=CHANNELS + 3, padding=4, data="holes"), False),
        (layer("conv_grad_input", (4, 5), (3, 3), padding=1, views=LAST), True),
        (layer("conv_transpose", (3, 2), (4, 3), stride=2, padding=1, bias="vector", views=LAST), True),
        (layer("conv_transpose", (3, 2), (5, 2), stride=3, output_padding=2, bias="vector"), False),
    ],
    ids=repr,
)
def test_taps_that_meet_padding_are_left_out_of_the_defining_sum(case, in_place, calls):
    case.check("direct")
    assert {schedule.reads_in_place for schedule in calls} == {in_place}


def test_one_plan_serves_images_on_which_other_taps_meet_padding(calls):
    w, options = normal(21, CHANNELS, 3, 3), {"padding": [(9, 9)] * 2, "dilation": 9}
    network = Network(lambda g, x: [g.conv(g.apply("relu", x), w, **options)], [(1, CHANNELS, None, None)], "direct")
    for sizes in (20, 21), (12, 27), (19, 13):
        x = normal(1, CHANNELS, *sizes)
        assert_close(network.run([x])[0], definition.conv(np.maximum(x, 0), w, **options))
    assert len(calls) == network.plans_made == 1
