"""A layer applied to an input that arrives in chunks along its first spatial axis.

A stream holds the few samples that later outputs need, and runs the layer on those joined to each chunk. So every
output is computed once and whole, with its activation, by whichever back end has the chunk.
"""

import sys
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from faltung.core import arrays
from faltung.core.algorithm import PackedWeights
from faltung.core.arrays import ArrayLike
from faltung.core.backend import backend_for
from faltung.core.cache import BoundedCache
from faltung.core.dtypes import DType
from faltung.core.errors import DTypeError, ShapeError, UnsupportedError
from faltung.core.geometry import Axis, forward_axis, transposed_axis
from faltung.core.problem import FedProblem
from faltung.core.spec import ConvSpec
from faltung.core.streaming import ScatterCounts, WindowCounts
from faltung.core.tensor import TensorDesc, with_size
from faltung.ops import arguments, conv, dispatch
from faltung.ops import layout as layouts
from faltung.ops.calls import Operation, Request
from faltung.ops.stored import Stored

# What is held is a view of the last input, unless that would keep this many spent samples alive.
_MAX_SPENT_SAMPLES = 4096
_FORMS_KEPT = 64


class _Frame(NamedTuple):
    """What all chunks of one input share."""

    shape: tuple[int, ...]
    """At length 0."""
    dtype: DType
    device: str
    tensor: bool

    def __str__(self) -> str:
        return f"{'a tensor' if self.tensor else 'an array'} of {self.dtype}"

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> ArrayLike:
        if not self.tensor:
            return np.zeros(shape, dtype)
        torch = sys.modules["torch"]
        return torch.zeros(shape, dtype=getattr(torch, dtype.name), device=self.device)


class _Form(NamedTuple):
    """What a stream knows of chunks with one shape, type and set of strides."""

    length: int
    time: int
    """The axis that the stream runs along."""
    memory_order: tuple[int, ...] | None
    """The axes from outermost to innermost, if that is channels-last and not their own order."""
    frame: _Frame
    result: TensorDesc
    """Of a long input."""

    def padding(self, length: int) -> ArrayLike:
        return self.frame.zeros(with_size(self.frame.shape, self.time, length), self.frame.dtype)

    def no_outputs(self) -> ArrayLike:
        return self.frame.zeros(with_size(self.result.shape, self.time, 0), self.result.dtype)

    def cut(self, array: ArrayLike, start: int, stop: int | None = None) -> ArrayLike:
        return array[(*[slice(None)] * self.time, slice(start, stop))]

    def join(self, parts: Sequence[ArrayLike]) -> ArrayLike:
        """A new array, so that the caller may reuse a chunk's memory. PyTorch records the gradient of its own."""
        torch, order = sys.modules["torch"] if self.frame.tensor else None, self.memory_order
        concatenate, permute = (torch.cat, torch.permute) if torch else (np.concatenate, np.transpose)
        if order is None:
            return concatenate(parts, self.time)
        joined = concatenate([permute(part, order) for part in parts], order.index(self.time))
        return permute(joined, [order.index(axis) for axis in range(len(order))])


def _describe_fed(layer: Operation, spec: ConvSpec, time: int, *operands: TensorDesc) -> Request:
    *inputs, joined, chunk, out = operands
    request = layer.describe(spec, None, *inputs, out)
    return request._replace(problem=FedProblem(request.problem, joined, chunk, time))


_FED = {
    layer: Operation(layer.name, (*layer.inputs, "joined", "chunk"), partial(_describe_fed, layer))
    for layer in (conv.CONV, conv.CONV_TRANSPOSE)
}


class _Repeat:
    """A push that left the stream as it found it, ready to be done again in the same buffer and with the same plan."""

    def __init__(
        self,
        form: _Form,
        joined: ArrayLike,
        chunk: ArrayLike,
        layer: Operation,
        inputs: Sequence[ArrayLike],
        spec: ConvSpec,
    ) -> None:
        held = joined.shape[form.time] - form.length
        self.form, self.held = form, form.cut(joined, 0, held)
        self._chunk, self._tail = form.cut(joined, held), form.cut(joined, form.length)
        self._inference = form.frame.tensor and joined.is_inference()
        self.held[...] = self._tail
        # The CPU does the copying as part of the call.
        self._is_fed = backend_for(form.frame.device).FEEDS and all(joined.shape)
        if self._is_fed:
            self._inputs = *inputs, joined
            self._call = dispatch.prepare(_FED[layer], (*self._inputs, chunk), spec, form.time)
        else:
            self._inputs, self._call = tuple(inputs), dispatch.prepare(layer, inputs, spec)

    def takes_tensor(self, chunk: ArrayLike) -> bool:
        """The buffer must stay out of PyTorch's graphs, and one made in inference mode can be written only there."""
        writable = not self._inference or sys.modules["torch"].is_inference_mode_enabled()
        return writable and not dispatch.is_tracked((chunk,))

    def push(self, chunk: ArrayLike, packed: PackedWeights) -> ArrayLike:
        if self._is_fed:
            return dispatch.run(self._call, (*self._inputs, chunk), packed)
        self._chunk[...] = chunk
        outputs = dispatch.run(self._call, self._inputs, packed)
        self.held[...] = self._tail
        return outputs


