"""An ensemble of `sasrec` networks with `als` and a transition model, which are more stable on sparse data."""

from collections.abc import Sequence

import numpy as np

from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.models.als import AlsTrainer
from dujour_trainers.models.base import ServableModel, TimeBudget, Trainer
from dujour_trainers.models.config import BlendSettings
from dujour_trainers.models.sasrec import SasRecTrainer
from dujour_trainers.models.transitions import build_transition_model
from dujour_trainers.networks.ensemble import EnsembleEncoder
from dujour_trainers.training.checkpoint import Checkpoint
from dujour_trainers.training.validation import ValidationSet

# The deadline of each component, as a fraction of the time budget.
ALS_DEADLINE_FRACTION = 0.15
SASREC_DEADLINE_FRACTION = 0.95


def _create_share(budget: TimeBudget, deadline_fraction: float, share_count: int = 1) -> TimeBudget:
    """Return a budget that starts now: one of `share_count` equal shares of the time until `deadline_fraction`."""
    return TimeBudget((deadline_fraction * budget.seconds - budget.elapsed_seconds) / share_count)


def _combine_models(
    networks: Sequence[ServableModel], components: Sequence[ServableModel] = (), weights: Sequence[float] = ()
) -> ServableModel:
    """Return the ensemble, whose prior is the mean of the `networks`' priors. `weights` are those of `components`."""
    if len(networks) == 1 and not components:
        return networks[0]
    models = [*components, *networks]
    priors = np.mean([network.place_vectors[:, -1:] for network in networks], 0)
    return ServableModel(
        EnsembleEncoder([model.encoder for model in networks], [model.encoder for model in components], weights),
        np.hstack([*(model.place_vectors[:, :-1] for model in models), priors]),
        max(model.max_history for model in models),
        trained_until=networks[0].trained_until,
    )


def _compute_margins(model: ServableModel, validation_set: ValidationSet, *, reads_gaps: bool) -> np.ndarray:
    def encode_histories(histories: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        return np.asarray(model.encoder.call(histories, None, *([gaps] if reads_gaps else []))["query"])

    queries = validation_set.encode_users(encode_histories, model.max_history)
    return validation_set.compute_margins(queries, model.place_vectors[validation_set.places - 1])


class BlendTrainer(Trainer):
    settings: BlendSettings

    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        """Train all components, and select their weights on likes that are held out from all of them."""
        validation_set, train_likes = ValidationSet.split_likes(likes, self.catalog.size, self.rng)
        seed = int(self.rng.integers(2**31))
        self.als = AlsTrainer(self.settings.als, self.catalog, seed, lambda step, metrics: None, self.backend_factory)
        self.als.fit(train_likes, _create_share(budget, ALS_DEADLINE_FRACTION), checkpoint)
        self._transition_seed = seed
        self._histories = train_likes.histories
        self.networks = []
        for index in range(self.settings.networks):
            report_metrics = (lambda step, metrics: None) if index else self.report_metrics
            network = SasRecTrainer(self.settings, self.catalog, seed + index, report_metrics, self.backend_factory)
            network.details = self.details
            start_seconds = budget.elapsed_seconds
            network_budget = _create_share(budget, SASREC_DEADLINE_FRACTION, self.settings.networks - index)
            network.fit(train_likes, network_budget, checkpoint.create_sibling(index) if index else checkpoint)
            budget.set_elapsed_seconds(start_seconds + network_budget.elapsed_seconds)  # It includes restored time.
            self.networks.append(network)
        self.step_count = self.networks[-1].step_count
        self.component_weights = self._select_weights(validation_set)
        self.details |= {f"{name}_weight": weight for name, weight in self.component_weights.items()}
        self._histories = likes.histories

    def _build_component(self, name: str) -> ServableModel:
        if name == "als":
            return self.als.build_servable()
        width = self.settings.transition_width
        return build_transition_model(self._histories, self.catalog.size, width, self._transition_seed)

    def _select_weights(self, validation_set: ValidationSet) -> dict[str, float]:
        """Add each component in turn to the networks, with the weight that scores best on `validation_set`."""
        options_by_name = {"als": self.settings.als_weights}
        if self.settings.transition_width:
            options_by_name["transition"] = self.settings.transition_weights
        if not len(validation_set.targets):
            return {name: options[0] for name, options in options_by_name.items()}
        networks = _combine_models([network.build_servable() for network in self.networks])
        margins = _compute_margins(networks, validation_set, reads_gaps=True)
        weights = {}
        for name, options in options_by_name.items():
            added_margins = _compute_margins(self._build_component(name), validation_set, reads_gaps=False)
            scores = [validation_set.compute_ndcg(margins + weight * added_margins) for weight in options]
            weights[name] = options[int(np.argmax(scores))]
            margins += weights[name] * added_margins
        return weights

    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        self._histories = likes.histories
        self.als.fine_tune(likes, cutoff_timestamp, _create_share(budget, ALS_DEADLINE_FRACTION))
        for index, network in enumerate(self.networks):
            network.fine_tune(likes, cutoff_timestamp, _create_share(budget, 1, len(self.networks) - index))

    def build_servable(self) -> ServableModel:
        weights = {name: weight for name, weight in self.component_weights.items() if weight}
        networks = [network.build_servable() for network in self.networks]
        return _combine_models(networks, list(map(self._build_component, weights)), list(weights.values()))
