"""Placements, experiments, the serving log, and the metrics attributed to them."""
