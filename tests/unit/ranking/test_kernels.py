"""The compiled kernels' loader, and the k-d tree against a brute-force search."""

import os
import subprocess
import sys

import numpy as np
import pytest

from dujour.ranking.kd_tree import KdTree
from dujour.ranking.place_graph import Adjacency

SUM_SCRIPT = """
import numpy as np
from dujour.ranking.kernels import Int64Vector, define_kernel

@define_kernel
def add_first(values: Int64Vector, offset: float):
    return values[0] + offset

print(add_first(np.array([2]), 0.5))
"""


@pytest.mark.parametrize("place_count", [0, 1, 32, 33, 3000])
@pytest.mark.parametrize("position_count", [1, 20, 5000])
def test_kd_tree_finds_the_nearest_indexed_rows(place_count, position_count):
    rng = np.random.default_rng(0)
    positions = rng.normal(size=(position_count, 3))[rng.integers(position_count, size=2 * place_count)]
    indexed_rows = rng.permutation(2 * place_count)[:place_count]
    queries = rng.normal(size=(5, 3))

    rows = KdTree(positions, indexed_rows).find_nearest_rows(queries, 40).reshape(-1, len(queries))

    for query, query_rows in zip(queries, rows.T, strict=True):
        distances = np.linalg.norm(positions - query, axis=1)
        np.testing.assert_allclose(distances[query_rows], np.sort(distances[indexed_rows])[:40])
        assert len(set(query_rows) & set(indexed_rows)) == len(query_rows)


def test_kernel_raises_on_index_out_of_bounds():
    truncated = Adjacency(np.array([0, 5]), np.zeros(2, np.int32), np.zeros((1, 2), np.float32))

    with pytest.raises(IndexError):
        truncated.gather_edges(np.array([0]))


def test_kernel_runs_without_a_writable_cache_directory(tmp_path):
    (tmp_path / "script.py").write_text(SUM_SCRIPT)
    blocking_file = tmp_path / "__pycache__"  # Unlike a directory's permissions, a file also stops root.
    blocking_file.touch()
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocking_file))

    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True)

    assert output == "2.5\n"
    assert not list(tmp_path.rglob("*.nbi"))
