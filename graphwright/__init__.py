"""TensorFlow's graph optimizer as a tool of its own."""
