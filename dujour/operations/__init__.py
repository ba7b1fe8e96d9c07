"""Operator commands: diagnostics, maintenance, manual promotion and moving a workspace."""
