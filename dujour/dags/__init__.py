"""Factories of dujour's Airflow DAGs. This is the only package that imports Airflow."""

from dujour.dags.current_run import DailyRun, get_current_run
from dujour.dags.daily import TaskSource, build_daily_dag
from dujour.dags.maintenance import build_maintenance_dag
from dujour.dags.tuning import build_tuning_dag

__all__ = ["DailyRun", "TaskSource", "build_daily_dag", "build_maintenance_dag", "build_tuning_dag", "get_current_run"]
