"""Layout strings: between the caller's order of axes and the canonical (N, C, *spatial)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.core.dtypes import DType
from faltung.core.errors import DTypeError, ShapeError
from faltung.core.tensor import TensorDesc

_MAX_BYTES = 2**62


class Layout(NamedTuple):
    """An order of axes, such as "NHWC", and its permutation to the canonical one."""

    letters: str
    order: tuple[int | None, ...]
    """For each canonical axis, the caller's; None for a batch axis that is left out."""

    @property
    def spatial_letters(self) -> str:
        return "".join(self.letters[axis] for axis in self.order[2:] if axis is not None)

    def canonical(self, operand: TensorDesc) -> TensorDesc:
        return operand.permute(self.order)

    def shape(self, canonical_shape: Sequence[int]) -> tuple[int, ...]:
        """The shape as the caller sees it."""
        return tuple(canonical_shape[self.order.index(axis)] for axis in range(len(self.letters)))

    def keeps_channels_last(self, operand: TensorDesc) -> bool:
        """Whether results that follow the caller's `operand` are channels-last in memory instead of contiguous."""
        return self.canonical(operand).is_channels_last and not operand.is_contiguous

    def new(self, canonical_shape: Sequence[int], dtype: DType, channels_last: bool) -> TensorDesc:
        """Describe a new result, in the caller's order of axes."""
        memory = [axis for axis in (self.order[0], *self.order[2:], self.order[1]) if axis is not None]
        result = TensorDesc.dense(self.shape(canonical_shape), dtype, memory if channels_last else None)
        if result.size * dtype.itemsize > _MAX_BYTES:
            raise ShapeError(f"the result would have shape {result.shape}, which no memory can hold")
        return result


def check_out(out: TensorDesc | None, result: TensorDesc) -> TensorDesc:
    """Return where the result goes: `out` if there is one and it fits."""
    if out is None:
        return result
    if out.shape != result.shape:
        raise ShapeError(f"out has shape {out.shape} but the result has shape {result.shape}")
    if out.dtype != result.dtype:
        raise DTypeError(f"out has type {out.dtype} but the result has type {result.dtype}; pass a matching out")
    if out.may_overlap_itself:
        raise ShapeError(f"out has strides {out.strides}, under which elements may share memory; pass a plain array")
    return out._replace(shape=result.shape)


def _default_letters(rank: int) -> str:
    return "L" if rank == 1 else "UVTDHW"[-rank:]


def _check_letters(given: Any, name: str, required: str, foreign: str, rank: int) -> str:
    """Check a layout string, and return its spatial letters."""
    letters = given if isinstance(given, str) and given.isalpha() and given.isupper() else ""
    spatial = "".join(letter for letter in letters if letter not in "NCOI")
    fits = len(set(letters)) == len(letters) and set(required) <= set(letters) and not set(foreign) & set(letters)
    if not fits or len(spatial) != rank:
        raise ShapeError(
            f"{name} is {given!r} but must name {' and '.join(required)} and {rank} spatial axes with distinct "
            f"capital letters, such as {_default_letters(rank) + required!r}"
        )
    return spatial


def data_layout(given: str | None, rank: int, shape: tuple[int, ...], name: str) -> Layout:
    """The layout of the array `name`, which has channels, `rank` spatial axes and perhaps a batch axis."""
    letters = "NC" + _default_letters(rank) if given is None else given
    spatial = _check_letters(letters, "layout", "C", "OI", rank)
    if len(shape) == rank + 1:
        letters = letters.replace("N", "")
    if len(shape) != len(letters):
        raise ShapeError(
            f"{name} has {len(shape)} axes (shape {shape}) but layout {letters}, with {rank} spatial axes, "
            f"needs {len(letters)}" + (f", or {rank + 1} without the batch axis" if "N" in letters else "")
        )
    return Layout(letters, tuple(letters.index(letter) if letter in letters else None for letter in "NC" + spatial))


def weight_layout(given: str | None, data: Layout, transposed: bool) -> Layout:
    """Return the weight's layout. Its spatial letters pair with the data's by name if they match, else by position."""
    channels = "IO" if transposed else "OI"
    letters = channels + data.spatial_letters if given is None else given
    spatial = _check_letters(letters, "weight_layout", "IO", "NC", len(data.spatial_letters))
    if set(spatial) == set(data.spatial_letters):
        spatial = data.spatial_letters
    return Layout(letters, tuple(letters.index(letter) for letter in channels + spatial))


def lone_weight_layout(spec: Any, rank: int, transposed: bool) -> Layout:
    """Return the weight's layout for a layer that has not yet seen an input."""
    return weight_layout(spec.weight_layout, data_layout(spec.layout, rank, (0,) * (rank + 1), "x"), transposed)
