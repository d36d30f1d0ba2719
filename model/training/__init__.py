"""One training run: split, fit, validate and refit."""
