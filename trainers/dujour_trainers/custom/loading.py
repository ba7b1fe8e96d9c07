"""Imports and validates the class of a custom model, and reports the errors of its code."""

import importlib
import inspect
import signal
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from dujour.core.errors import DujourError, UsageError, format_validation_errors
from dujour.registry.model_code import list_relative_paths
from dujour_trainers.code_importer import RecipeCodeLoader
from dujour_trainers.custom.interface import EmbeddingModel, ModelSettings

_MAX_MESSAGE_LENGTH = 600  # SageMaker keeps the first 1,024 characters of a failure, which must include the remedy.
_SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


def _describe_exception(error: BaseException, module_name: str) -> str:
    """Return the type and message of `error`, and the innermost line of the team's code that it passed through."""
    location = ""
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        is_recipe_code = isinstance(frame.f_globals.get("__loader__"), RecipeCodeLoader)
        if is_recipe_code or frame.f_globals.get("__name__") == module_name:
            location = f" at {frame.f_code.co_filename}, line {line_number}"
    message = str(error)
    if isinstance(error, SyntaxError):
        location = f" at {error.filename}, line {error.lineno}"
        message = error.msg
    return f"{type(error).__name__}{location}: {message.strip()[:_MAX_MESSAGE_LENGTH].rstrip('.')}"


@contextmanager
def report_model_errors(
    class_path: str, action: str, hint: str = "Correct the code.", error_class: type[DujourError] = DujourError
) -> Iterator[None]:
    """Convert an exception of the model `class_path` during `action`, such as "in `fit`", to an `error_class`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code == _SIGTERM_EXIT_CODE:
            raise
        if isinstance(error, ModuleNotFoundError):
            hint = f"Install `{error.name}` wherever the pipeline and its training jobs run, or correct the import."
        description = _describe_exception(error, class_path.partition(":")[0])
        raise error_class(f"The model {class_path} failed {action}, with {description}.", hint) from error


def get_class_path(model_class: type) -> str:
    return f"{model_class.__module__}:{model_class.__qualname__}"


def describe_model_class(model_class: type) -> str:
    """Return the name and the file of `model_class`, for an error message."""
    return f"{model_class.__qualname__} in {inspect.getfile(model_class)}"


def validate_model_class(model_class: type) -> None:
    """Raise a UsageError unless `model_class` implements EmbeddingModel."""
    subject = f"The class {describe_model_class(model_class)}"
    if not issubclass(model_class, EmbeddingModel):
        raise UsageError(f"{subject} is not a custom model.", "Subclass dujour_trainers.custom.EmbeddingModel.")
    if inspect.isabstract(model_class):
        raise UsageError(f"{subject} is abstract.", "Implement `fit(self, data)`, which returns `Embeddings`.")
    if not (isinstance(model_class.Settings, type) and issubclass(model_class.Settings, ModelSettings)):
        raise UsageError(f"{subject} has an invalid `Settings`.", "Declare it as `class Settings(ModelSettings)`.")


def load_model_class(class_path: str) -> type[EmbeddingModel]:
    """Import the class `package.module:Class`, after `install_model_code`.

    Raises:
        UsageError: If the module or the class is missing, the import fails, or the class is not a valid model.
    """
    module_name, _, class_name = class_path.partition(":")
    module = None
    with report_model_errors(class_path, "on import", error_class=UsageError):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
    if module is None:
        raise UsageError(
            f"The module `{module_name}` of the model {class_path} was not found.",
            f"Create {list_relative_paths(module_name)[1]} beside dujour.toml, install the module, or correct `model`.",
        )
    model_class = getattr(module, class_name, None)
    if not isinstance(model_class, type):
        raise UsageError(
            f"{getattr(module, '__file__', None) or module_name} has no class {class_name}.",
            "Define it, or correct `model`.",
        )
    validate_model_class(model_class)
    return model_class


def parse_model_settings(model_class: type[EmbeddingModel], values: Mapping[str, Any]) -> ModelSettings:
    """Validate a recipe's `values` against `model_class.Settings`.

    Raises:
        UsageError: If a key is unknown or missing, a value is invalid, or a validator fails.
    """
    with report_model_errors(get_class_path(model_class), "in `Settings`", error_class=UsageError):
        try:
            return model_class.Settings.model_validate(values)
        except ValidationError as error:
            findings = format_validation_errors(error.errors())
    declared_names = ", ".join(model_class.Settings.model_fields) or "none"
    raise UsageError(
        f"The settings of {describe_model_class(model_class)} are invalid: {findings}.",
        f"Correct the recipe, or the class's nested `Settings`, which declares: {declared_names}.",
    )
