"""The feature schema, popularity, and content features of items."""
