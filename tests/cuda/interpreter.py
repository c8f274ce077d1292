"""Triton's interpreter, made strict: accesses are checked against the launch's buffers, and scratch is poisoned.

It also mends the interpreter's bfloat16, and its loops over run-time bounds. It truncates TF32 as tensor cores do.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import dataclasses
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

import faltung.cuda
from faltung.core.dtypes import BFLOAT16
from faltung.cuda import program
from faltung.cuda.device import Gpu

GPU = Gpu(capability=80, processors=4, shared_bytes=163 * 1024)
"""Few processors make for few programs, which is what the interpreter's time goes by."""

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
spans = []
_patched = set()


def _checked(access, mask_at):
    def checked(builder, pointers, *arguments):
        # A comparison of scalars keeps their type when it is broadcast.
        mask = arguments[mask_at]
        mask.data = mask.data.astype(bool)
        live = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if live.size and not any(low <= live.min() and live.max() < high for low, high in spans):
            raise IndexError(f"{access.__name__} reaches outside every buffer of the launch")
        return access(builder, pointers, *arguments)

    return checked


def _numbers(handle):
    return handle.data.view(BFLOAT16).astype(np.float32) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _cast(builder, source, target, *_rounding):
    if target.scalar == tl.bfloat16:
        return Handle(_numbers(source).astype(np.float32).astype(BFLOAT16).view(np.uint16), tl.bfloat16)
    return Handle(_numbers(source).astype(interpreter._get_np_dtype(target)), target.scalar)


def _dot(builder, left, right, sums, precision, *_):
    factors = _numbers(left), _numbers(right)
    if precision.name != "IEEE":
        assert precision.name == "TF32"
        factors = [(factor.view(np.uint32) & 0xFFFFE000).view(np.float32) for factor in factors]
    return Handle(np.matmul(*factors, dtype=sums.data.dtype) + sums.data, sums.dtype.scalar)


def _inline_assembly(builder, text, constraints, values, *_):
    """The one instruction in use rounds to the nearest TF32, and halves away from zero."""
    assert text == "cvt.rna.tf32.f32 $0, $1;"
    (numbers,) = (value.data for value in values)
    rounded = ((numbers.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return SimpleNamespace(get_result=lambda _: Handle(np.where(np.isnan(numbers), numbers, rounded), tl.float32))


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _argument(value, original=interpreter._implicit_cvt):
    """Constants inside a tuple become plain values, as constant arguments do."""
    return value.value if isinstance(value, tl.constexpr) else original(value)


def _call(function, *arguments, original=interpreter.InterpretedFunction.__call__, **named):
    """Patching the language anew for each call is most of the time, and once in a launch is enough."""
    if function.fn.__module__.startswith("faltung") or function.fn.__module__ in _patched:
        return function.rewrite()(*arguments, **named)
    _patched.add(function.fn.__module__)
    return original(function, *arguments, **named)


def _launch(launch, arrays, original=program.Launch.__call__):
    spans[:] = [
        tuple(buffer.pointer(arrays).data_ptr() + end for end in buffer.operand.byte_span)
        for buffer in launch.buffers
        if buffer
    ]
    for buffer in filter(None, launch.buffers):
        storage, start = arrays[buffer.slot].untyped_storage(), buffer.pointer(arrays).data_ptr()
        assert start + buffer.operand.byte_span[1] <= storage.data_ptr() + storage.nbytes() or not buffer.operand.size
    _patched.clear()
    with np.errstate(all="ignore"):
        original(launch, arrays)


def _poisoned(operand, device, original=program._allocate):
    scratch = original(operand, device)
    scratch.view(torch.uint8).fill_(0xFF)
    return scratch


def install():
    Builder.create_masked_load = _checked(Builder.create_masked_load, 0)
    Builder.create_masked_store = _checked(Builder.create_masked_store, 1)
    Builder.cast_impl = Builder.create_fp_to_fp = _cast
    Builder.create_dot = _dot
    Builder.create_inline_asm = _inline_assembly
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang_tensor = _patch_tensor
    interpreter._implicit_cvt = _argument
    interpreter.InterpretedFunction.__call__ = _call
    # The arrays are on the host already, and some are read-only.
    interpreter.GridExecutor._init_args_hst = lambda self, arguments, named: (arguments, named)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    program.Launch.__call__ = _launch
    program._allocate = _poisoned
    faltung.cuda.gpu_named = lambda device: GPU
