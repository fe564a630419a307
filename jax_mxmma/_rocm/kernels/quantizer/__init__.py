"""The quantising kernel."""
