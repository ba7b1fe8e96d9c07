"""Tests a team's own Great Expectations suites: gating, the errors of broken suites, and Data Docs."""

import json
import re

import pytest

from dujour.core.errors import UsageError
from dujour.core.settings import AttributeSettings, LogSettings, Settings
from dujour.core.workspace import Workspace
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.validation.results import get_data_docs_directory, validate_days, waive_day_failures
from dujour.data.validation.suite_files import load_suites
from dujour.data.validation.suite_runner import import_great_expectations
from dujour.operations.suite_check import check_suites
from dujour.pipeline.run import plan_run
from tests.support.helpers import SampleWorkspace, get_day

gx = import_great_expectations()

ATTRIBUTES = AttributeSettings(
    places={"price_level": "number"}, users={"tier": "category"}, events={"order_value": "number", "device": "category"}
)
MARKUP = "<script>alert(1)</script>"


def write_events(workspace, day, order_value=10):
    events = SampleWorkspace.generate_visits(day, 40).assign(order_value=10, device="ios")
    events.loc[:2, ["order_value", "device"]] = order_value, "web"
    events.to_csv(workspace.root / "logs" / f"{day}.csv", index=False)
    ingest_batch(workspace)


def create_empty_workspace(root, **log_settings):
    for name in ("logs", "checks"):
        (root / name).mkdir()
    logs = LogSettings(events="logs", timezone="Asia/Seoul", **log_settings)
    return Workspace(root, Settings(logs=logs, attributes=ATTRIBUTES))


@pytest.fixture
def workspace(tmp_path):
    workspace = create_empty_workspace(tmp_path, places="places.csv", users="users.csv")
    SampleWorkspace.generate_places().assign(price_level=2).to_csv(tmp_path / "places.csv", index=False)
    (tmp_path / "users.csv").write_text(f"user_id,tier,age\nsecret-id,{MARKUP},37.125\nother,gold,20\n")
    write_events(workspace, get_day(0))
    return workspace


def build_entry(expectation_type, severity="critical", **arguments):
    return {"type": f"expect_{expectation_type}", "kwargs": arguments, "severity": severity}


def write_suite(workspace, file_name, *entries, **fields):
    (workspace.paths.checks / file_name).write_text(json.dumps({"expectations": entries, **fields}))


def validate_day(workspace, day, waive_failures=False):
    return validate_days(workspace, EventLog.open(workspace), day, waive_failures=waive_failures)


NONNEGATIVE_VALUE = build_entry("column_values_to_be_between", column="order_value", min_value=0)


def test_events_suite_rejects_day_until_it_is_corrected_or_accepted(workspace):
    write_suite(workspace, "orders.json", NONNEGATIVE_VALUE)
    for offset in (1, 2):
        write_events(workspace, get_day(offset), order_value=-5)
    write_events(workspace, get_day(3))
    expected_text = "the events fail expect_column_values_to_be_between on `order_value` in 3 of 40 rows"
    expected_failures = [f"{expected_text} (checks/orders.json)"]
    assert validate_day(workspace, get_day(1)).failed_days == {get_day(1): expected_failures}
    assert list(validate_day(workspace, get_day(3)).failed_days) == [get_day(1), get_day(2)]

    assert waive_day_failures(workspace, get_day(1)) == expected_failures
    write_events(workspace, get_day(2))
    assert validate_day(workspace, get_day(3)).failed_days == {}
    assert validate_day(workspace, get_day(1)).failed_days == {}


def test_suite_saved_by_great_expectations_applies_severity_and_row_conditions(workspace, tmp_path_factory):
    from great_expectations.expectations.row_conditions import Column

    between = gx.expectations.ExpectColumnValuesToBeBetween
    expectations = [
        between(column="order_value", min_value=0, row_condition=Column("device") == "ios"),
        between(column="timestamp", min_value=str(get_day(1)), max_value=str(get_day(2))),
        between(column="order_value", min_value=0, severity="warning"),
        between(column="order_value", min_value=100, severity="info"),
        gx.expectations.ExpectTableRowCountToBeBetween(min_value=1000),
    ]
    project_directory = tmp_path_factory.mktemp("gx")
    gx.get_context(mode="file", project_root_dir=project_directory).suites.add(gx.ExpectationSuite("a", expectations))
    (project_directory / "gx" / "expectations" / "a.json").rename(workspace.paths.checks / "a.json")
    write_events(workspace, get_day(1), order_value=-5)

    result = validate_day(workspace, get_day(1)).days[get_day(1)]

    assert result.blocking_failures == [
        "the events fail expect_table_row_count_to_be_between with the value 40 (checks/a.json)"
    ]
    assert ["in 3 of 40 rows" in text for text in result.warnings.values()] == [True]


def test_places_suite_rejects_only_the_run_day_and_is_waived_without_champion(workspace):
    write_suite(workspace, "places.json", build_entry("column_values_to_be_between", column="price_level", max_value=1))
    assert validate_day(workspace, get_day(0), waive_failures=True).failed_days == {}
    write_events(workspace, get_day(1))
    [(failed_day, [text])] = validate_day(workspace, get_day(1)).failed_days.items()
    assert failed_day == get_day(1)
    assert "`price_level` in 181 of 181 rows" in text


