"""SQL tables and queries as sources, on a real PostgreSQL server and on SQLite."""

import pickle
import random
import socket
import sqlite3
from collections import Counter
from contextlib import closing
from urllib.parse import quote

import httpx
import pytest

from dujour.core.errors import DataValidationError, DujourError, UsageError
from dujour.core.schema import SCHEMA
from dujour.core.settings import parse_settings
from dujour.core.workspace import Workspace
from dujour.data.ingest import batch_writer
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.readers.database import queries
from dujour_serving.dashboard.rendering import PAGE_PATHS
from tests.support.helpers import (
    RUN_DAY,
    SampleWorkspace,
    get_day,
    query_event_log,
    run_api_server,
    run_cli,
    run_cli_json,
    run_webhook_receiver,
)
from tests.support.postgres import PASSWORD, run_postgres

pytestmark = pytest.mark.slow

ENCODED_PASSWORD = quote(PASSWORD, safe="")
SECRET_PREFIX = "s3cret"  # Both forms of the password start with it.


@pytest.fixture(scope="module")
def postgres_server():
    with run_postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server, monkeypatch):
    """Return the server with one empty table, `orders`, and its password in the variable DB_PASSWORD."""
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    postgres_server.execute(
        """DROP SCHEMA public CASCADE; CREATE SCHEMA public;
        CREATE TABLE orders (user_id text, place_id text, timestamp timestamptz, id serial)"""
    )
    return postgres_server


def create_sql_workspace(root, postgres, database=None, attributes=None, **log_settings):
    values = {
        "logs": {"events": "sql:orders"} | log_settings,
        "database": {"url": postgres.format_url("${DB_PASSWORD}")} | (database or {}),
        "attributes": attributes or {},
    }
    return Workspace(root, parse_settings(values, "the test"))


def insert_orders(connection, *rows):
    """Insert an order by the user `u` for each (place, day and time in March 2026, UTC)."""
    values = ", ".join(f"('u', '{place_id}', '2026-03-{time}+00')" for place_id, time in rows)
    connection.execute(f"INSERT INTO orders VALUES {values}")


def list_places(workspace):
    return "".join(place for (place,) in query_event_log(workspace, "SELECT place_id FROM stored_events ORDER BY 1"))


def test_ingest_stores_row_that_commits_after_later_rows(tmp_path, postgres):
    workspace = create_sql_workspace(tmp_path, postgres)
    with postgres.connect(autocommit=False) as slow_transaction:
        insert_orders(slow_transaction, ("a", "01 09:00"))
        insert_orders(postgres, ("b", "01 10:00"), ("c", "10 10:00"), ("d", "20 10:00"))
        assert ingest_batch(workspace).accepted == 3
    report = ingest_batch(workspace)
    assert (report.accepted, report.duplicates) == (1, 1)  # Only the first day was fetched again.
    assert list_places(workspace) == "abcd"
    assert ingest_batch(workspace).model_dump(include={"batch", "duplicates"}) == {"batch": 2, "duplicates": 0}


def test_ingest_limits_late_rows_to_lookback_days(tmp_path, postgres):
    workspace = create_sql_workspace(tmp_path, postgres, {"lookback_days": 5, "mirror_deletes": True})
    insert_orders(postgres, ("a", "01 10:00"), ("b", "10 10:00"), ("c", "20 10:00"))
    ingest_batch(workspace)
    insert_orders(postgres, ("x", "02 10:00"), ("d", "15 10:00"))
    ingest_batch(workspace)
    assert list_places(workspace) == "abcd"
    ingest_batch(workspace, ["database:events"])
    assert list_places(workspace) == "abcdx"


def test_ingest_replaces_updated_rows_and_keeps_purged_ones(tmp_path, postgres):
    workspace = create_sql_workspace(tmp_path, postgres, timezone="Asia/Seoul")
    insert_orders(postgres, ("a", "01 10:00"), ("b", "02 01:00"), ("c", "02 02:00"), ("d", "02 03:00"))
    insert_orders(postgres, ("e", "03 01:00"), ("f", "03 23:00"))
    ingest_batch(workspace)
    postgres.execute(
        """DELETE FROM orders WHERE place_id IN ('a', 'c');
        UPDATE orders SET place_id = 'g', timestamp = '2026-03-03 02:00Z' WHERE place_id = 'f'"""
    )
    assert ingest_batch(workspace).retracted == 1
    insert_orders(postgres, ("h", "01 10:00"))
    ingest_batch(create_sql_workspace(tmp_path, postgres, timezone="Asia/Seoul", events="sql:TABLE orders;"))
    assert list_places(workspace) == "abcdegh"


