"""The deployment state: what serves, how users are assigned to arms, and how that changes."""
