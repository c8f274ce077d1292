"""`im2col`: the product of `direct` on a patch that is unfolded, with a run for every tap, a block at a time."""

from faltung.core.problem import Pass
from faltung.cpu.kernels.direct import Direct
from faltung.cpu.steps.correlation import Correlation


class Im2col(Direct):
    name = "im2col"
    unfold = True

    def objection(self, c: Correlation) -> str | None:
        return "a transposed convolution folds, as col2im does" if c.problem.kind is Pass.GRAD_INPUT else None
