"""Tests of the exported files and published vectors that batch consumers read."""

import json
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.stats import ortho_group

from dujour.cli.table_export import write_tables
from dujour.core.answers import Event
from dujour.data.deleted_users import DeletedUsers
from dujour.data.ingest.api_events import PostedEventValidator
from dujour.data.journal.factory import open_journal
from dujour.deployment.state_store import read_state
from dujour.inference.embedding_alignment import align_embeddings, build_vector_tables
from dujour.operations import manual_actions
from dujour.registry.releases import USER_VECTORS_FILE, ReleaseRegistry
from tests.support.helpers import get_group_index, republish_release, run_cli, run_cli_json


def test_write_tables_escapes_spreadsheet_formulas(tmp_path):
    write_tables(tmp_path / "t.csv", [pa.table({"id": ["=1+1", "-5", "@a", "007", 'a,"b'], "rank": [-1] * 5})])
    assert pd.read_csv(tmp_path / "t.csv", dtype=str).id.tolist() == ["'=1+1", "-5", "'@a", "007", 'a,"b']


@pytest.mark.slow
def test_export_writes_results_for_every_user(sample_workspace):
    manual_actions.promote_recipe(sample_workspace.workspace, "bert")
    for export_kind, name in (
        ("recommendations", "lists.csv"),
        ("similar-users", "users.parquet"),
        ("vectors", "vectors.csv"),
    ):
        run_cli(sample_workspace.root, "export", export_kind, sample_workspace.root / name, "-k", 3)
    lists = pd.read_csv(sample_workspace.root / "lists.csv")
    users = pd.read_parquet(sample_workspace.root / "users.parquet")
    response = run_cli_json(sample_workspace.root, "recommend", "u1-1", "-k", 3)
    assert lists[lists.user_id == "u1-1"].place_id.tolist() == [place["place_id"] for place in response["places"]]
    assert set(lists.groupby("user_id").size()) == {3}
    assert set(lists[lists.source == "fallback"].user_id) == {"newcomer"}
    assert np.mean(users.user_id.map(get_group_index) == users.similar_user_id.map(get_group_index)) > 0.95
    assert "u0-6" not in set(users.similar_user_id)
    vectors = pd.read_csv(sample_workspace.root / "vectors.csv")
    assert set(zip(vectors.kind, vectors.release, strict=True)) == {
        (kind, response["release"]) for kind in ("user", "place")
    }
    assert np.linalg.norm(json.loads(vectors.vector[0])) == pytest.approx(1, abs=1e-4)
    for reserved_path in ("places.csv", "logs/new.csv", "store/new.csv"):
        assert (
            "is an input"
            in run_cli(
                sample_workspace.root, "export", "vectors", sample_workspace.root / reserved_path, exit_code=2
            ).stderr
        )


@pytest.mark.slow
def test_export_omits_a_place_that_was_disliked_since_the_last_run(sample_workspace):
    disliked_id = run_cli_json(sample_workspace.root, "recommend", "u1-1")["places"][0]["place_id"]
    with (
        PostedEventValidator(sample_workspace.workspace) as posted_events,
        closing(open_journal(sample_workspace.workspace)) as journal,
    ):
        event = Event(user_id="u1-1", place_id=disliked_id, event="dislike")
        journal.append(*posted_events.validate_events([event], DeletedUsers()))
    run_cli(sample_workspace.root, "export", "recommendations", sample_workspace.root / "lists.csv")
    place_ids = pd.read_csv(sample_workspace.root / "lists.csv").query("user_id == 'u1-1'").place_id.tolist()
    assert len(place_ids) == 10
    assert disliked_id not in place_ids


@pytest.mark.slow
def test_align_embeddings_undoes_rotation_between_releases(sample_workspace):
    first_directory = ReleaseRegistry(sample_workspace.workspace).get_path(
        read_state(sample_workspace.workspace).similar.release
    )
    rng = np.random.default_rng(0)
    previous_directory = first_directory

    def rotate_and_align(staging_path):
        users = np.load(staging_path / USER_VECTORS_FILE)
        places = np.load(staging_path / "place_vectors.npy")
        np.save(
            staging_path / USER_VECTORS_FILE, (users @ ortho_group.rvs(users.shape[1], random_state=rng)).astype("f4")
        )
        places[:, :-1] = places[:, :-1] @ ortho_group.rvs(places.shape[1] - 1, random_state=rng)
        np.save(staging_path / "place_vectors.npy", places)
        return {"drift": align_embeddings(staging_path, previous_directory)}

    for _ in range(2):
        release = republish_release(sample_workspace.workspace, "bert", rotate_and_align)
        previous_directory = ReleaseRegistry(sample_workspace.workspace).get_path(release.number)
        assert release.drift == pytest.approx({"user_vectors": 0, "place_vectors": 0}, abs=1e-4)
        for old_table, new_table in zip(
            *(build_vector_tables(directory, 0).values() for directory in (first_directory, previous_directory)),
            strict=True,
        ):
            np.testing.assert_allclose(new_table["vector"].to_pylist(), old_table["vector"].to_pylist(), atol=0.02)


@pytest.mark.slow
def test_align_embeddings_applies_one_rotation_in_shared_space(sample_workspace):
    releases = ReleaseRegistry(sample_workspace.workspace)
    rng = np.random.default_rng(0)
    previous_directory = releases.get_path(read_state(sample_workspace.workspace).similar.release)

    def rotate_separately_and_align(staging_path):
        for view in ("user_vectors", "place_vectors"):
            vectors = np.load(staging_path / f"{view}.npy")
            embedding_dim = np.load(previous_directory / "user_vectors.npy").shape[1]
            vectors[:, :embedding_dim] @= ortho_group.rvs(embedding_dim, random_state=rng)
            np.save(staging_path / f"{view}.npy", vectors)
        expected_cosines = compute_cosines(staging_path)
        align_embeddings(staging_path, previous_directory, one_space=True)
        np.testing.assert_allclose(compute_cosines(staging_path), expected_cosines, atol=1e-5)

    def compute_cosines(directory):
        users, places = (np.array(table["vector"].to_pylist()) for table in build_vector_tables(directory, 0).values())
        return users @ places.T

    republish_release(sample_workspace.workspace, "bert", rotate_separately_and_align)
