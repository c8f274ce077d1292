"""The Triton kernels, and the algorithms that launch them."""
