"""The dashboard: server-rendered pages over the same store and ranking path as the API."""
