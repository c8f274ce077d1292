"""Running compiled kernels: programs, threads and scratch memory."""
