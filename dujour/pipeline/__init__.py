"""The steps of the daily pipeline, their dependency graph, and the launchers of training jobs."""
