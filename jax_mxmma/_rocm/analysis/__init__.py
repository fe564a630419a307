"""What can be counted in a kernel without a GPU."""
