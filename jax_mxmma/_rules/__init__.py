"""The primitives, and their batching, derivatives and sharding."""
