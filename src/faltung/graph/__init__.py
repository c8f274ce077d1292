"""Whole networks, each run as one native call. A front end describes one to a `Graph`, and a `Network` runs it.

For sizes that no plan serves, `network.py` calls the description, whose calls of `build.py` make nodes of `ops/`.
`compiler.py` takes those through `passes/` and `layout.py` to the back end, and returns a plan (`plan.py`).
"""

from typing import TYPE_CHECKING

from faltung.core.lazy import lazy_names
from faltung.graph.network import BY_VALUE, FIXED, Network

if TYPE_CHECKING:
    from faltung.graph.build import Graph
    from faltung.graph.ir import Value

__all__ = ["BY_VALUE", "FIXED", "Graph", "Network", "Value"]

__getattr__ = lazy_names(__name__, "build", "ir")
