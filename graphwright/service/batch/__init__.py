"""Job files: many optimizations in one run that can be resumed."""
