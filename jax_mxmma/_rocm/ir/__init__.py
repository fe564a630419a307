"""What kernels are written in: MLIR values, tiles, LDS and decoding."""
