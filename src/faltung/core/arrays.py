"""The two kinds of array that back ends see, NumPy's and PyTorch's, and the way there from all others.

PyTorch is never imported for a caller who has not imported it, unless the data lies on a GPU.
"""

import ctypes
import importlib
import sys
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, Union

import numpy as np

from faltung.core.borrowing import borrow
from faltung.core.dtypes import BFLOAT16, DType, parse_dtype
from faltung.core.errors import DTypeError, ShapeError, UnsupportedError
from faltung.core.tensor import TensorDesc

if TYPE_CHECKING:
    import torch

ArrayLike: TypeAlias = Any
"""What a caller passes or gets back: an ndarray, a tensor, a DLPack producer, or whatever `numpy.asarray` takes."""
Adopted: TypeAlias = Union[np.ndarray, "torch.Tensor"]
"""An array as `adopt` returns it, which a back end can read where it lies."""

# The devices of DLPack that are the host's memory: plain, and pinned by CUDA or ROCm.
_DLPACK_HOST = (1, 3, 11)


def is_tensor(array: object) -> TypeGuard["torch.Tensor"]:
    # While another thread imports PyTorch, its module lacks the class.
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _address_reader() -> Callable[[np.ndarray], int]:
    """Return a quick way to an ndarray's address. `ctypes.data` costs 1.4 µs, but CPython has it after the header."""
    field_at, header = ctypes.c_size_t.from_address, object.__basicsize__
    probe = np.empty(1)
    if sys.implementation.name == "cpython" and field_at(id(probe) + header).value == probe.ctypes.data:
        return lambda array: field_at(id(array) + header).value
    return lambda array: int(array.ctypes.data)


numpy_address = _address_reader()


def address(array: Adopted) -> int:
    return numpy_address(array) if isinstance(array, np.ndarray) else array.data_ptr()


def device_of(array: Adopted) -> str:
    return "cpu" if isinstance(array, np.ndarray) else str(array.device)


