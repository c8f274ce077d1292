"""Whole networks, each run as one native call. A front end describes one to a `Graph`, and a `Network` runs it."""

from faltung.graph.build import Graph
from faltung.graph.ir import Value
from faltung.graph.network import BY_VALUE, FIXED, Network

__all__ = ["BY_VALUE", "FIXED", "Graph", "Network", "Value"]
