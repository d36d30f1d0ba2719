"""The `pgcn` command."""
