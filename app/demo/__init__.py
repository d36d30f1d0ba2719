"""The generated shop of `pgcn demo`."""
