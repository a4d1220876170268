"""Plumbing that knows nothing of graphs: errors, limits, text, safe output, worker processes."""
