"""A pytest plug-in that hides the packages which a machine with a GPU may lack."""

import sys

for name in ("platformdirs", "llvmlite", "ml_dtypes", "scipy", "hypothesis", "dask"):
    sys.modules[name] = None
