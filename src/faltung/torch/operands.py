"""Which tensors our kernels take in PyTorch's place, and the casts that autocast makes first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from faltung.core.spec import ConvSpec
from faltung.ops.dispatch import needs_gradient
from faltung.torch import internals

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_autocasting() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def cpu_autocast_type() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def autocast(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    device = "cpu" if x.is_cpu else "cuda"
    if not torch.is_autocast_enabled(device):
        return x, weight, bias
    dtype = torch.get_autocast_dtype(device)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor

    return cast(x), cast(weight), None if bias is None else cast(bias)


def with_precision(spec: ConvSpec, x: Tensor) -> ConvSpec:
    """On the CPU, bfloat16 is multiplied as PyTorch would. On a GPU, float32 follows PyTorch's setting for cuDNN."""
    if x.is_cpu:
        return spec._replace(bfloat16=True) if x.dtype is torch.bfloat16 else spec
    cudnn: Any = torch.backends.cudnn
    return spec if cudnn.conv.fp32_precision != "tf32" else spec._replace(tf32=True)


def kept_for_backward(x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> Tensor:
    """The input, or a copy where PyTorch would keep a padded copy. The caller may then change its own in place."""
    if spec.padding_mode == "zeros" and spec.padding != "same":
        return x
    gaps = zip(spec.dilation, weight.shape[2:], strict=False)  # type: ignore[arg-type]
    is_padded = spec.padding_mode != "zeros" or any(gap * (taps - 1) % 2 for gap, taps in gaps)
    return x.clone() if is_padded and needs_gradient((x, weight, bias)) else x


def why_unsupported(x: Tensor, *others: Tensor | None) -> str | None:
    """Why PyTorch must take these operands, if it must: for a result that we lack, or for its own error."""
    dtype, on_cpu = x.dtype, x.is_cpu
    if dtype not in FLOATS:
        return f"its input has type {dtype}"
    if not (on_cpu or (x.is_cuda and torch.version.hip is None)):
        return f"its input is on device {x.device}"
    for tensor in (x, *others):
        if tensor is not None:
            if tensor.layout != torch.strided or tensor.is_nested:
                return "an operand is not a dense tensor"
            if tensor.dtype != dtype or tensor.is_cpu != on_cpu:
                return "its operands differ in type or device"
    return None


def is_intercepted(*tensors: object) -> bool:
    """Whether a tensor subclass, a dispatch mode or a tracer expects to see operators, which our kernels are not."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            return True
    return bool(internals.may_dispatch_to_a_mode()) or is_jit_tracing()


def is_traced() -> bool:
    """Whether a tracer, a dispatch mode or a transform is at work, which must see each operator as it is called."""
    return (
        is_intercepted()
        or internals.is_transforming()
        or internals.may_carry_tangents()
        or internals.may_trace_symbolically()
    )
