"""`quantized`: runs an unedited model on packed weights, or under a training recipe."""