@pytest.mark.parametrize("seed", range(2))
def test_ingest_with_mirror_deletes_matches_table_after_random_changes(tmp_path, postgres, seed):
    rng = random.Random(seed)
    workspace = create_sql_workspace(tmp_path, postgres, {"mirror_deletes": True}, timezone="America/New_York")
    query = "SELECT place_id, extract(epoch FROM timestamp)::int FROM {}"
    for step in range(4):
        postgres.execute(
            f"""DELETE FROM orders WHERE id % 4 = {rng.randrange(4)};
            UPDATE orders SET timestamp = timestamp + interval '{rng.randint(-30, 30)} hours' WHERE id % 3 = {step}"""
        )
        insert_orders(postgres, *((f"p{step}-{n}", f"0{rng.randint(2, 4)} {rng.randrange(24)}:00") for n in range(4)))
        ingest_batch(workspace)
        with postgres.connect() as connection:
            expected_rows = connection.execute(query.format("orders")).fetchall()
        assert Counter(query_event_log(workspace, query.format("stored_events"))) == Counter(expected_rows)


def test_ingest_stops_if_rows_are_purged_during_read(tmp_path, postgres, monkeypatch):
    workspace = create_sql_workspace(tmp_path, postgres)
    insert_orders(postgres, ("a", "01 10:00"), ("b", "01 11:00"))
    ingest_batch(workspace)
    insert_orders(postgres, ("c", "01 12:00"))

    def purge_after_listing(*arguments):
        postgres.execute("DELETE FROM orders WHERE place_id < 'c'")
        return {}

    with monkeypatch.context() as patch:
        patch.setattr(batch_writer, "list_deleted_files", purge_after_listing)
        with pytest.raises(DujourError, match="were deleted while it was read"):
            ingest_batch(workspace)
    ingest_batch(workspace)
    assert list_places(workspace) == "abc"


def test_ingest_quarantines_invalid_rows_until_they_are_corrected(tmp_path, postgres):
    workspace = create_sql_workspace(tmp_path, postgres)
    postgres.execute(
        "INSERT INTO orders VALUES ('u', 'a', NULL), ('u', 'b', 'infinity'), ('u', NULL, '2026-03-01 10:00Z')"
    )
    ingest_batch(workspace)
    assert query_event_log(workspace, "SELECT file, code FROM stored_quarantine ORDER BY 1") == [
        ("database:events/2026-03-01", "missing_id"),
        ("database:events/infin", "invalid_timestamp"),
        ("database:events/null", "missing_timestamp"),
    ]
    postgres.execute("UPDATE orders SET timestamp = '2026-03-01 10:00Z', place_id = coalesce(place_id, 'c')")
    ingest_batch(workspace)
    assert list_places(workspace) == "abc"
    assert query_event_log(workspace, "FROM stored_quarantine") == []


@pytest.mark.parametrize(
    "time_sql",
    [
        "timestamp",
        "timestamp AT TIME ZONE 'Asia/Seoul'",
        "(extract(epoch FROM timestamp) * 1000)::bigint",
        "to_char(timestamp AT TIME ZONE 'Asia/Seoul', 'YYYY/MM/DD HH24:MI')",
    ],
)
def test_ingest_reads_each_timestamp_type_in_batches(tmp_path, postgres, monkeypatch, time_sql):
    monkeypatch.setattr(queries, "BATCH_BYTES", 1)
    source = (
        f"""sql:SELECT user_id, place_id, {time_sql} AS "Ordered "" At" FROM orders WHERE user_id LIKE '%u' -- :x"""
    )
    settings = {"timezone": "Asia/Seoul", "encoding": "utf-16", "columns": {"timestamp": 'ordered " at'}}
    workspace = create_sql_workspace(tmp_path, postgres, events=source, **settings)
    insert_orders(postgres, ("김", "02 01:00"), ("b", "02 01:00"), ("c", "04 20:00"))
    ingest_batch(workspace)
    events = query_event_log(workspace, "SELECT place_id, epoch(timestamp) FROM stored_events ORDER BY seq")
    assert events == [("김", 1772413200), ("b", 1772413200), ("c", 1772654400)]


