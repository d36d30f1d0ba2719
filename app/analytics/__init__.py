"""Variant assignment, serving log buffering, placement reports and experiment statistics."""
