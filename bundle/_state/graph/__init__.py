"""TensorFlow's object graph: reading it, keeping it true under edits, and making one."""
