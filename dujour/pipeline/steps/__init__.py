"""One module for each task of the daily DAG."""
