"""The checks on rows, on days, and on the places and users tables."""
