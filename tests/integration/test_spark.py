"""Tests that compare Spark, with two executor processes, against DuckDB on the same files."""

import os
import shutil
from contextlib import closing, nullcontext

import numpy as np
import pandas as pd
import pytest
from pyspark.errors import PythonException

from benchmarks.engines import find_feature_differences
from dujour.core.errors import DataValidationError, UsageError
from dujour.core.settings import (
    AttributeSettings,
    FeatureSettings,
    LogSettings,
    Settings,
    SparkSettings,
    StorageSettings,
)
from dujour.core.workspace import Workspace
from dujour.data.engines import spark_engine
from dujour.data.event_log import EventLog
from dujour.data.journal.factory import open_journal
from dujour.data.stored_tables import DEFAULT_TABLES
from dujour.data.validation.results import validate_days
from dujour.monitoring.daily_update import update_daily_metrics
from dujour.monitoring.metrics import read_daily_metrics
from dujour.operations.diagnostics import run_diagnostics
from dujour.pipeline.steps.ingest import ingest_sources
from tests.support.attributes import compute_features
from tests.support.cloud import BUCKET
from tests.support.helpers import RUN_DAY, SampleWorkspace, get_day, query_event_log
from tests.support.sql_views import compute_views, write_views
from tests.unit.features.test_features import compute_features_at
from tests.unit.features.test_sql_views import CUTOFF, VALUE_QUERIES, order_workspace  # noqa: F401
from tests.unit.monitoring.test_daily_metrics import build_journal_rows, ingest_rows

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("java"), reason="Java is not installed.")]

CLUSTER = SparkSettings(master="local-cluster[2,1,1024]", config={"spark.sql.shuffle.partitions": 3})
ATTRIBUTES = AttributeSettings(
    places={"price": "number", "group": "category"},
    users={"joined": "timestamp"},
    events={"order": "number", "delivered": "boolean"},
)


@pytest.fixture(scope="module")
def spark_session(aws_mock_server):
    """Yield one Spark session for all tests, whose executors access the AWS mock.

    A process keeps its first JVM, with that JVM's environment, so the executors get the AWS variables as settings.
    """
    aws_variables = {f"spark.executorEnv.{name}": os.environ[name] for name in os.environ if name.startswith("AWS_")}
    short_timeouts = {"spark.task.reaper.killTimeout": "3s", "spark.task.reaper.pollingInterval": "1s"}
    cluster = CLUSTER.replace(config=CLUSTER.config | short_timeouts | aws_variables)
    with spark_engine.open_spark_session(cluster) as session, pytest.MonkeyPatch.context() as patch:
        patch.setattr(spark_engine, "open_spark_session", lambda settings: nullcontext(session))
        patch.setattr(spark_engine, "FILE_ROWS", 150)
        yield session


SERVED_IMPRESSION = {
    "user_id": "app",
    "place_id": "p1-2",
    "event": "impression",
    "arm": "champion",
    "scenario": "home",
    "slot_probability": 0.125,
    "requested_count": 10,
}


def generate_varied_events(day):
    """Return events of every type, with tied timestamps, duplicates, invalid rows and attributes."""
    events = SampleWorkspace.generate_visits(day, 200)
    rng = np.random.default_rng(day.toordinal())
    events["timestamp"] = events["timestamp"].dt.floor("3h").astype(str)
    choices = {
        "user_id": [f"u{index}" for index in range(25)] + ["", "é'", "007"],
        "event": ["visit", "visit", "like", "dislike", "click", "conversion", "impression", "teleport"],
        "rating": ["", "", "1", "3,5", "4.1", "5", "9"],
        "session_id": ["", "1", "2"],
        "event_id": [""] * 30 + [f"e{index}" for index in range(10)],
        "category": ["", "bar | café", "park"],
        "lat": ["", "37.5", "-33.9"],
        "lon": ["127.03", "-70.6"],
        "group": ["", "2.0", "b"],
        "order": ["", "12.5", "3", "free"],
        "delivered": ["", "TRUE", "0"],
    }
    events = events.assign(**{name: rng.choice(values, len(events)) for name, values in choices.items()})
    events.loc[:3, ["timestamp", "place_id"]] = [["soon", "x"], ["2999-01-01", "x"], [str(day), "y"], [str(day), "z"]]
    return pd.concat([events, events[:20]], ignore_index=True)


@pytest.fixture
def workspaces(spark_session, aws_mock, tmp_path):
    """Return a DuckDB workspace on disk and a Spark workspace on S3."""
    (tmp_path / "logs").mkdir()
    SampleWorkspace.generate_places().drop(columns="region").assign(vector="1 2", price=2).to_csv(
        tmp_path / "places.csv", index=False
    )
    (tmp_path / "users.csv").write_text("user_id,age,gender,region,joined\nu1,30,f,,1965-03-01\nnew,,,south,\n")
    sources = {name: str(tmp_path / f"{name}.csv") for name in ("places", "users")}
    local_settings = Settings(
        logs=LogSettings(events=str(tmp_path / "logs"), timezone="Asia/Seoul", **sources),
        attributes=ATTRIBUTES,
        features=FeatureSettings(max_likes=9),
    )
    shared_settings = {
        "storage": StorageSettings(url=f"s3://{BUCKET}/workspace"),
        "features": local_settings.features.replace(redis=aws_mock.redis_address),
    }
    return Workspace(tmp_path / "duck", local_settings), Workspace(
        tmp_path / "spark", local_settings.replace(spark=CLUSTER, **shared_settings)
    )


