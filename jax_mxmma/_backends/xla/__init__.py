"""Everything that is done in plain JAX operations, and so runs on any platform."""
