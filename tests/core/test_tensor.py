import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from faltung.core.dtypes import FLOAT32
from faltung.core.tensor import TensorDesc

AXES = st.lists(st.tuples(st.integers(1, 4), st.integers(-12, 12)), min_size=1, max_size=4)


@settings(max_examples=300)
@given(AXES)
def test_span_and_overlap_cover_every_element(axes):
    operand = TensorDesc(*zip(*axes, strict=True), FLOAT32)
    offsets = [4 * np.dot(index, operand.strides) for index in np.ndindex(operand.shape)]
    assert operand.byte_span == (min(offsets), max(offsets) + 4)
    assert operand.may_overlap_itself or len(set(offsets)) == len(offsets)


def test_dense_arrays_in_any_order_do_not_overlap_themselves():
    assert not any(TensorDesc.dense((2, 1, 3), FLOAT32, order).may_overlap_itself for order in ([0, 1, 2], [2, 0, 1]))
