"""Tests that a deleted user appears in no response and no stored file, and that no operation restores them."""

import json
import shutil
from contextlib import closing

import faiss
import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dujour.core.answers import Event
from dujour.core.errors import DujourError
from dujour.data.deleted_users import add_deleted_users
from dujour.data.event_log import EventLog
from dujour.data.ingest.batch_writer import ingest_batch
from dujour.data.journal.factory import open_journal
from dujour.data.journal.interactions import Interaction
from dujour.deployment.api_keys import add_key
from dujour.deployment.run_status import StepStatus, record_step_status
from dujour.deployment.state_store import read_state
from dujour.pipeline.graph import build_steps, run_steps
from dujour.pipeline.run import plan_run
from dujour.pipeline.steps.ingest import ingest_sources
from dujour.pipeline.user_deletion import delete_users
from dujour.registry.releases import ReleaseRegistry
from dujour.snapshot.layout import EVENTS_FILE, PROBE_DIRECTORY, list_window_directories, read_snapshot_info
from tests.support.helpers import (
    RUN_DAY,
    SampleWorkspace,
    create_workspace,
    get_day,
    query_event_log,
    republish_release,
    run_api_server,
    run_cli,
    run_cli_json,
    wait_until,
)

USER_ID = "u0-0"
HOME_PLACE_ID = "p0-home"


def find_files_containing(workspace, *search_terms):
    """Return the workspace's files that contain one of `search_terms`.

    A release's `places.parquet` is skipped, because it keeps place ids such as `HOME_PLACE_ID`.
    """
    matches = []
    for path in (*workspace.paths.data.rglob("*"), *workspace.paths.feature_repo.rglob("*")):
        if path.is_file() and not (path.name == "places.parquet" and "releases" in path.parts):
            content = path.read_bytes()
            if path.suffix == ".parquet":
                content += str(pq.read_table(path).to_pylist()).encode()
            matches += [
                path.relative_to(workspace.root).as_posix() for term in search_terms if term.encode() in content
            ]
    return matches


def test_delete_users_removes_every_reference_and_keeps_other_users(tmp_path):
    workspace = create_workspace(tmp_path, users="users.csv")
    rows = [
        "kim lee,p,2026-03-01,,,a home",
        "ann,,2026-03-01,follow,kim lee,",
        "kim lee,p,never,,,",
        "kim lee,p,2026-03-01,,,,,one field too many",
        "kim,p,2026-03-02,,,a bar",
        "kim,p,never,,,",
    ]
    (tmp_path / "logs/a.csv").write_text("\n".join(["user_id,place_id,timestamp,event,target_user_id,name", *rows]))
    (tmp_path / "logs/b.jsonl").write_text(
        '{"user_id": "ann", "place_id": 1, "timestamp": "2026-03-01"}\n{"user_id":"kim lee","pl'
    )
    (tmp_path / "users.csv").write_text("user_id,age\nkim lee,old\nkim,30\n")
    ingest_batch(workspace)
    assert len(find_files_containing(workspace, "kim lee", "a home")) == 4
    assert delete_users(workspace, ["kim lee"]) == 2
    for _ in range(2):
        assert find_files_containing(workspace, "kim lee", "a home") == []
        assert query_event_log(workspace, "SELECT user_id FROM stored_events ORDER BY 1") == [("ann",), ("kim",)]
        assert query_event_log(workspace, "SELECT row FROM stored_quarantine") == [(7,)]
        assert query_event_log(workspace, "SELECT user_id FROM stored_users") == [("kim",)]
        assert ingest_batch(workspace, [str(tmp_path / "logs")], users=[str(tmp_path / "users.csv")]).accepted == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=pytest.mark.long)])
