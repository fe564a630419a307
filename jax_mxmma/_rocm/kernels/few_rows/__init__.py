"""The route for a few rows of `a`, whose operands go straight to registers."""
