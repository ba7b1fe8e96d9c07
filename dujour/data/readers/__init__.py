"""Finds source files, and reads them as text under the canonical column names."""
