"""Reads the files of a workspace's SQL feature views. Planning a run imports this module, so it parses no SQL."""

import re
from collections.abc import Sequence
from pathlib import Path

from dujour.core.base_model import FrozenModel, compute_digest
from dujour.core.encoding import detect_encoding, get_bom_stripping_encoding
from dujour.core.errors import UsageError
from dujour.features.offline_store import ENTITY_COLUMNS

MAX_VIEW_COUNT = 100
MAX_FILE_BYTES = 200_000
# Feast joins a view's name to a feature's name with `__`.
NAME_PATTERN = re.compile(r"(?!.*__)[a-z][a-z0-9_]{0,63}")
NAME_RULE = "at most 64 lowercase ASCII letters, digits and single underscores, starting with a letter"
# The names of dujour's own objects in the Feast repository.
_RESERVED_NAMES = (*ENTITY_COLUMNS, "user", "place", "user_profile", "place_profile")


class SqlViewFile(FrozenModel):
    """The name and the text of one view."""

    name: str
    text: str

    def create_error(self, problem: str, remedy: str) -> UsageError:
        """Return an error that names this file. `problem` is the rest of the sentence."""
        return UsageError(f"features/{self.name}.sql {problem}", remedy)


def compute_views_digest(files: Sequence[SqlViewFile]) -> str:
    """Return a digest of the names and texts of `files`, which is empty if there is none."""
    return compute_digest([file.model_dump() for file in files]) if files else ""


def _read_view_file(path: Path) -> SqlViewFile:
    label = f"features/{path.name}"
    if not NAME_PATTERN.fullmatch(path.stem) or path.suffix != ".sql":
        raise UsageError(f"{label} has an invalid name.", f"Rename it to NAME.sql, where NAME has {NAME_RULE}.")
    if path.stem in _RESERVED_NAMES:
        raise UsageError(f"{label} has the name of dujour's own Feast object `{path.stem}`.", "Rename the file.")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{label} is larger than {MAX_FILE_BYTES:,} bytes.", "Split it into several views.")
        content = path.read_bytes()
        text = content.decode(get_bom_stripping_encoding(detect_encoding(content)))
    except OSError as error:
        raise UsageError(f"{label} cannot be read: {error.strerror}.", "Check the file's permissions.") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UsageError(f"{label} is not UTF-8, or UTF-16 with a byte-order mark.", "Save it as UTF-8.")
    return SqlViewFile(name=path.stem, text=re.sub(r"\r\n?", "\n", text))


def read_view_files(directory: Path) -> tuple[SqlViewFile, ...]:
    """Return the views in `directory`, sorted by name. Hidden files, such as an editor's, are skipped.

    Raises:
        UsageError: If a file has an invalid name or cannot be read, or a limit is exceeded.
    """
    paths = sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() == ".sql")
    if len(paths) > MAX_VIEW_COUNT:
        raise UsageError(
            f"features/ has {len(paths):,} views, and the limit is {MAX_VIEW_COUNT}.",
            "Merge views that have the same keys.",
        )
    return tuple(map(_read_view_file, paths))
