"""The recipe settings of every model, and the data-dependent defaults. This module does not import TensorFlow."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from dujour.core.base_model import FrozenModel

if TYPE_CHECKING:
    from dujour.core.ragged_array import RaggedHistories

# Where the step time is measured, the default batch is doubled within these limits.
MAX_STEP_SECONDS = 0.01  # if the step time were proportional to the batch size
MIN_STEPS_PER_EPOCH = 50
MAX_BATCH_MULTIPLIER = 16
MAX_LR_MULTIPLIER = 2
MAX_STEPS = 20_000  # of a run with no `steps`, unless that is under `lr_schedule.MAX_EPOCHS`
MAX_DENSITY_TO_AVERAGE = 0.25  # about 35 likes per place
MIN_EPOCHS_TO_AVERAGE = 6  # After fewer, the weights still improve quickly, and their average lags behind.

# The transformer sizes that Naver Place compared. It deployed mini_small.
SIZE_PRESETS = {
    "tiny": {"layers": 2, "width": 128, "heads": 2, "feed_forward": 4},
    "mini_small": {"layers": 4, "width": 256, "heads": 4, "feed_forward": 2},
    "mini": {"layers": 4, "width": 256, "heads": 4, "feed_forward": 4},
}


class LoopSettings(FrozenModel):
    """Settings of the training loop. A setting that is None is derived from the data or the hardware."""

    steps: int | None = Field(None, ge=1)
    learning_rate: float = Field(0.004, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    mixed_precision: bool | None = None
    devices: int | None = Field(None, ge=1, le=64)


class SequenceSettings(LoopSettings):
    width: int = Field(64, ge=2, le=2048)
    max_length: int | None = Field(None, ge=2, le=1024)
    dropout: float | None = Field(None, ge=0, lt=1)
    batch_events: int = Field(2048, ge=2)
    negatives: int = Field(512, ge=1)
    negative_power: float | None = Field(None, ge=0, le=1)
    spectral_scale: float = Field(0.7, ge=0)
    categories: bool = True
    attributes: bool = True
    regions: bool = True
    landmarks: bool = True
    trend: bool = True
    skip_liked: bool = True
    average_weights: bool | None = None
    xla: bool | None = None


class GapSettings(FrozenModel):
    gaps: bool = True


class TransformerSettings(SequenceSettings, GapSettings):
    size: Literal["tiny", "mini_small", "mini"] | None = None
    layers: int = Field(2, ge=1, le=48)
    heads: int = Field(2, ge=1)
    feed_forward: int = Field(2, ge=1, le=16)
    pre_norm: bool = True
    positions: bool = True
    mean_taste: bool = False
    layer_keep: float = Field(1, gt=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _apply_size_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return SIZE_PRESETS.get(str(values.get("size")), {}) | values

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


class BertSettings(TransformerSettings):
    mask_share: float = Field(0.3, gt=0, lt=1)
    last_mask_share: float = Field(0.6, gt=0, le=1)
    backward_share: float = Field(0.75, ge=0, le=1)


class YouTubeSettings(SequenceSettings, GapSettings):
    pools: int = Field(3, ge=1, le=16)
    hidden: list[PositiveInt] = Field([256], min_length=1)


class GruSettings(SequenceSettings):
    xla: Literal[False] = False  # Under XLA, the gradient of Keras's `scan` fails to compile or is incorrect.
    hidden: int = Field(128, ge=2, le=2048)
    loss: Literal["cross_entropy", "bpr", "top1"] = "cross_entropy"
    session_minutes: float | None = Field(None, gt=0)


class NeuMfSettings(SequenceSettings):
    halves: Literal["both", "factors", "perceptron"] = "both"
    hidden: list[PositiveInt] = Field([64, 32], min_length=1)
    candidates: int = Field(100, ge=1, le=1000)


class TextSettings(FrozenModel):
    text: bool = True
    words: str = Field("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", min_length=1)
    max_words: int = Field(32, ge=1, le=512)


class LatentSettings(SequenceSettings, TextSettings):
    providers: bool = True
    images: bool = True
    content_width: int = Field(64, ge=1, le=1024)
    hidden: int = Field(128, ge=2, le=2048)
    id_dropout: float = Field(0.5, ge=0, le=1)
    content_dropout: float = Field(0.5, ge=0, lt=1)
    decoding: float = Field(0.5, ge=0)
    click_weight: float = Field(1, gt=0)
    conversion_weight: float = Field(2, gt=0)


class PopularSettings(FrozenModel):
    window_days: list[NonNegativeInt] = Field([0], min_length=1)
    region_weights: list[NonNegativeFloat] = Field([0], min_length=1)


class TopicSettings(FrozenModel):
    likeness: float = Field(0.5, gt=0, le=1)


class AlsSettings(FrozenModel):
    width: int = Field(128, ge=2, le=512)
    iterations: int = Field(15, ge=1)
    confidence: float = Field(30, ge=1)
    regularisation: float = Field(100, gt=0)
    max_length: int = Field(100, ge=1, le=1024)


class BlendSettings(TransformerSettings):
    networks: int = Field(1, ge=1, le=16)
    als: AlsSettings = AlsSettings()
    als_weights: list[NonNegativeFloat] = Field([0, 2, 4, 8, 16, 32], min_length=1)
    transition_width: int = Field(0, ge=0, le=2048)
    transition_weights: list[NonNegativeFloat] = Field([0, 20, 40, 60, 90], min_length=1)


@dataclass(frozen=True)
class DerivedHyperparameters:
    """The hyperparameters whose defaults follow the data or the device. The fields are keys of a result's `details`."""

    max_length: int
    dropout: float
    negative_power: float
    batch_events: int
    learning_rate: float
    average_weights: bool

    @classmethod
    def from_data(
        cls,
        settings: SequenceSettings,
        histories: "RaggedHistories",
        budget_seconds: float = math.inf,
        step_seconds: float | None = None,
    ) -> "DerivedHyperparameters":
        """Derive each hyperparameter that `settings` does not set.

        `max_length` follows the median history length, weighted by likes. `dropout` and `negative_power` follow the
        likes per place: sparse data needs more dropout, unless training has too few epochs to overfit.
        `average_weights` is true for sparse data, if training can complete MIN_EPOCHS_TO_AVERAGE.

        `step_seconds` is the measured time of a step of `settings.batch_events`, which gives the epochs that
        `budget_seconds` allows. If it is short, the batch is larger, and the learning rate grows with the square root
        of the batch size.
        """
        like_count = len(histories.places)
        lengths = histories.lengths
        median_length = np.quantile(lengths, 0.5, weights=lengths, method="inverted_cdf") if like_count else 0
        likes_per_place = like_count / max(1, int(np.count_nonzero(np.bincount(histories.places))))
        density = float(np.interp(math.log1p(likes_per_place), np.log([20, 200]), [0, 1]))
        steps_per_epoch = max(1, like_count) / settings.batch_events
        max_multiplier = min(
            MAX_STEP_SECONDS / (step_seconds or math.inf), steps_per_epoch / MIN_STEPS_PER_EPOCH, MAX_BATCH_MULTIPLIER
        )
        explicit_names = settings.model_fields_set
        batch_multiplier = 1 if "batch_events" in explicit_names else 2 ** int(math.log2(max(1, max_multiplier)))
        lr_multiplier = 1 if "learning_rate" in explicit_names else min(math.sqrt(batch_multiplier), MAX_LR_MULTIPLIER)
        max_epoch_count = (settings.steps or MAX_STEPS) * batch_multiplier / steps_per_epoch
        budget_epoch_count = budget_seconds / step_seconds / steps_per_epoch if step_seconds else math.inf
        epoch_count = min(max_epoch_count, budget_epoch_count)
        overfitting_risk = (1 - density) * float(np.interp(epoch_count, [5, 15], [0, 1]))
        may_overfit = density <= MAX_DENSITY_TO_AVERAGE and epoch_count >= MIN_EPOCHS_TO_AVERAGE
        return cls(
            max_length=settings.max_length or int(np.clip(2 * median_length, 32, 64)),
            dropout=round(0.1 + 0.4 * overfitting_risk, 2) if settings.dropout is None else settings.dropout,
            negative_power=round(0.5 * density, 2) if settings.negative_power is None else settings.negative_power,
            batch_events=settings.batch_events * batch_multiplier,
            learning_rate=settings.learning_rate * lr_multiplier,
            average_weights=may_overfit if settings.average_weights is None else settings.average_weights,
        )
