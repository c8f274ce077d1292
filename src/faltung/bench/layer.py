"""A convolution layer as the benchmark describes it, and its results in NumPy alone."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung.core.arrays import ArrayLike
from faltung.core.cache import cached_property
from faltung.ops.arguments import PerAxis, parse_steps, per_axis
from faltung.ops.conv_request import Geometry
from faltung.ops.specs import conv_spec


@dataclass(frozen=True)
class Layer:
    """A layer with only what every peer has: zero padding, the same on both sides."""

    input: tuple[int, ...]
    out_channels: int
    kernel: PerAxis
    stride: PerAxis = 1
    padding: PerAxis = 0
    dilation: PerAxis = 1
    groups: int = 1
    transposed: bool = False
    output_padding: PerAxis = 0

    def _per_axis(self, name: str) -> tuple[int, ...]:
        return per_axis(parse_steps(getattr(self, name), name, 0), name, len(self.input) - 2)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The options as `faltung.conv` takes them, with one entry for each axis."""
        names = ["stride", "padding", "dilation"] + ["output_padding"] * self.transposed
        options = {name: self._per_axis(name) for name in names}
        return options | {"groups": self.groups}

    @cached_property
    def weight(self) -> tuple[int, ...]:
        whole, split = (self.input[1], self.out_channels)[:: 1 if self.transposed else -1]
        return whole, split // self.groups, *self._per_axis("kernel")

    @cached_property
    def output(self) -> tuple[int, ...]:
        return Geometry(self.input, self.weight, self.transposed, conv_spec(**self.options)).output_shape

    @property
    def flops(self) -> int:
        batch, _, *positions = self.input if self.transposed else self.output
        return 2 * batch * math.prod(positions) * math.prod(self.weight)

    def exact(self, wanted: str, x: ArrayLike, w: ArrayLike, y: ArrayLike) -> ArrayLike:
        """Compute the `wanted` one of "x", "w" and "y" from the other two, in float64, with a product for each tap."""
        if self.transposed:
            x, y, wanted = y, x, {"x": "y", "y": "x"}.get(wanted, wanted)
        stride, padding, dilation = (self.options[name] for name in ("stride", "padding", "dilation"))
        # Output padding can put the last windows up to a dilation beyond the padding.
        widths = [(0, 0), (0, 0), *((p, p + d) for p, d in zip(padding, dilation, strict=True))]
        inside = (..., *(slice(p, p + size) for p, size in zip(padding, x.shape[2:], strict=True)))
        x, w, y = (
            np.zeros(a.shape) if name == wanted else a.astype(float, order="C")
            for name, a in zip("xwy", (x, w, y), strict=True)
        )
        x = np.pad(x, widths)
        y_rows = y.reshape(len(y), self.groups, -1, math.prod(y.shape[2:]))
        product: Any = np.multiply if w.shape[:2] == (self.groups, 1) else np.matmul
        for tap in itertools.product(*map(range, w.shape[2:])):
            steps = zip(tap, dilation, y.shape[2:], stride, strict=True)
            met = x[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in steps))]
            matrix = w[(..., *tap)].reshape(self.groups, -1, w.shape[1]).copy()
            if wanted == "x":
                met += product(matrix.swapaxes(1, 2), y_rows).reshape(met.shape)
                continue
            x_rows = met.reshape(len(x), self.groups, w.shape[1], -1)
            if wanted == "y":
                y_rows += product(matrix, x_rows)
            else:
                w[(..., *tap)] = (y_rows @ x_rows.swapaxes(2, 3)).sum(0).reshape(w.shape[:2])
        return {"x": x[inside], "w": w, "y": y}[wanted]
