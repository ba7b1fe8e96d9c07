"""Tests the values of SQL feature views, their point-in-time correctness, and the errors for invalid ones."""

import codecs
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from dujour.core.errors import UsageError
from dujour.core.settings import AttributeSettings, FeatureSettings
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.features.sql_views import runner
from dujour.features.sql_views.files import read_view_files
from tests.support.helpers import create_workspace
from tests.support.sql_views import compute_views, write_views

CUTOFF = datetime(2024, 3, 10, 12, tzinfo=UTC)
ATTRIBUTES = AttributeSettings(places={"price_level": "number"}, events={"order_value": "number"})
EVENT_HEADER = "user_id,place_id,timestamp,event,order_value,category"
PLACE_HEADER = "place_id,price_level,bid,opened_at,closed_at"
VALUE_QUERIES = {
    "spend": """
        SELECT user_id, sum(order_value) AS total, count(*) FILTER (WHERE event = 'conversion') AS Orders,
            max(timestamp) AS last_at, avg(p.price_level) > 1 AS prefers_expensive, min(category) AS "group",
            count(*) / count(*) FILTER (WHERE event = 'impression') AS ratio, max(hour(timestamp)) AS latest_hour
        FROM events JOIN places p USING (place_id) GROUP BY user_id""",
    "recent": """
        WITH events AS (SELECT * FROM events WHERE timestamp >= :as_of - INTERVAL 2 DAY)
        SELECT count(*) AS event_count, place_id, user_id FROM events GROUP BY ALL""",
    "listing": "SELECT :as_of > opened_at AS is_open, place_id, category, closed_at FROM places",
}


def ingest_tables(root, events, places, timezone="UTC"):
    workspace = create_workspace(root, places="places.csv", timezone=timezone)
    workspace = replace(workspace, settings=workspace.settings.replace(attributes=ATTRIBUTES))
    (root / "places.csv").write_text("\n".join([PLACE_HEADER, *places]))
    (root / "logs" / "a.csv").write_text("\n".join([EVENT_HEADER, *events]))
    assert ingest_batch(workspace).quarantined == 0
    return workspace


@pytest.fixture(scope="module")
def order_workspace(tmp_path_factory):
    events = [
        "u,cheap,2024-03-01T01:00Z,conversion,10,bar",
        "u,dear,2024-03-10T02:00Z,conversion,30.5,",
        "v,cheap,2024-03-10T11:59:59Z,impression,,",
        "v,cheap,2024-03-10T12:00Z,conversion,1000,later",
    ]
    places = ["cheap,1,,2024-01-01,2024-04-01", "dear,3,,,2024-03-10T03:00Z", "unopened,2,,2024-03-11,"]
    return ingest_tables(tmp_path_factory.mktemp("orders"), events, places, "Asia/Seoul")


