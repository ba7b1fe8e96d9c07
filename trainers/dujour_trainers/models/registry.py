"""Maps model names to their trainer and settings classes.

A model needs a module in this package, an entry in MODELS and a file in `trainers/recipes`. A custom model is named by
its class path instead.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from dujour.core.base_model import FrozenModel
from dujour.core.errors import UsageError, format_validation_errors
from dujour.registry.model_code import is_class_path
from dujour_trainers.models import config
from dujour_trainers.models.clicks.config import ClickSettings
from dujour_trainers.models.ranker.config import RankerSettings

if TYPE_CHECKING:
    from dujour_trainers.models.base import Trainer

# Model name -> the module and name of its trainer class, and its settings class.
MODELS: dict[str, tuple[str, type[FrozenModel]]] = {
    "als": ("als:AlsTrainer", config.AlsSettings),
    "bert": ("bert:BertTrainer", config.BertSettings),
    "blend": ("blend:BlendTrainer", config.BlendSettings),
    "ensemble": ("blend:BlendTrainer", config.BlendSettings),
    "clicks": ("clicks.trainer:ClickTrainer", ClickSettings),
    "gru": ("gru:GruTrainer", config.GruSettings),
    "latent": ("latent:LatentTrainer", config.LatentSettings),
    "neumf": ("neumf:NeuMfTrainer", config.NeuMfSettings),
    "popular": ("popular:PopularTrainer", config.PopularSettings),
    "random": ("random:RandomTrainer", FrozenModel),
    "ranker": ("ranker.trainer:RankerTrainer", RankerSettings),
    "sasrec": ("sasrec:SasRecTrainer", config.TransformerSettings),
    "topics": ("topics:TopicsTrainer", config.TopicSettings),
    "youtube": ("youtube:YouTubeTrainer", config.YouTubeSettings),
}


def get_trainer_class(model: str) -> Callable[..., "Trainer"]:
    """Import and return the trainer class of `model`. The import is lazy, so a job loads only its own model."""
    if is_class_path(model):
        from dujour_trainers.custom.loading import load_model_class
        from dujour_trainers.custom.trainer import CustomTrainer

        return partial(CustomTrainer, load_model_class(model))
    trainer_path, _ = MODELS[model]
    return resolve_name(f"dujour_trainers.models.{trainer_path}")


def get_settings_class(model: str) -> type[FrozenModel]:
    _, settings_class = MODELS[model]
    return settings_class


def parse_recipe_settings(name: str, model: str, values: Mapping[str, Any]) -> FrozenModel:
    """Validate the `values` of the recipe `name` against the settings class of `model`.

    Raises:
        UsageError: If a key is unknown or a value is invalid, or if a custom model cannot be imported.
    """
    if is_class_path(model):
        from dujour_trainers.custom.loading import load_model_class, parse_model_settings

        try:
            return parse_model_settings(load_model_class(model), values)
        except UsageError as error:
            location = name if name == model else f"recipes/{name}.toml"
            raise UsageError(f"Invalid recipe {location}. {error.cause}", error.hint) from None
    try:
        return get_settings_class(model).model_validate(values)
    except ValidationError as error:
        raise UsageError(
            f"Invalid recipe {name}: {format_validation_errors(error.errors())}.",
            f"Correct the setting in recipes/{name}.toml.",
        ) from None
