"""All SQL: the event log, analytics, the catalog and the model registry."""
