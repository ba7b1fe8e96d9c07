"""Reads `DUJOUR__SECTION__KEY` variables, so that hosts which share a settings file can differ."""

from typing import Any, cast

from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource

from dujour.core.errors import UsageError
from dujour.core.settings import ENVIRONMENT_PREFIX, Settings


class _VariableSource(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: FieldInfo, value: Any) -> Any:
        """Decode JSON arrays and objects only. Other text is unchanged, since a `StringList` accepts one string."""
        if not value.lstrip().startswith(("[", "{")):
            return value
        try:
            return super().decode_complex_value(field_name, field, value)
        except ValueError:
            return value  # Validation then reports the setting by name.


def apply_environment(values: dict[str, Any]) -> dict[str, Any]:
    """Return the unvalidated settings `values`, with each one that has a variable replaced."""
    source = _VariableSource(
        cast(type[BaseSettings], Settings),
        case_sensitive=False,
        env_prefix=ENVIRONMENT_PREFIX,
        env_nested_delimiter="__",
        env_nested_max_split=1,
    )
    for name in map(str.upper, source.env_vars):
        section = name.removeprefix(ENVIRONMENT_PREFIX).partition("__")[0].lower()
        if name.startswith(ENVIRONMENT_PREFIX) and section not in Settings.model_fields:
            raise UsageError(f"The variable {name} matches no settings section.", "Correct or unset it.")
    merged = dict(values)
    for section, overrides in source().items():
        file_values = values.get(section, {})
        are_tables = isinstance(file_values, dict) and isinstance(overrides, dict)
        merged[section] = file_values | overrides if are_tables else overrides
    return merged
