"""Reads a snapshot, and builds batches and input features from it."""
