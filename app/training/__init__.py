"""The training schedule, and one run: load, fit, validate, publish."""
