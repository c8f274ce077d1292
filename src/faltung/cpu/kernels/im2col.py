"""`im2col`: the product of `direct` on a patch that is unfolded, with a run for every tap, a block at a time."""

from faltung.core.problem import Pass
from faltung.cpu.kernels.direct import Direct
from faltung.cpu.steps.correlation import Correlation

# The smallest block holds a few vectors for each tap.
_MAX_TAPS = 1 << 14


class Im2col(Direct):
    name = "im2col"
    unfold = True

    def objection(self, c: Correlation) -> str | None:
        if c.problem.kind is Pass.GRAD_INPUT:
            return "a transposed convolution folds, as col2im does"
        return f"the kernel has more than {_MAX_TAPS} taps" if c.taps > _MAX_TAPS else None
