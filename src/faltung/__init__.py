"""A fast convolution engine for NumPy, PyTorch and CuPy arrays."""

from typing import TYPE_CHECKING

from faltung.core.errors import DTypeError, FaltungError, OutOfRangeError, ShapeError, UnsupportedError
from faltung.core.lazy import lazy_names
from faltung.core.settings import get_num_threads, set_num_threads
from faltung.ops import migrations  # noqa: F401 (older pickles name modules that it stands in for)

if TYPE_CHECKING:
    from faltung import ndimage, signal
    from faltung.core.algorithm import Explanation
    from faltung.ops.conv import (
        conv,
        conv_grad_input,
        conv_grad_weight,
        conv_transpose,
        conv_transpose_grad_input,
        conv_transpose_grad_weight,
    )
    from faltung.ops.introspection import algorithms, cache_info, explain, release_workspace
    from faltung.ops.layers import Conv, ConvTranspose
    from faltung.ops.quantized import QuantizedConv, conv_quantized
    from faltung.ops.stored import unpickle
    from faltung.ops.streaming import Stream
    from faltung.ops.windows import (
        adaptive_avg_pool,
        adaptive_avg_pool_grad,
        adaptive_max_pool,
        adaptive_max_pool_grad,
        avg_pool,
        avg_pool_grad,
        col2im,
        im2col,
        max_pool,
        max_pool_grad,
        upsample_linear,
        upsample_linear_grad,
        upsample_nearest,
        upsample_nearest_grad,
    )
    from faltung.patching import patch, unpatch

__version__ = "0.2.0"

__all__ = [
    "Conv",
    "ConvTranspose",
    "DTypeError",
    "Explanation",
    "FaltungError",
    "OutOfRangeError",
    "QuantizedConv",
    "ShapeError",
    "Stream",
    "UnsupportedError",
    "adaptive_avg_pool",
    "adaptive_avg_pool_grad",
    "adaptive_max_pool",
    "adaptive_max_pool_grad",
    "algorithms",
    "avg_pool",
    "avg_pool_grad",
    "cache_info",
    "col2im",
    "conv",
    "conv_grad_input",
    "conv_grad_weight",
    "conv_quantized",
    "conv_transpose",
    "conv_transpose_grad_input",
    "conv_transpose_grad_weight",
    "explain",
    "get_num_threads",
    "im2col",
    "max_pool",
    "max_pool_grad",
    "ndimage",
    "patch",
    "release_workspace",
    "set_num_threads",
    "signal",
    "unpatch",
    "unpickle",
    "upsample_linear",
    "upsample_linear_grad",
    "upsample_nearest",
    "upsample_nearest_grad",
]

# A process that only serves an ONNX model needs none of these.
_OPERATIONS = ("conv", "introspection", "layers", "quantized", "stored", "streaming", "windows")
__getattr__ = lazy_names(
    __name__, "core.algorithm", *(f"ops.{name}" for name in _OPERATIONS), "patching", "ndimage", "signal"
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
