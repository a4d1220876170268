"""Facts about a graph: effects, shapes and values, reachability, well-formedness."""
