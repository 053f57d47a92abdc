"""Makes bags alike before they are mapped: one order of joints, and rows for a command that never came."""

import difflib
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings import arms
from robodata_pipelines.recordings.formats.container import NO_MESSAGES
from robodata_pipelines.recordings.mapping.sampling import MappingChoices
from robodata_pipelines.recordings.model import Initial, RawEpisode, Stream, TopicRole
from robodata_pipelines.recordings.row_map import Follow, follow_of
from robodata_pipelines.recordings.timing import initial
from robodata_pipelines.recordings.timing.clocks import entry_for
from robodata_pipelines.recordings.timing.episode import named_keys
from robodata_pipelines.remarks import about, notice
from robodata_pipelines.settings.options import DatasetSettings


def recorded_order(stream: Stream, episode: RawEpisode, choices: MappingChoices) -> tuple[str, ...]:
    """The order in which the dataset's first episode had these joints, in its state if it has them there."""
    question = f"order of joints {fingerprint(sorted(stream.names))[:16]}"
    if question not in choices:
        alike = (other for other in episode.streams if other.is_by_name and {*other.names} == {*stream.names})
        first = min(alike, key=lambda other: other.role != "joint state")
        choices[question] = json.dumps(first.names)
    return tuple(json.loads(choices[question]))


def in_one_order(episode: RawEpisode, choices: MappingChoices, kept: Sequence[tuple[str, ...]]) -> RawEpisode:
    """`kept` are orders that the dataset was published with, which outrank the recorded ones."""
    if not any(stream.is_by_name for stream in episode.streams):
        return episode
    streams = list(episode.streams)
    for place, stream in enumerate(streams):
        if stream.is_by_name:
            recorded = recorded_order(stream, episode, choices)
            names = next((order for order in kept if {*order} == {*recorded}), recorded)
            if names != stream.names:
                streams[place] = replace(stream, names=names, order=tuple(map(stream.names.index, names)))
    orders = [stream.order for stream in streams]
    return replace(episode, streams=tuple(streams), reading=fingerprint(episode.reading, orders))


def with_silent_joints(
    episodes: Sequence[RawEpisode], settings: DatasetSettings, kept: Sequence[tuple[str, ...]]
) -> list[RawEpisode]:
    """For a gripper that has messages of its own on its arm's topic, and none in some bags."""
    shared = (stream for episode in episodes for stream in episode.streams if stream.is_by_joint)
    commands = [stream for stream in shared if stream.role == "joint command"]
    examples = {stream.key: stream for stream in sorted(commands, key=lambda stream: stream.is_unlike_state)}
    completed = list(episodes)
    for place, episode in enumerate(episodes if examples else ()):
        streams = tuple(
            _with_gripper(stream, examples[stream.key], episode, settings.at(episode.recording))
            if stream.key in examples and stream.row_map and {*stream.names} not in map(set, kept)
            else stream
            for stream in episode.streams
        )
        if initials := [str(stream.initial) for stream in streams if stream not in episode.streams]:
            completed[place] = replace(episode, streams=streams, reading=fingerprint(episode.reading, initials))
    return completed


def _with_gripper(stream: Stream, example: Stream, episode: RawEpisode, settings: DatasetSettings) -> Stream:
    lacking = [name for name in example.names if name not in stream.names]
    if not (stream.is_by_name and lacking and all(map(arms.GRIPPER.search, lacking))):
        return stream
    whole = replace(stream, names=(*stream.names, *lacking), shape=(len(stream.names) + len(lacking),))
    values = getattr(settings.align, "initial", {})
    given = initial.own_state(whole, arms.evident_topics("observation.state", episode.streams))
    if (entry := entry_for(stream, values)) is not None:
        # Several values go by place, and each bag may have its joints in another order.
        given = initial.given(values[entry], episode.streams) if isinstance(values[entry], int | float) else None
    elif example.is_unlike_state:
        cause = f"'{stream.key}' never names '{lacking[0]}', and no state gives that in the same unit"
        whole = replace(whole, fault=initial.lacking(stream.key, cause))
    begun = (stream.initial and stream.initial.first_rows) or (0,) * len(stream.names)
    first_rows = *begun, *[stream.samples] * len(lacking)
    return replace(whole, initial=replace(given, first_rows=first_rows)) if given else stream


