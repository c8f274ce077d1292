"""The rules of the convolution interface, one by one."""

import numpy as np
import pytest
import torch

import faltung
from faltung import conv, conv_transpose
from faltung.core.dtypes import BFLOAT16
from support import definition
from support.accuracy import assert_close
from support.cases import FUNCTIONS, Case

RAMP = np.array([[1.0, 2, 3, 4, 5]])
DIGITS = np.array([[[100.0, 10, 1]]])


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


X, W = normal(2, 4, 9, 11), normal(4, 4, 3, 3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [123, 234, 345]),
        ({"padding": "valid", "stride": 2}, [123, 345]),
        ({"padding": "full"}, [1, 12, 123, 234, 345, 450, 500]),
        ({"padding": "causal"}, [1, 12, 123, 234, 345]),
        ({"padding": "causal", "dilation": 2}, [1, 2, 13, 24, 135]),
        ({"padding": "same", "stride": 2}, [12, 234, 450]),
        ({"padding": "same", "stride": 3}, [123, 450]),
        ({"padding": "same_lower", "stride": 3}, [12, 345]),
        ({"padding": "same", "stride": 5}, [123]),
        ({"padding": [(0, 1)]}, [123, 234, 345, 450]),
        ({"padding": ["causal"], "stride": 4}, [1, 345]),
        ({"padding": 2, "stride": 3, "padding_mode": "reflect"}, [321, 234, 543]),
        ({"padding": 2, "stride": 3, "padding_mode": "symmetric"}, [211, 234, 554]),
        ({"padding": 2, "stride": 3, "padding_mode": "replicate"}, [111, 234, 555]),
        ({"padding": 2, "stride": 3, "padding_mode": "circular"}, [451, 234, 512]),
        ({"padding": [(7, 0)], "stride": 5, "padding_mode": "symmetric"}, [455, 211]),
    ],
    ids=str,
)
def test_each_digit_shows_which_sample_a_tap_met(options, expected):
    assert conv(RAMP, DIGITS, **options).tolist() == [expected]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stride": 2}, [100, 10, 201, 20, 2]),
        ({"stride": 2, "padding": 1, "output_padding": 1}, [10, 201, 20, 2]),
        ({"stride": 2, "output_padding": 1}, [100, 10, 201, 20, 2, 0]),
        ({"stride": 2, "padding": [(2, 1)]}, [201, 20]),
        ({"stride": 2, "padding": "same"}, [100, 10, 201, 20]),
        ({"stride": 2, "padding": "same_lower"}, [10, 201, 20, 2]),
        ({"padding": "causal"}, [100, 210]),
        ({"stride": 4, "padding": "same_lower"}, [100, 10, 1, 0, 200, 20, 2, 0]),
        ({"dilation": 2, "output_padding": 1}, [100, 200, 10, 20, 1, 2, 0]),
    ],
    ids=str,
)
def test_transposed_padding_crops_and_outputs_without_a_term_hold_the_bias(options, expected):
    assert (conv_transpose(RAMP[:, :2], DIGITS, 0.5, **options) - 0.5).tolist() == [expected]


@pytest.mark.parametrize("stride", [[2, 2], (2, 2), np.int64(2), np.array([2, 2]), np.array(2), (np.int8(2), 2)])
def test_lists_tuples_and_numpy_integers_are_alike(stride):
    np.testing.assert_array_equal(conv(X, W, stride=stride, padding=stride), conv(X, W, stride=2, padding=2))


def test_each_axis_has_its_own_kind_of_padding():
    assert_close(conv(X, W, padding=["causal", (0, 3)]), definition.conv(X, W, padding=[(2, 0), (0, 3)]))


def test_changing_an_options_list_between_calls_is_seen():
    stride = [1, 1]
    conv(X, W, stride=stride)
    stride[0] = 2
    assert conv(X, W, stride=stride).shape == (2, 4, 4, 9)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("layout", "weight_layout"), [("NHWC", "HWIO"), ("HWC", "OWHI"), ("CHW", None)])
def test_layouts_apply_to_every_array_shape_and_result(function, layout, weight_layout):
    options = {"stride": (2, 1), "padding": (0, 1), "groups": 2}
    case = Case(function, (1, 4, 7, 6), (4, 2, 3, 2), options, layout=layout, weight_layout=weight_layout)
    case.check("generic")


