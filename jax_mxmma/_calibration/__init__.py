"""`quantize_model`: chooses the scales and roundings of a model from sample inputs."""