def with_silent_topics(episodes: Sequence[RawEpisode], settings: DatasetSettings) -> list[RawEpisode]:
    """A gripper that is never told to move has no message. Nor has any topic that is sent only on change."""
    timed = [stream for episode in episodes for stream in episode.streams if stream.timing]
    if not timed:
        return list(episodes)
    examples = {stream.key: stream for stream in (*timed, *(stream for stream in timed if stream.is_unlike_state))}
    completed = [_completed(episode, examples, settings.at(episode.recording)) for episode in episodes]
    streams = {stream.key: stream for episode in completed for stream in episode.streams}
    known = [*streams, *(key for episode in episodes for key in episode.left_out)]
    for entry in getattr(settings.align, "initial", {}):
        is_used = entry in {*known, *settings.rename.values()} or any(
            entry_for(each, [entry]) for each in streams.values()
        )
        if not is_used and not settings.inherited("align", "initial", entry):
            raise RobodataError(
                f"`align.initial` names '{entry}', which the recordings lack. {suggest(entry, streams)}"
            )
    return completed


def _completed(episode: RawEpisode, examples: Mapping[str, Stream], settings: DatasetSettings) -> RawEpisode:
    if not any(stream.role for stream in episode.streams):
        return episode
    if not (added := tuple(_silent_topics(episode, examples, settings))):
        return episode
    text = "has no message, so it keeps its initial value throughout."
    remarks = (about(stream.key, notice("silent_topic", text, [episode.source])) for stream in added)
    facts = replace(episode.facts, remarks=(*episode.facts.remarks, *remarks))
    reading = fingerprint(episode.reading, [f"{stream.key} {stream.initial}" for stream in added])
    return replace(episode, streams=episode.streams + added, facts=facts, reading=reading)


def _silent_topics(episode: RawEpisode, examples: Mapping[str, Stream], settings: DatasetSettings) -> Iterator[Stream]:
    streams, named, values = episode.streams, named_keys(settings), getattr(settings.align, "initial", {})
    heard = [stream.key for stream in streams] + [
        key for key, why in episode.left_out.items() if why.reason != NO_MESSAGES
    ]
    topics, rows = {*heard, *map(posixpath.dirname, heard)} - {""}, streams[0].rows
    for key in dict.fromkeys((*examples, *(key for key in named if "[" not in key))):
        if {key, posixpath.dirname(key)} & topics or any(key.startswith(f"{topic}/") for topic in heard):
            continue
        role: TopicRole = "other command" if named.get(key) == "action" else "other"
        stream = examples.get(key) or Stream(key, episode.recording, key, rows, (1,), "float64", role=role)
        side = arms.side_of(key)
        others = [other for other in streams if arms.side_of(other.key) == side]
        is_mistyped = key not in examples and difflib.get_close_matches(
            key, [other.key for other in others], cutoff=0.85
        )
        if is_mistyped or (key not in named and entry_for(stream, settings.drop)):
            continue
        given: Initial | None
        fault, follow = "", follow_of(named.get(key, ""), key, stream.dtype, stream.shape)
        if (entry := entry_for(stream, values)) is not None and stream.role != "camera":
            given = initial.given(values[entry], streams)
            if key not in examples:
                dtype = "bool" if isinstance(values[entry], bool) else "float64"
                stream = replace(stream, shape=(len(given.places or given.values),), dtype=dtype)
        elif arms.is_gripper_command(stream) and not any(map(arms.is_gripper_command, others)):
            given = initial.own_state(stream, arms.evident_topics("observation.state", streams))
            if stream.is_unlike_state:
                fault = initial.lacking(key, f"'{key}' has no message, and no state gives the gripper in the same unit")
        elif key in named and stream.is_sparse and stream.form == "array" and follow in (Follow.SUM, Follow.FLAG):
            given = Initial((0.0,))
        else:
            continue
        if given:
            yield replace(initial.throughout(stream, rows, given), file=episode.recording, fault=fault)
