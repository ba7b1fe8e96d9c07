"""dujour's daily Airflow DAG for the workspace at DUJOUR_WORKSPACE, with the tasks of its `dags/dujour_daily.py`."""

from dujour.dags.dag_file import load_daily_dags

globals().update(load_daily_dags())  # Airflow collects the DAGs in a file's variables.
