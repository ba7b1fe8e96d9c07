"""Loads frozen, pretrained word vectors: the input embeddings of a Hugging Face model, or a file in GloVe format."""

import gzip
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets NumPy read bfloat16)
import numpy as np
import scipy.sparse as sp
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

from dujour.core.array_utils import l2_normalize
from dujour.core.errors import DujourError, UsageError
from dujour.core.ragged_array import RaggedHistories
from dujour.core.schema import NUMBER_PATTERN
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.models.config import TextSettings

# The default model is pinned, so that a change upstream cannot alter a recipe's inputs.
_PINNED_REVISIONS = {
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
}
_NUMBER_REGEX = re.compile(NUMBER_PATTERN)
_TOKEN_REGEX = re.compile(r"\w+|[^\w\s]")
_EMBEDDING_KEY_REGEX = re.compile(r"(word_embeddings|embed_tokens|wte|shared|^embedding)\.weight$|^embeddings$")
_VECTOR_FILE_SUFFIXES = (".txt", ".vec", ".gz")
_MODEL_FILENAMES = ("tokenizer.json", "model.safetensors")
_MAX_CHARACTERS_PER_WORD = 20  # Used to truncate a long text before it is tokenized.
_TEXT_BATCH_SIZE = 10_000


def _parse_vector_line(line: str, vector_dim: int, line_number: int) -> tuple[list[str], np.ndarray]:
    """Split `line` into its word's parts and its vector. Some published files have a few words with spaces."""
    fields = line.split()
    with suppress(ValueError):
        vector = np.array(fields[-vector_dim:], np.float32)
        word_parts = fields[:-vector_dim]
        has_extra_numbers = any(map(_NUMBER_REGEX.fullmatch, word_parts[1:]))
        if vector_dim > 1 and np.isfinite(vector).all() and word_parts and not has_extra_numbers:
            return word_parts, vector
    raise ValueError(f"line {line_number} is not a word and {max(vector_dim, 2)} numbers")


def _read_vector_file(path: Path, required_words: Collection[str]) -> dict[str, np.ndarray]:
    """Read the vectors of `required_words` from a file with a word and its vector on each line.

    Of lines whose words are equal after normalization, the first is used. A fastText header is skipped.
    """
    word_vectors: dict[str, np.ndarray] = {}
    vector_dim = 0
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        for line_number, line in enumerate(lines, 1):
            if not line.strip() or (line_number == 1 and re.fullmatch(r"\d+\s+\d+\s*", line)):
                continue
            word = unicodedata.normalize("NFKC", re.split(r"[ \t]", line, maxsplit=1)[0]).lower()
            if not vector_dim or (word in required_words and word not in word_vectors):
                vector_dim = vector_dim or len(line.split()) - 1
                word_parts, vector = _parse_vector_line(line, vector_dim, line_number)
                if len(word_parts) == 1:
                    word_vectors[word] = vector
    if not word_vectors:
        raise ValueError("it is empty")
    return word_vectors


def _tokenize_with_file(path: Path, texts: Sequence[str]) -> tuple[list[list[int]], np.ndarray]:
    """Return the token ids of each text, and the embedding table, from the vector file at `path`."""
    word_lists = [_TOKEN_REGEX.findall(text) for text in texts]
    try:
        word_vectors = _read_vector_file(path, set(chain.from_iterable(word_lists)))
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(
            f"The word vectors in {path} cannot be read: {error}.",
            "Each line must be a word followed by its vector, space-separated, in UTF-8.",
        ) from None
    token_ids = {word: index for index, word in enumerate(word_vectors)}
    token_lists = [[token_ids[word] for word in words if word in token_ids] for words in word_lists]
    return token_lists, np.stack(list(word_vectors.values()))


@contextmanager
def _translate_load_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # huggingface_hub, safetensors and tokenizers each have their own exception types.
        cause = str(error).strip().partition("\n")[0]
        raise DujourError(
            f"The word vectors of {model_name} cannot be loaded: {cause}",
            "Check `words` and the network, set `words` to a local directory or a GloVe file, or set `text = false`.",
        ) from None


@cache
def _fetch_model_files(model_name: str) -> list[Path]:
    """Return the paths of the tokenizer and the weights, downloading them unless `model_name` is a directory."""
    directory = Path(model_name).expanduser()
    revision = _PINNED_REVISIONS.get(model_name)
    with _translate_load_errors(model_name):
        return [
            directory / filename
            if directory.is_dir()
            else Path(hf_hub_download(model_name, filename, revision=revision))
            for filename in _MODEL_FILENAMES
        ]


