"""Matrix factorization by alternating least squares (Hu, Koren and Volinsky 2008), using the implicit library."""

import numpy as np
import scipy.sparse as sp
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

from dujour.core.errors import DujourError
from dujour_trainers.data.categorical_features import CategoricalFeature, impute_cold_embeddings
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.models.base import ServableModel, TimeBudget, Trainer
from dujour_trainers.models.config import AlsSettings
from dujour_trainers.networks.als_fold_in import FoldInEncoder
from dujour_trainers.training.checkpoint import Checkpoint

FINE_TUNE_ITERATIONS = 3


class AlsTrainer(Trainer):
    settings: AlsSettings

    def _run_iterations(self, likes: LikeDataset, max_iterations: int, budget: TimeBudget) -> None:
        """Run one iteration, and then more while another one fits in `budget`."""
        matrix = sp.csr_matrix(likes.histories.to_sparse_matrix(self.catalog.size))
        self.is_trained = np.bincount(matrix.indices, minlength=matrix.shape[1]) > 0
        self.model.user_factors = None
        for _ in range(max_iterations):
            start_seconds = budget.elapsed_seconds
            with threadpool_limits(1, "blas"):  # implicit has its own thread pool.
                self.model.fit(matrix, show_progress=False)
            iteration_count = int(self.details.get("steps", 0)) + 1
            self.details["steps"] = iteration_count
            self.report_metrics(iteration_count, {"seconds": budget.elapsed_seconds})
            if budget.remaining_seconds < budget.elapsed_seconds - start_seconds:
                break

    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        settings = self.settings
        with threadpool_limits(1, "blas"):
            self.model = AlternatingLeastSquares(
                settings.width, settings.regularisation, settings.confidence, iterations=1, random_state=self.rng
            )
        self._run_iterations(likes, settings.iterations, budget)

    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        self._run_iterations(likes, FINE_TUNE_ITERATIONS, budget)

    def build_servable(self) -> ServableModel:
        settings = self.settings
        factors = self.model.item_factors
        if not np.isfinite(factors).all():
            raise DujourError("The ALS factors are not finite.", "Increase `regularisation` in the recipe.")
        gram_matrix = factors.T @ factors + settings.regularisation * np.eye(settings.width, dtype=np.float32)
        features = [
            CategoricalFeature.from_indices(self.catalog.categories),
            CategoricalFeature.from_indices(self.catalog.regions[:, None]),
            *map(CategoricalFeature.from_indices, self.catalog.read_attribute_codes()),
        ]
        factors = impute_cold_embeddings(factors.copy(), self.is_trained, features)
        encoder = FoldInEncoder(factors, gram_matrix, settings.confidence, settings.max_length)
        return ServableModel(encoder, np.pad(factors[1:], ((0, 0), (0, 1))), settings.max_length)