def test_per_axis_options_follow_the_order_of_the_layout():
    result = conv(X.swapaxes(2, 3), W, stride=(1, 2), layout="NCWH", weight_layout="OIHW")
    assert_close(result.swapaxes(2, 3), definition.conv(X, W, stride=(2, 1)))


class TestMemory:
    def test_a_new_result_is_contiguous_unless_x_is_channels_last(self):
        for x in (X, X[..., ::-1], X.swapaxes(2, 3), np.asfortranarray(X), np.broadcast_to(X[:, :1], X.shape)):
            assert conv(x, channels_last(W)).flags.c_contiguous
        assert conv(np.moveaxis(X, 1, -1).copy(), W, layout="NHWC").flags.c_contiguous
        assert conv(channels_last(X[:, :1]), W[:, :1]).flags.c_contiguous

    def test_channels_last_carries_over(self):
        x = channels_last(X)
        for result in (conv(x, W), conv_transpose(x, W), faltung.conv_grad_input(x, W, X.shape, padding=1)):
            assert np.moveaxis(result, 1, -1).flags.c_contiguous

    def test_results_are_new_and_follow_operands_that_change_in_place(self):
        x, w = X.copy(), W.copy()
        first = conv(x, w)
        x *= 2
        w *= 2
        np.testing.assert_array_equal(conv(x, w), 4 * first)

    @pytest.mark.parametrize("shared", ["x", "weight", "bias", "reversed residual", "x and residual"])
    def test_out_may_overlap_any_operand(self, shared):
        out = X.copy()
        arrays = {"x": X, "weight": W, "bias": None, "residual": None} | {
            "x": {"x": out},
            "weight": {"weight": out.ravel()[: W.size].reshape(W.shape)},
            "bias": {"bias": out[0, :, 0, 0]},
            "reversed residual": {"residual": out[::-1]},
            "x and residual": {"x": out, "residual": out},
        }[shared]
        exact = definition.conv(**arrays, padding=1)
        assert conv(**arrays, padding=1, out=out) is out
        assert_close(out, exact)

    def test_foreign_byte_order_and_unaligned_elements(self):
        record = np.zeros(X.shape, [("flag", "u1"), ("value", "f4")])
        record["value"] = X
        shifted = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
        exact = definition.conv(X, W, padding=1)
        for x in (X.astype(">f4"), record["value"], shifted):
            for _ in range(2):
                assert_close(conv(x, W, padding=1), exact)
        for out in (np.zeros(X.shape, ">f4"), record["value"]):
            assert_close(conv(X, W, padding=1, out=out).astype(np.float32), exact)
        assert not record["flag"].any()


class TestArrays:
    def test_the_result_has_the_kind_of_x(self):
        x, w, exact = torch.from_numpy(X), torch.from_numpy(W), definition.conv(X, W)
        for first, second, kind in ((x, w, torch.Tensor), (x, W, torch.Tensor), (X, w, np.ndarray)):
            result = conv(first, second)
            assert type(result) is kind
            assert_close(np.asarray(result), exact)

    @pytest.mark.parametrize("device", [1, 3, 11], ids=["plain", "pinned by CUDA", "pinned by ROCm"])
    def test_a_dlpack_producer_of_host_memory_is_read(self, device):
        class Producer:
            __dlpack__ = X.__dlpack__

            def __dlpack_device__(self):
                return device, 0

        assert_close(conv(Producer(), W), definition.conv(X, W))

    def test_integers_that_the_producers_library_would_wrap_are_refused(self):
        class Producer:
            """As JAX without 64-bit types."""

            samples = np.array([[2**30, 1]], np.int32)
            __dlpack__, __dlpack_device__ = samples.__dlpack__, samples.__dlpack_device__

            def __array_namespace__(self):
                return self

            def from_dlpack(self, result):
                return result.astype(np.int32)

        assert conv(Producer(), [[[1, 1]]]).tolist() == [[2**30 + 1]]
        with pytest.raises(faltung.DTypeError, match="would wrap to int32"):
            conv(Producer(), [[[4, 1]]])

    def test_options_given_as_tensors_are_read_in_every_call(self):
        stride = torch.tensor(1)
        assert conv(RAMP, DIGITS, stride=stride).tolist() == [[123, 234, 345]]
        stride += 1
        assert conv(RAMP, DIGITS, stride=stride).tolist() == [[123, 345]]
        assert conv(RAMP, DIGITS, stride=stride[None]).tolist() == [[123, 345]]

    def test_a_negative_bit_view_is_resolved(self):
        negated = torch.complex(torch.zeros(X.shape), torch.from_numpy(X)).conj().imag
        conv(torch.view_as_real(torch.zeros(X.shape, dtype=torch.complex64))[..., 1], W)
        assert negated.is_neg()
        assert_close(conv(negated, W).numpy(), definition.conv(-X, W))

    def test_a_tensor_out_has_its_version_bumped(self):
        out = torch.empty(X.shape)
        version = out._version
        assert conv(torch.from_numpy(X), W, padding=1, out=out) is out
        assert out._version > version


