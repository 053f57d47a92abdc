"""Mends or varies tasks by their text."""

from collections.abc import Iterable, Mapping, Sequence

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.signals import take_of

Runs = tuple[tuple[str, int], ...]
Wordings = tuple[tuple[str, ...], ...]
"""For each entry of `reword`: the old text, and then the new ones."""


def plain_text(text: str) -> str:
    """Letter case, spacing and a final full stop do not tell two tasks apart."""
    return " ".join(text.split()).casefold().rstrip(" .!")


def joined_wordings(*all_wordings: Iterable[tuple[str, ...]]) -> Wordings:
    return tuple(dict.fromkeys(texts for wordings in all_wordings for texts in wordings))


class TaskNames:
    """Gives all wordings of a task one name: its text before it was reworded. Any other text stays as it is."""

    def __init__(self, wordings: Iterable[Sequence[str]]) -> None:
        self._names: dict[str, str] = {}
        for texts in ([*map(plain_text, texts)] for texts in wordings):
            # Entries that share a text are of one task.
            first, *others = dict.fromkeys([self._names[text] for text in texts if text in self._names] or texts[:1])
            texts += [text for text, name in self._names.items() if name in others] if others else []
            self._names |= dict.fromkeys(texts, first)

    def __contains__(self, text: str) -> bool:
        return bool(self._names) and plain_text(text) in self._names

    def __call__(self, text: str) -> str:
        return self._names[plain_text(text)] if text in self else text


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
