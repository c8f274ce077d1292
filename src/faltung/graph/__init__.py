"""Whole networks, each run as one native call. A front describes one to a `Graph`, and a `Network` runs it."""

from faltung.graph.build import Graph
from faltung.graph.nodes import Node

__all__ = ["Graph", "Node"]
