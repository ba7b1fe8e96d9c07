"""Tests of the S3 store, against moto's server. Each simulated host has its own local directory."""

import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.core.errors import DataValidationError, UnavailableError, UsageError
from dujour.core.redis_connection import connect_redis
from dujour.core.settings import FeatureSettings, LogSettings, Settings, StorageSettings, parse_settings
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.journal.factory import open_journal
from dujour.data.journal.interactions import Interaction
from dujour.data.readers.sources import find_files
from dujour.deployment.run_status import StartKind, read_latest_steps, record_start_status
from dujour.deployment.state_store import read_state, update_state
from dujour.monitoring.attention import find_alerts
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.storage import cache_eviction
from dujour.storage.factory import get_store
from tests.support.cloud import BUCKET, build_s3_error
from tests.support.helpers import query_event_log, run_cli_json, wait_until

HEADER = "user_id,place_id,timestamp\n"


@pytest.fixture
def create_host(aws_mock, tmp_path):
    def create_workspace(name, lease_seconds=4):
        storage = StorageSettings(url=f"s3://{BUCKET}/workspace/", lease_seconds=lease_seconds)
        logs = LogSettings(events=f"s3://{BUCKET}/input/events")
        return Workspace(
            tmp_path / name,
            Settings(logs=logs, storage=storage, features=FeatureSettings(redis=aws_mock.redis_address)),
        )

    return create_workspace


def put_input_object(aws_mock, name, body):
    aws_mock.create_client("s3").put_object(Bucket=BUCKET, Key=f"input/{name}", Body=body)


def increment_interventions(workspace):
    return update_state(workspace, lambda state: state.replace(intervention_count=state.intervention_count + 1))


def test_update_state_serializes_concurrent_updates(create_host):
    read_barrier = threading.Barrier(2)

    def claim_run(name):
        def set_run(state):
            if state.run is None:
                read_barrier.wait(20)
            return state if state.run else state.replace(run=name)

        return update_state(create_host(name), set_run).run

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(claim_run, "ab")) == {read_state(create_host("c")).run}
        list(pool.map(increment_interventions, map(create_host, "ab" * 8)))
    assert (read_state(create_host("c")).intervention_count, read_state(create_host("c")).revision) == (16, 17)


@pytest.mark.parametrize("is_deleted", [True, False])
def test_read_state_recovers_latest_revision_from_replica(aws_mock, create_host, is_deleted):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(increment_interventions, map(create_host, "ab" * 3)))
    location = {"Bucket": BUCKET, "Key": "workspace/store/state.json"}
    if is_deleted:
        aws_mock.create_client("s3").delete_object(**location)
    else:
        aws_mock.create_client("s3").put_object(**location, Body=b'{"format"')
    assert read_state(create_host("c")).intervention_count == 6
    assert b'"intervention_count": 6' in aws_mock.create_client("s3").get_object(**location)["Body"].read()


def test_update_state_applies_change_once_when_response_is_lost(aws_mock, create_host):
    def drop_response(request, forward_request):
        response = forward_request()
        if request.method != "PUT":
            return response
        aws_mock.fault_injector = None
        increment_interventions(create_host("b"))
        return build_s3_error("InternalError", 500)

    aws_mock.fault_injector = drop_response
    increment_interventions(create_host("a"))
    assert read_state(create_host("c")).intervention_count == 2


def test_lock_is_held_while_renewed_and_blocks_writes_after_takeover(aws_mock, create_host):
    first_host = create_host("a", 1)
    second_host = create_host("b", 1)

    def take_over_lock():
        with get_store(second_host).acquire_lock(second_host.paths.data / "work"):
            increment_interventions(second_host)

    with ThreadPoolExecutor(1) as pool, get_store(first_host).acquire_lock(first_host.paths.data / "work"):
        takeover = pool.submit(take_over_lock)
        time.sleep(2)
        assert not takeover.done()
        aws_mock.create_client("s3").put_object(
            Bucket=BUCKET, Key="workspace/store/.work.lock", Body=b"of a host that then died"
        )
        takeover.result(20)
        with pytest.raises(UnavailableError, match="another has acquired its lease"):
            increment_interventions(first_host)
    assert read_state(first_host).intervention_count == 1
    assert not aws_mock.list_object_keys("workspace/store/.work")


def test_step_on_another_host_shows_as_killed_once_its_lease_has_expired(aws_mock, create_host):
    first_host = create_host("a", 30)
    with record_start_status(first_host, StartKind.TRIGGER):
        [running_status] = read_latest_steps(create_host("b", 30))
    assert running_status.state == "running"

    get_store(first_host).write_record(
        first_host.paths.step_statuses / "trigger.json", running_status.replace(step="trigger")
    )
    aws_mock.create_client("s3").put_object(
        Bucket=BUCKET, Key="workspace/store/steps/.trigger.lock", Body=b"of a host that then died"
    )
    assert find_alerts(create_host("b", 30)) == []
    wait_until(lambda: [alert.code for alert in find_alerts(create_host("b", 1))] == ["run_killed"])


def test_find_files_matches_on_s3_and_disk(aws_mock, tmp_path):
    names = ["a.csv", "2026/b c.csv.gz", "2026/deep/d.jsonl", "_SUCCESS", "_temporary/e.csv", ".f.csv", "notes.md"]
    for name in (*(f"events/{file_name}" for file_name in names), "events-old/z.csv"):
        put_input_object(aws_mock, name, b"")
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for source in ("events", "events/", "events/a.csv", "events/*.csv", "*/**/*.jsonl", "events/202?/*.gz"):
        s3_paths = [
            str(path).removeprefix(f"s3://{BUCKET}/input/")
            for path in find_files(f"s3://{BUCKET}/input/{source}", tmp_path)
        ]
        assert s3_paths == [str(path.relative_to(tmp_path)) for path in find_files(source, tmp_path)] != []


