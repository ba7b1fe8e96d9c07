"""Orders the files of a places or users directory from oldest to newest."""

import re
from collections.abc import Sequence
from pathlib import Path

from dujour.data.ingest.source_file import SourceFile


def _split_numbers(source: SourceFile) -> tuple[tuple[str, ...], list[int]]:
    """Return the text between the numbers of a file's path, and the numbers."""
    return tuple(re.split(r"\d+", source.key)), [int(number) for number in re.findall(r"\d+", source.key)]


def sort_oldest_first(sources: Sequence[SourceFile]) -> list[SourceFile]:
    """Order paths that differ only in their numbers by those numbers, and other paths by modification time.

    Numbers come first because a copy or a checkout changes modification times.
    """
    modified_times: dict[tuple[str, ...], float] = {}
    for source in sources:
        pattern, _ = _split_numbers(source)
        modified_time = source.file.stat().st_mtime if isinstance(source.file, Path) else 0
        modified_times[pattern] = max(modified_times.get(pattern, 0), modified_time)
    return sorted(sources, key=lambda source: (modified_times[_split_numbers(source)[0]], _split_numbers(source)))
