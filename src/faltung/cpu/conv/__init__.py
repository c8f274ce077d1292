"""The CPU's convolution algorithms. This list feeds selection, `explain`, the tests and the benchmark."""

from faltung.cpu.conv.col2im import Col2im
from faltung.cpu.conv.depthwise import Depthwise
from faltung.cpu.conv.direct import Direct
from faltung.cpu.conv.fft import FFT
from faltung.cpu.conv.generic import Generic
from faltung.cpu.conv.im2col import Im2col
from faltung.cpu.conv.winograd import Winograd

CONVOLUTIONS = (Generic(), Direct(), Depthwise(), Im2col(), Col2im(), Winograd(), FFT())