def test_views_return_typed_values_as_of_the_cutoff(order_workspace):
    write_views(order_workspace, **VALUE_QUERIES)

    rows = compute_views(order_workspace, CUTOFF)

    hour = 3600
    cutoff = int(CUTOFF.timestamp())
    assert [list(row.values()) for row in rows["spend"]] == [
        ["u", 40.5, 2, cutoff - 10 * hour, True, "bar", None, 11],
        ["v", None, 0, cutoff - 1, False, "bar", 1.0, 20],
    ]
    assert rows["recent"] == [
        {"user_id": "u", "place_id": "dear", "event_count": 1},
        {"user_id": "v", "place_id": "cheap", "event_count": 1},
    ]
    assert rows["listing"] == [
        {"place_id": "cheap", "is_open": True, "category": "bar", "closed_at": None},
        {"place_id": "dear", "is_open": None, "category": None, "closed_at": cutoff - 9 * hour},
    ]


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [
        ("SELECT user_id,\n count(* AS n FROM events", "syntax error at line 2"),
        ("SELECT 'user_id FROM events", "unclosed quote"),
        ("-- nothing", "0 statements"),
        ("SELECT user_id, 1 AS n FROM users; DROP TABLE events", "2 statements"),
        ("DELETE FROM events", "not a SELECT"),
        ("SELECT user_id, sum(tip) AS n FROM events GROUP BY 1", '"tip".*attributes.*order_value'),
        ("SELECT user_id, max(seq) AS n FROM events GROUP BY 1", '"seq"'),
        ("SELECT count(*) AS n FROM events", "no key column"),
        ("SELECT user_id FROM users", "0 features"),
        ("SELECT 1 AS user_id, 2 AS n", "key `user_id` of type INTEGER"),
        ("SELECT user_id, count(*) FROM events GROUP BY 1", r"count_star\(\).*AS name"),
        ("SELECT user_id, 1 AS n, 2 AS N FROM users", "two columns named `n`"),
        ("SELECT user_id, :as_of AS event_timestamp FROM users", "`event_timestamp`"),
        ("SELECT user_id, list(place_id) AS ids FROM events GROUP BY 1", r"`ids`.*VARCHAR\[\]"),
        ("SELECT user_id, 1 AS n FROM events", r"several rows.*GROUP BY user_id"),
        ("SELECT user_id, min(place_id)::INT AS n FROM events GROUP BY 1", "failed as of.*TRY_CAST"),
        ("SELECT user_id, :today AS n FROM users", "unknown parameter `today`"),
        ("SELECT user_id, 1 AS n FROM sql_source_events", "unknown table `sql_source_events`"),
        ("SELECT user_id, 1 AS n FROM main.events", "unknown table `main.events`"),
        ("SELECT user_id, 1 AS n FROM 'logs/a.csv'", "unknown table"),
        ("SELECT user_id, 1 AS n FROM read_csv('logs/a.csv')", "table function"),
        ("SELECT user_id, 1 AS n FROM users, LATERAL query_table('stored_places')", "table function"),
        (
            "SELECT place_id, 1 AS n FROM stored_places, (WITH stored_places AS (SELECT 1) FROM stored_places) t",
            "stored_places.* does not exist",
        ),
        ("WITH RECURSIVE t AS (SELECT 1 AS n UNION ALL FROM t) SELECT 'u' AS user_id, n FROM t", "recursive"),
        ("SELECT user_id, now() AS n FROM users", "`now`.*:as_of"),
        ('SELECT user_id, "current_date" AS n FROM users', "`current_date`.*:as_of"),
        ("SELECT user_id, today() AS n FROM users", "clock.*:as_of"),
        ("SELECT user_id, year(age(timestamp)) AS n FROM events", "`age`.*:as_of"),
        ("SELECT user_id, random() AS n FROM users", "`random`"),
        ("SELECT user_id, timestamp.stats() AS n FROM events", "`stats`"),
        ("SELECT user_id, 1 AS n FROM users USING SAMPLE 1", "at random"),
        (f"SELECT user_id, {'(' * 2000}1{')' * 2000} AS n FROM users", "recursion depth"),
    ],
    ids=lambda value: value[-40:],
)
def test_invalid_view_is_refused_with_its_file_and_a_remedy(order_workspace, query, expected_message):
    write_views(order_workspace, broken=query)

    with pytest.raises(UsageError, match=f"^features/broken.sql .*({expected_message})") as raised:
        compute_views(order_workspace, CUTOFF)

    assert raised.value.hint


