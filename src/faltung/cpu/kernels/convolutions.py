"""The CPU's convolution algorithms. This list feeds selection, `explain`, the tests and the benchmark."""

from faltung.cpu.kernels.generic import Generic

CONVOLUTIONS = (Generic(),)
