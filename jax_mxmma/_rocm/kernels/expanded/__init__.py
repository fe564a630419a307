"""The expanded route, which writes operands to a workspace as bfloat16, and multiplies that."""
