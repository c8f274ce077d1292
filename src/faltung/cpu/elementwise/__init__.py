"""Element-wise work, reductions and scans: what lies between a network's convolutions."""

from faltung.cpu.elementwise.along_axis import ArgReduceAlgorithm, CumSumAlgorithm
from faltung.cpu.elementwise.elementwise import ElementwiseAlgorithm
from faltung.cpu.elementwise.reduce import ReduceAlgorithm

ELEMENTWISE, REDUCTIONS = (ElementwiseAlgorithm(),), (ReduceAlgorithm(),)
ARG_REDUCTIONS, CUMULATIVE_SUMS = (ArgReduceAlgorithm(),), (CumSumAlgorithm(),)
