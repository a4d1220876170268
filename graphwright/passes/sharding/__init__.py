"""Lowers a graph for one device to an SPMD graph for many.

`preparation` flattens the graph and finds its batches. `propagation` gives each value a sharding,
by the `rules` of the ops. `partition` writes the program of one replica, with a collective wherever
a reader needs another sharding. `unrolling` copies that program onto CPUs or GPUs, and `clusters`
wraps it for a TPU.
"""
