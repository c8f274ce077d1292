"""Cache blocking of convolutions, after BLIS: a macrokernel packs a block, calls a microkernel on it, and stores it.

A `ConvProblem` passes through these files in order:

| File                   | What it does                                                                    |
|------------------------|---------------------------------------------------------------------------------|
| `blocked_algorithm.py` | Takes the cheapest of an algorithm's schedules                                  |
| `correlation.py`       | States the forward pass and the input gradient in one form                      |
| `schedule.py`          | Estimates a microkernel's cost and chooses its blocks, for a bucket of sizes    |
| `sizing.py`            | Fits those blocks to the sizes of the call, lays out the scratch, adds a stage  |
| `macrokernel.py`       | Emits the stage's task from `pack.py`, a microkernel of `cpu/micro`, `store.py` |

For a weight gradient, `weight_gradient.py` and `split_k.py` take the place of the last three.

*Samples* are elements of the input, *taps* are those of the kernel, and *positions* are the places of a window. A
*patch* is the packed input of one block, with its halo and its padding.
"""
