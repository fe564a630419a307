"""From a kernel's text to a linked code object, through a cache."""