def test_ingest_reads_json_paths_and_backfills_attribute(tmp_path, postgres):
    postgres.execute(
        """ALTER TABLE orders ADD details json;
        INSERT INTO orders (user_id, timestamp, details) VALUES
            ('u', '2026-03-01 10:00Z', E'{"venue":\\n{"id": 7, "total": 12.5}}'), ('u', '2026-03-02 10:00Z', NULL)"""
    )
    columns = {"place_id": "details.venue.id"}
    assert ingest_batch(create_sql_workspace(tmp_path, postgres, columns=columns)).reasons == {"place_id is empty": 1}
    columns["total"] = "details.venue.total"
    workspace = create_sql_workspace(tmp_path, postgres, attributes={"events": {"total": "number"}}, columns=columns)
    ingest_batch(workspace)
    assert query_event_log(workspace, "SELECT place_id, total FROM stored_events") == [("7", 12.5)]


def test_accept_applies_held_update_of_sql_places(tmp_path, postgres):
    postgres.execute(
        """CREATE TABLE "My Places" AS SELECT n AS place_id, 'Name ' || n AS name, ARRAY['a, b', 'c'] AS category
        FROM generate_series(1, 12) n"""
    )
    settings = create_sql_workspace(tmp_path, postgres, places='sql:public."My Places"').settings
    workspace = Workspace.create(tmp_path, settings)
    assert ingest_batch(workspace).places == 12
    assert ingest_batch(workspace).places == 0
    postgres.execute("""UPDATE "My Places" SET name = 'Renamed'""")
    assert "places" in ingest_batch(workspace).held
    run_cli(tmp_path, "accept", "places")
    assert query_event_log(workspace, "SELECT DISTINCT name, category FROM stored_places") == [("Renamed", "a, b|c")]


def test_partition_is_pickled_for_executors_without_password(tmp_path, postgres):
    insert_orders(postgres, ("a", "01 10:00"))
    [partition] = queries.list_partitions(
        "sql:orders", SCHEMA.event_file, create_sql_workspace(tmp_path, postgres).settings
    )
    content = pickle.dumps(partition)
    assert SECRET_PREFIX.encode() not in content
    assert b'"place_id":"a"' in next(queries.fetch_batches(pickle.loads(content))).content


@pytest.mark.parametrize(
    ("source", "error_class", "expected_message"),
    [
        ("sql:missing", UsageError, 'database:events cannot be read: relation "missing" does not exist'),
        ("sql:SELECT id FROM orders", DataValidationError, "database:events has no column for user_id"),
        ("sql:SELECT *, 1 AS place_id FROM orders", DataValidationError, "2 columns named place_id"),
        ("sql:SELECT *, nextval('orders_id_seq') FROM orders", DujourError, "read-only transaction"),
        ("sql:SELECT *, pg_sleep(60) FROM orders", DujourError, "statement timeout"),
    ],
)
def test_ingest_reports_unusable_query(tmp_path, postgres, source, error_class, expected_message):
    insert_orders(postgres, ("a", "01 10:00"))
    workspace = create_sql_workspace(tmp_path, postgres, {"statement_timeout_seconds": 1}, events=source)
    with pytest.raises(error_class, match=expected_message):
        ingest_batch(workspace)


def test_ingest_times_out_on_unresponsive_server(tmp_path, postgres):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        database = {"url": f"postgresql://127.0.0.1:{listener.getsockname()[1]}/x", "connect_timeout_seconds": 2}
        with pytest.raises(DujourError, match="timeout expired"):
            ingest_batch(create_sql_workspace(tmp_path, postgres, database))


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("", "needs a database"),
        ("postgresql://reader:s3cret-wrong@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://s3cret:s3cret@127.0.0.1:{port}/postgres", 'failed for user "***"'),
        ("postgresql://s3cret@127.0.0.1:{port}/postgres?password=s3cret", 'failed for user "***"'),
        ("postgresql://${{DB_PASSWORD}}:x@127.0.0.1:{port}/postgres", 'failed for user "***"'),
        ("postgresql://reader:a@s3cret@127.0.0.1:{port}/postgres", "more than one @"),
        ("postgresql://127.0.0.1:s3cret/postgres", "not a valid URL"),
        ("host=127.0.0.1 password=s3cret", "not a valid URL"),
        ("postgresql://reader:${{NO_SUCH_VARIABLE}}@127.0.0.1:{port}/postgres", "NO_SUCH_VARIABLE, which is not set"),
        ("oracle://reader:s3cret@127.0.0.1:{port}/x", "dujour reads PostgreSQL"),
    ],
)
def test_connection_error_omits_credentials(tmp_path, postgres, url, expected_message):
    workspace = create_sql_workspace(tmp_path, postgres, {"url": url.format(port=postgres.port)})
    with pytest.raises(DujourError) as error_info:
        ingest_batch(workspace)
    assert expected_message in str(error_info.value)
    assert SECRET_PREFIX not in str(error_info.value) + repr(workspace)


