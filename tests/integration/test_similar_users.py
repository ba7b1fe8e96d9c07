"""Tests of similar-user search and of its lift metric."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dujour.deployment.state_store import read_state
from dujour.evaluation.similar_user_metrics import NeighborLift
from dujour.features.offline_store import read_offline_table
from dujour.ranking.model_inputs import UserContext, build_user_contexts
from dujour.recommend.release_loading import load_release
from dujour.registry.releases import ReleaseRegistry
from tests.support.helpers import GROUP_COUNT, RUN_DAY

place_lists = st.lists(st.sampled_from("abcdefg"), min_size=1, max_size=5, unique=True)


@given(st.lists(place_lists, min_size=1, max_size=8), st.lists(place_lists, min_size=1, max_size=4), st.randoms())
def test_neighbor_lift_matches_naive_count_against_equally_active_users(pool, targets, rng):
    neighbor_rows = [rng.sample(range(len(pool)), rng.randint(0, len(pool))) for _ in targets]
    query_users = pa.table({"liked": [["z", "a"]] * len(targets), "targets": targets})
    lift = NeighborLift.from_neighbors(
        pa.table({"liked": pool}), query_users, [np.array(rows, int) for rows in neighbor_rows]
    )
    for user, (user_targets, rows) in enumerate(zip(targets, neighbor_rows, strict=True)):
        hits = [len(set(liked) & set(user_targets) - {"a"}) for liked in pool]
        peer_hits = [
            [hit for hit, other_liked in zip(hits, pool, strict=True) if len(other_liked) == len(liked)]
            for liked in pool
        ]
        assert lift.hits[user] == sum(hits[row] for row in rows)
        assert lift.expected_hits[user] == pytest.approx(sum(np.mean(peer_hits[row]) for row in rows), abs=1e-5)


def test_neighbor_lift_is_one_for_most_active_users():
    rng = np.random.default_rng(0)
    pool = [rng.permutation(100)[:length].astype(str).tolist() for length in [3] * 500 + [60] * 500]
    query_users = pa.table(
        {"liked": [["z"] * 7] * 2000, "targets": rng.integers(100, size=(2000, 1)).astype(str).tolist()}
    )
    lift = NeighborLift.from_neighbors(
        pa.table({"liked": pool}), query_users, [rng.permutation(500)[:10] + 500 for _ in range(2000)]
    )
    assert lift.summarize_metrics() == pytest.approx({"lift": 1, "lift 5-9": 1}, abs=0.03)


@pytest.fixture
def release(trained_sample):
    return ReleaseRegistry(trained_sample.workspace).read_manifest(read_state(trained_sample.workspace).similar.release)


@pytest.mark.slow
def test_offline_gate_measures_planted_lift(release):
    """A random group member gives a lift of `GROUP_COUNT`. The nearest give less, as the user shares more likes."""
    assert release.offline.similar.passed
    assert GROUP_COUNT / 2 < release.offline.similar.scores["lift"] < GROUP_COUNT * 1.25


@pytest.mark.slow
def test_user_index_encodes_only_changed_histories_and_matches_uncached_search(trained_sample, monkeypatch):
    workspace = trained_sample.workspace
    model, user_index = load_release(workspace, read_state(workspace).similar.release, with_user_index=True)
    users = read_offline_table(workspace, "users", RUN_DAY).filter(pc.field("like_count") > 1).slice(0, 30)
    ids = users["user_id"].to_pylist()
    user_contexts = build_user_contexts(users)
    changed_contexts = [
        user_contexts[1],
        UserContext(["nowhere"]),
        user_contexts[2]._replace(liked=user_contexts[2].liked[:-1], liked_at=user_contexts[2].liked_at[:-1]),
        user_contexts[3],
    ]
    search_arguments = [*ids, *ids[:3], "stranger"], [*user_contexts, *changed_contexts], 5
    expected = list(user_index.copy_without_cache().find_nearest(*search_arguments))

    encoded_users = []
    encode = model.encode
    monkeypatch.setattr(model, "encode", lambda inputs: encoded_users.extend(inputs) or encode(inputs))
    neighbors = list(user_index.find_nearest(*search_arguments))
    assert encoded_users == changed_contexts
    assert neighbors.pop(-3) is expected.pop(-3) is None
    np.testing.assert_allclose(neighbors, expected, atol=1e-4)
