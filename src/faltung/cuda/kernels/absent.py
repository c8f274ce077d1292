"""The algorithms that only the CPU has. They decline every problem, so that `explain` accounts for every name."""

from typing import ClassVar

from faltung.core.problem import ConvProblem
from faltung.cuda.kernels.convolution import CudaConvolution


class _CpuOnly(CudaConvolution):
    exact: ClassVar[bool] = False

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        return "it runs on the CPU only"


class CudaWinograd(_CpuOnly):
    name: ClassVar[str] = "winograd"


class CudaFft(_CpuOnly):
    name: ClassVar[str] = "fft"
