"""The filters of `scipy.ndimage`, with its signatures, centring, border names and result types.

Any other name of that module is SciPy's own, imported on first use.

Inputs are bools, integers, and real or complex floats of up to 64 bits a part, in any memory order, or nested lists. A
kernel may extend along up to six axes, and may be longer than the input. An axis where it has length 1 adds no
arithmetic. The result has the input's type, unless `output` is another type or an array.

Besides rounding, these results differ from SciPy's:

- A NaN stays in its windows, where SciPy's `uniform_filter` fills the rest of the row. It wins a maximum or a minimum.
  In any other rank it sorts last, where SciPy's result depends on its place in the window.
- A zero weight spreads no NaN, though it does in SciPy's `correlate1d` and `convolve1d`. Only an exact zero counts,
  while SciPy's `correlate` also drops weights that are NaN or at most 2.2e-16.
- A rank keeps to its footprint for an input of one axis too, where SciPy 1.17 takes all of its elements for true.
- `sobel` and `prewitt` of uint64 wrap as for any unsigned type. SciPy's overflow beside a negative difference.
- The passes of a separable filter are not rounded in between, and float16 is taken.

Masked, `longdouble` and object arrays raise `DTypeError`, and an axis out of range NumPy's `AxisError`. Other errors
are a `ShapeError`, which is a `ValueError`, and a `RuntimeError` too where SciPy's is.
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
