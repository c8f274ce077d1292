"""The direct summations that the other tests trust, held to PyTorch; and the guards, shown to work."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from support import definition, oracle, processes
from support.accuracy import assert_close
from support.cases import FUNCTIONS
from support.generator import random_case
from support.guarded import Guarded


@pytest.mark.parametrize("function", FUNCTIONS)
def test_defining_sums_agree_with_pytorch(function):
    source = random.Random(function)
    cases = (replace(random_case(source, functions=[function]), types=("float64",) * 2, dtype=None) for _ in range(60))
    for case in filter(oracle.has, cases):
        np.testing.assert_allclose(case.sums(*case.values[:2], None, None), oracle.sums(case), 1e-9, 1e-9, err_msg=case)


@pytest.mark.parametrize("name", definition.ACTIVATIONS)
def test_activations_agree_with_pytorch(name):
    x = np.linspace(-9, 9, 1001)
    expected = getattr(torch.nn.functional, name)(torch.from_numpy(x))
    np.testing.assert_allclose(definition.activate(x, name), expected, 1e-12, 1e-14)


@pytest.mark.parametrize(("at_end", "offset"), [(True, 40), (False, -1)])
def test_reading_one_byte_outside_a_guarded_array_ends_the_process(at_end, offset):
    process = processes.start(f"""
        import ctypes, resource
        from support.guarded import guarded
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        array = guarded(np.ones(5), at_end={at_end})
        ctypes.string_at(array.ctypes.data + {offset}, 1)
    """)
    process.communicate(timeout=120)
    assert process.returncode < 0


def test_a_write_into_a_gap_is_noticed():
    guard = Guarded(np.ones(4), [2], writable=True)
    guard.assert_gaps_untouched()
    np.lib.stride_tricks.as_strided(guard.array, (2,), (8,))[1] = 0
    with pytest.raises(AssertionError):
        guard.assert_gaps_untouched()


@pytest.mark.parametrize("wrong", [0, np.nan])
def test_one_wrong_element_among_a_million_is_noticed(wrong):
    result = np.ones(2_000_000, np.float16)
    result[5] = wrong
    with pytest.raises(AssertionError, match="1 of"):
        assert_close(result, np.ones(2_000_000))
