"""Gather and scatter with checked bounds, and counting along an axis."""

from faltung.core.indexing import GatherProblem, IotaProblem, ScatterProblem
from faltung.cpu.indexing.iota import IotaAlgorithm
from faltung.cpu.indexing.selection import GatherAlgorithm, ScatterAlgorithm

INDEXING = {GatherProblem: (GatherAlgorithm(),), ScatterProblem: (ScatterAlgorithm(),), IotaProblem: (IotaAlgorithm(),)}
