"""SQL and `Clock` agree on local times and days, and ambiguous zone abbreviations are not guessed."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from dujour.core.errors import UsageError
from dujour.data.engines.duckdb_connection import open_duckdb
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from tests.support.helpers import create_workspace, query_event_log

NOON = datetime(2026, 7, 2, 12, tzinfo=UTC).timestamp()
DATE_COMMAND_FORMAT = "%a %b %d %H:%M:%S %Z %Y"
# Every half hour of three days around each of the zones' transitions.
INSTANTS = [
    datetime.fromisoformat(f"{day}T00:00Z") + timedelta(minutes=30 * step)
    for day in ("2026-03-07", "2026-04-03", "2026-10-02", "2026-10-31")
    for step in range(3 * 48)
]
ZONE_NAMES = ["America/Vancouver", "America/Havana", "Australia/Lord_Howe"]


def ingest_times(root, texts, **log_settings):
    workspace = create_workspace(root, **log_settings)
    workspace.clock.override_path.write_text("2027-01-01T00:00Z")
    rows = "".join(f"u,p{index},{text}\n" for index, text in enumerate(texts))
    (root / "logs/a.csv").write_text(f"user_id,place_id,timestamp\n{rows}")
    return workspace, ingest_batch(workspace)


def get_epoch_seconds(workspace):
    return [
        seconds for (seconds,) in query_event_log(workspace, "SELECT epoch(timestamp) FROM stored_events ORDER BY seq")
    ]


@pytest.mark.parametrize("zone_name", ZONE_NAMES)
def test_ingest_parses_local_times_like_zoneinfo(tmp_path, zone_name):
    local_times = [instant.astimezone(ZoneInfo(zone_name)) for instant in INSTANTS]
    texts = [f"{local_time:%Y-%m-%d %H:%M}" for local_time in local_times]
    workspace, _ = ingest_times(tmp_path, texts, timezone=zone_name)
    assert get_epoch_seconds(workspace) == [local_time.replace(fold=1).timestamp() for local_time in local_times]


@pytest.mark.parametrize("zone_name", ZONE_NAMES)
def test_ingest_assigns_days_like_zoneinfo(tmp_path, zone_name):
    workspace, _ = ingest_times(tmp_path, map(datetime.isoformat, INSTANTS), timezone=zone_name)
    expected = Counter(instant.astimezone(ZoneInfo(zone_name)).date() for instant in INSTANTS)
    assert {day: counts["visit"] for day, counts in EventLog.open(workspace).days.items()} == expected


@pytest.mark.parametrize("zone_name", ZONE_NAMES)
def test_local_hour_agrees_with_zoneinfo(zone_name):
    with open_duckdb(zone_name) as db:
        db.register("times", pa.table({"instant": INSTANTS}))
        hours = [hour for (hour,) in db.sql("SELECT local_hour(instant) FROM times").fetchall()]
    assert hours == [instant.astimezone(ZoneInfo(zone_name)).hour for instant in INSTANTS]


@pytest.mark.parametrize(
    ("text", "time_format"),
    [
        ("2026-07-02 21:00", ""),
        ("2026/07/02 9:00 pm", ""),
        ("2026-07-02T12:00Z", ""),
        ("2026-07-02 12:00:00 UTC", ""),
        ("2026-07-02 12:00:00 GMT", ""),
        ("2026-07-02 21:00:00 JST", ""),
        ("2026-07-02 21:00:00 GMT+9", ""),
        ("2026-07-02 08:30:00 -0330", ""),
        ("2026-07-02T08:30:00.000-03:30", ""),
        ("2026-07-02 1:00 PM Europe/London", ""),
        ("02/07/2026 21:00", "%d/%m/%Y %H:%M"),
        ("02/07/2026 13:00 +0100", "%d/%m/%Y %H:%M %z"),
        ("Thu Jul  2 12:00:00 UTC 2026", DATE_COMMAND_FORMAT),
        ("Thu Jul 02 13:00:00 Europe/London 2026", DATE_COMMAND_FORMAT),
    ],
)
def test_ingest_reads_unambiguous_zones(tmp_path, text, time_format):
    workspace, _ = ingest_times(tmp_path, [text], timezone="Asia/Seoul", time_format=time_format)
    assert get_epoch_seconds(workspace) == [NOON]


@pytest.mark.parametrize(
    ("template", "time_format"), [("2026-07-02 12:00 {}", ""), ("Thu Jul 02 12:00:00 {} 2026", DATE_COMMAND_FORMAT)]
)
def test_ingest_quarantines_ambiguous_zone_abbreviations(tmp_path, template, time_format):
    texts = map(template.format, ["BST", "CST", "IST", "PST", "EST"])
    _, report = ingest_times(tmp_path, texts, time_format=time_format)
    assert (report.accepted, report.quarantined) == (0, 5)
    [reason] = report.reasons
    assert "ambiguous" in reason


def test_ingest_rejects_twelve_hour_format_without_meridiem(tmp_path):
    with pytest.raises(UsageError, match="%I without %p"):
        ingest_times(tmp_path, ["2026-07-02 9:00"], time_format="%Y-%m-%d %I:%M")