class Stream(Stored, kind="Stream"):
    """Made by `Conv.stream()` and `ConvTranspose.stream()`. One thread at a time may use it.

    The chunks of one input share their type, kind of array, device and every size but their length. A chunk that is
    refused leaves the stream as it was. A stream needs one chunk, if only an empty one, before its first flush, and an
    input shorter than the window has no outputs. A copied or pickled stream goes on from the same point.

    Pushes of one length reuse one buffer and one plan, if that length is a multiple of a `Conv`'s stride, no shorter
    than the held samples and at most 4096. Memory does not grow, unless PyTorch records the stream's gradient.

    >>> from faltung import Conv
    >>> stream = Conv([[[1, 1]]], padding="full").stream()
    >>> stream.push([[1, 2]]), stream.push([[3]]), stream.flush()
    (array([[1, 3]]), array([[5]]), array([[3]]))
    """

    def __init__(
        self,
        transposed: bool,
        weight: ArrayLike,
        bias: ArrayLike,
        options: dict[str, Any],
        packed: PackedWeights | None = None,
    ) -> None:
        self._operation = conv.CONV_TRANSPOSE if transposed else conv.CONV
        self._weight, self._bias, self._rank = weight, bias, weight.ndim - 2
        self._packed = PackedWeights(weight.nbytes) if packed is None else packed
        self._options = options
        spec = conv.layer_spec(transposed, self._options)
        names = "stride", "padding", "output_padding", "dilation"
        by_axis: Any = {name: arguments.per_axis(getattr(spec, name), name, self._rank) for name in names}
        self._spec = spec._replace(prepared=True, **by_axis)
        self._axis = _time_axis(transposed, arrays.describe(weight, "weight"), self._spec)
        # A forward layer's padding is pushed as zeros, and so counts as samples.
        extent, stride, before, after = self._axis.extent, self._axis.stride, self._axis.before, self._axis.after
        self._counts = (
            ScatterCounts(extent, stride, before, after) if transposed else WindowCounts(extent, stride, 0, 0, False)
        )
        self._zeros_before, self._zeros_after = (0, 0) if transposed else (int(before), int(after))
        self._unpadded_spec = self._spec._replace(padding=(0, *by_axis["padding"][1:]))
        self._forms: BoundedCache[Hashable, _Form] = BoundedCache(_FORMS_KEPT)
        self._form: _Form | None = None
        self._foreign: Any = None
        self.reset()

    def reset(self) -> None:
        """Forget the input so far, so that the next chunk starts a new one."""
        self._held: ArrayLike = None
        self._repeat: _Repeat | None = None
        # Only their difference matters, so a repeated push leaves them as they are.
        self._first_held = self._outputs = 0

    def push(self, chunk: ArrayLike) -> ArrayLike:
        """Take the next samples, any number of them, and return the outputs that are now final."""
        given, form = chunk, self._forms.get(arrays.signature(chunk))
        repeat = self._repeat
        if repeat and form is repeat.form and (type(chunk) is np.ndarray or repeat.takes_tensor(chunk)):
            return repeat.push(chunk, self._packed)
        if form is None:
            chunk = arrays.adopt(chunk, "chunk")
            form = self._forms.get(arrays.signature(chunk)) or self._describe(chunk)
        if self._held is not None and self._form is not None and form.frame != self._form.frame:
            raise _mismatch(chunk, form, self._form)
        if not form.length:
            outputs = form.no_outputs()
        elif self._held is None and self._zeros_before:
            outputs = self._advance(form, [form.padding(self._zeros_before), chunk])
        else:
            outputs = self._advance(form, [chunk])
        if form.length or self._held is None:
            self._form, self._foreign = form, None if given is chunk else given
        return outputs if given is chunk else arrays.like(given, outputs)

    def flush(self) -> ArrayLike:
        """End the input, and return the outputs that are left. The stream is then ready for a new input."""
        form = self._form
        if form is None:
            raise ShapeError("the stream has had no chunk to give its outputs a shape; push one, if only an empty one")
        if self._held is None:
            outputs = form.no_outputs()
        else:
            outputs = self._advance(form, [form.padding(self._zeros_after)], ended=True)
        self.reset()
        return outputs if self._foreign is None else arrays.like(self._foreign, outputs)

    def _advance(self, form: _Form, parts: list[ArrayLike], ended: bool = False) -> ArrayLike:
        """Nothing changes unless the layer runs without an error."""
        counts, start = self._counts, self._first_held
        joined = form.join(parts if self._held is None else [self._held, *parts])
        samples = start + joined.shape[form.time]
        outputs = range(self._outputs, max(self._outputs, counts.total(samples) if ended else counts.final(samples)))
        first, kept = (max(counts.first(output, samples), start) for output in (outputs.start, outputs.stop))
        inputs = joined if first == start else form.cut(joined, first - start), self._weight, self._bias, None
        spec = self._spec_for(range(first, samples), outputs)
        result = (
            dispatch.invoke(self._operation, inputs, None, spec, None, self._packed) if outputs else form.no_outputs()
        )
        held, repeat = form.cut(joined, kept - start), None
        steady = form is self._form and kept - start == form.length and len(outputs) == form.length * counts.rate
        if kept - start > _MAX_SPENT_SAMPLES:
            held = form.join([held])
        elif (
            steady
            and not ended
            and len(parts) == 1
            and samples - kept <= form.length
            and not dispatch.is_tracked(inputs)
        ):
            repeat = _Repeat(form, joined, parts[0], self._operation, inputs, spec)
            held = repeat.held
        self._held, self._repeat, self._first_held, self._outputs = held, repeat, kept, outputs.stop
        return result

    def _spec_for(self, samples: range, outputs: range) -> ConvSpec:
        """The options under which the layer turns just these samples into just these outputs."""
        spec: Any = self._spec
        if isinstance(self._counts, WindowCounts):
            return self._unpadded_spec
        before, after = self._counts.crop(samples.start, len(samples), outputs.start, len(outputs))
        padding, output_padding = (before, max(after, 0)), max(-after, 0)
        return self._spec._replace(
            padding=(padding, *spec.padding[1:]), output_padding=(output_padding, *spec.output_padding[1:])
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on from the same point, and shares no memory that either writes."""
        layer = {"weight": self._weight, "bias": self._bias, "options": self._options}
        held = None if self._held is None else arrays.copy_of(self._held)
        transposed = self._operation is conv.CONV_TRANSPOSE
        return {"transposed": transposed, **layer, "progress": (held, self._first_held, self._outputs)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Stream.__init__(self, state["transposed"], state["weight"], state["bias"], state["options"])
        self._held, self._first_held, self._outputs = state["progress"]
        self._form = None if self._held is None else self._describe(self._held)

    def _describe(self, chunk: ArrayLike) -> _Form:
        """Validate a chunk as the layer would a long input like it."""
        operand, device = arrays.describe(chunk, "chunk"), arrays.device_of(chunk)
        if device != arrays.device_of(self._weight):
            raise UnsupportedError(
                f"chunk is on {device} but weight is on {arrays.device_of(self._weight)}; move them to one device"
            )
        data = layouts.data_layout(self._spec.layout, self._rank, operand.shape, "chunk")
        time, axis = data.letters.index(data.spatial_letters[0]), self._axis
        long = with_size(operand.shape, time, axis.extent + axis.before + abs(axis.after))
        constants = (
            None if array is None else arrays.describe(array, "weight") for array in (self._weight, self._bias)
        )
        request = self._operation.describe(
            self._spec, None, TensorDesc.dense(long, operand.dtype), *constants, None, None
        )
        order = tuple(axis for axis in (data.order[0], *data.order[2:], data.order[1]) if axis is not None)
        form = _Form(
            operand.shape[time],
            time,
            order if data.keeps_channels_last(operand) and order != tuple(sorted(order)) else None,
            _Frame(with_size(operand.shape, time, 0), operand.dtype, device, arrays.is_tensor(chunk)),
            request.results[0],
        )
        return self._forms.remember(key, form) if (key := arrays.signature(chunk)) else form


def _time_axis(transposed: bool, weight: TensorDesc, spec: Any) -> Axis:
    """The first spatial axis of an endless input. Refuses padding that depends on what has not arrived."""
    taps = layouts.lone_weight_layout(spec, len(weight.shape) - 2, transposed).canonical(weight).shape[2]
    stride, dilation, padding = spec.stride[0], spec.dilation[0], spec.padding[0]
    if transposed:
        return transposed_axis(0, arguments.MAX_INTEGER, taps, stride, dilation, padding, spec.output_padding[0])
    if padding in ("same", "same_lower") and stride > 1:
        raise UnsupportedError(
            f"padding={padding!r} at stride {stride} cannot stream: how much comes before the first sample depends on "
            'the total length. Use "causal", or give the amounts.'
        )
    axis, mode = forward_axis(0, arguments.MAX_INTEGER, taps, stride, dilation, padding), spec.padding_mode
    if mode != "zeros" and (axis.before or axis.after):
        reason = "the first outputs need the last samples" if mode == "circular" else "a stream pads time with zeros"
        raise UnsupportedError(
            f'padding_mode={mode!r} cannot stream: {reason}. Use "zeros", or no padding on the first spatial axis.'
        )
    return axis


def _mismatch(chunk: ArrayLike, form: _Form, earlier: _Form) -> Exception:
    if form.frame.shape == earlier.frame.shape:
        return DTypeError(f"chunk is {form.frame} but the stream began with {earlier.frame}; convert it")
    last = with_size(earlier.frame.shape, earlier.time, earlier.length)
    return ShapeError(
        f"chunk has shape {tuple(chunk.shape)} but the last had {last}; only axis {earlier.time} may differ. "
        "Call flush() to start a new input."
    )
