"""Chooses, compiles and simulates the NVIDIA kernels of csrc/cuda. It imports no JAX."""