class TestTypes:
    @pytest.mark.parametrize(
        ("first", "second", "result"),
        [
            ("uint8", "float32", "float32"),
            ("uint8", "int8", "int16"),
            ("uint32", "int32", "int64"),
            ("int32", "float32", "float64"),
            ("int8", "float16", "float16"),
            ("float16", BFLOAT16, "float32"),
            (BFLOAT16, "uint8", BFLOAT16),
            ("bool", "float32", "float32"),
        ],
    )
    def test_the_result_has_the_promoted_type(self, first, second, result):
        y = conv(np.ones((1, 3), first), np.ones((1, 1, 2), second))
        assert y.dtype == result
        assert y.tolist() == [[2, 2]]

    def test_bias_and_residual_never_widen_the_result(self):
        bias, residual = normal(4, dtype=float), normal(*X.shape, dtype=float)
        result = conv(X, W, bias, residual=residual, padding=1)
        assert result.dtype == np.float32
        assert_close(result, definition.conv(X, W, bias, residual=residual, padding=1))

    @pytest.mark.parametrize("dtype", [np.int32, "int32", np.dtype("i4"), torch.int32])
    def test_dtype_widens_integers(self, dtype):
        y = conv(np.full((1, 300), 255, np.uint8), np.full((1, 1, 300), -128, np.int8), dtype=dtype)
        assert (y.dtype, y.item()) == (np.int32, -255 * 128 * 300)

    @pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
    def test_integers_wrap(self, dtype):
        largest = np.iinfo(dtype).max
        assert conv(np.full((1, 3), largest, dtype), np.full((1, 1, 3), largest, dtype), 2).item() == 5

    def test_a_wider_dtype_widens_the_sums(self):
        assert conv(np.float32([[2**30, 1, -(2**30)]]), np.ones((1, 1, 3), np.float32), dtype=float).item() == 1


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_empty_batch_gives_an_empty_result_or_a_zero_weight_gradient(function):
    case = Case(function, (0, 4, 9), (4, 4, 3), out="contiguous")
    result = case.run()
    assert result.shape == getattr(case, case.roles[2])
    assert not result.any()


class TestExplain:
    def test_names_the_algorithm_and_why_each_other_one_lost(self):
        explanation = faltung.explain(X, W, padding=1)
        assert explanation.flops == 2 * 2 * 9 * 11 * W.size
        assert {explanation.algorithm, *explanation.declined} == set(faltung.algorithms())
        assert explanation.algorithm not in explanation.declined
        assert all(text in str(explanation) for text in (explanation.algorithm, *explanation.declined.values()))

    def test_is_what_the_call_does(self):
        forced = conv(X, W, algorithm=faltung.explain(X, W).algorithm)
        np.testing.assert_array_equal(conv(X, W), forced)

    def test_compiles_nothing(self):
        before = faltung.cache_info()
        faltung.explain(normal(1, 7, 500), normal(7, 5, 13), stride=11, transposed=True, activation="elu")
        assert faltung.cache_info() == before

    @pytest.mark.parametrize(("x", "w"), [((1, 128, 64, 64), (128, 128, 3, 3)), ((1, 1, 10**6), (1, 1, 4096))])
    def test_exact_never_picks_a_transform(self, x, w):
        layer = faltung.Conv(np.zeros(w, np.float32), algorithm="exact")
        assert layer.explain(np.zeros(x, np.float32)).algorithm not in ("winograd", "fft")
