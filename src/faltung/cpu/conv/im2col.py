"""`im2col`: the GEMM of `direct` on a patch that is unfolded, with a copy of the samples for every tap."""

from faltung.core.problem import Pass
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.conv.direct import Direct


class Im2col(Direct):
    name = "im2col"
    unfold = True

    def why_unsuitable(self, c: Correlation) -> str | None:
        return "a transposed convolution sums columns, as col2im does" if c.problem.kind is Pass.GRAD_INPUT else None
