"""The files of a model directory, and the metadata in its `model.json`."""

from typing import Literal

from dujour.core.base_model import FrozenModel
from dujour.core.schema import ENCODE_SIGNATURE, TIMED_ENCODE_SIGNATURE

EVAL_MODEL = "probe"
WINDOW_MODEL = "window"  # a retriever at the cutoff of window 0, which only its ranker's training job reads
USERS_FILE = "users.parquet"
KNOWN_USERS_FILE = "known_users.parquet"
CONTEXT_COLUMNS = ("region", "user", "age", "gender", "hour")  # the columns of the input to `score`

# The meaning of a model's scores: a ranking only, a log-probability up to a constant, or a calibrated probability.
ScoreType = Literal["order", "relative", "calibrated"]


class ModelInfo(FrozenModel):
    """The content of `model.json`.

    Row i of the place vectors belongs to row i of `places.parquet`, and has the index i + 1 in a history. 0 is padding.
    """

    max_history: int
    regions: list[str]  # A region is encoded as its index in this list plus one. 0 is unknown.
    genders: list[str] = []  # encoded as `regions` is
    sources: int = 1  # The query concatenates one part per candidate source, and each source has its own place vectors.
    candidates: int = 0  # the candidates per source for the signature `score`, or 0 if the model lacks that signature
    meaning: ScoreType = "order"
    one_space: bool = False  # whether user embeddings and place vectors share one embedding space
    features: list[str] = []  # the columns of the input `features` of `score`, which has that input if there are any
    source_names: list[str] = []  # the recipe of each candidate source, if the model embeds other recipes' exports
    heuristic_sources: list[str] = []  # the further candidate sources, as keys of CANDIDATE_SOURCES
    # The epoch seconds of the latest training like, if the model reads time gaps and has the signature `encode_timed`.
    trained_until: int | None = None

    @property
    def encode_signature(self) -> str:
        """The name of the signature that encodes users from all the inputs that the model reads."""
        return ENCODE_SIGNATURE if self.trained_until is None else TIMED_ENCODE_SIGNATURE


def get_source_filename(filename: str, source_index: int) -> str:
    """Return the name of a candidate source's file: for example, `places.faiss` for 0 and `places.1.faiss` for 1."""
    return filename.replace(".", f".{source_index}.") if source_index else filename
