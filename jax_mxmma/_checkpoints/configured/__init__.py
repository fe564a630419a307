"""Weights that have their scales beside them, and a config that names their producer."""
