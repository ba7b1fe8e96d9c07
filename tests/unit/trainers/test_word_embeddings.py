"""Tests that word vectors and image vectors are read from their common file formats."""

import gzip
import unicodedata

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from dujour.core.errors import DujourError
from dujour.data.ingest.batch_writer import ingest_batch
from dujour_trainers.data.content_features import read_image_vectors
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.data.word_embeddings import TokenizedTexts
from dujour_trainers.models.config import TextSettings
from tests.support.helpers import RUN_DAY, create_workspace, query_event_log
from tests.unit.features.test_features import compute_features_at

CLEAN_WORD_VECTORS = "the 1 0 0\n국밥 0 1 0\nsoup 0 0 1\n, 1 1 0\nunused 1 1 1\n"


def build_catalog(root, file_name="places.csv", write_table=pd.DataFrame.to_csv, **columns):
    workspace = create_workspace(root, places=file_name)
    write_table(pd.DataFrame(columns).rename(index=str).rename_axis("place_id"), root / file_name)
    (root / "logs" / "a.csv").write_text(f"user_id,place_id,timestamp\nu,0,{RUN_DAY}")
    ingest_batch(workspace)
    compute_features_at(workspace, RUN_DAY).write_tables(root / "snapshot")
    return TrainingCatalog.from_snapshot(root / "snapshot")


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    names = ["The Soup", unicodedata.normalize("NFD", "국밥, 맛집"), None]
    return build_catalog(tmp_path_factory.mktemp("words"), name=names)


def load_token_vectors(catalog, words, **settings):
    texts = TokenizedTexts.from_catalog(catalog, TextSettings(words=str(words), **settings))
    return texts.vectors[texts.tokens]


@pytest.fixture(scope="module")
def expected_vectors(catalog):
    path = catalog.directory / "clean.txt"
    path.write_text(CLEAN_WORD_VECTORS)
    token_vectors = load_token_vectors(catalog, path)
    assert token_vectors.any(2).tolist() == [[False] * 2, [True] * 2, [True] * 2, [False] * 2]
    return token_vectors


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.txt", ("\ufeff" + CLEAN_WORD_VECTORS.replace("\n", "\r\n") + "\r\n").encode()),
        ("fasttext.vec", ("5 3\n" + CLEAN_WORD_VECTORS.replace("\n", " \n")).encode()),
        ("tabs.tsv", CLEAN_WORD_VECTORS.replace(" ", "\t").encode()),
        ("packed.txt.gz", gzip.compress(CLEAN_WORD_VECTORS.encode())),
        ("cased.txt", (CLEAN_WORD_VECTORS.replace("soup", "soup kitchen 9 9 9\nSoup") + "SOUP 9 9 9\n").encode()),
    ],
)
def test_word_vectors_are_equal_across_file_formats(catalog, expected_vectors, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    np.testing.assert_allclose(load_token_vectors(catalog, tmp_path / name), expected_vectors)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (CLEAN_WORD_VECTORS.encode("cp949"), "UTF-8"),
        (CLEAN_WORD_VECTORS.replace("soup 0 0 1", "soup 0 1").encode(), "line 3"),
        (CLEAN_WORD_VECTORS.replace("soup 0 0 1", "soup 0 0 1 1").encode(), "line 3"),
        (CLEAN_WORD_VECTORS.replace("0 0 1", "0 nan 1").encode(), "line 3"),
        (CLEAN_WORD_VECTORS.replace(" 1 ", " 0,5 ").encode(), "line 1"),
        (b"unused 1 1 1", "no word of any place"),
        (None, "No such file"),
    ],
)
def test_invalid_word_vector_file_is_rejected_with_cause(catalog, tmp_path, content, message):
    if content is not None:
        (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(DujourError, match=message):
        load_token_vectors(catalog, tmp_path / "words.txt")


def test_word_vectors_load_from_model_directory_and_unknown_model_gives_hint(catalog, expected_vectors, tmp_path):
    words, *columns = zip(*(line.split() for line in CLEAN_WORD_VECTORS.splitlines()), strict=True)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*words, "?"])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    table = np.pad(np.array(columns, float).T, ((0, 1), (0, 0))).astype(ml_dtypes.bfloat16, order="C")
    save_file(
        {"embeddings.position_embeddings.weight": table * 0, "embeddings.word_embeddings.weight": table},
        tmp_path / "model.safetensors",
    )
    np.testing.assert_allclose(load_token_vectors(catalog, tmp_path, max_words=2), expected_vectors, atol=1e-6)
    with pytest.raises(DujourError, match=r"(?s)nobody/nothing cannot be loaded.*text = false"):
        load_token_vectors(catalog, "nobody/nothing")
    assert TokenizedTexts.from_catalog(catalog, TextSettings(words="nobody/nothing", text=False)) is None


@pytest.mark.parametrize(
    ("name", "write_table", "vector"),
    [
        *(
            ("places.csv", pd.DataFrame.to_csv, vector_text)
            for vector_text in ("[0.5, -1, 2e-1]", "0.5|-1|.2", "[ 0.5 -1.\n  0.2]", "0.5;-1;0.2")
        ),
        ("places.parquet", lambda table, path: table.reset_index().to_parquet(path), [0.5, -1, 0.2]),
        (
            "places.jsonl",
            lambda table, path: table.reset_index().to_json(path, orient="records", lines=True),
            [0.5, -1, 0.2],
        ),
    ],
)
def test_image_vectors_are_equal_across_formats(tmp_path, name, write_table, vector):
    rows, images = read_image_vectors(build_catalog(tmp_path, name, write_table, vector=[None, vector]))
    np.testing.assert_allclose(images[rows], [[0, 0, 0], [0, 0, 0], [0.5, -1, 0.2]])


def test_ambiguous_or_truncated_image_vector_is_dropped_and_reported(tmp_path, caplog):
    vector_texts = ["1 2 3", "4 5 6", "0,5 1,5", "[1 2 ... 3]", "1 2", "1 2 1e99"]
    rows, images = read_image_vectors(build_catalog(tmp_path, vector=vector_texts))
    assert images[rows[1:]].any(1).tolist() == [True, True, False, False, False, False]
    assert (
        query_event_log(create_workspace(tmp_path), "SELECT reason FROM stored_quarantine")
        == [("vector cannot be read",)] * 2
    )
    assert "2 places have a `vector` that is not 3 finite numbers" in caplog.text
