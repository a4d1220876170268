"""One module for each command, with a function of the same name. Each loads only when it is run."""
