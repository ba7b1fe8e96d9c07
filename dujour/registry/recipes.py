"""A recipe is a model with its settings: `recipes/NAME.toml` in the workspace overrides the packaged file."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    WrapSerializer,
    model_validator,
)

from dujour.core.base_model import FrozenModel, compute_digest
from dujour.core.errors import UsageError, format_validation_errors
from dujour.core.settings import RecipeName, read_toml
from dujour.core.workspace import Workspace, get_resource_path
from dujour.registry.initial_defaults import INITIAL_DEFAULTS
from dujour.registry.model_code import is_class_path, read_model_code

BASELINE = "popular"
_PIPELINE_KEYS = ("sources", "impression_days")
_PROPOSAL_INFIX = "-tuned"  # A `RecipeName` has no hyphen, so no user's recipe has the name of a proposal.


class _SourceNames(FrozenModel):
    sources: list[RecipeName] = Field(min_length=1)


def _select_trainer_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of a recipe file that the trainer reads."""
    return {key: value for key, value in values.items() if key not in ("model", "tune", *_PIPELINE_KEYS)}


class Recipe(FrozenModel):
    """A recipe's identity is `name`, `model`, `overrides`, `source_keys` and `code`. Packaged defaults add the rest."""

    name: str
    model: str
    overrides: dict[str, Any] = {}  # the values that the user's file sets
    source_keys: list[str] = []
    code: dict[str, str] = Field({}, exclude_if=lambda code: not code)  # a custom model's source files, by path
    settings: dict[str, Any] = {}
    sources: list["Recipe"] = Field([], max_length=8)  # the candidate sources, which are trained first
    impression_days: int = Field(0, ge=0, le=366)  # the days of logged impressions to train on

    @model_validator(mode="before")
    @classmethod
    def _derive_identity(cls, fields: Any) -> Any:
        """Treat what differs from the initial defaults as the user's, where only resolved values are given.

        Version 0.1.0 stored recipes in that form, and they keep their keys.
        """
        if not isinstance(fields, dict) or "overrides" in fields:
            return fields
        sources = [cls.model_validate(source) for source in fields.get("sources", [])]
        values = dict(fields.get("settings", {}))
        if sources:
            values["sources"] = [source.name for source in sources]
            values["impression_days"] = fields.get("impression_days", 0)
        defaults = INITIAL_DEFAULTS.get(fields.get("model", ""), {})
        overrides = {
            key: value for key, value in values.items() if compute_digest(value) != compute_digest(defaults.get(key))
        }
        return fields | {"overrides": overrides, "source_keys": [source.key for source in sources]}

    @property
    def key(self) -> str:
        """The name and a hash of the identity. It changes when the user edits the recipe, but not with the defaults."""
        values = INITIAL_DEFAULTS.get(self.model, {}) | self.overrides
        pipeline_values = [int(values.get("impression_days", 0)), *self.source_keys] if self.source_keys else []
        identity = [self.model, _select_trainer_settings(values), *pipeline_values, *sorted(self.code.items())]
        return f"{self.name}-{compute_digest(identity)}"

    @property
    def base_name(self) -> str:
        """The name of the configured recipe that a proposal derives from, or else `name`."""
        return self.name.partition(_PROPOSAL_INFIX)[0]

    @property
    def is_proposal(self) -> bool:
        """Whether automatic tuning created the recipe, which therefore has no file."""
        return self.name != self.base_name

    def as_proposal(self, number: int) -> "Recipe":
        """Return a copy that is named after the tuning run `number`."""
        return self.replace(name=f"{self.base_name}{_PROPOSAL_INFIX}{number}")

    def with_sources(self, sources: list["Recipe"]) -> "Recipe":
        """Return a copy in which `sources` apply as if the user's file had listed them."""
        return self.replace(
            overrides=self.overrides | {"sources": [source.name for source in sources]},
            source_keys=[source.key for source in sources],
            sources=sources,
        )

    def with_overrides(self, settings: dict[str, Any]) -> "Recipe":
        """Return a copy in which `settings` apply as if the user's file had set them."""
        return self.replace(overrides=self.overrides | settings, settings=self.settings | settings)


@cache
def _read_packaged_recipes() -> dict[str, dict[str, Any]]:
    """Return the packaged file of each model. Callers must not modify the result."""
    return {path.stem: read_toml(path) for path in sorted(get_resource_path("trainers/recipes").glob("*.toml"))}


def apply_current_defaults(recipe: Recipe) -> Recipe:
    """Resolve a stored recipe against the packaged defaults of the installed version."""
    values = _read_packaged_recipes().get(recipe.model, {}) | recipe.overrides
    stored_sources = {source.name: source for source in recipe.sources}
    sources = [
        apply_current_defaults(stored_sources[name]) if name in stored_sources else load_recipe(name)
        for name in dict.fromkeys(values.get("sources", []))
    ]
    impression_days = int(values.get("impression_days", 0))
    return recipe.replace(settings=_select_trainer_settings(values), sources=sources, impression_days=impression_days)


def _omit_resolved_values(fields: dict[str, Any]) -> dict[str, Any]:
    stored_fields = {key: value for key, value in fields.items() if key not in ("settings", "impression_days")}
    return stored_fields | {"sources": [_omit_resolved_values(source) for source in fields["sources"]]}


