"""One module or package for each pass. Each has `run(context)`."""
