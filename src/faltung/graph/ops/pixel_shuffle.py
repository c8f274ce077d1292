"""Moves between the channels of an image and blocks of its pixels. Both are views, so they add no operator."""

from typing import TYPE_CHECKING

from faltung.core.errors import ShapeError
from faltung.graph.ir import Value

if TYPE_CHECKING:
    from faltung.graph.build import Graph


def pixel_shuffle(graph: "Graph", x: Value, side: int, blocks_first: bool = False) -> Value:
    """Spread the channels of (..., C, H, W) over blocks of `side` by `side` pixels.

    With `blocks_first`, the place in a block varies more slowly along the channels than the result's channel does.
    """
    _check(x, side)
    *outer, depth, height, width = x.shape
    channels = depth // side**2
    split, order = (
        ((side, side, channels), (-3, -2, -5, -1, -4))
        if blocks_first
        else ((channels, side, side), (-5, -2, -4, -1, -3))
    )
    y = graph.permute(graph.reshape(x, (*outer, *split, height, width)), (*range(len(outer)), *order))
    return graph.reshape(y, (*outer, channels, height * side, width * side))


def pixel_unshuffle(graph: "Graph", x: Value, side: int, blocks_first: bool = False) -> Value:
    """Undo `pixel_shuffle`."""
    _check(x, side)
    *outer, channels, height, width = x.shape
    blocks = graph.reshape(x, (*outer, channels, height // side, side, width // side, side))
    y = graph.permute(blocks, (*range(len(outer)), *((-3, -1, -5) if blocks_first else (-5, -3, -1)), -4, -2))
    return graph.reshape(y, (*outer, channels * side**2, height // side, width // side))


def _check(x: Value, side: int) -> None:
    if x.ndim < 3 or side < 1:
        raise ShapeError(f"x of shape {x.shape} has no blocks of size {side}")
