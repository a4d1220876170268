"""Plumbing that knows nothing of graphs: safe output, paths, standard streams, worker processes."""
