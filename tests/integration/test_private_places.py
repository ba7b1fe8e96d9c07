"""Tests that an unlisted place, which may be a home, is hidden until enough distinct users have visited it."""

import pytest

from tests.support.helpers import RUN_DAY, SampleWorkspace, run_api_server, run_cli, run_cli_json, wait_until
from tests.unit.features.test_features import compute_features_at, index_rows_by_id, ingest_rows

COLUMNS = "user_id,session_id,place_id,timestamp,lat,lon"


def build_visit_rows(place_id, user_count, session_count=0, position="60.1,10.1"):
    users = [f"u{index},,{place_id},{RUN_DAY} 10:00,{position}" for index in range(user_count)]
    sessions = [f",s{index},{place_id},{RUN_DAY} 10:00,{position}" for index in range(session_count)]
    return [*users, *sessions]


def find_private_places(root, rows):
    workspace = ingest_rows(root, rows, "place_id\nlisted", COLUMNS)
    return {
        place_id
        for place_id, row in index_rows_by_id(compute_features_at(workspace, RUN_DAY).places).items()
        if row["private"]
    }


def test_visitor_counts_never_add_sessions_to_users(tmp_path):
    workspace = ingest_rows(tmp_path, build_visit_rows("listed", 2, 3), "place_id\nlisted", COLUMNS)
    place = index_rows_by_id(compute_features_at(workspace, RUN_DAY).places)["listed"]
    assert (place["visitors"], place["visitors_28d"], place["visitors_7d"]) == (3, 3, 3)


def test_private_counts_only_users_in_a_log_with_users(tmp_path):
    rows = [
        *build_visit_rows("listed", 1),
        *build_visit_rows("four users", 4),
        *build_visit_rows("five users", 5),
        *build_visit_rows("many sessions", 1, 9),
        *build_visit_rows("unplaced pair", 2, position=","),
        *build_visit_rows("unplaced single", 1, 2, position=","),
    ]
    assert find_private_places(tmp_path, rows) == {"four users", "many sessions", "unplaced single"}


def test_private_counts_sessions_in_a_log_without_users(tmp_path):
    rows = [*build_visit_rows("four sessions", 0, 4), *build_visit_rows("five sessions", 0, 5)]
    assert find_private_places(tmp_path, rows) == {"four sessions"}


@pytest.mark.slow
def test_recommendations_hide_homes_after_run_after_a_stricter_setting_and_after_forget(tmp_path, monkeypatch):
    rows = [*build_visit_rows("couple", 2), *build_visit_rows("single", 1, 2), *build_visit_rows("trio", 3)]
    rows += [*build_visit_rows("club", 5), *build_visit_rows("cafe", 6), *build_visit_rows("park", 9)]
    (tmp_path / "events.csv").write_text("\n".join([COLUMNS, *rows]))
    init_output = run_cli(tmp_path, "init", ".", "--events", tmp_path / "events.csv").stdout
    SampleWorkspace(tmp_path).update_settings("training", recipes=[], similar="popular")
    run_output = run_cli(tmp_path, "run", "--budget", 1).stderr
    places = run_cli_json(tmp_path, "recommend", "stranger")["places"]
    assert {place["place_id"] for place in places} == {"club", "cafe", "park"}
    assert "3 places are hidden" in run_output
    assert "features.min_unlisted_users" in run_output

    monkeypatch.setenv("DUJOUR__FEATURES__MIN_UNLISTED_USERS", "6")
    with run_api_server(tmp_path) as api:

        def list_nearby():
            return {
                place.place_id for place in api.recommendations("stranger", lat=60.1, lon=10.1, radius_km=0.1).places
            }

        assert list_nearby() == {"cafe", "park"}
        run_cli(tmp_path, "forget", "u4")
        wait_until(lambda: list_nearby() == {"park"}, 10)
    assert "3 places are hidden" in init_output
