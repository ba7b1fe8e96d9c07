"""Reads a SQL table or query as a set of partitions, each of which ingest treats as a JSON Lines file."""
