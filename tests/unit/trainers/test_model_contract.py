"""The contract tests pass for correct custom models, and fail for broken ones."""

import inspect
import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import tensorflow as tf
from keras import ops

from dujour.core.errors import DujourError
from dujour.core.settings import AttributeSettings
from dujour.snapshot.generated import PLACE_COUNT, write_generated_snapshot
from dujour_trainers.custom import Embeddings, TrainingData
from dujour_trainers.data.dataset import LikeDataset, TrainingCatalog
from dujour_trainers.testing import ModelContract
from tests.support.custom_models import BprModel, GruModel, PriceModel, SvdModel


class TestSvdModel(ModelContract):
    model = SvdModel
    settings = {"width": 10}


class TestBprModel(ModelContract):
    model = BprModel


class TestPriceModel(ModelContract):
    model = PriceModel
    place_attributes = {"price_level": "number"}


@pytest.mark.slow
class TestGruModel(ModelContract):
    model = GruModel


def create_contract(transform=lambda vectors, data: Embeddings(vectors), **members):
    """Return the contract of an SvdModel that has `members`, and whose `fit` returns the result of `transform`."""

    def fit(self, data):
        return transform(SvdModel.fit(self, data).places, data)

    model_class = type("BrokenModel", (SvdModel,), {"fit": fit, "__module__": __name__, **members})
    return type("Contract", (ModelContract,), {"model": model_class})()


def list_failed_tests(contract, tmp_path):
    trained = contract._train_model(tmp_path / "snapshot")
    failed_names = []
    for name, test in inspect.getmembers(contract, inspect.ismethod):
        if name.startswith("test_"):
            fixtures = {"trained": trained, "tmp_path": tmp_path / name}
            try:
                test(*(fixtures[parameter] for parameter in inspect.signature(test).parameters))
            except (AssertionError, DujourError):
                failed_names.append(name)
    return failed_names


def test_contract_fails_for_misaligned_rows(tmp_path):
    contract = create_contract(lambda vectors, data: Embeddings(np.random.default_rng(0).permutation(vectors)))
    assert list_failed_tests(contract, tmp_path) == ["test_recommends_places_of_the_users_cluster"]


def test_contract_fails_for_unseeded_model(tmp_path):
    seeds = itertools.count()
    contract = create_contract(
        lambda vectors, data: Embeddings(np.random.default_rng(next(seeds)).normal(vectors, 0.01))
    )
    assert list_failed_tests(contract, tmp_path) == ["test_same_seed_gives_same_scores"]


def test_contract_fails_for_model_that_needs_many_likes(tmp_path):
    contract = create_contract(lambda vectors, data: Embeddings(vectors / int(np.median(data.places["visitors"]) > 0)))
    with np.errstate(all="ignore"):
        assert list_failed_tests(contract, tmp_path) == ["test_trains_when_most_places_have_no_likes"]


def test_contract_fails_for_encoder_with_python_state(tmp_path):
    call_numbers = itertools.count(1)
    contract = create_contract(
        encode_history=lambda self, embeddings, mask: ops.sum(embeddings, 1) * next(call_numbers)
    )
    assert "test_saved_model_gives_same_scores" in list_failed_tests(contract, tmp_path)


RESULT_DEFECTS = {
    r"`places` of shape \(8, 320\), expected \(320, ": lambda vectors, data: Embeddings(vectors.T),
    r"`places` of shape \(320, 0\)": lambda vectors, data: Embeddings(vectors[:, :0]),
    r"`places` of shape \(\)": lambda vectors, data: Embeddings(None),
    r"`biases` of shape \(320, 8\), expected \(320,\)": lambda vectors, data: Embeddings(vectors, vectors),
    r"`history` of shape \(319, 8\)": lambda vectors, data: Embeddings(vectors, history=vectors[1:]),
    "NaN or infinity in 8 of 320 rows of `biases`": lambda vectors, data: Embeddings(vectors, data.places["lat"]),
    "NaN or infinity in 320 of 320 rows of `places`": lambda vectors, data: Embeddings(np.full((320, 2), 1e300)),
    "csr_array that is not a dense array": lambda vectors, data: Embeddings(sp.csr_array(vectors)),
    r"ndarray from `fit`. Return `Embeddings": lambda vectors, data: vectors,
    r"in `fit`, with KeyError at .*line \d+: 'price'": lambda vectors, data: data.places["price"],
    "in `fit`, with SystemExit": lambda vectors, data: exit(0),
}
ENCODER_DEFECTS = {
    "in `encode_history`, with .* Use only `keras.ops`": lambda self, embeddings, mask: np.mean(embeddings, 1),
    r"shape \(3, 8, 8\) from `encode_history`, expected \(3, 8\)": lambda self, embeddings, mask: embeddings,
    "depends on the padding": lambda self, embeddings, mask: ops.mean(embeddings, 1),
    "NaN or infinity from `encode_history`": lambda self, embeddings, mask: ops.sum(embeddings, 1) / 0,
    "calls Python": lambda self, embeddings, mask: tf.numpy_function(lambda x: x.sum(1), [embeddings], tf.float32),
}
MEMBER_DEFECTS = {
    "`max_history` = 0": {"max_history": 0},
    "invalid `Settings`": {"Settings": dict},
    **{message: {"encode_history": function} for message, function in ENCODER_DEFECTS.items()},
}


@pytest.mark.parametrize("message", [*RESULT_DEFECTS, *MEMBER_DEFECTS])
def test_training_error_names_class_file_and_remedy(message, tmp_path):
    is_result_defect = message in RESULT_DEFECTS
    contract = (
        create_contract(RESULT_DEFECTS[message]) if is_result_defect else create_contract(**MEMBER_DEFECTS[message])
    )

    with pytest.raises(DujourError, match=f"(?s){message}") as raised:
        contract.test_trains_when_most_places_have_no_likes(tmp_path)

    assert "BrokenModel" in raised.value.cause
    assert __file__ in raised.value.cause
    assert raised.value.hint


def test_training_data_of_earlier_stage_has_no_later_feature(tmp_path):
    attributes = AttributeSettings(places={"price_level": "number"}, users={"plan": "category"})
    stage_directory = tmp_path / "probe"
    write_generated_snapshot(tmp_path, attributes)
    write_generated_snapshot(stage_directory, attributes, user_count=16)
    pq.write_table(pq.read_table(stage_directory / "places.parquet").slice(1), stage_directory / "places.parquet")
    catalog = TrainingCatalog.from_snapshot(tmp_path)

    data = TrainingData(stage_directory, catalog, LikeDataset.from_snapshot(stage_directory, catalog), 0, 1, print)

    assert data.likes.shape == (16, PLACE_COUNT)
    assert data.places["place_id"].tolist() == catalog.place_ids.to_pylist()
    assert data.places.loc[0, ["price_level", "visitors", "open"]].tolist() == [1, 0, False]
    assert data.places["visitors"][1:].tolist() == data.likes.sum(0).A1[1:].tolist()
    assert data.users["plan"][:2].tolist() == ["value0", "value1"]
    assert data.interactions.groupby("user_index")["timestamp"].is_monotonic_increasing.all()