def test_view_that_exceeds_a_limit_is_stopped(order_workspace, monkeypatch):
    numbers = "SELECT unnest(range(100000)) AS n"
    settings = order_workspace.settings.replace(features=FeatureSettings(sql_timeout_seconds=0.3))
    write_views(
        order_workspace,
        slow=f"WITH t AS ({numbers}) SELECT 'u' AS user_id, max(hash(a.n, b.n, c.n)) AS n FROM t a, t b, t c",
    )
    with pytest.raises(UsageError, match=r"slow.sql did not finish within 0.3 seconds.*sql_timeout_seconds"):
        compute_views(replace(order_workspace, settings=settings), CUTOFF)

    write_views(order_workspace, wide=f"SELECT 'u' AS user_id, n::VARCHAR AS place_id, n FROM ({numbers})")
    monkeypatch.setattr(runner, "MAX_PLACES_PER_USER", 10)
    with pytest.raises(UsageError, match="100,000 values of place_id for one user"):
        compute_views(order_workspace, CUTOFF)
    monkeypatch.setattr(runner, "MAX_ROW_COUNT", 1000)
    with pytest.raises(UsageError, match="more than 1,000 rows"):
        compute_views(order_workspace, CUTOFF)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_is_read_as_editors_save_it(order_workspace, encoding):
    text = "-- 주문; :as_of\r\nSELECT user_id, /* now() */ 'é :as_of' AS label\r\nFROM USERS;\r\n-- end"
    write_views(order_workspace)
    (order_workspace.paths.sql_views / "labels.sql").write_bytes(text.encode(encoding))
    (order_workspace.paths.sql_views / "._labels.sql").write_bytes(b"\0")

    assert compute_views(order_workspace, CUTOFF)["labels"][0] == {"user_id": "u", "label": "é :as_of"}


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("My View.sql", b"", "invalid name"),
        ("users.sql", b"", "dujour's own"),
        ("latin.sql", "é".encode("latin-1"), "Save it as UTF-8"),
        ("large.sql", codecs.BOM_UTF8 + b" " * 200_000, "larger than"),
    ],
)
def test_invalid_file_is_refused(tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(UsageError, match=f"features/{name}.*{expected_message}"):
        read_view_files(tmp_path)


def generate_query(rng):
    """Return a random view, which tries to read later rows by every means that is allowed."""
    keys = rng.choice(["user_id", "place_id", "user_id, place_id"])
    sources = [
        "events JOIN places USING (place_id)",
        "places LEFT JOIN events USING (place_id)",
        "events FULL JOIN places USING (place_id) FULL JOIN users USING (user_id)",
        "users CROSS JOIN places LEFT JOIN events USING (user_id, place_id)",
        "(FROM events UNION ALL FROM events) JOIN places USING (place_id)",
        "(FROM events ORDER BY timestamp DESC LIMIT 5) JOIN places USING (place_id)",
        "(SELECT * REPLACE (lead(order_value) OVER (ORDER BY timestamp) AS order_value) FROM events) "
        "JOIN places USING (place_id)",
    ]
    values = [
        "order_value",
        "price_level",
        "bid",
        "length(category)",
        "epoch_us(timestamp)",
        "epoch_us(closed_at)",
        "epoch_us(opened_at)",
        "(SELECT count(*) FROM events)",
        "(SELECT count(*) FROM places)",
        "(SELECT count(*) FROM users)",
        "(SELECT epoch_us(max(timestamp)) FROM events)",
    ]
    conditions = ["true", "true", "timestamp >= :as_of", "timestamp < :as_of + INTERVAL 9 DAY", "closed_at IS NOT NULL"]
    aggregates = ", ".join(
        f"{rng.choice(['sum', 'max', 'count'])}({rng.choice(values)}) FILTER (WHERE {rng.choice(conditions)}) f{index}"
        for index in range(6)
    )
    query = f"SELECT {keys}, {aggregates} FROM {rng.choice(sources)} GROUP BY {keys}"
    return rng.choice([query, f"WITH stored_events AS ({query}) SELECT * FROM stored_events"])


def generate_events(rng, offsets, id_count):
    """Return an event for each of `offsets`, which are in microseconds after CUTOFF."""
    return [
        f"u{rng.randrange(id_count)},p{rng.randrange(id_count)},{CUTOFF + timedelta(microseconds=offset)},"
        f"{rng.choice(['visit', 'impression', 'conversion'])},{rng.randrange(100)},{'c' * rng.randrange(9)}"
        for offset in offsets
    ]


@pytest.mark.parametrize("seed", range(4))
def test_nothing_after_the_cutoff_changes_a_feature(tmp_path, seed):
    rng = random.Random(seed)
    span = 3 * 86_400_000_000
    past_events = generate_events(rng, [-1, *rng.sample(range(-span, -1), 30)], id_count=5)
    later_events = generate_events(rng, [0, 1, *rng.sample(range(2, span), 30)], id_count=8)
    all_events = rng.sample(past_events + later_events, len(past_events) + len(later_events))
    earlier, later = (CUTOFF + timedelta(hours=hours) for hours in (-5, rng.randrange(48)))
    past_places = [f"p0,1,1,,{earlier}", f"p1,2,1,{earlier},", "p2,3,1,,"]
    all_places = [*past_places[:2], f"p2,3,1,,{later}", f"p3,4,1,{later},", f"unopened,4,1,{later},"]
    past_workspace = ingest_tables(tmp_path / "past", past_events, past_places)
    full_workspace = ingest_tables(tmp_path / "full", all_events, all_places)
    later_version = [row.replace(",1,,", ",7,,") for row in (*all_places, "added,1,1,,")]
    (full_workspace.root / "places.csv").write_text("\n".join([PLACE_HEADER, *later_version]))
    ingest_batch(full_workspace)
    queries = {f"view{index}": generate_query(rng) for index in range(12)}
    for workspace in (past_workspace, full_workspace):
        write_views(workspace, **queries)

    expected_rows = compute_views(past_workspace, CUTOFF)

    assert compute_views(full_workspace, CUTOFF) == expected_rows
    later_rows = compute_views(full_workspace, datetime.now(UTC))
    assert all(later_rows[name] != expected_rows[name] for name in queries)
