"""Reads CSV as people and spreadsheets save it: finds the headings, and the numbers that the cells spell."""

import csv
import re
from collections.abc import Sequence

from robodata_pipelines.deferred import charset_normalizer
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.formats.container import MAX_KEYS

_ONE_VALUE = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?|\[.*\]", re.IGNORECASE)
_SUMMARY = re.compile(r"(total|sum|mean|average|avg|median|min|max|std|stdev):?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\[]*\s*[.,]?\d[-+\d.,:/eETZ_ \]]*")
_UNIT = re.compile(r"[(\[].*[)\]]|-*|#|%|°|[numµ]?s|secs?|seconds|[mc]?m|rad|deg|ticks|n|nm|a|(m|rad|deg)/s", re.I)
TIME = re.compile(r"time|stamp|clock|(^|[_ (\[])(t|ts|[num]?s|secs?|seconds)[)\]]?$", re.IGNORECASE)
Rows = Sequence[Sequence[str]]


def text_of(content: bytes) -> str:
    if (decoded := charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()) is None:
        raise ValueError("its encoding is unknown; it has to be saved as UTF-8")
    return str(decoded)


def read(content: bytes, name: str) -> tuple[dict[str, list[str]], str]:
    """The cells by heading, and their separator. Without headings, several columns are `column 1` and so on."""
    lines = [line.strip(" ") + "\n" for line in text_of(content).splitlines() if line.strip(' \t,;|"')]
    if not lines:
        return {}, ","
    separator = _separator([lines[-1], lines[len(lines) // 2]], name)
    rows = [row for row in _split(lines, separator, strict=True) if any(row)]
    if (width := max(map(len, rows))) > MAX_KEYS:
        raise BadEpisodeError(f"{name} has more than the limit of {MAX_KEYS:,} columns. Store arrays in a npy file")
    spanning = (cell for row in rows for cell in row if "\n" in cell) if len(rows) < len(lines) else ()
    if any(cell.count(separator) >= width - 1 > 1 for cell in spanning):
        raise BadEpisodeError(f"a quotation mark in {name} makes one cell of several rows. Remove it")
    return _by_heading([row + [""] * (width - len(row)) for row in rows], separator, name), separator


def _split(lines: Sequence[str], separator: str, strict: bool = False) -> list[list[str]]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    return [[cell.strip() for cell in row] for row in rows]


def _separator(lines: Sequence[str], name: str) -> str:
    """The first that sets a number apart. Libraries that guess take the commas of `1,5;2,5` for separators."""
    signs = "\t;|," + " " * name.lower().endswith(".txt")
    splits = {sign: rows for sign in signs if max(map(len, rows := _split(lines, sign))) > 1}
    if " " in splits and not all(map(_ONE_VALUE.fullmatch, splits[" "][0])):
        del splits[" "]
    clear = (sign for sign, rows in splits.items() if all(any(map(_ONE_VALUE.fullmatch, row)) for row in rows))
    return next(clear, next(iter(splits), ","))


def _has_number(row: Sequence[str]) -> bool:
    return any(map(_NUMBER.fullmatch, row))


def _by_heading(rows: Rows, separator: str, name: str) -> dict[str, list[str]]:
    """A title may stand above the headings, and units below."""
    used = [place for place, cell in enumerate(rows[-1]) if cell or rows[len(rows) // 2][place]]

    def is_full(row: Sequence[str]) -> bool:
        return 2 * sum(bool(row[place]) for place in used) > len(used) - (len(used) == 2 and not row[0])

    is_heading = [is_full(row) and not _has_number(row) for row in rows[:50]]
    starts = (
        row for row in range(1, len(rows[:50])) if any(is_heading[max(0, row - 2) : row]) and _has_number(rows[row])
    )
    first = next(starts, 0)
    counted = [cell for cell in rows[0] if cell]
    if not first and (not any(map(_has_number, rows)) or (counted[1:] and counted == [*map(str, range(len(counted)))])):
        # Only texts; or the headings that pandas gives to an array.
        first, headings = 1, [f"column {int(cell) + 1}" if cell.isdecimal() else cell for cell in rows[0]]
    elif first:
        headings = [cell.lstrip("# ") for cell in rows[first - 1]]
        are_units = 2 * sum(bool(_UNIT.fullmatch(headings[place])) for place in used) >= len(used)
        if first > 1 and is_heading[first - 2] and (are_units or not is_heading[first - 1]):
            pairs = zip(rows[first - 2], headings, strict=True)
            headings = [
                f"{above.lstrip('# ')} {unit}" if TIME.search(unit) else above.lstrip("# ") for above, unit in pairs
            ]
    else:
        first, headings = next(row for row in range(len(rows)) if _has_number(rows[row])), [""] * len(rows[0])
    if any(all(_NUMBER.fullmatch(row[place]) for place in used) for row in rows[: max(0, first - 1)]):
        raise BadEpisodeError(f"{name} has rows of numbers above its headings. Keep one table in it")
    for place, cell in enumerate(rows[-1]):
        if _SUMMARY.fullmatch(cell) and not any(row[place] for row in rows[first : max(first + 1, len(rows) - 5)]):
            raise BadEpisodeError(f"the last row of {name} says '{cell}', so it seems to be no step. Remove it")
    filled = enumerate(zip(*rows[first:], strict=True))
    cells = {place: list(column) for place, column in filled if any(column) or headings[place]}
    unnamed = [place for place in cells if not headings[place] and _has_number(cells[place])]
    has_points = any("." in cell for place in unnamed for cell in cells[place])
    if separator == "," and any(unnamed) and not has_points:
        remedy = "Give each column a heading, or use a decimal point"
        raise BadEpisodeError(f"the commas in {name} may separate columns or decimals. {remedy}")
    if not any(headings):
        if first and sum(map(bool, rows[first - 1])) > 1 and len(cells) > 1:
            raise BadEpisodeError(f"{name} has more columns than headings. Give each column one")
        return {f"column {place + 1}" * (len(cells) > 1): column for place, column in cells.items()}
    if any(unnamed):
        raise BadEpisodeError(f"column {unnamed[-1] + 1} of {name} has no heading. Give each column one")
    headings[0] = headings[0] or "index" * bool(unnamed)
    named = [place for place in cells if headings[place]]
    if len(columns := {headings[place]: cells[place] for place in named}) < len(named):
        twice = next(heading for heading in columns if headings.count(heading) > 1)
        raise BadEpisodeError(f"{name} has two columns named '{twice}'. Rename one")
    return columns
