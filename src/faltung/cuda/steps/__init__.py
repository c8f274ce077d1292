"""The parts that kernels share, each a description made on the host and the device functions that read it."""
