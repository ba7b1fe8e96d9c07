"""Runs a release's SavedModel, and searches its vectors."""
