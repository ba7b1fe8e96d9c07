"""Tests how `blend` divides its time budget."""

import math

import pytest

from dujour.core.settings import AttributeSettings
from dujour.snapshot.generated import write_generated_snapshot
from dujour_trainers.data.dataset import TrainingCatalog
from dujour_trainers.models.base import TimeBudget
from dujour_trainers.models.blend import SASREC_DEADLINE_FRACTION, BlendTrainer
from dujour_trainers.models.config import AlsSettings, BlendSettings
from dujour_trainers.models.sasrec import SasRecTrainer
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.tensorflow_backend import TensorFlowBackend

BUDGET_SECONDS = 100_000  # The real duration of the test is negligible beside this.


@pytest.mark.slow
def test_each_network_starts_with_an_unused_and_equal_share_of_the_budget(tmp_path, monkeypatch):
    write_generated_snapshot(tmp_path, AttributeSettings())
    shares = []
    original_fit = SasRecTrainer.fit

    def fit_and_use_budget(trainer, likes, budget, checkpoint):
        shares.extend([budget.seconds, budget.remaining_seconds])
        original_fit(trainer, likes, budget, checkpoint)
        budget.set_elapsed_seconds(budget.seconds)

    monkeypatch.setattr(SasRecTrainer, "fit", fit_and_use_budget)
    settings = BlendSettings(networks=2, width=4, layers=1, negatives=8, steps=2, als=AlsSettings(width=2))
    catalog = TrainingCatalog.from_snapshot(tmp_path)
    trainer = BlendTrainer(settings, catalog, 0, lambda step, metrics: None, TensorFlowBackend.from_settings)

    trainer.fit(trainer.read_likes(tmp_path), TimeBudget(BUDGET_SECONDS), Checkpoint(tmp_path / "none", math.inf))

    assert shares == pytest.approx([SASREC_DEADLINE_FRACTION * BUDGET_SECONDS / 2] * 4, rel=0.01)
