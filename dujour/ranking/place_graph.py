"""Place-to-place statistics of a release: which places share users, and which place follows which."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from dujour.core.ragged_array import RaggedHistories
from dujour.core.time_units import SECONDS_PER_DAY
from dujour.core.truncated_svd import compute_place_factors
from dujour.ranking.kernels import Float32Matrix, Int32Vector, Int64Vector, define_kernel

GRAPH_FILE = "place_graph.npz"
RECENT_HALF_LIFE_SECONDS = 14 * SECONDS_PER_DAY
MAX_NEIGHBORS = 100
MIN_NEIGHBORS = 16
MAX_EDGES = 12_000_000  # The neighbors per place decrease towards MIN_NEIGHBORS to stay within this.
MAX_PAIRS = 300_000_000  # Long histories are truncated until the users have this many pairs of likes.
PAIRS_PER_CHUNK = 4_000_000
MAX_SUCCESSORS = 50
MAX_FACTOR_DIM = 32
MIN_PLACES_PER_FACTOR = 8  # Factors of full rank would be orthogonal, and relate no places.
FACTOR_POPULARITY_EXPONENT = 0.25
FACTOR_ITERATIONS = 3
_PRIORITY_BITS = 18
_EDGE_KINDS = ("covisits", "transitions")


@define_kernel
def _gather_edges(
    starts: Int64Vector, targets: Int32Vector, weights: Float32Matrix, places: Int64Vector
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    edge_counts = np.empty(len(places), np.int64)
    total_count = 0
    for index, place in enumerate(places):
        edge_counts[index] = starts[place + 1] - starts[place]
        total_count += edge_counts[index]
    gathered_targets = np.empty(total_count, np.int64)
    gathered_weights = np.empty((len(weights), total_count), np.float32)
    entry = 0
    for place in places:
        for edge in range(starts[place], starts[place + 1]):
            gathered_targets[entry] = targets[edge]
            for weighting in range(len(weights)):
                gathered_weights[weighting, entry] = weights[weighting, edge]
            entry += 1
    return gathered_targets, gathered_weights, edge_counts


@dataclass(frozen=True)
class Adjacency:
    """Weighted edges in CSR layout: those of place `p` are the entries `starts[p]:starts[p + 1]`."""

    starts: np.ndarray
    targets: np.ndarray
    weights: np.ndarray  # [weightings, edges]

    def gather_edges(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the targets and the weights of the edges of `places`, and the number of edges of each."""
        return _gather_edges(self.starts, self.targets, self.weights, places)