def test_forget_removes_user_from_responses_despite_rollback_and_backfill(sample_workspace, request, is_shared):
    for name in ("popular", "bert"):
        run_cli(sample_workspace.root, "promote", name)
    if is_shared:
        request.getfixturevalue("aws_mock").configure_workspace(sample_workspace)
        run_cli(sample_workspace.root, "upload")
    with run_api_server(sample_workspace.root, key=add_key(sample_workspace.workspace, "test", "admin")) as api:

        def probe_user_presence():
            neighbor_ids = [neighbor.user_id for neighbor in api.similar_users("u0-12", 500).users]
            values = api.features(["users:seen", "user_vectors:vector"], {"user_id": [USER_ID]}).values()
            responses = (
                api.recommendations(USER_ID, session_id="s").source == "model",
                api.similar_users(USER_ID).users,
            )
            return [USER_ID in neighbor_ids, *(value != [None] for value in values), *map(bool, responses)]

        event = Event(user_id=USER_ID, session_id="s", place_id="p0-3")
        api.send([event])
        assert all(probe_user_presence())
        assert len(find_files_containing(sample_workspace.workspace, USER_ID)) > 5
        assert find_files_containing(sample_workspace.workspace, HOME_PLACE_ID)
        assert run_cli_json(sample_workspace.root, "forget", USER_ID)["events"] > 0
        assert not any(probe_user_presence())
        assert api.recommendations(session_id="s").source == "fallback"
        api.send([event])
        assert find_files_containing(sample_workspace.workspace, USER_ID, HOME_PLACE_ID) == []

        run_cli(sample_workspace.root, "backfill", get_day(-1), RUN_DAY)
        run_cli(sample_workspace.root, "rollback")
        wait_until(
            lambda: api.recommendations("u0-12").recipe == "popular" or api.recommendations("u0-18").recipe == "popular"
        )
        assert not any(probe_user_presence())
        assert find_files_containing(sample_workspace.workspace, USER_ID, HOME_PLACE_ID) == []
        assert httpx.get(f"{api.url}/health/ready").is_success
    export_path = sample_workspace.root / "vectors.csv"
    run_cli(sample_workspace.root, "export", "vectors", export_path)
    assert USER_ID not in export_path.read_text()
    assert "u0-12" in export_path.read_text()


