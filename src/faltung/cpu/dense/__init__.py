"""Matrix products, softmax and norms, attention, and recurrent layers.

All copy a block into the thread's scratch, compute there on whole vectors, and copy the result out with its epilogue.
Only the copies and the broadcast side of a product see the caller's strides, so little code serves every size.
"""

from faltung.cpu.dense.attention import OnlineSoftmaxAttention
from faltung.cpu.dense.matmul import PanelMatmul
from faltung.cpu.dense.recurrent import TimeLoop
from faltung.cpu.dense.rows import RowKernel

MATMUL, ROWS, ATTENTION, RECURRENCE = (PanelMatmul(),), (RowKernel(),), (OnlineSoftmaxAttention(),), (TimeLoop(),)
