"""Lowers a graph for one device to a graph for many, by sharding propagation.

`planning` gives each value a form, by the `rules` of the ops. `partition` writes the program of one
replica, with an exchange wherever a reader needs another form. `unrolling` copies that program onto
CPUs or GPUs, and `clusters` wraps it for a TPU.
"""
