"""What TensorRT made of a model, read from layer info, profiles and logs. Nothing here runs anything."""
