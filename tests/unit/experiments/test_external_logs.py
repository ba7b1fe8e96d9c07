"""Tests `dujour experiment analyze` and `plan`, which need no workspace."""

import numpy as np
import pandas as pd
import pytest

from dujour.core.errors import DataValidationError
from dujour.core.settings import ExperimentSettings, LogSettings
from dujour.experiments.external_logs import read_experiments
from dujour.experiments.replay import replay_experiment
from dujour.experiments.simulation import simulate_experiment
from tests.support.helpers import RUN_DAY, run_cli, run_cli_json

HEADER = "day,user_id,arm,impressions,clicks"


def simulate_log(*lifts, days=14, user_count=1000):
    observations = simulate_experiment(
        np.random.default_rng(3), user_count, [[1, *(1 + lift for lift in lifts)]] * days
    )
    columns = (
        observations.day,
        observations.user,
        np.array(observations.arms)[observations.arm],
        observations.impressions,
        observations.responses,
    )
    return pd.DataFrame(dict(zip(HEADER.split(","), columns, strict=True)))


def replay_analyses(path, **experiment_config):
    return [
        analysis
        for _, observations in read_experiments(path, LogSettings())
        for analysis in replay_experiment(observations, ExperimentSettings(**experiment_config))
    ]


def test_analyze_decides_each_experiment_in_file(tmp_path):
    imbalanced_log = simulate_log(0)
    overlapping_log = simulate_log(0)
    logs = {
        "better": simulate_log(0.6),
        "same": simulate_log(0),
        "worse": simulate_log(-0.5),
        "uneven": imbalanced_log[(imbalanced_log.arm == "champion") | (imbalanced_log.user_id % 3 > 0)],
        "crossed": overlapping_log.assign(user_id=overlapping_log.user_id % 1500),
        "short": simulate_log(0, days=4),
    }
    pd.concat(logs, names=["experiment"]).reset_index(0).to_csv(tmp_path / "log.csv", index=False)
    results = run_cli_json(tmp_path, "experiment", "analyze", tmp_path / "log.csv")
    assert [(result["experiment"], result["decision"], result["day"], result["ended"]) for result in results] == [
        ("better", "promote", 7, True),
        ("same", "hold", 14, True),
        ("worse", "reject", 1, True),
        ("uneven", "invalid", 1, True),
        ("crossed", "invalid", 1, True),
        ("short", "hold", 4, False),
    ]
    assert 0 < results[0]["interval"][0] < 0.6 < results[0]["interval"][1]
    output = run_cli(tmp_path, "experiment", "analyze", tmp_path / "log.csv", "--days", 4, "--share", 0.4).stdout
    assert [line.split()[2] for line in output.splitlines() if line.startswith(("uneven", "same"))] == [
        "invalid",
        "hold",
    ]


def test_replay_raises_boundary_for_multiple_challengers(tmp_path):
    simulate_log(-0.6, 0.6, 0).to_csv(tmp_path / "log.csv", index=False)
    analyses = replay_analyses(tmp_path / "log.csv", days=3)
    assert [(analysis.arm, analysis.decision) for analysis in analyses] == [
        ("challenger", "reject"),
        ("challenger2", "promote"),
        ("challenger3", "hold"),
    ]
    assert analyses[1].promote_above == pytest.approx(2.394, abs=0.001)


LOG_VARIANTS = {
    "dates": lambda log: log.assign(day=pd.Timestamp(RUN_DAY) + pd.to_timedelta(log.day, "D")),
    "compact dates": lambda log: log.assign(day=20260300 + log.day),
    "from zero": lambda log: log.assign(day=log.day - 1),
    "floats": lambda log: log.astype({"day": float, "impressions": float, "clicks": float}),
    "exponents": lambda log: log.assign(impressions=log.impressions.map("{:e}".format)),
    "capitals": lambda log: log.assign(arm=log.arm.str.title()).rename(columns=str.upper),
    "shuffled": lambda log: log.sample(frac=1, random_state=0),
    "idle rows": lambda log: pd.concat([log, log.assign(user_id="idle", impressions=0, clicks=0)]),
    "split rows": lambda log: pd.concat(
        [log.assign(impressions=log.impressions - 1, clicks=0), log.assign(impressions=1)]
    ),
}


@pytest.mark.parametrize("variant", LOG_VARIANTS)
def test_replay_gives_same_analyses_for_each_log_variant(tmp_path, variant):
    log = simulate_log(0.1, days=3, user_count=200)
    log.to_csv(tmp_path / "clean.csv", index=False)
    LOG_VARIANTS[variant](log).to_csv(tmp_path / "other.csv", index=False, sep=";", decimal=",")
    assert replay_analyses(tmp_path / "other.csv") == replay_analyses(tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("", "has no impressions"),
        ("1,u,champion,5,1", "needs a champion and from 1"),
        ("1,u,challenger.,5,1", "row 2: arm is not"),
        ("1,u,control,5,1", "row 2: arm is not"),
        ("1,u,champion,5,1\nTotal,,,5,1", "row 3: day is neither"),
        ("Monday,u,champion,5,1", "day is neither"),
        ("1,u,champion,1.000,1", "impressions is not an integer"),
        ("1,u,champion,5,-1", "clicks is not an integer"),
        ("1,u,champion,0,1", "clicks and no impressions"),
        ("1,1.23E+18,champion,5,1", "row 2: a spreadsheet has made an id"),
        ("1,,champion,5,1", "user_id is empty"),
        ("1,u,champion,5,1\n2026-03-01,v,challenger,5,1", "some days are dates"),
    ],
)
def test_invalid_log_is_rejected_with_row_number(tmp_path, rows, expected_message):
    (tmp_path / "log.csv").write_text(f"{HEADER}\n{rows}\n")
    with pytest.raises(DataValidationError, match=expected_message):
        replay_analyses(tmp_path / "log.csv")


def test_plan_shortens_with_more_users_and_requires_traffic(tmp_path):
    low_traffic_plan, high_traffic_plan = (
        run_cli_json(tmp_path, "experiment", "plan", "--users", user_count, "--lift", 0.05)
        for user_count in (22_000, 400_000)
    )
    assert high_traffic_plan["lifts"][0]["days"] < low_traffic_plan["lifts"][0]["days"]
    assert high_traffic_plan["smallest_lift"] < low_traffic_plan["smallest_lift"]
    (tmp_path / "dujour.toml").write_text("")
    assert "--users" in run_cli(tmp_path, "experiment", "plan", exit_code=2).stderr
