"""The meta-optimizer: from a config to a plan, to a run, to a report."""
