"""What every layer shares: formats, packing, recipes and problems."""
