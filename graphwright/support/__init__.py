"""Plumbing that knows nothing of graphs: safe output, overlapping paths, the standard streams."""
