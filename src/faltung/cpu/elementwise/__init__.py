"""Maps and reductions: what lies between a network's convolutions."""

from faltung.cpu.elementwise.maps import Mapping
from faltung.cpu.elementwise.reduce import Reducing

MAPS, REDUCTIONS = (Mapping(),), (Reducing(),)
