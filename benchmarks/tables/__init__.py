"""One module for each table. `run(names)` measures the named models and prints it."""