def test_places_suite_reads_place_columns_of_events_without_places_file(tmp_path):
    workspace = create_empty_workspace(tmp_path)
    rows = [f"u1,p1,{get_day(0)} 09:00,1", f"u1,p1,{get_day(0)} 10:00,9", f"u1,p2,{get_day(0)} 11:00,2"]
    (tmp_path / "logs" / "a.csv").write_text("\n".join(["user_id,place_id,timestamp,price_level", *rows]))
    ingest_batch(workspace)
    write_suite(workspace, "a.json", build_entry("column_values_to_be_between", column="price_level", max_value=4))
    assert "in 1 of 2 rows (checks/a.json), such as '9.0'" in check_suites(workspace)


def test_data_docs_cover_both_kinds_of_suite_without_values_or_markup(workspace, caplog):
    write_suite(
        workspace,
        "users <b>.json",
        build_entry("column_values_to_be_in_set", column="user_id", value_set=["other"]) | {"description": MARKUP},
        build_entry("column_values_to_match_regex", column="tier", regex="<script>$") | {"notes": MARKUP},
        build_entry("column_distinct_values_to_be_in_set", column="tier", value_set=["gold"]),
        build_entry("column_most_common_value_to_be_in_set", column="user_id", value_set=["x"]),
        build_entry("column_max_to_be_between", column="age", max_value=30),
        name=MARKUP,
    )
    results = validate_day(workspace, get_day(0))

    directory = get_data_docs_directory(workspace, get_day(0))
    index_page = (directory / "index.html").read_text()
    assert all(name in index_page for name in ("dujour_daily_statistics", "dujour_events", "checks_users"))
    pages = "".join(path.read_text() for path in directory.rglob("*") if path.is_file())
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert "1 unexpected values found" in pages
    assert "&lt;script&gt;alert(1)" in pages
    assert not re.search(r"<script>(alert|\$)|users <b>", pages)
    assert len(results.failed_days[get_day(0)]) == 5
    assert not re.search(r"secret-id|37\.125", pages + results.model_dump_json())
    assert "such as 'secret-id'" in check_suites(workspace)


def test_editing_suite_changes_run_id(workspace):
    run_ids = set()
    for min_value in (0, 1, 1):
        run_ids.add(plan_run(workspace, EventLog.open(workspace), get_day(0)).id)
        write_suite(workspace, "a.json", build_entry("column_min_to_be_between", column="rating", min_value=min_value))
    assert len(run_ids) == 3


@pytest.mark.parametrize(
    ("file_name", "fields", "expected_table"),
    [
        ("events.json", {"meta": {"table": "users"}}, "users"),
        ("daily-Users.JSON", {"name": "places"}, "users"),
        ("quality.json", {"name": "users quality"}, "users"),
    ],
)
def test_suite_names_its_table(tmp_path, file_name, fields, expected_table):
    workspace = create_empty_workspace(tmp_path)
    write_suite(workspace, file_name, build_entry("column_values_to_not_be_null", column="user_id"), **fields)
    (workspace.paths.checks / "._hidden.json").write_bytes(b"\0")
    assert [suite.table.name for suite in load_suites(workspace)] == [expected_table]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_suite_may_have_byte_order_mark(tmp_path, encoding):
    workspace = create_empty_workspace(tmp_path)
    (workspace.paths.checks / "a.json").write_text(json.dumps({"expectations": [NONNEGATIVE_VALUE]}), encoding)
    assert [len(suite.expectations) for suite in load_suites(workspace)] == [1]


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ('{"expectations": [],}', "not valid JSON: Expecting property name enclosed in double quotes: line 1"),
        ("", "not valid JSON"),
        ("[]", "not an expectation suite"),
        ('{"expectations": [{"expectation_type": "a"}]}', "Great Expectations 1.x"),
        ('{"expectations": [], "meta": {"table": "orders"}}', "unknown `meta.table` 'orders'"),
        (
            build_entry("column_values_to_not_be_null", column="user_id"),
            "events, places or users. Its columns are user_id",
        ),
        (
            build_entry("column_values_to_be_betwen", column="rating"),
            "Did you mean `expect_column_values_to_be_between`",
        ),
        (build_entry("multicolumn_sum_to_equal", column_list=["rating", "tip"]), "[attributes.events]"),
        (build_entry("column_values_to_be_between", column="rating", minimum=1), "on `rating`) is invalid"),
        (NONNEGATIVE_VALUE | {"severity": "fatal"}, "on `order_value`) is invalid"),
        (NONNEGATIVE_VALUE | {"mostly": 0.5}, "mostly"),
    ],
    ids=range(11),
)
def test_broken_suite_names_file_and_cause(tmp_path, content, expected_text):
    workspace = create_empty_workspace(tmp_path)
    text = content if isinstance(content, str) else json.dumps({"expectations": [content]})
    (workspace.paths.checks / "a.json").write_text(text)
    with pytest.raises(UsageError, match=r"checks/a\.json") as error:
        check_suites(workspace)
    assert expected_text in str(error.value)
    assert error.value.hint


def test_expectation_that_raises_is_an_error_and_rejects_no_day(workspace):
    for arguments, expected_text in (
        ({"min_value": 1}, "`device` cannot be evaluated"),
        ({"min_value": 1, "row_condition": "tip > 0", "condition_parser": "pandas"}, "'tip' is not defined"),
        ({"min_value": {"$PARAMETER": "lowest"}}, "lowest"),
    ):
        write_suite(workspace, "events.json", build_entry("column_values_to_be_between", column="device", **arguments))
        with pytest.raises(UsageError, match=r"checks/events\.json") as error:
            validate_day(workspace, get_day(0))
        assert expected_text in str(error.value)
    assert not workspace.paths.validation_results.exists()
