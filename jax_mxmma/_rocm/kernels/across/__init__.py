"""The kernel that multiplies across the blocks of `b`: `a @ b`, where others do `a @ b.T`."""
