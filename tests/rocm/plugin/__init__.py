"""Compiles with JAX's real ROCm plugin, on a machine with no GPU and no ROCm. Nothing runs."""
