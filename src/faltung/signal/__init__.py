"""The convolutions and the resampling of `scipy.signal`, with its signatures, centring and result types.

Any other name of that module is SciPy's own, imported on first use.
"""

from faltung.filters.scipy import forwarder
from faltung.signal.convolution import convolve, convolve2d, correlate, correlate2d, fftconvolve, oaconvolve
from faltung.signal.resampling import resample_poly, upfirdn

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "oaconvolve",
    "resample_poly",
    "upfirdn",
]

__getattr__ = forwarder("signal")
