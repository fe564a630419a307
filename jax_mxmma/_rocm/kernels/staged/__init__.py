"""The staged route, whose tiles of K pass through LDS."""