def test_commands_read_database_and_never_reveal_password(tmp_path, postgres):
    """The password is literal, which is the harder case: `dujour.toml` is then the only file that may hold it."""
    visits = [row for offset in range(-7, 1) for row in SampleWorkspace.generate_visits(get_day(offset), 60).values]
    with postgres.connect() as connection:
        connection.cursor().executemany(
            "INSERT INTO orders VALUES (%s, %s, %s::timestamp AT TIME ZONE 'UTC')", map(list, visits)
        )
    url = postgres.format_url(ENCODED_PASSWORD)
    sample = SampleWorkspace(tmp_path / "ws")
    sources = ["--events", "sql:orders", "--users", "sql:SELECT DISTINCT user_id FROM orders"]
    results = [
        run_cli(tmp_path, "init", "ws", "--events", url, exit_code=2),
        run_cli(tmp_path, "init", "ws", "--database", url, *sources, "--json"),
    ]
    assert "--database URL" in results[0].stderr
    assert "${VARIABLE}" in results[1].stderr
    with run_webhook_receiver() as webhook:
        sample.update_settings("watch", webhook=webhook.url)
        sample.update_settings("training", recipes=[], similar="popular")
        results.append(run_cli(sample.root, "run", "--day", RUN_DAY, "--json"))
        results.append(run_cli(sample.root, "run", "--day", get_day(1), exit_code=3))  # An empty day calls the webhook.
        results.append(run_cli(sample.root, "doctor", "--json"))
        assert "480 rows of events" in results[-1].stdout
        postgres.execute("ALTER TABLE orders RENAME TO renamed")
        results.append(run_cli(sample.root, "run", "--json", exit_code=2))
        results.append(run_cli(sample.root, "doctor", exit_code=1))
        results.append(run_cli(sample.root, "status", "--json"))
    with run_api_server(sample.root) as client:
        paths = [path for name, path in PAGE_PATHS.items() if name != "explorer"]  # That page needs an admin key.
        pages = [httpx.get(client.url + path, trust_env=False).raise_for_status().text for path in paths]
    assert webhook.messages
    for failed_result in results[-3:-1]:
        assert "does not exist" in failed_result.stdout + failed_result.stderr
    assert SECRET_PREFIX not in str([[result.stdout + result.stderr for result in results], webhook.messages, pages])
    files = [path for path in sample.root.rglob("*") if path.is_file()]
    assert [path.name for path in files if SECRET_PREFIX.encode() in path.read_bytes()] == ["dujour.toml"]


def test_forgotten_user_does_not_return_with_next_read(tmp_path, postgres):
    settings = create_sql_workspace(tmp_path, postgres, users="sql:SELECT user_id FROM orders").settings
    workspace = Workspace.create(tmp_path, settings)
    insert_orders(postgres, ("a", "01 10:00"))
    postgres.execute("INSERT INTO orders VALUES ('leaver', 'x', '2026-03-01 11:00Z'), ('leaver', 'y', NULL)")
    ingest_batch(workspace)
    run_cli(tmp_path, "forget", "leaver")
    postgres.execute("INSERT INTO orders VALUES ('u', 'b', '2026-03-01 12:00Z'), ('leaver', 'z', '2026-03-01 13:00Z')")
    assert run_cli_json(tmp_path, "ingest")["accepted"] == 1
    assert list_places(workspace) == "ab"
    assert query_event_log(workspace, "SELECT user_id FROM stored_users") == [("u",)]
    assert query_event_log(workspace, "FROM stored_quarantine") == []


def test_ingest_reads_sqlite_incrementally(tmp_path):
    path = tmp_path / "shop.db"
    values = {
        "logs": {"events": "sql:orders", "columns": {"place_id": "details.id"}},
        "database": {"url": f"sqlite:///{path}"},
    }
    workspace = Workspace(tmp_path, parse_settings(values, "the test"))
    with pytest.raises(DujourError, match="unable to open database file"):
        ingest_batch(workspace)
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript(
            """CREATE TABLE orders (user_id, details, timestamp);
            INSERT INTO orders VALUES (x'01', '{"id": "a"}', 1772413200.25), (2, '{"id": "b"}', '2026-03-05 10:00')"""
        )
        ingest_batch(workspace)
        connection.execute("""UPDATE orders SET details = '{"id": "c"}' WHERE user_id = 2""")
    report = ingest_batch(workspace)
    assert (report.accepted, report.duplicates, report.retracted, list_places(workspace)) == (1, 0, 1, "ac")
