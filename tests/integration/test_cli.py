"""Tests of the command line: imports, error messages, `init` and `evaluate`."""

import json
import subprocess
import sys
import tomllib

import pandas as pd
import pytest
import typer
from rich.markup import escape

from dujour.cli.main import app
from dujour.core.settings import LogSettings, Settings, parse_settings, render_settings
from tests.support.helpers import RUN_DAY, USER_COUNT, SampleWorkspace, get_day, get_group_index, run_cli, run_cli_json


def iter_commands(command):
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from iter_commands(subcommand)


def test_no_help_text_is_read_as_markup():
    texts = [
        item.help or ""
        for command in iter_commands(typer.main.get_command(app))
        for item in (command, *command.get_params(typer.Context(command)))
    ]
    assert any("scenario whose rules apply to the list" in text for text in texts)
    assert [text for text in texts if escape(text) != text] == []


def test_help_and_status_import_no_heavy_library(tmp_path):
    (tmp_path / "dujour.toml").write_text("")
    for arguments in (["--help"], ["-C", tmp_path, "status"]):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "dujour", *arguments], capture_output=True, text=True, check=True
        )
        imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"tensorflow", "airflow", "feast", "great_expectations", "pandas", "duckdb", "numpy"}


def test_workspace_option_is_accepted_after_command(tmp_path):
    (tmp_path / "dujour.toml").write_text("")
    output = subprocess.check_output([sys.executable, "-m", "dujour", "status", "-C", tmp_path, "--json"])
    assert json.loads(output)["champion"] is None


def test_rendered_settings_round_trip_and_show_actual_defaults():
    settings = Settings(logs=LogSettings(events='C:\\it\'s "here"\n', columns={"place_id": ["a b", "c"]}))
    text = render_settings(settings)
    for version in (text, text.replace("\n# ", "\n")):
        assert parse_settings(tomllib.loads(version), "") == settings


@pytest.mark.parametrize(
    ("settings", "arguments", "exit_code", "expected_message"),
    [
        (None, ["status"], 2, "dujour init"),
        ("[logs]\ntimezon = 'UTC'", ["status"], 2, "logs.timezon: unknown key"),
        ("[logs", ["status"], 2, "dujour.toml cannot be read"),
        ("format = 2", ["status"], 2, "newer dujour"),
        ("", ["rollback"], 1, "no earlier release"),
        ("", ["promote", "bert"], 2, "has no release"),
        ("", ["accept", "2026-01-01"], 2, "has not been validated"),
        ("", ["run"], 3, "no valid event"),
        ("", ["run", "--day", "2999-01-01"], 2, "has not ended"),
        ("", ["run", "--day", "monday"], 2, "not a date"),
        ("", ["run", "--budget", "nan"], 2, "above 0"),
        ("", ["demo", "--dir", "."], 2, "not an empty directory"),
        ("", ["init", ".", "--events", "{log}"], 2, "already a workspace"),
        ("[training]\nrecipes = ['gpt']", ["run", "--day", "2026-01-01"], 2, "no model named 'gpt'"),
        (None, ["init", "new", "--events", "{log}", "--timezone", "Mars"], 2, "not a time zone"),
        (None, ["init", "new", "--events", "{log}", "--column", "rating=stars"], 2, "No file has a column 'stars'"),
        (None, ["init", "new", "--events", "{log}", "--column", "venue=place_id"], 2, "not one of dujour's columns"),
        (None, ["init", "new", "--events", "{log}.missing"], 2, "does not exist"),
    ],
)
def test_user_error_reports_cause_and_exit_code(tmp_path, settings, arguments, exit_code, expected_message):
    SampleWorkspace.generate_visits(RUN_DAY).to_csv(tmp_path / "log.csv", index=False)
    if settings is not None:
        (tmp_path / "dujour.toml").write_text(settings)
    arguments = [argument.format(log=tmp_path / "log.csv") for argument in arguments]
    assert expected_message in run_cli(tmp_path, *arguments, exit_code=exit_code).stderr
    assert not (tmp_path / "new").exists()


def test_init_maps_columns_and_event_names_and_ingest_reports_counts(tmp_path):
    (tmp_path / "e.csv").write_text("who,place_id,timestamp,what\nu,p,2026-03-01,TAP\nu,\x1b[2J,never,TAP\n")
    run_cli(
        tmp_path,
        "init",
        "w",
        "--events",
        tmp_path / "e.csv",
        "--column",
        "user_id=who",
        "--column",
        "event=what",
        "--event",
        "click=tap",
    )
    report = run_cli_json(tmp_path / "w", "ingest")
    assert report.items() >= {"accepted": 1, "quarantined": 1, "duplicates": 0, "first_day": "2026-03-01"}.items()
    listing = run_cli(tmp_path / "w", "quarantine").stdout
    assert "never" in listing
    assert "\x1b" not in listing


@pytest.fixture
def events(tmp_path):
    return pd.concat([SampleWorkspace.generate_visits(get_day(days)) for days in range(12)]).drop_duplicates(
        ["user_id", "place_id"]
    )


@pytest.mark.slow
def test_evaluate_scores_written_lists_without_target_leakage(tmp_path, events):
    # Half of the users share one last place, which a model trained on the targets would rank first.
    leak_events = pd.DataFrame(
        {"user_id": [f"u{user % 6}-{user}" for user in range(0, USER_COUNT, 2)], "place_id": "p0-leak"}
    )
    single_event = pd.DataFrame({"user_id": ["=1+1"], "place_id": "p0-leak"})
    events = pd.concat([events, pd.concat([leak_events, single_event]).assign(timestamp=pd.Timestamp(get_day(20)))])
    events.to_csv(tmp_path / "e.csv", index=False)
    report = run_cli_json(
        tmp_path, "evaluate", tmp_path / "e.csv", "--model", "youtube", "--split", "last", "--lists", tmp_path / "l.csv"
    )
    lists = pd.read_csv(tmp_path / "l.csv")
    last_events = events.groupby("user_id").tail(1)
    hits = lists.merge(last_events)
    assert report["users"] == events.user_id.nunique() == len(lists) / 10
    assert report["hr@10"] == pytest.approx(len(hits) / report["users"])
    assert report["hr@10"] > 0.12
    assert "p0-leak" not in set(lists.place_id)
    assert "'=1+1" in set(lists.user_id)
    assert len(lists.merge(events)) == len(hits)
    assert all(
        get_group_index(user) == get_group_index(place) for user, place in zip(hits.user_id, hits.place_id, strict=True)
    )


@pytest.mark.slow
def test_evaluate_splits_by_time_and_popular_uses_regions(tmp_path, events):
    events.assign(region=events.place_id.str[:2]).to_csv(tmp_path / "e.csv", index=False)
    report = run_cli_json(tmp_path, "evaluate", tmp_path / "e.csv", "--model", "popular")
    assert report["training"]["region_weight"] > 0
    assert report["hr@10"] > 0.5
