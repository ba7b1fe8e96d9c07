"""The normalized form in which names and search queries are compared."""

import pyarrow as pa
import pyarrow.compute as pc

# Spaces, punctuation, control characters and the accents of Latin, Greek and Cyrillic letters.
_IGNORED_PATTERN = r"[\p{Z}\p{P}\p{C}\x{0300}-\x{036F}]+"
# The letters for which case folding differs from lowercasing.
_FOLDED_LETTERS = {
    "\N{LATIN SMALL LETTER SHARP S}": "ss",
    "\N{GREEK SMALL LETTER FINAL SIGMA}": "\N{GREEK SMALL LETTER SIGMA}",
}


def normalize_search_text(texts: pa.Array) -> pa.Array:
    """Return `texts` without differences of case, width, accents, spacing and punctuation.

    Unicode NFKD also splits a Hangul syllable into its letters, so a query whose last syllable is incomplete matches.
    """
    keys = pc.utf8_lower(pc.utf8_normalize(texts, "NFKD"))
    for letter, folded_text in _FOLDED_LETTERS.items():
        keys = pc.replace_substring(keys, letter, folded_text)
    return pc.replace_substring_regex(keys, _IGNORED_PATTERN, "")
