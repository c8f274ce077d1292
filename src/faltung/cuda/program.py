"""A plan as a list of kernel launches over the caller's arrays and scratch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from faltung.core.algorithm import PackedWeights
from faltung.core.cache import cached_property
from faltung.core.dtypes import DType
from faltung.core.errors import UnsupportedError
from faltung.core.tensor import TensorDesc
from faltung.cuda import streams
from faltung.cuda.device import LAUNCH_CYCLES, MAX_PROGRAMS, Gpu
from faltung.cuda.language import VECTOR_BYTES, lower

# The Python objects of a launch, which are mostly its job.
_LAUNCH_BYTES = 8 << 10


class DeviceBuffer(NamedTuple):
    """A view of one of the call's arrays or, in the slots after those, of scratch."""

    slot: int
    operand: TensorDesc
    constant: bool = False
    """Whether its contents follow from a prepared layer's weights alone."""
    start: int = 0
    is_tf32: bool = False
    """Whether its float32 is already rounded to TF32."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operand.shape

    @property
    def dtype(self) -> DType:
        return self.operand.dtype

    @property
    def bytes(self) -> int:
        return self.operand.size * self.dtype.itemsize

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> "DeviceBuffer":
        return self._replace(operand=TensorDesc(tuple(shape), tuple(strides), self.dtype))

    def permuted(self, order: Sequence[int | None]) -> "DeviceBuffer":
        return self._replace(operand=self.operand.permute(order))

    def items(self, first: int, count: int) -> "DeviceBuffer":
        """View a range of the first axis."""
        strides = self.operand.strides
        return self.viewed((count, *self.shape[1:]), strides)._replace(start=self.start + first * strides[0])

    def pointer(self, arrays: Sequence[Any]) -> Any:
        array = arrays[self.slot]
        return array.as_strided((1,), (1,), array.storage_offset() + self.start) if self.start else array


class Launch:
    def __init__(
        self, kernel: Any, programs: int, buffers: Sequence[DeviceBuffer | None], job: Any, warps: int, stages: int
    ) -> None:
        self.kernel, self.programs, self.buffers, self.job = kernel, programs, buffers, job
        # Left to itself, the assembler spills a few registers to fit one more program on a processor.
        self.options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True, "maxnreg": 255}
        self.constant = all(buffer is None or buffer.constant for buffer in buffers)
        self.is_shareable = False
        self._launchers: dict[tuple[bool, ...], Any] = {}

    @cached_property
    def lowered(self) -> Any:
        return lower(self.job)

    @cached_property
    def description(self) -> str:
        """All that its results depend on, beside the contents of its buffers."""
        return repr((self.job, [buffer and buffer.operand for buffer in self.buffers]))

    def compile(self, pointers: Sequence[Any]) -> Any:
        """Compile the kernel. Triton keeps the code, and gives it again for any other sizes."""
        return self.kernel.warmup(*pointers, lower(self.job, stand_ins=True), grid=(1,), **self.options)

    def __call__(self, arrays: Sequence[Any]) -> None:
        pointers = [buffer and buffer.pointer(arrays) for buffer in self.buffers]
        # Of all that Triton specialises on, only the pointers' alignment can change between two runs of a plan.
        aligned = tuple([pointer is None or pointer.data_ptr() % VECTOR_BYTES == 0 for pointer in pointers])
        if (launcher := self._launchers.get(aligned)) is None:
            # The interpreter compiles nothing.
            launcher = self._launchers[aligned] = (self.compile(pointers) or self.kernel)[self.programs, 1, 1]
        launcher(*pointers, self.lowered)


class CudaProgram:
    """The plan of one problem: the scratch and the launches that an algorithm has added.

    Scratch comes from PyTorch's caching allocator in each run, uncleared. That allocator reuses memory within a
    stream and gives a captured graph memory of its own, so runs share nothing.
    """

    def __init__(self, gpu: Gpu, arrays: int) -> None:
        self.gpu = gpu
        self.launches: list[Launch] = []
        self.cycles = 0.0
        self.facts: Sequence[int] = ()
        self._arrays = arrays
        self._scratch: list[DeviceBuffer] = []
        self._packing = ""

    def scratch(self, operand: TensorDesc, constant: bool = False) -> DeviceBuffer:
        self._scratch.append(DeviceBuffer(self._arrays + len(self._scratch), operand, constant))
        return self._scratch[-1]

    def launch(
        self,
        kernel: Any,
        programs: int,
        buffers: Sequence[DeviceBuffer | None],
        job: Any,
        cycles: float = 0,
        warps: int = 4,
        stages: int = 1,
        is_copy: bool = False,
    ) -> None:
        """Add a launch. `cycles` is one program's arithmetic; the traffic to memory is counted here.

        A launch that `is_copy` fills its second buffer from its first, and may be shared with another plan.
        """
        if programs > MAX_PROGRAMS:
            raise UnsupportedError(f"the problem needs {programs} tiles, more than a GPU launches; split the batch")
        if not programs:
            return
        launch = Launch(kernel, programs, buffers, job, warps, stages)
        self.launches.append(launch)
        if launch.constant:
            self._packing += launch.description
        else:
            launch.is_shareable = is_copy and any(buffer and buffer.slot < self._arrays for buffer in buffers)
            traffic = self.gpu.memory_cycles(sum(buffer.bytes for buffer in buffers if buffer))
            self.cycles += LAUNCH_CYCLES + max(traffic, self.gpu.compute_cycles(programs, cycles))

    @property
    def bytes(self) -> int:
        return _LAUNCH_BYTES * len(self.launches)

    def sized(self, values: Sequence[int]) -> "CudaProgram":
        """Return the program itself, which serves just the sizes that it was planned for."""
        return self

    @property
    def workspace_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self._scratch if not buffer.constant)

    def run(self, arrays: Sequence[Any], packed: PackedWeights | None) -> None:
        device = arrays[-1].device
        with torch.cuda.device_of(arrays[-1]):  # type: ignore[no-untyped-call]
            slots = [_upload(array, device) if isinstance(array, np.ndarray) else array for array in arrays]
            packings, stream = self._packings(packed, device)
            ready = iter(packings[stream]) if stream in packings else None
            for buffer in self._scratch:
                slots.append(next(ready) if ready and buffer.constant else _allocate(buffer.operand, device))
            shared = streams.shared_copies.get()
            if shared:
                shared.begin_plan()
            for launch in self.launches:
                if shared and launch.is_shareable:
                    _share(launch, slots, shared)
                elif not (ready and launch.constant):
                    launch(slots)
            if stream is not None and not ready:
                packings[stream] = [slots[buffer.slot] for buffer in self._scratch if buffer.constant]

    def _packings(self, packed: PackedWeights | None, device: torch.device) -> tuple[dict[Any, Any], int | None]:
        """The layer's packed weights by stream, and the stream whose entry this run may use.

        With an entry for each, no stream waits for another. A graph packs its own, as it may outlive any entry.
        """
        if packed is None or not self._packing:
            return {}, None
        size = sum(buffer.bytes for buffer in self._scratch if buffer.constant)
        return packed.get(self._packing) or packed.remember(self._packing, {}, size), streams.current_stream(device)


def _share(copy: Launch, slots: list[Any], shared: streams.SharedCopies) -> None:
    """Take the result of a copy from the work beside this one, or else make it and offer it there."""
    source, result = filter(None, copy.buffers)
    array = source.pointer(slots)
    if (made := shared.take(array, copy.description)) is None:
        copy(slots)
        shared.offer(array, copy.description, slots[result.slot])
    else:
        slots[result.slot] = made


def _allocate(operand: TensorDesc, device: torch.device) -> torch.Tensor:
    return torch.empty(operand.size, dtype=getattr(torch, operand.dtype.name), device=device)


def _upload(scalar: Any, device: torch.device) -> torch.Tensor:
    """Put a scalar on the device with a fill, since a copy would make the host wait."""
    bits = scalar.view(f"i{scalar.itemsize}")
    filled = torch.full((1,), bits.item(), dtype=getattr(torch, bits.dtype.name), device=device)
    return filled.view(getattr(torch, scalar.dtype.name))