def add_user_files(directory):
    """Add the files that only a click model, or a release of over 30,000 users, has."""
    for model_directory in (directory, directory / "probe"):
        pq.write_table(pa.table({"user_id": ["u1-1", USER_ID, "u2-2"]}), model_directory / "known_users.parquet")
    vectors = np.load(directory / "user_vectors.npy")
    index = faiss.index_factory(vectors.shape[1], "IVF2,Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(vectors)
    index.add(vectors)
    faiss.write_index(index, str(directory / "users.faiss"))


@pytest.mark.slow
def test_forget_leaves_the_id_in_no_file(sample_workspace):
    workspace = sample_workspace.workspace
    releases = ReleaseRegistry(sample_workspace.workspace)
    directory = releases.get_path(
        republish_release(workspace, read_state(workspace).similar.recipe.name, add_user_files).number
    )
    old_ids = pq.read_table(directory / "users.parquet")["user_id"].to_pylist()
    row_index = old_ids.index(USER_ID)
    old_vectors = np.load(directory / "user_vectors.npy")
    input_hash = np.load(directory / "user_marks.npy")[row_index]
    query_counts = {path: len(np.load(path)["marks"]) for path in workspace.paths.releases.glob("*/queries.npz")}

    log_path = sample_workspace.root / "logs" / "odd.csv"
    header = "user_id,place_id,timestamp\n"
    log_path.write_text(
        f"{header}{USER_ID},p0-5,{RUN_DAY} 10:00\nu1-1,p1-1,{RUN_DAY} 09:00\nu1-1,p1-2,{RUN_DAY} 11:00\n"
    )
    ingest_sources(workspace)
    log_path.write_text(
        f"{header}u1-1,p1-1,{RUN_DAY} 09:00\nu1-1,p1-2,{RUN_DAY} 11:00\n17,{USER_ID},p0-1\n17,p0-1,{USER_ID}\n"
    )
    padded_impression = {"user_id": f" {USER_ID}", "place_id": "p0-1", "timestamp": str(RUN_DAY), "event": "impression"}
    with closing(open_journal(workspace)) as journal:
        journal.append([padded_impression])
        ingest_sources(workspace)
        journal.append([padded_impression], [(f"user  {USER_ID}", Interaction("p0-1"))])
    with pytest.raises(DujourError), record_step_status(workspace, StepStatus(step="train_bert")):
        raise DujourError(f"The row of {USER_ID} is wrong.")
    for parent in (workspace.paths.releases, workspace.paths.log_batches, workspace.paths.runs / "killed"):
        shutil.copytree(directory, parent / ".draft-killed")
    for stage in ("window", "probe", "model"):
        shutil.copytree(directory / "probe", workspace.paths.runs / "killed/jobs/neumf" / stage)

    run_cli(sample_workspace.root, "forget", USER_ID)
    assert find_files_containing(workspace, USER_ID) == []
    assert all(releases.fetch_verified(manifest.number) for manifest in releases.list_manifests())
    new_ids = pq.read_table(directory / "users.parquet")["user_id"].to_pylist()
    assert new_ids == ["" if user_id == USER_ID else user_id for user_id in old_ids]
    assert pq.read_table(directory / "known_users.parquet")["user_id"].to_pylist() == ["u1-1", "", "u2-2"]
    assert np.flatnonzero((np.load(directory / "user_vectors.npy") != old_vectors).any(1)).tolist() == [row_index]
    assert not any(old_vectors[row_index].tobytes() in path.read_bytes() for path in directory.glob("user*"))
    assert faiss.read_index(str(directory / "users.faiss")).ntotal == len(old_ids) - 1
    assert input_hash not in np.load(directory / "queries.npz")["marks"]
    assert all(len(np.load(path)["marks"]) <= count for path, count in query_counts.items())
    assert sum(len(np.load(path)["marks"]) == count - 1 for path, count in query_counts.items()) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("interrupted_name", ["user_vectors.npy", "users.parquet"])
def test_forget_interrupted_keeps_releases_valid_and_can_be_repeated(sample_workspace, monkeypatch, interrupted_name):
    workspace = sample_workspace.workspace
    releases = ReleaseRegistry(sample_workspace.workspace)
    number = read_state(workspace).similar.release
    copy_file = shutil.copyfile

    def copy_until_interrupted(source_path, target_path):
        if source_path.name == interrupted_name:
            raise KeyboardInterrupt
        copy_file(source_path, target_path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfile", copy_until_interrupted)
        delete_users(workspace, [USER_ID])
    assert releases.read_manifest(number).pending_checksums
    assert releases.fetch_verified(number)
    delete_users(workspace, [USER_ID])
    assert not releases.read_manifest(number).pending_checksums
    assert releases.fetch_verified(number)
    assert find_files_containing(workspace, USER_ID) == []


@pytest.mark.slow
def test_delete_users_erases_the_windows_and_held_out_events_of_a_snapshot(tmp_path):
    sample = SampleWorkspace(tmp_path)
    sample.initialize_workspace()
    sample.update_settings("training", recipes=[], similar="popular")
    workspace = sample.workspace
    ingest_sources(workspace)
    run = plan_run(workspace, EventLog.open(workspace), RUN_DAY)
    run = run.replace(recipes=[recipe.replace(sources=[recipe]) for recipe in run.recipes])
    for step in build_steps(workspace)[:2]:
        step(workspace, run)
    snapshot_directory = run.get_snapshot_directory(workspace)
    events_paths = [
        directory / EVENTS_FILE
        for directory in (snapshot_directory / PROBE_DIRECTORY, *list_window_directories(snapshot_directory))
    ]
    old_user_ids = [pq.read_table(path)["user_id"].to_pylist() for path in events_paths]
    deleted_id = max(set(old_user_ids[0]) & set(old_user_ids[1]), key=lambda user_id: (len(user_id), user_id))

    delete_users(workspace, [deleted_id])

    assert find_files_containing(workspace, deleted_id) == []
    for path, user_ids in zip(events_paths, old_user_ids, strict=True):
        remaining_ids = [user_id for user_id in user_ids if user_id != deleted_id]
        assert pq.read_table(path)["user_id"].to_pylist() == remaining_ids
        assert read_snapshot_info(path.parent).timezone == "UTC"


@pytest.mark.slow
def test_run_continues_after_deletion_and_next_run_completes_interrupted_forget(tmp_path):
    sample = SampleWorkspace(tmp_path)
    sample.initialize_workspace()
    impression_rows = "".join(f"{user},p0-1,{RUN_DAY},impression\n" for user in (USER_ID, "u1-1", "u2-2"))
    (tmp_path / "logs/impressions.csv").write_text(f"user_id,place_id,timestamp,event\n{impression_rows}")
    sample.update_settings("training", recipes=[], similar="popular")
    workspace = sample.workspace
    ingest_sources(workspace)
    run = plan_run(workspace, EventLog.open(workspace), RUN_DAY)
    run = run.replace(recipes=[recipe.replace(impression_days=2) for recipe in run.recipes])
    for step in build_steps(workspace)[:2]:
        step(workspace, run)
    assert {"tfrecord", "parquet"} <= {
        path.rpartition(".")[2] for path in find_files_containing(workspace, USER_ID) if "snapshot" in path
    }
    delete_users(workspace, [USER_ID])
    assert find_files_containing(workspace, USER_ID) == []
    assert any("tfrecord" in path for path in find_files_containing(workspace, "u2-2"))
    run_steps(workspace, run)
    assert read_state(workspace).day == RUN_DAY
    assert find_files_containing(workspace, USER_ID) == []

    add_deleted_users(workspace, ["u0-102"])
    sample.write_log(get_day(1))
    assert json.loads(run_cli(sample.root, "run", "--json").stdout)["day"] == str(get_day(1))
    assert find_files_containing(workspace, "u0-102") == []
    release_directory = ReleaseRegistry(workspace).get_path(read_state(workspace).champion.release)
    assert not {USER_ID, "u0-102"} & set(pq.read_table(release_directory / "users.parquet")["user_id"].to_pylist())
