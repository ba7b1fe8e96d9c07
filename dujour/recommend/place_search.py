"""Searches the catalog by name. The API's `GET /v1/places?q=NAME` and the dashboard both call `search_place_rows`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dujour.core.array_utils import EMPTY_INDICES, top_k_indices
from dujour.core.exact_search import SearchResult
from dujour.core.geography import Point
from dujour.recommend.candidates import CandidateScope
from dujour.recommend.catalog import Catalog
from dujour.recommend.search_keys import normalize_search_text

MAX_SEARCH_WORDS = 10

# The integer part of a score is the type of the match. Its fraction breaks ties.
_ID_MATCH, _EXACT_MATCH, _PREFIX_MATCH, _SUBSTRING_MATCH, _WORD_MATCH = 5, 4, 3, 2, 1


def _to_mask(matches: pa.Array) -> np.ndarray:
    return np.asarray(matches.fill_null(False).to_numpy(zero_copy_only=False))


def _find_word_matches(catalog: Catalog, words: list[str]) -> np.ndarray:
    """Return the rows whose name has one of `words`, and whose name or region has each of them."""
    regions = catalog.region_search_keys
    has_name_match = np.zeros(len(catalog.features), bool)
    has_all_words = np.ones(len(catalog.features), bool)
    for word in words:
        is_in_name = _to_mask(pc.match_substring(catalog.name_search_keys, word))
        has_name_match |= is_in_name
        has_all_words &= is_in_name | _to_mask(pc.match_substring(regions.dictionary, word).take(regions.indices))
    return np.flatnonzero(has_name_match & has_all_words)


def search_place_rows(
    catalog: Catalog, text: str, k: int, scope: CandidateScope | None = None, point: Point | None = None
) -> SearchResult:
    """Return the top `k` eligible rows in `scope` whose name matches `text`, or whose id equals it.

    The id ranks first, then an equal name, a prefix, a substring, and last a match of the separate words, some of which
    may be in the region. Proximity to `point` breaks ties, or else popularity. Only MAX_SEARCH_WORDS words are read.
    """
    keys = normalize_search_text(pa.array(text.split()[:MAX_SEARCH_WORDS], pa.string()))
    words = [word for word in keys.to_pylist() if word]
    id_rows = np.array(catalog.find_rows([text.strip()]), np.int64)
    word_rows = _find_word_matches(catalog, words) if words else EMPTY_INDICES
    rows = np.concatenate([id_rows, word_rows[~np.isin(word_rows, id_rows)]])
    rows = rows[(scope or CandidateScope()).build_mask(rows, catalog.is_eligible)]
    names = catalog.name_search_keys.take(rows)
    phrase = "".join(words)
    match_types = np.select(
        [
            np.isin(rows, id_rows),
            _to_mask(pc.equal(names, phrase)),
            _to_mask(pc.starts_with(names, phrase)),
            _to_mask(pc.match_substring(names, phrase)),
        ],
        [_ID_MATCH, _EXACT_MATCH, _PREFIX_MATCH, _SUBSTRING_MATCH],
        _WORD_MATCH,
    )
    tie_breakers = catalog.popularity.scores[rows]
    if point and catalog.positions.has_positions:
        tie_breakers = np.nan_to_num(1 / (2 + catalog.positions.compute_distances_km(rows, point)))
    scores = match_types + tie_breakers
    top_indices = top_k_indices(scores, k)
    return SearchResult(rows[top_indices], scores[top_indices])
