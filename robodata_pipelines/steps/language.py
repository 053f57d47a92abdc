"""Gives language columns the Arrow type that lerobot declares, so that those of all writers can share a file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from robodata_pipelines.engine.episodes import Block, Episode, ReadReport, Wrapped
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.steps.step import Step, apply_step

_TEXTS = dict.fromkeys(("role", "content", "style"), pa.string())
_REST = {"camera": pa.string(), "tool_calls": pa.list_(pa.string())}
_EVENTS = pa.list_(pa.struct(_TEXTS | _REST))
_PERSISTENT = pa.list_(pa.struct(_TEXTS | {"timestamp": pa.float32()} | _REST))


def with_one_language_type(listed: SourceEpisodes) -> SourceEpisodes:
    names = tuple(name for name, feature in listed.info.features.items() if feature.dtype == "language")
    return apply_step(listed, LanguageType(names)) if names else listed


@dataclass(frozen=True)
class LanguageType(Step):
    """Writers differ in the order and the types of the fields, and give an empty column any type."""

    name = "language"
    columns: tuple[str, ...]

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        content = _Typed(episode.content, self.columns)
        return replace(episode, content=content, recipes=episode.recipes_with(self.recipe))


@dataclass(frozen=True)
class _Typed(Wrapped):
    """An episode's content, with these columns in lerobot's type."""

    columns: Sequence[str]

    def rows(self, report: ReadReport) -> Iterator[Block]:
        for block in self.inner.rows(report):
            yield block | {name: typed_notes(name, block[name].to_pylist()) for name in self.columns}  # type: ignore[union-attr]


def typed_notes(name: str, column: Sequence[Any]) -> pa.Array:
    try:
        rows = [[_with_text_calls(note) for note in notes or ()] for notes in column]
        return pa.array(rows, _EVENTS if name.endswith("events") else _PERSISTENT)
    except (pa.ArrowException, TypeError, AttributeError):
        raise BadEpisodeError(f"'{name}' does not hold lerobot's language annotations. `drop` it") from None


def _with_text_calls(note: dict[str, Any]) -> dict[str, Any]:
    calls = note.get("tool_calls")
    return note | {"tool_calls": calls and [call if isinstance(call, str) else json.dumps(call) for call in calls]}
