"""Reads, validates and renders the settings file."""

import textwrap
import tomllib
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import ValidationError

from dujour.core.encoding import detect_encoding, get_bom_stripping_encoding
from dujour.core.errors import UsageError, format_validation_errors
from dujour.core.settings.root import SETTINGS_FORMAT, Settings

_COMMENT_WIDTH = 100
_SCENARIOS_COMMENT = (
    "## The rules of each screen's list go in a table of its own, which a request selects with `scenario`:",
    "##   [scenarios.home]",
    '##   filter = "rating >= 4"',
    "##   exploration = 0.1",
)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`, which may start with a byte-order mark.

    Raises:
        UsageError: If the file cannot be decoded, or is not valid TOML.
    """
    try:
        content = path.read_bytes()
        encoding = get_bom_stripping_encoding(detect_encoding(content))
        return tomllib.loads(content.decode(encoding))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read: {error}.", "Correct it, and save it as TOML in UTF-8.") from None


def parse_settings(values: dict[str, Any], origin: str) -> Settings:
    """Validate `values` as settings. `origin` names their source in error messages.

    Raises:
        UsageError: If a key is unknown, a value is invalid, or `format` is above SETTINGS_FORMAT.
    """
    if isinstance(values.get("format"), int) and values["format"] > SETTINGS_FORMAT:
        raise UsageError(f"{origin} has format {values['format']}, from a newer dujour.", "Upgrade dujour.")
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise UsageError(f"Invalid setting in {origin}: {format_validation_errors(error.errors())}.") from None


def _format_toml_value(value: Any) -> str:
    """Return `value` as TOML on one line."""
    if isinstance(value, dict):
        inline_table = tomlkit.inline_table()
        inline_table.update(value)
        value = inline_table
    return tomlkit.item(value).as_string()


def render_settings(settings: Settings) -> str:
    """Return the text of `dujour.toml`, with each of `settings` under its description.

    A value that equals its default is commented out, so that an upgrade can change it.
    """
    lines = [f"format = {settings.format}"]
    defaults = Settings().model_dump(mode="json")
    for section, values in settings.model_dump(mode="json", exclude={"format", "scenarios"}).items():
        lines += ["", f"[{section}]"]
        subtables = {}
        for key, field in type(getattr(settings, section)).model_fields.items():
            if section == "attributes" and isinstance(values[key], dict) and values[key]:
                subtables[key] = values[key]
                continue
            lines += textwrap.wrap(field.description, _COMMENT_WIDTH, initial_indent="## ", subsequent_indent="## ")
            comment_prefix = "# " if values[key] == defaults[section][key] else ""
            lines.append(f"{comment_prefix}{key} = {_format_toml_value(values[key])}")
        for key, table in subtables.items():
            lines += ["", f"[{section}.{key}]", tomlkit.dumps(table).rstrip()]
    lines += ["", "[scenarios]", *_SCENARIOS_COMMENT]
    if settings.scenarios:
        scenarios = settings.model_dump(mode="json", include={"scenarios"}, exclude_unset=True)
        lines += ["", tomlkit.dumps(scenarios).rstrip()]
    return "\n".join(lines) + "\n"