def test_spark_matches_duckdb_in_ingest_validation_and_features(workspaces, spark_session, tmp_path):
    # The second ingest backfills the attributes.
    for days, attributes in (((-3, -2, -1), AttributeSettings()), ((-1, 0), ATTRIBUTES)):
        for day in map(get_day, days):
            generate_varied_events(day).to_csv(tmp_path / "logs" / f"{day}-{len(days)}.csv", index=False)
        for workspace in workspaces:
            with closing(open_journal(workspace)) as journal:
                journal.append([{"user_id": "app", "place_id": "p1-1", "timestamp": f"{get_day(days[0])}T23:30:00Z"}])
                journal.append([SERVED_IMPRESSION | {"timestamp": f"{get_day(days[0])}T23:31:00Z"}])
        duckdb_result, spark_result = (
            ingest_sources(Workspace(workspace.root, workspace.settings.replace(attributes=attributes)))
            for workspace in workspaces
        )
        assert duckdb_result == spark_result
        assert duckdb_result.accepted
        assert duckdb_result.quarantined
        assert duckdb_result.duplicates
    corrected = generate_varied_events(get_day(-2))
    corrected.loc[50:69, "place_id"] = "p5-5"
    corrected.to_csv(tmp_path / "logs" / f"{get_day(-2)}-3.csv", index=False)
    duckdb_result, spark_result = map(ingest_sources, workspaces)
    assert duckdb_result == spark_result
    assert duckdb_result.retracted
    assert len(spark_session.sparkContext._jsc.sc().statusTracker().getExecutorInfos()) == 3  # with the driver
    for table in DEFAULT_TABLES:
        duckdb_result, spark_result = (
            query_event_log(workspace, f"FROM stored_{table} ORDER BY ALL") for workspace in workspaces
        )
        assert duckdb_result == spark_result != []
    assert EventLog.open(workspaces[0]).days == EventLog.open(workspaces[1]).days

    duckdb_result, spark_result = (
        compute_features(workspace, get_day(-1), dimension_batch=1) for workspace in workspaces
    )
    assert duckdb_result.places["price"].null_count < len(duckdb_result.places)
    assert find_feature_differences(duckdb_result, spark_result) == []
    assert all(map(len, (duckdb_result.users, duckdb_result.first_likes, *duckdb_result.extras.values())))
    assert find_feature_differences(duckdb_result, compute_features_at(workspaces[0], RUN_DAY))

    for scale, expected_failures in (((1, 5), set()), ((1, 4), {"rating"})):
        rescaled_workspaces = [
            Workspace(
                workspace.root, workspace.settings.replace(logs=workspace.settings.logs.replace(rating_scale=scale))
            )
            for workspace in workspaces
        ]
        duckdb_result, spark_result = (
            validate_days(workspace, EventLog.open(workspace), RUN_DAY, waive_failures=False)
            for workspace in rescaled_workspaces
        )
        assert duckdb_result == spark_result
        assert set(duckdb_result.days[RUN_DAY].failed) == expected_failures


def test_spark_matches_duckdb_in_sql_views_and_reports_their_errors(spark_session, order_workspace):  # noqa: F811
    def use_spark(**feature_settings):
        settings = order_workspace.settings.replace(spark=CLUSTER, features=FeatureSettings(**feature_settings))
        return Workspace(order_workspace.root, settings)

    write_views(order_workspace, **VALUE_QUERIES)
    assert compute_views(use_spark(), CUTOFF) == compute_views(order_workspace, CUTOFF)

    write_views(order_workspace, unknown="SELECT user_id, entropy(place_id) AS n FROM events GROUP BY 1")
    with pytest.raises(UsageError, match=r"(?i)unknown\.sql failed.*On Spark.*entropy"):
        compute_views(use_spark(), CUTOFF)

    many_events = ", ".join(f"events e{index}" for index in range(25))
    write_views(order_workspace, slow=f"SELECT e0.user_id, count(*) AS n FROM {many_events} GROUP BY 1")
    with pytest.raises(UsageError, match=r"slow\.sql did not finish"):
        compute_views(use_spark(sql_timeout_seconds=2), CUTOFF)
    assert spark_session.sql("SELECT current_timezone() FROM range(1)").collect()[0][0] == "UTC"


def test_spark_matches_duckdb_in_daily_metrics(workspaces):
    for workspace in workspaces:
        update_daily_metrics(workspace, ingest_rows(workspace, build_journal_rows()), RUN_DAY)
    duckdb_result, spark_result = map(read_daily_metrics, workspaces)
    assert duckdb_result == spark_result
    assert spark_result[RUN_DAY].scenarios["home"].click_rate == 0.25


def test_ingest_reports_invalid_file_from_executor(workspaces, tmp_path):
    (tmp_path / "logs" / "a.csv").write_text("who,where\n1,2\n")
    with pytest.raises(DataValidationError, match=r"a\.csv has no column for user_id"):
        ingest_sources(workspaces[1])
    assert EventLog.open(workspaces[1]).number == 0


def test_doctor_runs_a_task_on_an_executor(workspaces):
    assert [diagnostic.ok for diagnostic in run_diagnostics(workspaces[1]) if diagnostic.check == "Spark"] == [True]


def test_ingest_rejects_executor_with_different_version(workspaces, tmp_path, monkeypatch):
    generate_varied_events(RUN_DAY).to_csv(tmp_path / "logs" / "a.csv", index=False)
    monkeypatch.setattr("dujour.__version__", "9.9.9")
    # The shared session bypasses the translation of Spark's errors into DujourError.
    with pytest.raises(PythonException, match=r"the driver has 9\.9\.9"):
        ingest_sources(workspaces[1])
