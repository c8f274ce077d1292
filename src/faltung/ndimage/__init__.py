"""The filters of `scipy.ndimage`, with its signatures, centring, border names and result types.

Any other name of that module is SciPy's own, imported on first use.
"""

from faltung.filters.scipy import forwarder
from faltung.ndimage.arguments import FilterError
from faltung.ndimage.binary_morphology import binary_closing, binary_dilation, binary_erosion, binary_opening
from faltung.ndimage.boxes import uniform_filter, uniform_filter1d
from faltung.ndimage.derivatives import gaussian_gradient_magnitude, gaussian_laplace, laplace, prewitt, sobel
from faltung.ndimage.extremes import maximum_filter, maximum_filter1d, minimum_filter, minimum_filter1d
from faltung.ndimage.gaussian import gaussian_filter, gaussian_filter1d
from faltung.ndimage.grey_morphology import (
    black_tophat,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    morphological_gradient,
    white_tophat,
)
from faltung.ndimage.linear import convolve, convolve1d, correlate, correlate1d
from faltung.ndimage.ranks import median_filter, percentile_filter, rank_filter

__all__ = [
    "FilterError",
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_opening",
    "black_tophat",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "percentile_filter",
    "prewitt",
    "rank_filter",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
    "white_tophat",
]

__getattr__ = forwarder("ndimage")