def _serialize_for_storage(recipe: Recipe, handler: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
    return _omit_resolved_values(handler(recipe)) if info.round_trip else handler(recipe)


# For a record that outlives an upgrade. It stores the user's values only, and is resolved whenever it is read.
StoredRecipe = Annotated[Recipe, AfterValidator(apply_current_defaults), WrapSerializer(_serialize_for_storage)]


def read_recipe_values(name: str, directory: Path | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the packaged defaults of the recipe `name`, and the values of its file in `directory`, with `model`.

    Raises:
        UsageError: If the model is unknown, or does not support `sources` or `impression_days` and the file sets it.
    """
    packaged_recipes = _read_packaged_recipes()
    user_path = directory / f"{name}.toml" if directory else None
    values = {"model": name} | (read_toml(user_path) if user_path and user_path.is_file() else {})
    model = str(values["model"])
    if model not in packaged_recipes and not is_class_path(model):
        examples = '`model = "bert"`, or `model = "package.module:Class"` for a custom model'
        raise UsageError(
            f"There is no model named {model!r}. Available models: {', '.join(packaged_recipes)}.",
            f"Correct the name, or write {user_path} with a line such as {examples}." if user_path else "",
        )
    defaults = packaged_recipes.get(model, {})
    unsupported_keys = [key for key in _PIPELINE_KEYS if key in values and key not in defaults]
    if unsupported_keys:
        raise UsageError(f"Invalid recipe {name}: the model {model} does not support `{unsupported_keys[0]}`.")
    return defaults, values


def _load_sources(values: Mapping[str, Any], directory: Path | None) -> list[Recipe]:
    if "sources" not in values:
        return []
    names = dict.fromkeys(_SourceNames(sources=values["sources"]).sources)
    return [load_recipe(name, directory, as_source=True) for name in names]


def load_recipe(name: str, directory: Path | None = None, *, as_source: bool = False) -> Recipe:
    """Load the recipe `name` from the packaged defaults and, if it exists, from `directory/NAME.toml`.

    A custom model's module is searched for in the parent of `directory`, and then among the installed packages.

    Raises:
        UsageError: If the recipe is invalid, or if `as_source` is set and the recipe has sources itself.
    """
    defaults, user_values = read_recipe_values(name, directory)
    model = user_values["model"]
    overrides = {key: value for key, value in user_values.items() if key not in ("model", "tune")}
    values = defaults | overrides
    if as_source and "sources" in values:
        raise UsageError(f"The recipe {name} has `sources`, so it cannot be a source.", "List its sources instead.")
    try:
        initial_sources = _load_sources(INITIAL_DEFAULTS.get(model, {}) | overrides, directory)
        return Recipe(
            name=name,
            model=model,
            overrides=overrides,
            source_keys=[source.key for source in initial_sources],
            code=read_model_code(model, directory.parent) if directory and is_class_path(str(model)) else {},
            settings=_select_trainer_settings(values),
            sources=_load_sources(values, directory),
            impression_days=values.get("impression_days", 0),
        )
    except ValidationError as error:
        raise UsageError(f"Invalid recipe {name}: {format_validation_errors(error.errors())}.") from None


class SearchRange(FrozenModel):
    low: PositiveFloat
    high: PositiveFloat

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low > self.high:
            raise ValueError("`low` must not exceed `high`")
        return self


class TuningConfig(FrozenModel):
    """The `[tune]` table of a recipe. It does not affect the recipe's key."""

    inputs: list[str] = []  # Boolean settings, each of which disables one model input when false
    space: dict[str, SearchRange | Annotated[list[Any], Field(min_length=1)]]


def load_tuning_config(name: str, directory: Path) -> TuningConfig:
    """Return the `[tune]` table of the user's recipe `name`, or else the packaged one.

    Raises:
        UsageError: If the table is invalid.
    """
    default_values, user_values = read_recipe_values(name, directory)
    default_table = default_values.get("tune", {})
    user_table = user_values.get("tune", {})
    try:
        space = dict(TypeAdapter(dict[str, Any]).validate_python(user_table or default_table))
        return TuningConfig(inputs=space.pop("inputs", default_table.get("inputs", [])), space=space)
    except ValidationError as error:
        raise UsageError(
            f"Invalid [tune] table in the recipe {name}: {format_validation_errors(error.errors())}."
        ) from None


def expand_sources(recipes: Iterable[Recipe]) -> list[Recipe]:
    """Return `recipes` and their sources without duplicates, with each recipe after its sources."""
    recipes_by_key = {member.key: member for recipe in recipes for member in (*recipe.sources, recipe)}
    return list(recipes_by_key.values())


def load_configured_recipes(workspace: Workspace, extra_names: Iterable[str] = ()) -> dict[str, Recipe]:
    """Return the baseline, `training.recipes`, `training.similar` and `extra_names`, by name."""
    training = workspace.settings.training
    names = dict.fromkeys([BASELINE, *training.recipes, training.similar, *extra_names])
    return {name: load_recipe(name, workspace.paths.recipes) for name in names}
