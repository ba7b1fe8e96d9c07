"""Schemas, settings, errors and time, which every other package shares."""
