"""Facts as data: chips, their matrix instructions, and which lane holds what."""
