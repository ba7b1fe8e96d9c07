"""The baselines that dujour is compared with."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.array_utils import top_k_indices
from dujour.core.ragged_array import RaggedHistories
from dujour.evaluation.ranking_metrics import TOP_K


def find_jaccard_neighbors(pool: pa.Table, query_users: pa.Table) -> list[np.ndarray]:
    """Return each query user's nearest neighbors by Jaccard similarity, as row indices of `pool`."""
    places = pc.unique(pc.list_flatten(pool["liked"]))
    pool_histories, query_histories = (
        RaggedHistories.from_ids(users["liked"], places) for users in (pool, query_users)
    )
    place_user_matrix = pool_histories.to_sparse_matrix(len(places) + 1).T.tocsr()
    query_matrix = query_histories.to_sparse_matrix(len(places) + 1)
    pool_lengths = pool_histories.lengths
    neighbor_rows = []
    for row, self_row in enumerate(pc.index_in(query_users["user_id"], value_set=pool["user_id"]).to_pylist()):
        intersection_sizes = (query_matrix[[row]] @ place_user_matrix).toarray()[0]
        scores = intersection_sizes / (
            query_histories.starts[row + 1] - query_histories.starts[row] + pool_lengths - intersection_sizes
        )
        if self_row is not None:
            scores[self_row] = -np.inf
        neighbor_rows.append(top_k_indices(scores, TOP_K))
    return neighbor_rows
