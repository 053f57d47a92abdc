"""Sorts files into series with one file for each step, by the numbers or times in their names."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from robodata_pipelines.recordings.formats.folders import names

_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")
_GENERIC = re.compile(r"im|img|images?|frames?|pic|pictures?|steps?|t|", re.IGNORECASE)
_MOST_CAMERAS, _SHORTEST_STEP = 16, 100_000


@dataclass(frozen=True)
class Series:
    """Files in order. `name` is what their names share, and `numbers` are what tells them apart."""

    folder: str
    name: str
    files: list[str]
    numbers: list[int]
    is_dated: bool
    """Whether the numbers are times, in nanoseconds."""

    @property
    def key(self) -> str:
        return posixpath.join(self.folder, self.name).rstrip("/")

    @property
    def span(self) -> str:
        return f"{self.files[0]} to {posixpath.basename(self.files[-1])}"

    def listed_in(self, counters: Iterable[list[int]]) -> list[str] | None:
        """The file for each row, if a column gives their numbers. It may skip some, as the files may."""
        files = dict(zip(self.numbers, self.files, strict=True))
        for counter in counters if len(files) == len(self.files) else ():
            # One may count from 0, and the other from 1.
            numbers = [number + self.numbers[0] - counter[0] for number in counter]
            is_near = self.numbers[0] == counter[0] or (
                counter[0] in (0, 1) and len(counter) != len(files) and numbers[-1] == self.numbers[-1]
            )
            if counter == self.numbers or (skips(counter) and is_near and files.keys() >= {*numbers}):
                return [files[number] for number in numbers]
        return None

    def fault(self, lengths: Collection[int], others: Iterable["Series"]) -> str:
        """Why its files cannot be the rows of tables with these `lengths`, beside these other series."""
        numbers, count = self.numbers, len(self.numbers)
        steps = [later - earlier for earlier, later in itertools.pairwise(numbers)]
        if 0 in steps:
            return f"{self.files[steps.index(0)]} and {self.files[steps.index(0) + 1]} are both the same step"
        if self.is_dated:
            is_short = any(count < length <= 1.2 * count + 1 for length in lengths)
            return f"{self.span} are fewer than the rows, which have no times" * is_short
        usual = min(steps)
        if (gap := next((at for at, step in enumerate(steps) if step != usual), None)) is not None:
            return f"a file is missing between {self.files[gap]} and {posixpath.basename(self.files[gap + 1])}"
        starts_late = any(other.numbers[0] < numbers[0] and other.numbers[-1] == numbers[-1] for other in others)
        if starts_late or any(count < length <= count + min(numbers[0] // usual, count) for length in lengths):
            return f"a file seems to be missing before {self.files[0]}"
        return ""


def skips(counter: list[int]) -> bool:
    """Whether a column that counts the rows leaves out a number."""
    steps = {later - earlier for earlier, later in itertools.pairwise(counter)}
    return len(steps) > 1 and min(steps) == 1


def series_in(paths: Iterable[str]) -> list[Series]:
    """A file without a number is in none."""
    families = defaultdict[tuple[object, ...], list[tuple[str, int | None, list[str]]]](list)
    for path in paths:
        folder, name = posixpath.split(path)
        stem, ending = posixpath.splitext(name)
        time, stem = names.time_in(stem) or (None, stem)
        pieces = _NUMBER.split(stem)
        if time or pieces[1:]:
            families[folder, ending.lower().replace("jpeg", "jpg"), not time, *pieces[::2]].append((path, time, pieces))
    return [series for members in families.values() for series in _split(members)]


def _split(members: list[tuple[str, int | None, list[str]]]) -> Iterable[Series]:
    """Of several numbers in a name, the one with most values counts the steps. One with a few tells cameras apart."""
    example = members[0][2]
    spread = {place: len({pieces[place] for _, _, pieces in members}) for place in range(1, len(example), 2)}
    times = sorted({time for _, time, _ in members if time})
    index = max(reversed(spread), key=spread.__getitem__, default=None)
    index = index if index and spread[index] > len(times) else None
    most = spread[index] if index else len(times)
    # What looks like the fraction of a second may be a counter behind the date.
    is_dated = not index and times[-1] - times[0] >= _SHORTEST_STEP * (len(times) - 1)
    varying = {place for place, count in spread.items() if count > min(_MOST_CAMERAS, max(1, most - 1))} | {index}
    is_seconds = bool(index and any("." in pieces[index] for _, _, pieces in members))
    groups = defaultdict[str, list[tuple[int, str]]](list)
    for path, time, pieces in members:
        number = (round(float(pieces[index]) * 1e9) if is_seconds else int(pieces[index])) if index else time or 0
        groups["".join("_" if place in varying else piece for place, piece in enumerate(pieces))].append((number, path))
    for shared, group in groups.items():
        words = [word for word in re.split(r"[\W_]+", names.EPISODE.sub("", shared)) if not _GENERIC.fullmatch(word)]
        numbers, files = map(list, zip(*sorted(group), strict=True))
        folder = posixpath.dirname(files[0])
        yield Series(folder, "_".join(words), files, numbers, bool(is_dated or is_seconds))
