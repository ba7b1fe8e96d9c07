"""The HTTP API. Runs as `python -m dujour_serving WORKSPACE HOST PORT WORKERS`."""
