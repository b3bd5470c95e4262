"""From an op's plan to running Triton kernels."""
