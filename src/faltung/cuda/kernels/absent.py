"""The algorithms that only the CPU has. They decline every problem, so that `explain` accounts for every name."""

from typing import ClassVar

from faltung.core.problem import ConvProblem
from faltung.cuda.kernels.convolution import Convolution


class _Absent(Convolution):
    exact: ClassVar[bool] = False

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        return "it runs on the CPU only"


class Winograd(_Absent):
    name: ClassVar[str] = "winograd"


class Fft(_Absent):
    name: ClassVar[str] = "fft"
