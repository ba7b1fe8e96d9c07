"""Networks, objectives, the training loop and export. Runs as `python -m dujour_trainers JOB.json`."""

from dujour.core.process import prepare_environment

prepare_environment()