def _get_vector_file(settings: TextSettings) -> Path | None:
    """Return `settings.words` as a path if it names a vector file, or None if it names a model."""
    path = Path(settings.words).expanduser()
    return path if path.is_file() or path.suffix in _VECTOR_FILE_SUFFIXES else None


def _has_text(catalog: TrainingCatalog, settings: TextSettings) -> bool:
    return settings.text and any(
        catalog.read_column(name).null_count < catalog.size - 1 for name in catalog.text_columns
    )


def download_word_vectors(catalog: TrainingCatalog, settings: TextSettings) -> None:
    """Download the model that `settings.words` names, if text is enabled and a place in `catalog` has text."""
    if _has_text(catalog, settings) and not _get_vector_file(settings):
        _fetch_model_files(settings.words)


def _tokenize_with_model(model_name: str, texts: Sequence[str]) -> tuple[list[list[int]], np.ndarray]:
    """Return the token ids of each text, and the model's input embedding table.

    Only the table and the tokenizer are read. None of the model's code runs.
    """
    tokenizer_path, weights_path = _fetch_model_files(model_name)
    with _translate_load_errors(model_name), safe_open(weights_path, "np") as tensors:
        embedding_key = next(filter(_EMBEDDING_KEY_REGEX.search, tensors.keys()), None)
        if not embedding_key:
            raise ValueError("it has no table of word vectors")
        tokenizer = Tokenizer.from_file(tokenizer_path)
        table = tensors.get_tensor(embedding_key)
    tokenizer.padding = tokenizer.truncation = None
    encode_batch = tokenizer.compile().encode_batch
    batches = (
        encode_batch(texts[start : start + _TEXT_BATCH_SIZE], add_special_tokens=False)
        for start in range(0, len(texts), _TEXT_BATCH_SIZE)
    )
    return [encoding.ids for batch in batches for encoding in batch], table


@dataclass(frozen=True)
class TokenizedTexts:
    """The tokens of each place's text, and the word vectors of those tokens."""

    tokens: np.ndarray  # [places + 1, length]: row indices of `vectors`, right-padded with 0
    vectors: np.ndarray  # centered and L2-normalized; row 0 is zero

    @classmethod
    def from_catalog(cls, catalog: TrainingCatalog, settings: TextSettings) -> "TokenizedTexts | None":
        """Tokenize each place's `text_columns`. Return None if text is disabled or no place has any.

        Raises:
            DujourError: If `settings.words` cannot be loaded, or has no word of any text.
        """
        if not _has_text(catalog, settings):
            return None
        max_words = settings.max_words
        vector_file = _get_vector_file(settings)
        texts = [text[: max_words * _MAX_CHARACTERS_PER_WORD] for text in catalog.read_texts(*catalog.text_columns)]
        if vector_file:
            token_lists, table = _tokenize_with_file(vector_file, texts)
        else:
            token_lists, table = _tokenize_with_model(settings.words, texts)
        flat_token_ids = np.fromiter(chain.from_iterable(token_ids[:max_words] for token_ids in token_lists), int)
        used_token_ids, token_indices = np.unique(flat_token_ids, return_inverse=True)
        if not len(used_token_ids):
            raise UsageError(
                f"The vocabulary of {settings.words} has no word of any place's text.",
                "Change `words`, or set `text = false`.",
            )
        lengths = [0, *(min(len(token_ids), max_words) for token_ids in token_lists)]
        tokens = np.zeros((catalog.size, max(lengths)), np.int32)
        tokens[np.arange(max(lengths)) < np.array(lengths)[:, None]] = token_indices + 1
        vectors = l2_normalize(table[used_token_ids].astype(np.float32))
        should_center = len(used_token_ids) > 2
        vectors = l2_normalize(vectors - vectors.mean(0) * should_center)
        return cls(tokens, np.pad(vectors, ((1, 0), (0, 0))))

    def count_tokens(self) -> sp.csr_array:
        """Return the sparse [places + 1, len(vectors)] matrix of token counts."""
        row_starts = np.arange(len(self.tokens) + 1) * self.tokens.shape[1]
        return RaggedHistories(self.tokens.ravel(), row_starts).to_sparse_matrix(len(self.vectors))
