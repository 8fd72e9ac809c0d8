"""TensorFlow's formats: bundles, V1 checkpoints, the state file and the object graph."""
