"""The CPU's convolution algorithms. This list feeds selection, `explain`, the tests and the benchmark."""

from faltung.cpu.kernels.col2im import Col2im
from faltung.cpu.kernels.depthwise import Depthwise
from faltung.cpu.kernels.direct import Direct
from faltung.cpu.kernels.fft import FFT
from faltung.cpu.kernels.generic import Generic
from faltung.cpu.kernels.im2col import Im2col
from faltung.cpu.kernels.winograd import Winograd

CONVOLUTIONS = (Generic(), Direct(), Depthwise(), Im2col(), Col2im(), Winograd(), FFT())
