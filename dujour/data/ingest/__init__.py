"""Turns source files and journal entries into a batch of the stored log."""
