"""The convolutions, filters and resampling of `scipy.signal`, with its signatures, centring and result types.

Any other name of that module is SciPy's own, imported on first use.

Every function and method but `method="direct"` takes the algorithm with the lowest estimated cost. Under the FFT the
rounding error follows the magnitude of a whole block, as in SciPy's transforms, but a NaN or an infinity stays in its
windows, with no warning. A kernel about as large as its input, as in an autocorrelation, needs about four times the
memory of the full result during the call.

A result has NumPy's promotion of the two arguments, either of which may be a Dask array. `convolve` keeps integers
exact and wraps them, while `fftconvolve`, `oaconvolve` and `lfilter` always give floats. `savgol_filter` fits with
Legendre polynomials, so long windows of a high order stay accurate. It refuses complex input, whose imaginary part
SciPy drops. Around an infinite sample, `filtfilt` may give NaN where SciPy gives infinity, or the reverse.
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
