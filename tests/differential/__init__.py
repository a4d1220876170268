"""Random graphs, run by TensorFlow before and after they are optimized.

A long run: `python -m tests.differential --seeds 0:5000`.
"""
