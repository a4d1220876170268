"""What `to_jax` returns: a model's file, or a callable of TensorFlow's, as a JAX function."""