def describe(array: Adopted, name: str) -> TensorDesc:
    dtype = parse_dtype(array.dtype, name)
    if isinstance(array, np.ndarray):
        return TensorDesc(array.shape, tuple(stride // dtype.itemsize for stride in array.strides), dtype)
    return TensorDesc(tuple(array.shape), array.stride(), dtype)


def signature(array: object) -> Hashable:
    """Return a cheap key of all that a plan depends on. Arrays that `adopt` changes or refuses match no adopted one."""
    if type(array) is np.ndarray:
        return array.shape, array.strides, array.dtype
    if array is None:
        return None
    if is_tensor(array) and array.layout is sys.modules["torch"].strided and not (array.is_nested or array.is_neg()):
        has_memory = array.data_ptr() not in (0, array.storage_offset() * array.element_size()) or not (
            array.numel() or array.is_meta
        )
        return has_memory and (array.shape, array.stride(), array.dtype, array.is_cpu or array.device)
    return False


def _has_plain_elements(array: np.ndarray) -> bool:
    return bool(array.dtype.isnative) and not any(stride % array.itemsize for stride in array.strides)


def _adopt_tensor(tensor: "torch.Tensor", name: str) -> "torch.Tensor":
    if tensor.is_nested or tensor.is_meta or tensor.layout is not sys.modules["torch"].strided:
        kind = "nested" if tensor.is_nested else "meta" if tensor.is_meta else str(tensor.layout)
        raise DTypeError(f"{name} is a {kind} tensor; pass a dense one that holds data")
    if tensor.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"{name} is on device {tensor.device}; move it to the CPU or to an NVIDIA GPU")
    if tensor.numel() and tensor.data_ptr() in (0, tensor.storage_offset() * tensor.element_size()):
        # Some of autograd's formulas give zeros that have no memory, though their copies do.
        is_plain = type(tensor) is sys.modules["torch"].Tensor and tensor.untyped_storage().nbytes()
        if is_plain and (copy := tensor.clone()).data_ptr():
            return copy
        raise DTypeError(f"{name} is a {type(tensor).__name__} without memory of its own; pass a plain tensor")
    return tensor.resolve_neg()


def refuse_masked(array: object, name: str) -> None:
    """Raise for a masked array, whose mask `numpy.asarray` would drop in silence."""
    if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
        raise DTypeError(f"{name} is a masked array; pass {name}.filled(value)")


def _view_of(array: ArrayLike, name: str) -> Adopted:
    """An ndarray or a tensor over the memory of `array`, or a new ndarray if it has none."""
    if isinstance(array, np.ndarray):
        refuse_masked(array, name)
        return np.asarray(array)
    if hasattr(array, "__dlpack_device__"):
        if array.__dlpack_device__()[0] not in _DLPACK_HOST:
            strides = getattr(array, "strides", None) or ()
            if any(stride < 0 for stride in strides):
                raise UnsupportedError(f"{name} is on a GPU and has negative strides {strides}; pass {name}.copy()")
            return _adopt_tensor(borrow(_torch_for_gpu(name), array), name)
        # NumPy's DLPack lacks bfloat16, which `__array__` has.
        if not (hasattr(array, "__array__") and getattr(array, "dtype", None) == BFLOAT16):
            try:
                return np.from_dlpack(array)
            except (BufferError, RuntimeError) as error:
                raise DTypeError(f"{name} cannot be read through DLPack: {error}") from error
    try:
        return np.asarray(array)
    except (RuntimeError, TypeError, ValueError) as error:
        raise DTypeError(f"{name} is not an array of numbers: {error}") from error


def _torch_for_gpu(name: str) -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise UnsupportedError(f"{name} is on a GPU, which needs the extra `cuda` to be installed") from error


def adopt(array: ArrayLike, name: str) -> Adopted:
    """Return `array` as a back end can read it. Only foreign byte order and strides that split elements are copied."""
    view = _adopt_tensor(array, name) if is_tensor(array) else _view_of(array, name)
    dtype = parse_dtype(view.dtype, name)
    return view.astype(dtype) if isinstance(view, np.ndarray) and not _has_plain_elements(view) else view


def adopt_output(out: ArrayLike) -> tuple[Adopted, bool]:
    """Return a writable view of `out`, and whether a back end can write to it as it lies."""
    if is_tensor(out):
        return out, _adopt_tensor(out, "out") is out
    immutable = type(out).__module__.partition(".")[0] in ("jax", "jaxlib")
    if immutable or not (isinstance(out, np.ndarray) or hasattr(out, "__dlpack_device__")):
        raise DTypeError(f"out is a {type(out).__name__}, which cannot be written to; pass a mutable array")
    view = _view_of(out, "out")
    if isinstance(view, np.ndarray) and not view.flags.writeable:
        raise ShapeError("out is read-only; pass a writable array")
    return view, not isinstance(view, np.ndarray) or _has_plain_elements(view)


def copy_of(array: Adopted) -> Adopted:
    """A dense copy that keeps the order of the axes in memory and has no gradient."""
    return array.copy(order="K") if isinstance(array, np.ndarray) else array.detach().clone()


def assign(target: Adopted, values: Adopted) -> None:
    """Copy `values` into `target`, of the same shape and type, whichever kind each is."""
    if isinstance(target, np.ndarray):
        target[...] = as_numpy(values)
    else:
        target[...] = as_tensor(values)


def as_tensor(array: Adopted) -> "torch.Tensor":
    """View a writable array as a tensor."""
    if not isinstance(array, np.ndarray):
        return array
    import torch

    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_numpy(array: Adopted) -> np.ndarray:
    """View an array on the CPU as an ndarray."""
    if isinstance(array, np.ndarray):
        return array
    torch = sys.modules["torch"]
    if array.dtype == torch.bfloat16:
        return array.detach().view(torch.int16).numpy().view(BFLOAT16)
    return array.detach().numpy()


def like(original: ArrayLike, result: Adopted) -> ArrayLike:
    """Return `result` as the kind of array that `original` is, where that kind can be made through DLPack."""
    if isinstance(original, np.ndarray) or is_tensor(original) or not hasattr(original, "__dlpack__"):
        return result
    if hasattr(original, "__array_namespace__"):
        namespace = original.__array_namespace__()
    else:
        namespace = sys.modules.get(type(original).__module__.partition(".")[0])
    if isinstance(result, np.ndarray) and result.dtype == BFLOAT16 and hasattr(namespace, "asarray"):
        return namespace.asarray(result)
    if not hasattr(namespace, "from_dlpack"):
        return result
    # PyTorch exports a tensor only while its device is the current one.
    with sys.modules["torch"].cuda.device_of(result) if is_tensor(result) else nullcontext():
        converted = namespace.from_dlpack(result)
    if isinstance(getattr(converted, "dtype", None), np.dtype):
        _check_narrowing(result, converted.dtype)
    return converted


def _check_narrowing(result: Adopted, dtype: DType) -> None:
    """Refuse integers that would wrap when JAX, as it does by default, turns a 64-bit type into a 32-bit one."""
    if dtype.kind in "iu" and dtype != parse_dtype(result.dtype, "the result") and 0 not in result.shape:
        limits = np.iinfo(dtype)
        if int(result.min()) < limits.min or int(result.max()) > limits.max:
            raise DTypeError(
                f"the result has type {result.dtype}, and values that the library of x would wrap to {dtype}; "
                "enable 64-bit types there (jax_enable_x64), or pass numpy.asarray(x)"
            )


def memory_order(array: Adopted) -> tuple[int, ...] | None:
    """Return an array's axes, outermost first, or None if its elements are not aligned and side by side."""
    if isinstance(array, np.ndarray):
        is_aligned, is_contiguous, strides = array.flags.aligned, array.flags.c_contiguous, array.strides
    else:  # A view in NumPy would leave the tensor's storage unable to be resized.
        is_aligned, is_contiguous, strides = not address(array) % array.itemsize, array.is_contiguous(), array.stride()
    if not is_aligned:
        return None
    if is_contiguous:
        return tuple(range(array.ndim))
    order = tuple(sorted(range(array.ndim), key=lambda axis: (array.shape[axis] > 1, -strides[axis])))
    if isinstance(array, np.ndarray):
        return order if array.transpose(order).flags.c_contiguous else None
    return order if array.permute(order).is_contiguous() else None