def _keep_top_entries(matrix: sp.csr_array, priorities: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` entries per row of `matrix` with the highest non-negative `priorities`."""
    lengths = np.diff(matrix.indptr)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    row_starts = matrix.indptr[:-1].repeat(lengths)
    offsets = np.arange(len(rows)) - row_starts
    offset_bits = int(lengths.max(initial=1)).bit_length()
    # The high bits of a non-negative float are ordered as its value is. One integer sort therefore orders the entries
    # by row and by descending priority, several times as fast as an argsort.
    priority_bits = priorities.astype(np.float32).view(np.int32) >> (31 - _PRIORITY_BITS)
    keys = np.sort(((rows << _PRIORITY_BITS) - priority_bits) << offset_bits | offsets)
    is_kept = offsets < count
    return np.asarray(row_starts[is_kept] + (keys[is_kept] & (1 << offset_bits) - 1))


def _truncate_histories(likes: RaggedHistories) -> np.ndarray:
    """Return a mask of the entries of `likes` that keeps each user's latest ones, within MAX_PAIRS."""
    lengths = likes.lengths
    max_length = int(lengths.max(initial=1))
    while np.square(np.minimum(lengths, max_length)).sum() > MAX_PAIRS and max_length > 2:
        max_length = max_length * 4 // 5
    return np.asarray(likes.starts[1:][likes.user_indices] - np.arange(len(likes.places)) <= max_length)


def _iterate_chunks(costs: np.ndarray) -> Iterator[slice]:
    """Yield consecutive slices of `costs` whose sums are about PAIRS_PER_CHUNK."""
    boundaries = np.flatnonzero(np.diff(np.cumsum(costs) // PAIRS_PER_CHUNK)) + 1
    yield from map(slice, [0, *boundaries], [*boundaries, len(costs)])


def _count_covisits(likes: RaggedHistories, liked_at: np.ndarray, as_of: float, place_count: int) -> Adjacency:
    """Link the places that users like together, with a plain weight and one that decays with the target like's age.

    Each user's weight is divided among their likes, so that heavy users do not link everything.
    """
    is_kept = _truncate_histories(likes)
    users = likes.user_indices[is_kept]
    places = likes.places[is_kept]
    like_counts = np.bincount(users, minlength=len(likes.lengths))
    user_weights = like_counts[users] ** -0.5
    recency = np.exp2((liked_at[is_kept] - as_of) / RECENT_HALF_LIFE_SECONDS)
    place_weights = np.bincount(places, minlength=place_count)[places] ** -0.5
    shape = (len(like_counts), place_count)
    sources = sp.csr_array(((user_weights * place_weights).astype(np.float32), (places, users)), shape[::-1])
    # One complex product computes both weights on the same edges.
    targets = sp.csr_array(((1 + 1j * recency).astype(np.complex64), (users, places)), shape)
    recency_scale = 1 / max(recency.mean(), 1e-9) if len(recency) else 1
    neighbor_count = int(np.clip(MAX_EDGES // max(1, place_count), MIN_NEIGHBORS, MAX_NEIGHBORS))
    edge_counts, edge_targets, edge_weights = [], [], []
    for chunk in _iterate_chunks(np.bincount(places, like_counts[users], place_count)):
        products = sources[chunk] @ targets
        weights = np.stack([products.data.real, products.data.imag * recency_scale])
        weights *= products.indices != np.arange(chunk.start, chunk.stop).repeat(np.diff(products.indptr))
        entries = _keep_top_entries(products, weights.sum(0), neighbor_count)
        edge_counts.append(np.minimum(np.diff(products.indptr), neighbor_count))
        edge_targets.append(products.indices[entries].astype(np.int32))
        edge_weights.append(weights[:, entries].astype(np.float32))
    starts = np.append(0, np.cumsum(np.concatenate(edge_counts)))
    return Adjacency(starts, np.concatenate(edge_targets), np.ascontiguousarray(np.hstack(edge_weights)))


def _count_transitions(visits: RaggedHistories, place_count: int) -> Adjacency:
    """Link each place to those visited just after or before it, with the count of each and the share of the former."""
    user_indices = visits.user_indices
    is_same_user = user_indices[1:] == user_indices[:-1]
    earlier = visits.places[:-1][is_same_user]
    later = visits.places[1:][is_same_user]
    counts = np.repeat(np.array([1, 1j], np.complex64), len(earlier))
    matrix = sp.csr_array((counts, (np.append(earlier, later), np.append(later, earlier))), (place_count, place_count))
    entries = _keep_top_entries(matrix, 2 * matrix.data.real + matrix.data.imag, MAX_SUCCESSORS)
    edge_counts = np.minimum(np.diff(matrix.indptr), MAX_SUCCESSORS)
    kept_counts = matrix.data[entries]
    shares = kept_counts.real / (np.bincount(earlier, minlength=place_count).repeat(edge_counts) + 1)
    weights = np.stack([kept_counts.real, kept_counts.imag, shares]).astype(np.float32)
    return Adjacency(np.append(0, np.cumsum(edge_counts)), matrix.indices[entries].astype(np.int32), weights)


@dataclass(frozen=True)
class PlaceGraph:
    """Statistics by place index, which is the model's row plus one. They identify no user."""

    covisits: Adjacency
    transitions: Adjacency
    factors: np.ndarray  # [places, dim], from an SVD of the likes. They relate places that no edge links.

    @classmethod
    def from_histories(
        cls, likes: RaggedHistories, liked_at: np.ndarray, visits: RaggedHistories, as_of: float, place_count: int
    ) -> "PlaceGraph":
        """Compute the statistics of `place_count` indices. `liked_at` and `as_of` are in epoch seconds."""
        matrix = likes.to_sparse_matrix(place_count)
        rng = np.random.default_rng(0)  # Training and the export must get the same factors from the same likes.
        dim = int(np.clip(place_count // MIN_PLACES_PER_FACTOR, 2, MAX_FACTOR_DIM))
        factors = compute_place_factors(matrix, dim, FACTOR_POPULARITY_EXPONENT, FACTOR_ITERATIONS, rng)
        factors[matrix.sum(0) == 0] = 0
        return cls(
            covisits=_count_covisits(likes, liked_at, as_of, place_count),
            transitions=_count_transitions(visits, place_count),
            factors=np.ascontiguousarray(factors),
        )

    @classmethod
    def from_directory(cls, model_directory: Path) -> "PlaceGraph":
        with np.load(model_directory / GRAPH_FILE) as arrays:
            adjacencies = {
                kind: Adjacency(**{part.name: arrays[f"{kind}_{part.name}"] for part in fields(Adjacency)})
                for kind in _EDGE_KINDS
            }
            return cls(factors=arrays["factors"], **adjacencies)

    def write_file(self, model_directory: Path) -> None:
        arrays = {f"{kind}_{part}": array for kind in _EDGE_KINDS for part, array in vars(getattr(self, kind)).items()}
        np.savez(model_directory / GRAPH_FILE, factors=self.factors, **arrays)
