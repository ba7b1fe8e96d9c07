"""The second-stage click model."""