def test_concurrent_ingests_store_each_event_once(aws_mock, create_host, tmp_path):
    put_input_object(aws_mock, "events/a.csv.gz", gzip.compress(f"{HEADER}u,p,2026-03-01\nu,q,never\n".encode()))
    with ThreadPoolExecutor(3) as pool:
        assert sorted(report.accepted for report in pool.map(ingest_batch, map(create_host, "abc"))) == [0, 0, 1]
    assert query_event_log(create_host("d"), "SELECT file FROM stored_quarantine") == [
        (f"s3://{BUCKET}/input/events/a.csv.gz",)
    ]
    assert run_cli_json(tmp_path, "init", "new", "--events", f"s3://{BUCKET}/input/events")["events"]["rows"] == 2
    put_input_object(aws_mock, "events/b.csv", b"who,where\n1,2\n")
    with pytest.raises(DataValidationError, match=f"s3://{BUCKET}/input/events/b.csv has no column"):
        ingest_batch(create_host("a"))


def test_partial_batch_upload_is_invisible_and_removed_by_next_ingest(aws_mock, create_host):
    put_input_object(aws_mock, "events/a.csv", f"{HEADER}u,p,2026-03-01\nu,q,2026-03-02\n")
    aws_mock.fault_injector = lambda request, forward_request: (
        build_s3_error("Out", 400) if request.path.endswith("manifest.json") else forward_request()
    )
    with pytest.raises(UnavailableError, match=f"s3://{BUCKET}/workspace cannot be used"):
        ingest_batch(create_host("a"))
    aws_mock.fault_injector = None
    second_host = create_host("b")
    assert len(aws_mock.list_object_keys("workspace/store/logs/")) == 3
    assert (
        EventLog.open(second_host).number
        == get_store(second_host).get_latest_number(second_host.paths.data / "logs")
        == 0
    )
    put_input_object(aws_mock, "events/a.csv", f"{HEADER}u,r,2026-03-02\n")
    assert ingest_batch(second_host).batch == 1
    assert len(aws_mock.list_object_keys("workspace/store/logs/")) == 3
    assert query_event_log(create_host("a"), "SELECT place_id FROM stored_events") == [("r",)]


def test_cached_copy_tracks_object_and_is_evicted_after_its_removal(aws_mock, create_host):
    first_host = create_host("a")
    second_host = create_host("b")
    for text in ("first", "again"):
        with get_store(first_host).write_atomically(first_host.paths.data / "runs/x/note") as staging_path:
            staging_path.write_text(text)
        assert get_store(second_host).pull_path(second_host.paths.data / "runs/x/note").read_text() == text
    get_store(first_host).remove_path(first_host.paths.data / "runs/x")
    cache_eviction.evict_stale_copies(second_host)
    assert (second_host.paths.data / "runs/x/note").exists()
    cache_eviction.evict_stale_copies(second_host, idle_seconds=-5)
    assert list((second_host.paths.data / "runs").iterdir()) == []


def test_parse_settings_rejects_missing_dependent_settings():
    with pytest.raises(UsageError, match=r"x: `storage.url` needs `features.redis`"):
        parse_settings({"storage": {"url": "s3://bucket"}}, "x")
    with pytest.raises(UsageError, match=r"needs `sagemaker.role` and `storage.url`"):
        parse_settings({"sagemaker": {"image": "image"}}, "x")


INTERACTIONS = st.builds(
    Interaction,
    st.sampled_from(["p", "a place", '"é"']),
    st.sampled_from(["visit", "like", "dislike"]),
    st.sampled_from([None, 4.5]),
    st.sampled_from([1e9, 1e9 + 1e-6, 2e9]),
)


@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from(["user u", "session s"]), INTERACTIONS), max_size=5), min_size=1, max_size=5
    )
)
def test_redis_journal_matches_sqlite_journal(aws_mock, create_host, tmp_path_factory, entries):
    connect_redis(aws_mock.redis_address, 5).flushall()

    def run_operations(workspace):
        with closing(open_journal(workspace)) as journal:
            for interactions in entries:
                journal.append([interaction._asdict() for _, interaction in interactions], interactions)
            results = [
                journal.read_recent(["user u", "session s"]),
                [rows for _, rows in journal.read_entries_after(0)],
            ]
            middle_cursor = journal.read_entries_after(0)[len(entries) // 2][0]
            results.append([rows for _, rows in journal.read_entries_after(middle_cursor)])
            journal.discard_entries(middle_cursor)
            journal.prune_recent(middle_cursor, datetime.fromtimestamp(2e9, UTC))
            return [
                *results,
                journal.read_recent(["session s", "user u"]),
                [rows for _, rows in journal.read_entries_after(0)],
            ]

    assert run_operations(create_host("a")) == run_operations(Workspace(tmp_path_factory.mktemp("journal"), Settings()))


def test_ingest_reads_events_posted_after_redis_data_loss(aws_mock, create_host):
    for user in "uv":
        with closing(open_journal(create_host(user))) as journal:
            journal.append([{"user_id": user, "place_id": "p", "timestamp": "2026-03-01"}])
        assert ingest_sources(create_host("c")).accepted == 1
        connect_redis(aws_mock.redis_address, 5).flushall()
