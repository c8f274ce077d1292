"""The filters of `scipy.ndimage`, with its signatures, centring, border names and result types.

Any other name of that module is SciPy's own, imported on first use.
"""

from faltung.filters.scipy import forwarder
from faltung.ndimage.arguments import FilterError
from faltung.ndimage.boxes import (
    maximum_filter,
    maximum_filter1d,
    minimum_filter,
    minimum_filter1d,
    uniform_filter,
    uniform_filter1d,
)
from faltung.ndimage.derivatives import gaussian_gradient_magnitude, gaussian_laplace, laplace, prewitt, sobel
from faltung.ndimage.gaussian import gaussian_filter, gaussian_filter1d
from faltung.ndimage.linear import convolve, convolve1d, correlate, correlate1d

__all__ = [
    "FilterError",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "minimum_filter",
    "minimum_filter1d",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

__getattr__ = forwarder("ndimage")
