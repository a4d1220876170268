"""The built-in executor: an interpreter over the ops' own NumPy kernels."""

from graphwright.executors.numpy.session import NumpyExecutor

EXECUTOR = NumpyExecutor()
