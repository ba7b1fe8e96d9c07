"""dujour's maintenance tasks as an Airflow DAG, for the workspace at DUJOUR_WORKSPACE."""

from dujour.dags import build_maintenance_dag

dag = build_maintenance_dag()
