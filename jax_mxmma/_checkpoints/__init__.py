"""Reading the checkpoints of other quantisers, and reading and writing our own.

The packages of the `checkpoints` extra are imported inside the functions that need them.
"""
