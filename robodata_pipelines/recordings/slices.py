"""How settings name some of an array's values: `qpos[0:6]`, `qpos[3]` or `qpos[waist,elbow]`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from robodata_pipelines.errors import BadEpisodeError, suggest

_SLICED = re.compile(r"(.+?)\s*\[\s*(?:(?::|\.\.\.)\s*,\s*)?(-?\d+|-?\d*\s*:\s*-?\d*(?::-?[1-9]\d*)?)\s*\]")
_NAMED = re.compile(r"(.+?)\s*\[([^][]+)\]")


@dataclass(frozen=True)
class KeySlice:
    """A source key, or some of its values."""

    key: str
    part: tuple[int | None, int | None, int | None] | None = None
    """A slice of the last axis."""
    picks: tuple[int, ...] = ()
    """Or places on it."""

    @property
    def index(self) -> slice | list[int] | None:
        return list(self.picks) or (self.part and slice(*self.part))

    def places(self, width: int) -> list[int]:
        return list(self.picks or range(width)[slice(*self.part or (None,))])


def parse_slice(text: str) -> KeySlice:
    """Of `qpos[waist,elbow]` it gives just the key."""
    sliced = _SLICED.fullmatch(text)
    if not sliced:
        return KeySlice(named[1] if (named := _NAMED.fullmatch(text)) else text)
    numbers = [int(part) if part.strip() else None for part in sliced[2].split(":")]
    if len(numbers) == 1:
        numbers.append((numbers[0] or 0) + 1 or None)
    return KeySlice(sliced[1], (numbers[0], numbers[1], numbers[2] if len(numbers) > 2 else None))


def with_picks(text: str, source: KeySlice, names: Sequence[str], width: int) -> KeySlice:
    """`source` with the places of the joints that its `text` names. Numbers may stand among them."""
    picks = []
    for word in (word.strip().strip("'\"") for word in text[text.rindex("[") + 1 : -1].split(",")):
        if names.count(word) == 1:
            picks.append(names.index(word))
        elif word.isdecimal() and int(word) < width:
            picks.append(int(word))
        else:
            known = suggest(word, names) if names else "Its values have no names: give their numbers."
            raise BadEpisodeError(f"'{source.key}' has no single value named '{word}'. {known.rstrip('.')}")
    return KeySlice(source.key, picks=tuple(picks))
