"""ONNX's own cases for its operators, and random networks against ONNX Runtime."""

import copy
import importlib
import pkgutil
import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as onnx_cases
from onnx.backend.test.runner import Runner

import faltung
from faltung.onnx.operators import CONVERTERS
from support.onnx_models import RandomGraph, by_reference, by_runtime, check, session_of
from support.onnx_nodes import check_node

QUICK = ("conv", "clip", "flatten", "slice", "softmax", "shape")
MODULES = [
    pytest.param(module.name, marks=() if module.name in QUICK else pytest.mark.slow)
    for module in pkgutil.iter_modules(onnx_cases.__path__)
    if not module.ispkg
]
# What the graph leaves to ONNX Runtime among the float32 cases of its own operators.
LEFT = re.compile(
    "cubic|antialias|tf_crop|half_pixel_symmetric|not_larger|not_smaller|training|with_argmax|dropout.*mask"
    "|qk_matmul|gqa_rank4_mask|float4|peepholes|range_float|FLOAT[468]|INT[24]|STRING|e[45]m|int[24]|blocked|int16|scatter.*mean"
)
# ONNX Runtime gives other results than these expect, and so do we.
DISPUTED = re.compile(
    "averagepool.*(last_window_starts_on_pad|dilations_same|large_count_include_pad_is_1_ceil)|pad_axes"
)


@cache
def cases_in(module):
    """Importing a module of cases makes them."""
    made = onnx_cases._NodeTestCases
    start = len(made)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{onnx_cases.__name__}.{module}")
    return made[start:]


def plain(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def prepared(case, weights):
    """With `weights`, every input but the first is an initializer."""
    model, ((inputs, outputs),) = onnx.ModelProto(), case.data_sets
    model.CopyFrom(case.model)
    feed = {each.name: plain(value) for each, value in zip(model.graph.input, inputs, strict=True)}
    for each in list(model.graph.input)[1:] if weights else ():
        if each.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(feed.pop(each.name)), each.name))
            model.graph.input.remove(each)
    model.ir_version = max(model.ir_version, 4)
    feed = {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in feed.items()}
    return model, feed, list(map(plain, outputs))


def fault_of(run, case, expected):
    try:
        Runner.assert_similar_outputs(expected, run(), case.rtol, max(case.atol, 1e-5))
    except Exception as error:
        return error
    return None


def in_float64(model, feed):
    """Evaluate a model of float16 with float64 for all its floats."""

    def widened(array):
        return array.astype(np.float64) if array.dtype.kind == "f" else array

    model, narrow = copy.deepcopy(model), (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
    attributes = [each for node in model.graph.node for each in node.attribute]
    for tensor in (*model.graph.initializer, *(each.t for each in attributes if each.HasField("t"))):
        tensor.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name))
    for each in attributes:
        if each.name == "to" and each.i in narrow:
            each.i = onnx.TensorProto.DOUBLE
    return by_reference(model, {name: widened(value) for name, value in feed.items()})


def assert_no_further(results, expected, exact):
    for ours, theirs, truth in zip(results, expected, exact, strict=True):
        assert (ours.dtype, ours.shape, truth.dtype) == (theirs.dtype, theirs.shape, np.float64)
        assert np.abs(ours - truth).max() <= np.abs(theirs - truth).max()


def assert_as_in_onnx_runtime(run, case, model, feed):
    try:
        theirs = by_runtime(model, feed)
    except Exception as refusal:
        with pytest.raises(type(refusal)):
            run()
    else:
        assert fault_of(run, case, theirs) is None, case.name


@pytest.mark.parametrize("weights", [False, True], ids=["inputs", "initializers"])
@pytest.mark.parametrize("module", MODULES)
def test_a_case_passes_unless_it_fails_in_onnx_runtime_too(module, weights):
    for case in cases_in(module):
        if module in QUICK and "expanded" in case.name:
            continue
        check_case(case, weights)


def check_case(case, weights):
    model, feed, expected = prepared(case, weights)
    delegated = []

    def run():
        session = session_of(model)
        try:
            return session.run(None, feed)
        finally:
            delegated.extend(session.report().delegated)

    fault = fault_of(run, case, expected)
    is_half = getattr(expected[0], "dtype", None) == np.float16 and "expanded" in case.name
    if DISPUTED.search(case.name):
        assert_as_in_onnx_runtime(run, case, model, feed)
    elif is_half and isinstance(fault, AssertionError):
        # The expected results round to float16 after every node, and a graph only at casts and outputs.
        assert_no_further(run(), expected, in_float64(model, feed))
    elif fault and "bernoulli" not in case.name:
        theirs = fault_of(lambda: by_runtime(model, feed), case, expected)
        assert theirs, f"{case.name}: {fault}"
        # ONNX's comparison itself raises on a few results, whoever has computed them.
        assert isinstance(fault, (faltung.FaltungError, AssertionError)) or repr(fault) == repr(theirs), case.name
    (first, *others), floats = model.graph.node, getattr(expected[0], "dtype", None) == np.float32
    if weights and not others and first.op_type in CONVERTERS and not LEFT.search(case.name):
        assert not (floats and expected[0].size and (delegated or (fault and not DISPUTED.search(case.name)))), (
            case.name
        )


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 120))])
def test_a_random_network_gives_onnx_runtimes_result_at_each_size(seed):
    network = RandomGraph(seed)
    session = check(network.model, network.feed(), network.feed(), oracle=by_runtime, delegated=None, tolerance=1e-4)
    assert set(session.report().delegated) <= {"Asinh"}


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(50, 3000, 50))])
def test_random_nodes_give_onnx_runtimes_results(first):
    assert sum(map(check_node, range(first, first + 50))) > 25
