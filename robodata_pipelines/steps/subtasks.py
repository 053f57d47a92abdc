"""Gives each episode of an export its subtasks as GR00T reads them: spans of frames, in episodes.jsonl."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.dataset.metadata_repair import TOLERANCE_SECONDS
from robodata_pipelines.dataset.reader import texts_by_index
from robodata_pipelines.dataset.tables import read_table, to_numpy
from robodata_pipelines.dataset.v2 import SUB_TASKS
from robodata_pipelines.engine.episodes import Episode, ReadReport
from robodata_pipelines.engine.extras import Extras
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.workers.tasks import close_cached_handles

_LANGUAGE, _INDEX, _TEXTS = "language_persistent", "subtask_index", "meta/subtasks.parquet"


def with_subtasks(listed: SourceEpisodes) -> SourceEpisodes:
    """From the language column, else from the index column, else as the source lists them."""
    features, own = listed.info.features, listed.extras.own_columns
    has_language = _LANGUAGE in features and features[_LANGUAGE].dtype == "language"
    index = next((name for name in features if _INDEX in (name, *listed.schema.sources.get(name, ()))), "")
    texts = _texts(listed.extras) if index and features[index].is_number else {}
    if not (has_language or texts or (own and SUB_TASKS in own.names)):
        return listed

    def with_spans(episode: Episode) -> Episode:
        spans = []
        # The same fault sets the episode aside when its table is made.
        with suppress(BadEpisodeError):
            spans = _spans(_by_language(episode, float(listed.info.fps))) if has_language else []
            spans = spans or (_spans(_by_index(episode, index, texts)) if texts else [])
        # GR00T fails on an episode that lacks the key.
        spans = spans or episode.own_columns.get(SUB_TASKS) or []
        return replace(episode, own_columns=episode.own_columns | {SUB_TASKS: spans})

    def open_episodes(sources: Sequence[str]) -> list[Episode]:
        try:
            return list(map(with_spans, listed.open(sources)))
        finally:
            close_cached_handles()

    salt = fingerprint(SUB_TASKS, list(texts.items()))
    episodes = [episode._replace(key=fingerprint(episode.key, salt)[:16]) for episode in listed.episodes]
    return replace(listed, episodes=episodes, open=open_episodes)


def _texts(extras: Extras) -> Mapping[int, str]:
    """With `keep_missing`, the table is made anew, so that archived episodes keep their numbers."""
    if made := extras.made_files.get(_TEXTS):
        return texts_by_index(pq.read_table(pa.BufferReader(made)), "subtask") or {}
    file = extras.files.get(_TEXTS)
    return (texts_by_index(read_table(file.location), "subtask") if file else None) or {}


def _by_language(episode: Episode, fps: float) -> list[str | None]:
    """Each frame's subtask. Every row repeats the whole list, and a subtask lasts until the next."""
    notes = next(episode.content.rows(ReadReport()))[_LANGUAGE][0].as_py() or []  # type: ignore[union-attr]
    try:
        starts = [(float(note["timestamp"]), note["content"]) for note in notes if note["style"] == "subtask"]
    except (KeyError, TypeError, ValueError):
        raise RobodataError(
            f"'{_LANGUAGE}' of {episode.source} does not hold language annotations. `drop` it."
        ) from None
    starts.sort(key=lambda start: start[0])
    times = np.arange(episode.length) / fps + TOLERANCE_SECONDS
    begun = np.searchsorted([seconds for seconds, _ in starts], times, side="right")
    return [starts[count - 1][1] if count else None for count in begun]


def _by_index(episode: Episode, index: str, texts: Mapping[int, str]) -> list[str | None]:
    """Each frame's subtask. A frame without one has a number that the table lacks, such as -1."""
    blocks = (to_numpy(block[index], (1,), index) for block in episode.content.rows(ReadReport()))
    return [texts.get(number) for block in blocks for number in block.ravel().tolist()]


def _spans(subtasks: Sequence[str | None]) -> list[dict[str, Any]]:
    spans, end = [], 0
    for text, frames in itertools.groupby(subtasks):
        start, end = end, end + len(list(frames))
        if text:
            spans.append({"start": start, "end": end, "text": text})
    return spans
