"""Mutates the structure of real graphs. Each mutant must give a result or an InputError."""
