"""Points out a likely pedal, instruction or result, as the settings that would use them."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.arms import GRIPPER
from robodata_pipelines.recordings.events.results import SUCCEEDED
from robodata_pipelines.recordings.events.samples import Samples
from robodata_pipelines.recordings.events.takes import Takes
from robodata_pipelines.recordings.facts import TASK_KEYS
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.timing.tracks import SECOND
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import EpisodeSettings

Hints = dict[str, dict[str, Any]]
"""By setting: its value."""
_PEDAL = re.compile(r"pedal|foot|record|episode|dead_?man|capture|take(?![a-z])", re.IGNORECASE)
_NO_PEDAL = re.compile(r"contact|touch|interven|collision|valid|mask|suction|vacuum|error|fault|limit", re.IGNORECASE)
_INSTRUCTION = re.compile(r"instruction|(?<!sub)task|prompt|lang", re.IGNORECASE)
_RESULT = re.compile(r"result|success|outcome|verdict", re.IGNORECASE)
_START, _STOP = re.compile(r"start|begin", re.IGNORECASE), re.compile(r"stop|(?<![a-z])end|finish", re.IGNORECASE)
_LONG = 1000
"""In rows. In shorter arrays, only a telling name is looked into."""


def hints_for(streams: Sequence[Stream], samples_of: Callable[[Stream], Samples], settings: DatasetSettings) -> Hints:
    singles = [stream for stream in streams if stream.rows and math.prod(stream.shape) == 1 and len(stream.shape) < 2]
    singles = [stream for stream in singles if stream.form != "encoded" and not roles.is_clock(stream.key)]
    hints: Hints = {}
    if (
        settings.episodes is not False
        and not settings.events
        and (cutting := next(_likely_cuts(singles, samples_of), None))
    ):
        hints["episodes"] = cutting
    if not (hints or settings.events or any(stream.role for stream in streams)):
        return hints
    unread = [stream for stream in singles if stream.role or stream.key.rpartition("/")[2].lower() not in TASK_KEYS]
    texts = [stream for stream in unread if stream.form == "text" and not _RESULT.search(stream.key)]
    if settings.task is None and (named := [stream for stream in texts if _INSTRUCTION.search(stream.key)]):
        hints["task"] = {"from": named[0].key}
    results = (
        stream for stream in unread if _RESULT.search(stream.key) and (stream.role or not roles.outcome(stream.key))
    )
    for stream in results if settings.success is None else ():
        values = set(samples_of(stream).values.tolist())
        if values <= {0, 1}:
            hints.setdefault("success", {"from": stream.key})
        elif words := sorted(value for value in values if isinstance(value, str) and SUCCEEDED.fullmatch(value)):
            hints.setdefault("success", {"from": stream.key, "equals": words[0]})
    return hints


def _likely_cuts(streams: Sequence[Stream], samples_of: Callable[[Stream], Samples]) -> Iterator[dict[str, Any]]:
    topics = [stream for stream in streams if stream.role.startswith("other")]
    starts, stops = ([topic for topic in topics if words.search(topic.key)] for words in (_START, _STOP))
    if len(starts) == len(stops) == 1 and len(samples_of(starts[0]).events) > 1:
        yield {"start": starts[0].key, "stop": stops[0].key}
    for stream in sorted(streams, key=lambda stream: not _PEDAL.search(stream.key)):
        is_named = bool(_PEDAL.search(stream.key))
        is_long_switch = stream.dtype == "bool" and (stream in topics or stream.rows >= _LONG)
        is_other = roles.outcome(stream.key) or _NO_PEDAL.search(stream.key) or GRIPPER.search(stream.key)
        if not is_other and stream in topics and stream.form == "text":
            words = samples_of(stream).starts_and_stops
            yield from [{"while": stream.key}] * bool(words and len(words[0]) > 1)
        if is_other or stream.form == "text" or not (is_named or is_long_switch):
            continue
        samples = samples_of(stream)
        if not np.isin(samples.values, (0, 1)).all():
            counts = (np.diff(samples.values[samples.changes].astype(np.float64)) == 1).all()
            yield from [{"on_change": stream.key}] * bool(
                stream in topics and counts and 1 < samples.changes.sum() < 1e4
            )
            continue
        held = Takes(
            EpisodeSettings.model_validate({"while": stream.key}), int(samples.times[0]), int(samples.times[-1])
        )
        held.while_held(samples)
        lengths = [take.stop - take.start for take in held.found]
        if len(lengths) >= 3 - is_named and np.median(lengths) >= (0.5 if is_named else 2) * SECOND:
            yield {"while": stream.key}
        elif is_named and len(samples.events) > 3:
            yield {"toggle": stream.key}


def as_yaml(hints: Hints) -> list[str]:
    """A line for each setting. JSON is YAML too, and keeps any key a text."""
    return [f"{setting}: {json.dumps(value, ensure_ascii=False)}" for setting, value in hints.items()]
