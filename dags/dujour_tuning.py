"""dujour's weekly tuning as an Airflow DAG, for the workspace at DUJOUR_WORKSPACE."""

from dujour.dags import build_tuning_dag

dag = build_tuning_dag()
