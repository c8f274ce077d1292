"""The convolutions, filters and resampling of `scipy.signal`, with its signatures, centring and result types.

Any other name of that module is SciPy's own, imported on first use.
"""

from faltung.filters.scipy import forwarder
from faltung.signal.convolution import convolve, convolve2d, correlate, correlate2d, fftconvolve, oaconvolve
from faltung.signal.fir import filtfilt, lfilter
from faltung.signal.medians import medfilt, medfilt2d
from faltung.signal.resampling import decimate, resample_poly, upfirdn
from faltung.signal.savitzky_golay import savgol_filter

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "decimate",
    "fftconvolve",
    "filtfilt",
    "lfilter",
    "medfilt",
    "medfilt2d",
    "oaconvolve",
    "resample_poly",
    "savgol_filter",
    "upfirdn",
]

__getattr__ = forwarder("signal")
