"""Reads the subtasks that a source has, and gives an export its subtasks as GR00T reads them: spans of frames."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.dataset.labels import LANGUAGE, STAGE_LISTS, SUBTASK_INDEX, SUBTASK_TEXTS
from robodata_pipelines.dataset.metadata_repair import TOLERANCE_SECONDS
from robodata_pipelines.dataset.reader import texts_by_index
from robodata_pipelines.dataset.tables import read_table, to_numpy
from robodata_pipelines.dataset.v2 import SUB_TASKS
from robodata_pipelines.engine.episodes import Episode, ReadReport
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.engine.subtasks import runs_of
from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import TaskRuns
from robodata_pipelines.workers.tasks import close_cached_handles


def index_of(listed: SourceEpisodes) -> str:
    """The name of its column of subtasks' numbers, which `rename` may have changed."""
    names = (name for name in listed.info.features if SUBTASK_INDEX in (name, *listed.schema.sources.get(name, ())))
    return next(names, SUBTASK_INDEX)


def subtask_texts(listed: SourceEpisodes) -> dict[int, str]:
    """By the numbers in its column of subtasks, if it has one."""
    feature, extras = listed.info.features.get(index_of(listed)), listed.extras
    if made := extras.made_files.get(SUBTASK_TEXTS):
        return texts_by_index(pq.ParquetFile(pa.BufferReader(made)).read(), "subtask") or {}
    file = extras.files.get(SUBTASK_TEXTS) if feature and feature.is_number else None
    return (texts_by_index(read_table(file.location), "subtask") if file else None) or {}


def in_columns(episode: Episode, texts: Mapping[int, str], fps: float, index: str = SUBTASK_INDEX) -> TaskRuns:
    """From the language column, else from the index column. Empty if it has none."""
    features = episode.features
    # The same fault sets the episode aside when its table is made.
    with suppress(BadEpisodeError):
        has_language = LANGUAGE in features and features[LANGUAGE].dtype == "language"
        runs = _runs(_by_language(episode, fps)) if has_language else ()
        return runs or (_runs(_by_index(episode, index, texts)) if texts and index in features else ())
    return ()


def in_lists(episode: Episode) -> TaskRuns:
    """From GR00T's spans, else from SARM's lists, which some writers end on the last frame and some after it."""
    own, texts = episode.own_columns, list[str | None]([None] * episode.length)
    with suppress(KeyError, TypeError, ValueError):
        spans = [(span["text"], span["start"], span["end"]) for span in own.get(SUB_TASKS) or ()]
        names, starts, ends = (own.get(name) or () for name in STAGE_LISTS)
        spans = spans or [(name, start, end + 1) for name, start, end in zip(names, starts, ends, strict=True)]
        for text, start, end in spans:
            texts[start:end] = [text] * len(texts[start:end])
    return _runs(texts)


def with_subtasks(listed: SourceEpisodes) -> SourceEpisodes:
    """From its columns, or else as the source lists them."""
    features, texts, own = listed.info.features, subtask_texts(listed), listed.extras.own_columns
    has_language = LANGUAGE in features and features[LANGUAGE].dtype == "language"
    if not (has_language or texts or (own and SUB_TASKS in own.names)):
        return listed

    def with_spans(episode: Episode) -> Episode:
        spans = spans_of(in_columns(episode, texts, float(listed.info.fps), index_of(listed)))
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


def _by_language(episode: Episode, fps: float) -> list[str | None]:
    """Each frame's subtask. Every row repeats the whole list, and a subtask lasts until the next."""
    notes = next(episode.content.rows(ReadReport()))[LANGUAGE][0].as_py() or []  # type: ignore[union-attr]
    try:
        starts = [(float(note["timestamp"]), note["content"]) for note in notes if note["style"] == "subtask"]
    except (KeyError, TypeError, ValueError):
        raise RobodataError(
            f"'{LANGUAGE}' of {episode.source} does not hold language annotations. `drop` it."
        ) from None
    starts.sort(key=lambda start: start[0])
    times = np.arange(episode.length) / fps + TOLERANCE_SECONDS
    begun = np.searchsorted([seconds for seconds, _ in starts], times, side="right")
    return [starts[count - 1][1] if count else None for count in begun]


def _by_index(episode: Episode, index: str, texts: Mapping[int, str]) -> list[str | None]:
    """Each frame's subtask. A frame without one has a number that the table lacks, such as -1."""
    blocks = (to_numpy(block[index], (1,), index) for block in episode.content.rows(ReadReport()))
    return [texts.get(number) for block in blocks for number in block.ravel().tolist()]


def _runs(subtasks: Sequence[str | None]) -> TaskRuns:
    return runs_of(text or "" for text in subtasks) if any(subtasks) else ()


def spans_of(runs: TaskRuns) -> list[dict[str, Any]]:
    ends = zip(runs, itertools.accumulate(count for _, count in runs), strict=True)
    return [{"start": end - count, "end": end, "text": text} for (text, count), end in ends if text]
