"""Runs dujour on one machine, with its servers as child processes. It includes the demo."""
