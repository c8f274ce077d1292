"""Running a module's `forward` as graphs, without its Python.

| Step | File |
|---|---|
| The first call runs in PyTorch, and each call on a tensor is recorded | `recording.py` |
| Meanwhile the Python is audited for side effects, and what it can read is noted | `audit.py`, `snapshot.py` |
| It runs once more with no arithmetic, to find how its numbers follow from sizes | `rehearsal.py` |
| The trace is cut into constants, regions for our graph, and calls for PyTorch | `dataflow.py`, `partition.py` |
| The first call is taken back if it can be, and made again by those steps | `rollback.py` |
| Later calls check that nothing has changed, and run those steps | `guard.py`, `replay.py` |
| In training a region is one node of autograd, and statistics are updated last | `training.py`, `statistics.py` |

`cache.py` drives these steps, and `rules/` describes PyTorch's functions to a graph.
"""
