"""Turns a column of texts into the numbers, truths, dates or lists that they spell."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from robodata_pipelines.recordings.formats.folders.names import DATE, PICTURES, TABLES, VIDEOS, has_ending, nanoseconds

_ABSENT = {"", "na", "n/a", "#n/a", "#ref!", "#div/0!", "#value!", "#name?", "#num!", "null", "none", "-"}
_TRUTHS = {"true": True, "false": False}
_WHOLE = re.compile(r"[-+]?\d{1,19}")
_DECIMAL = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NUMBER_LIKE = re.compile(r"[-+−(\[$€£']*\s*[.,]?\d[-+\d.,:/'’\se]*\S{0,6}", re.IGNORECASE)


class UnclearError(ValueError):
    """A column is meant to hold numbers, but one of its cells does not spell one for sure."""


def has_decimal_commas(columns: Iterable[Sequence[str]], separator: str = "") -> bool:
    """`1,250` alone may be a thousand and more, unless semicolons separate the cells."""
    commas = (cell for column in columns for cell in column if "," in cell and _COMMA.fullmatch(cell))
    return any(separator == ";" or not _GROUPED.fullmatch(cell) for cell in commas)


def values_of(cells: Sequence[str], decimal_commas: bool) -> list[Any]:
    """The texts themselves, if most are no numbers. An empty cell among numbers is None."""
    if any(has_ending(cell, PICTURES + VIDEOS + TABLES) for cell in cells[:3]):
        return list(cells)
    filled = [cell for cell in cells if cell.lower() not in _ABSENT]
    if all(cell.lower() in _TRUTHS for cell in filled):
        return [_TRUTHS.get(cell.lower()) for cell in cells]
    sample = filled[:: 1 + len(filled) // 100]
    if 2 * sum(bool(cell[0] == "[" or DATE.fullmatch(cell) or _NUMBER_LIKE.fullmatch(cell)) for cell in sample) <= len(
        sample
    ):
        return list(cells)
    has_commas = decimal_commas and any("," in cell for cell in filled)
    values: list[Any] = []
    for row, cell in enumerate(cells, 1):
        try:
            values.append(None if cell.lower() in _ABSENT else _value(cell, decimal_commas, has_commas))
        except ValueError as error:
            raise UnclearError(f"has '{cell[:40]}' in row {row}, which {error}") from None
    return values


def _value(cell: str, decimal_commas: bool, has_commas: bool) -> Any:
    if _WHOLE.fullmatch(cell):
        return int(cell)
    if _DECIMAL.fullmatch(cell):
        if "." in cell and (has_commas or (decimal_commas and _GROUPED.fullmatch(cell.replace(".", ",")))):
            raise ValueError("has a point where other numbers have a decimal comma. Use one of the two")
        return float(cell)
    if _COMMA.fullmatch(cell):
        if not decimal_commas:
            raise ValueError("may have a decimal comma or be in thousands. Use a decimal point, and no other sign")
        return float(cell.replace(",", "."))
    if cell[0] + cell[-1] in ("[]", "()"):
        # Commas or spaces separate the items. With both, as in `[0,5 1,5]`, the commas are decimal ones.
        inside = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell[1:-1])
        items = [item.strip() for item in inside.rstrip(", ").split("," if "," in inside else None)]
        # An accountant's `(5)` is no list.
        if all(map(_DECIMAL.fullmatch, items)) and (cell[0] == "[" or ", " in inside):
            return list(map(float, items))
    if date := DATE.fullmatch(cell):
        return nanoseconds(date)
    raise ValueError("is no plain number. Write it like 1234.5, or a date like 2025-03-01 14:05:59.5")
