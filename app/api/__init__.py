"""The HTTP API: thin routes, their schemas, and who may call them."""
