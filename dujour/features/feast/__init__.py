"""The Feast repository, and its online store."""
