"""Looks up the entries of a setting that fit a name."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase


class Patterns:
    """Names and globs. Only globs with the right text at both ends are tried, so a look-up does not grow with them."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._plain = set(patterns)
        self._globs: dict[tuple[str, str], list[str]] = defaultdict(list)
        for pattern in self._plain:
            if len(parts := re.split(r"[*?[\]]", pattern)) > 1:
                self._globs[parts[0], parts[-1]].append(pattern)
        self._sizes = {(len(start), len(end)) for start, end in self._globs}

    def __bool__(self) -> bool:
        return bool(self._plain)

    def fitting(self, names: Iterable[str], folders: Iterable[str] = ()) -> set[str]:
        """A folder is named only in full, with or without a slash after it."""
        matches = {form for folder in folders for form in (folder, f"{folder}/") if form in self._plain}
        for name in names:
            ends = ((name[:start], name[len(name) - end :]) for start, end in self._sizes)
            matches |= {glob for key in ends for glob in self._globs.get(key, ()) if fnmatchcase(name, glob)}
            matches |= {name} & self._plain
        return matches
