"""The IR lowered to JAX, and so compiled by XLA for a CPU, GPU or TPU. It needs no TensorFlow."""

import os

# Otherwise the TPU runtime, where it is installed, asks a cloud's metadata server about itself.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")

from graphwright.executors.xla.session import XlaExecutor

EXECUTOR = XlaExecutor()
