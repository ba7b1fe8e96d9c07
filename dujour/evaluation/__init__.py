"""Holdout splits, offline metrics and the offline gate."""
