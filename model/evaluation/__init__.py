"""Offline evaluation: splits, the temporal replay, metrics and baselines."""
