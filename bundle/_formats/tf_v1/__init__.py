"""TensorFlow's format from before the bundle. It is only read."""
