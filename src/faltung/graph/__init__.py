"""Whole networks, each run as one native call. A front describes one to a `Graph`, and a `Network` runs it."""

from faltung.graph.build import Graph
from faltung.graph.network import BY_VALUE, Network
from faltung.graph.nodes import Node

__all__ = ["BY_VALUE", "Graph", "Network", "Node"]
