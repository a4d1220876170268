"""Options, configs, hardware and the `Target`: all that a user asks of a run."""
