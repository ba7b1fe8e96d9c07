"""Run the A/B gate on two public data sets of real experiments."""

import math
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import tea_tasting as tt

from benchmarks.runner import BenchmarkRunner, pin_saved_names
from dujour.core.experiment_results import ArmStatistics
from dujour.core.settings import ExperimentSettings, LogSettings
from dujour.experiments.external_logs import read_experiments
from dujour.experiments.replay import replay_experiment
from dujour.experiments.sequential_test import run_interim_analysis


@pin_saved_names("cookie_cats")
def analyze_cookie_cats(metric: str, *, runner: BenchmarkRunner) -> dict[str, list[float]]:
    """Return the lift, its interval and z of a single analysis, by `dujour experiment analyze` and by tea-tasting."""
    players = pd.read_csv(runner.data_directory / "cookie-cats" / "players.csv.gz")
    arm = players.version.map({"gate_30": "champion", "gate_40": "challenger"})
    log = pd.DataFrame({"day": 1, "user_id": players.userid, "arm": arm, "impressions": 1})
    log["clicks"] = players[metric].astype(int)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "log.csv"
        log.to_csv(path, index=False)
        [(_, observations)] = read_experiments(path, LogSettings())
    [analysis] = replay_experiment(observations, ExperimentSettings(days=1))
    reference = tt.Experiment(rate=tt.Mean("clicks"), variant="arm").analyze(log, control="champion")["rate"]
    reference_interval = reference.rel_effect_size_ci_lower, reference.rel_effect_size_ci_upper
    return {
        "dujour": [
            analysis.lift,
            *analysis.interval,
            analysis.z,
            analysis.champion.bot_count + analysis.challenger.bot_count,
        ],
        "tea-tasting": [reference.rel_effect_size, *reference_interval, reference.statistic, 0],
    }


def _build_arm_statistics(row: Any, arm: str) -> ArmStatistics:
    user_count, mean, variance = (getattr(row, f"{name}_{arm}") for name in ("count", "mean", "variance"))
    return ArmStatistics(
        users=user_count, responders=round(user_count * min(1, mean)), rate=mean, variance=variance / user_count
    )


@pin_saved_names("asos")
def replay_asos(min_days: int, *, runner: BenchmarkRunner) -> list[dict[str, Any]]:
    """Return, for each comparison, the gate's decision and that of a single analysis at the end.

    Each experiment's planned duration is its actual duration. The planned traffic split is not published, so the
    observed split replaces it, and no experiment has a sample ratio mismatch.
    """
    results = []
    table = pd.read_csv(runner.data_directory / "asos" / "experiments.csv.gz", dtype={"experiment_id": str})
    table = table.assign(users=table.count_c + table.count_t).query("users > 0").sort_values("time_since_start")
    for _, rows in table.groupby(["experiment_id", "variant_id", "metric_id"]):
        if rows.isna().any(axis=None):
            continue
        rows = rows.assign(day=[max(1, math.ceil(time - 1e-6)) for time in rows.time_since_start])
        *_, last_row = daily_rows = list(rows.drop_duplicates("day", keep="last").itertuples())
        interim_analyses = [
            run_interim_analysis(
                _build_arm_statistics(row, "c"),
                _build_arm_statistics(row, "t"),
                row.day,
                ExperimentSettings(days=last_row.day, min_days=min_days, share=row.count_t / row.users),
            )
            for row in daily_rows
        ]
        first_decisive = next(analysis for analysis in interim_analyses if analysis.decision != "continue")
        final_decision = interim_analyses[-1].decision
        results.append(
            {
                "decision": first_decisive.decision,
                "final": final_decision,
                "day": first_decisive.day,
                "days": last_row.day,
            }
        )
    return results
