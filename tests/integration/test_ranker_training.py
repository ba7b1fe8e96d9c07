"""`ranker` learns what its retrievers cannot, and still works on logs with too little to learn from."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.support.helpers import RUN_DAY, run_cli

pytestmark = pytest.mark.slow


def evaluate_ranker(directory, events, *options):
    events.to_csv(directory / "events.csv", index=False)
    (directory / "recipes").mkdir()
    (directory / "recipes" / "ranker.toml").write_text('sources = ["popular"]\nmax_requests = 3000\n')
    arguments = ("evaluate", directory / "events.csv", "--model", "ranker", *options)
    return json.loads(run_cli(directory, *arguments, "--json").stdout)


def test_ranker_learns_that_each_user_has_a_morning_and_an_evening_place(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        (f"u{user}", f"p{place}", pd.Timestamp(RUN_DAY) + pd.Timedelta(days=-day, hours=hour + rng.random()))
        for user in range(80)
        for place, hour in zip(rng.permutation(12), (8, 19), strict=False)
        for day in np.flatnonzero(rng.random(30) < 0.5)
    ]
    rows += [(f"u{user}", f"p{12 + user % 3}", pd.Timestamp(RUN_DAY) - pd.Timedelta(days=4)) for user in range(9)]
    events = pd.DataFrame(rows, columns=["user_id", "place_id", "timestamp"])

    result = evaluate_ranker(tmp_path, events, "--task", "next-visit")

    assert result["next_visit_acc@1"] > 0.9  # Without the hour, the best is about 0.5.


def test_ranker_learns_transitions_from_times_that_are_only_an_order(tmp_path):
    rows = [
        (f"u{user}", f"p{(7 * user + step) % 100}", 1_000_000_000 + step) for user in range(300) for step in range(10)
    ]
    events = pd.DataFrame(rows, columns=["user_id", "place_id", "timestamp"])

    result = evaluate_ranker(tmp_path, events, "--split", "last")

    assert result["ndcg@10"] > 0.9


def test_ranker_orders_by_its_sources_on_a_tiny_log(tmp_path):
    histories = [["a", "b", f"unique {user}"] for user in range(10)] + [["a", "b"]] * 5
    rows = [
        (f"u{user}", place_id, 1_000_000_000 + step)
        for user, history in enumerate(histories)
        for step, place_id in enumerate(history)
    ]
    events = pd.DataFrame(rows, columns=["user_id", "place_id", "timestamp"])

    result = evaluate_ranker(tmp_path, events, "--split", "last")

    assert result["ndcg@10"] == pytest.approx(5 / 15, abs=1e-4)  # Only `b` can be predicted.
