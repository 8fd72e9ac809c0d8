"""What TensorFlow keeps in and beside a bundle: the object graph and the state file."""
