"""The two factors of a matrix product: how a tile of each gets from memory to the multipliers.

Under TF32 each is rounded once: by its copy if it has one, and otherwise in the product's loop.
"""

from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.cuda.language import Fixed, jit
from faltung.cuda.program import DeviceBuffer
from faltung.cuda.steps.copy import round_to_tf32
from faltung.cuda.steps.tiling import orientation
from faltung.cuda.steps.views import DeviceView, lies_along_channels, read


class Factor(NamedTuple):
    view: DeviceView
    dtype: Fixed[DType]
    """The type in which it is multiplied."""
    rounds: Fixed[bool]
    """Whether it still has to be rounded to TF32."""
    loads_transposed: Fixed[bool] = False
    """Whether a tile is loaded the other way round than it is multiplied, so that the loads coalesce."""

    @staticmethod
    def of_data(buffer: DeviceBuffer, dtype: DType, rounds: bool, lanes: int, along_channels: bool) -> "Factor":
        """Describe an array of shape (N, C, *sizes), whose channels are a tile's last axis if `along_channels`."""
        view = DeviceView.of(buffer, lanes)
        shows_its_order = lies_along_channels(buffer) or view.inner in (0, 1) or (view.inner > 1 and lanes > 1)
        return Factor(view, dtype, rounds, not shows_its_order and orientation(buffer) != along_channels)


@jit
def load_factor(pointers: tl.tensor, mask: tl.tensor, factor: Factor) -> tl.tensor:
    if factor.loads_transposed:
        pointers, mask = tl.broadcast(pointers, mask)
        values = tl.trans(read(tl.trans(pointers), tl.trans(mask)))
    else:
        values = read(pointers, mask)
    values = values.to(factor.dtype)
    if factor.rounds:
        values = round_to_tf32(values)
    return values
