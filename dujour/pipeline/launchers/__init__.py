"""Starts training jobs, as local processes or on SageMaker."""
