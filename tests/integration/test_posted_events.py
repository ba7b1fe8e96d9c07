"""Tests that an event acknowledged by the API stays in effect when its day is rejected."""

from contextlib import closing

import pandas as pd
import pytest

from dujour.core.answers import Event
from dujour.data.deleted_users import DeletedUsers
from dujour.data.ingest.api_events import PostedEventValidator
from dujour.data.journal.factory import open_journal
from dujour.features.offline_store import read_offline_table
from tests.support.helpers import RUN_DAY, SampleWorkspace, get_day, run_cli, run_cli_json
from tests.unit.features.test_features import index_rows_by_id

USER_ID = "u0-12"


def post_events(workspace, events):
    with PostedEventValidator(workspace) as validator, closing(open_journal(workspace)) as journal:
        journal.append(*validator.validate_events(events, DeletedUsers()))


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=pytest.mark.long)])
def test_run_keeps_posted_events_of_rejected_day(tmp_path, request, is_shared):
    sample = SampleWorkspace(tmp_path)
    sample.initialize_workspace()
    sample.update_settings("training", recipes=[], similar="popular")
    run_cli(sample.root, "run", "--day", RUN_DAY, "--budget", 1)

    def list_places():
        return [place["place_id"] for place in run_cli_json(sample.root, "recommend", USER_ID, "-k", 200)["places"]]

    disliked, visited, liked_again, only_in_file = list_places()[:4]
    noon = f"{get_day(1)}T12:00:00"
    event_types = {disliked: "dislike", visited: "visit", liked_again: "dislike"}
    events = [
        Event(user_id=USER_ID, place_id=place, event=event_type, timestamp=noon)
        for place, event_type in event_types.items()
    ]
    post_events(sample.workspace, [*events, Event(user_id="new", place_id=disliked, event="dislike", timestamp=noon)])
    if is_shared:
        request.getfixturevalue("aws_mock").configure_workspace(sample)
        run_cli(sample.root, "upload")
    assert not {disliked, visited} & set(list_places())
    file_rows = f"{USER_ID},{only_in_file},{noon},visit\n{USER_ID},{liked_again},{get_day(2)},like\n"
    (sample.root / "logs" / "more.csv").write_text(f"user_id,place_id,timestamp,event\n{file_rows}")
    sample.write_log(get_day(2))
    run_cli(sample.root, "run", "--day", get_day(2), "--budget", 1)

    assert list(run_cli_json(sample.root, "status")["refused_days"]) == [str(get_day(1))]
    places = list_places()
    assert only_in_file in places
    assert not {disliked, visited} & set(places)
    export_path = tmp_path / "lists.csv"
    run_cli(sample.root, "export", "recommendations", export_path)
    assert not {disliked, visited} & set(pd.read_csv(export_path).query("user_id == @USER_ID").place_id)

    for is_accepted in (False, True):  # The journal no longer holds the events, and a backfill recomputes the day.
        if is_accepted:
            run_cli(sample.root, "accept", get_day(1))
        run_cli(sample.root, "backfill", get_day(2), get_day(2))
        users = index_rows_by_id(read_offline_table(sample.workspace, "users", get_day(2)))
        assert users[USER_ID]["disliked"] == users["new"]["disliked"] == [disliked]
        assert {visited, liked_again} <= set(users[USER_ID]["liked"])
        assert (only_in_file in users[USER_ID]["seen"]) == is_accepted
        assert list(users) == sorted(users)
