"""Looking at a model, at two, and at what an optimization does to one."""
