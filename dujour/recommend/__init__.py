"""Builds recommendation lists, for the API, the CLI and the offline gate."""
