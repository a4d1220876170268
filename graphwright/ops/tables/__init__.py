"""What is generated from TensorFlow: its kernels, and the release in which each op appeared."""
