"""Mends or varies tasks by their text."""

from collections.abc import Mapping, Sequence

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.signals import take_of

Runs = tuple[tuple[str, int], ...]


def plain_text(text: str) -> str:
    """Letter case, spacing and a final full stop do not tell two tasks apart."""
    return " ".join(text.split()).casefold().rstrip(" .!")


class Rewording:
    """An episode's wording follows from its identity and the texts alone. So a new text takes only its own share."""

    def __init__(self, entries: Mapping[str, Sequence[str]]) -> None:
        self._exact, self._texts = entries, {plain_text(old): new for old, new in entries.items()}

    def __call__(self, tasks: Runs, identity: str) -> Runs:
        runs: list[tuple[str, int]] = []
        for old, count in tasks:
            texts = self._exact.get(old) or self._texts.get(plain_text(old), (old,))
            text = max(texts, key=lambda text: fingerprint("reword", take_of(identity), text))
            runs.append((text, count + (runs.pop()[1] if runs and runs[-1][0] == text else 0)))
        return tuple(runs)
