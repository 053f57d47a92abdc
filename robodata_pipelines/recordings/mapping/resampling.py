"""Says how each column gets to another rate: by `align.method`, or added up where it holds a step's change."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.recordings.arms import GRIPPER
from robodata_pipelines.recordings.mapping.columns import ACTION, STATE, Column
from robodata_pipelines.recordings.mapping.deltas import (
    ABSOLUTE,
    ADDED,
    JOINT,
    Delta,
    Parts,
    named_rotations,
    with_absolute,
    with_rotation,
)
from robodata_pipelines.recordings.mapping.evidence import MOST_JOINTS
from robodata_pipelines.recordings.mapping.feature_set import Candidate
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.row_map import Follow, follow_of
from robodata_pipelines.recordings.timing.clocks import entry_for
from robodata_pipelines.settings.sections import FeatureSettings

_TURN = re.compile(r"rot|orient|euler|rpy|quat|angle|pose", re.IGNORECASE)
_PER_SECOND = re.compile(r"vel|twist|speed|torque|effort|force", re.IGNORECASE)
_DELTA = re.compile(
    rf"^(?!.*({_PER_SECOND.pattern})).*(?<![a-z])(deltas?|d[xyz]|d(roll|pitch|yaw)|dr[xyz]|world_vector)(?![a-z])",
    re.IGNORECASE,
)
"""MoveIt Servo's `delta_twist_cmds` is a velocity."""
_BY_NAME, _BY_VALUES = "its name says so", "its values go with how far the state moves, and not with where it is"
_BY_DATASET = "its dataset says so"
_OPEN_X = {"rotation_delta": "euler_xyz", "gripper_closedness_action": ADDED}


def resampled(
    columns: Sequence[Column], alike: Sequence[Candidate], stride: Fraction, sampler: Sampler
) -> list[Column]:
    """The columns of episodes that are mapped `alike`, and whose frames lie `stride` steps apart."""
    settings, raw = alike[0].settings, alike[0].raw
    streams, made = {stream.key: stream for stream in raw.streams}, []
    entries = getattr(settings.align, "method", {}) if settings.resample and not raw.facts.paired_span else {}
    for entry in entries.keys() - {"*"}:
        if not settings.inherited("align", "method", entry) and not any(entry_for(it, [entry]) for it in raw.streams):
            raise RobodataError(f"`align.method` names '{entry}', which the recordings lack. {suggest(entry, streams)}")
    for column in columns:
        feature, delta = settings.features.get(column.name) or FeatureSettings(), None
        is_declared = (
            feature.delta is None and not column.ahead and any(it.key in raw.facts.deltas for it in column.inputs)
        )
        if is_declared and stride != 1:
            raise _refusal(column.name, _BY_DATASET)
        if stride != 1 or (raw.facts.paired_span and (settings.resample or feature.delta)):
            delta = _delta(column, feature, alike[0], streams)
            if not delta and feature.delta is None and _is_suspected(column, columns, alike, sampler):
                raise _refusal(column.name, _BY_VALUES)
        if feature.relative_to and feature.delta is None and not raw.facts.relative:
            is_named = _delta(column, feature, alike[0], streams, is_strict=False)
            if is_declared or is_named or _is_suspected(column, columns, alike, sampler):
                evidence = _BY_DATASET if is_declared else _BY_NAME if is_named else _BY_VALUES
                raise RobodataError(
                    f"'{ACTION}' seems to be each step's change already: {evidence}. "
                    "Remove `relative_to`. If it is a target, add `delta: false`."
                )
        methods = tuple(_method(column, streams[source.key], entries) for source in column.inputs)
        methods = methods if stride.denominator > 1 and {*methods} != {"previous"} else ()
        as_stored = column.as_stored and not (delta or "linear" in methods)
        is_known = raw.facts.convention.name and _delta(column, feature, alike[0], streams, is_strict=False)
        is_delta = bool(feature.delta or is_declared or is_known)
        made.append(replace(column, delta=delta, methods=methods, as_stored=as_stored, is_delta=is_delta))
    by_name = {column.name: {*column.methods} or {"previous"} for column in made}
    is_from_state = any(to == "state" for to, _ in raw.facts.relative.values())
    if is_from_state and by_name.keys() >= {ACTION, STATE} and by_name[ACTION] != by_name[STATE]:
        raise RobodataError(f"'{ACTION}' is relative to the state, so both need the same `align.method`.")
    return made


def _method(column: Column, stream: Stream, entries: Mapping[str, str]) -> str:
    """Rewards, flags and texts have their own rules, and nothing lies between two pictures or two integers."""
    method = entries.get(entry_for(stream, entries) or "", "previous")
    if column.picture:
        return "previous" if method == "linear" else method
    is_sampled = follow_of(column.name, stream.key, stream.dtype, stream.shape) is Follow.SAMPLE
    is_fit = column.kind == "numeric" and (method != "linear" or stream.dtype.startswith("float"))
    return method if is_sampled and is_fit else "previous"


def _inputs(column: Column, streams: Mapping[str, Stream]) -> Iterator[tuple[Stream, list[int]]]:
    for source in column.inputs:
        stream = streams[source.key]
        yield stream, np.arange(math.prod(stream.shape))[source.index or slice(None)].tolist()


def _names(column: Column, streams: Mapping[str, Stream]) -> list[str]:
    """Of its values before any change. One without a name is called after its key."""
    if column.names and column.shape == column.unchanged.shape:
        return list(column.names)
    return [stream.names[at] if stream.names else stream.key for stream, own in _inputs(column, streams) for at in own]


def _delta(
    column: Column, feature: FeatureSettings, example: Candidate, streams: Mapping[str, Stream], is_strict: bool = True
) -> Delta | None:
    """From the settings, from what a dataset of ours declares, from a public dataset's convention, or from names."""
    is_vector = column.kind == "numeric" and all(len(streams[source.key].shape) < 2 for source in column.inputs)
    if feature.delta and (not is_vector or column.ahead):
        raise RobodataError(f"'{column.name}' is no recorded vector, so it cannot be added up. Remove its `delta`.")
    if not is_vector or column.ahead:
        return None
    inputs, names, facts = list(_inputs(column, streams)), _names(column, streams), example.raw.facts
    if any(stream.key in facts.relative for stream, _ in inputs):
        declared = (facts.relative.get(stream.key, ("", ())) for stream, _ in inputs)
        pairs = zip(declared, inputs, strict=True)
        parts = tuple(its[at] if to == "previous" else ABSOLUTE for (to, its), (_, own) in pairs for at in own)
        return Delta(parts, is_backward=True) if {*parts} != {ABSOLUTE} else None
    if feature.delta is False or not (feature.delta or column.name.partition(".")[0] in (ACTION, "actions")):
        return None
    known = [_known_parts(stream, own, facts.convention.turn) for stream, own in inputs]
    parts, by_name = tuple(part for each in known for part in each), named_rotations(names)
    grippers = [bool(GRIPPER.search(name)) for name in names]
    if feature.delta or any(map(_DELTA.search, names)):
        is_delta = (feature.delta or _DELTA.search(name) for name in names)
        parts = tuple(
            named if is_so and (part == ADDED or (part == ABSOLUTE and not is_gripper)) else part
            for part, named, is_so, is_gripper in zip(parts, by_name, is_delta, grippers, strict=True)
        )
    if {*parts} == {ABSOLUTE}:
        return None
    if feature.rotation:
        parts = with_rotation(parts, feature.rotation.source, feature.rotation.at)
    elif is_strict and not feature.delta and {*parts} <= {ADDED, ABSOLUTE} and _may_hold_more(inputs, parts, names):
        raise _refusal(column.name, f"{_BY_NAME}, but not which of its values are a rotation or a gripper")
    radians = facts.convention.turn[1] if facts.convention.turn and not feature.scale else 1
    return Delta(with_absolute(parts, names, feature.absolute), radians)


def _known_parts(stream: Stream, places: Sequence[int], turn: tuple[str, float] | None) -> list[str]:
    if turn and stream.key == ACTION and stream.shape == (7,):
        parts: Parts = (*[ADDED] * 3, *[turn[0]] * 3, ABSOLUTE)
        return [parts[at] for at in places]
    if part := _OPEN_X.get(re.split("[/.]", stream.key)[-1]):
        return [part] * len(places)
    is_delta = _DELTA.search(stream.key)
    return [
        ADDED if is_delta and not (stream.names and GRIPPER.search(stream.names[at])) else ABSOLUTE for at in places
    ]


def _may_hold_more(inputs: Sequence[tuple[Stream, list[int]]], parts: Parts, names: Sequence[str]) -> bool:
    """Whether what is called a delta may hold more than a position, or joints with names."""
    added = (name for name, part in zip(names, parts, strict=True) if part == ADDED and not JOINT.search(name))
    if sum(bool(_TURN.search(name)) for name in added) > 2:
        return True
    return ADDED in parts and any(
        _DELTA.search(stream.key) and not stream.names and (len(own) > 3 or _TURN.search(stream.key))
        for stream, own in inputs
    )


def _is_suspected(action: Column, columns: Sequence[Column], alike: Sequence[Candidate], sampler: Sampler) -> bool:
    """Datasets for openpi have the names `actions` and `state`."""
    state = next((column for column in columns if column.name in (STATE, "state")), None)
    keys = [source.key for source in action.inputs]
    if not state or action.name not in (ACTION, "actions") or action.ahead or alike[0].raw.facts.relative.keys() & keys:
        return False
    if any(map(_PER_SECOND.search, (*keys, *action.names))):
        return False
    pair, sampler.alike = (action.unchanged, state.unchanged), [candidate.raw for candidate in alike]
    are_vectors = all(each.kind == "numeric" and len(each.shape) == 1 and each.shape[0] <= MOST_JOINTS for each in pair)
    return are_vectors and sampler.is_delta(*pair)


def _refusal(name: str, evidence: str) -> RobodataError:
    return RobodataError(
        f"'{name}' seems to be each step's change: {evidence}. Sampled at another rate, it would move the robot by "
        f"other distances. Nothing was changed. To add it up, set `features: {{{name}: {{delta: true}}}}`, with "
        "`absolute: [PLACE]` for a gripper and `rotation: {from: FORM, at: PLACE}` for a rotation. If it is a target "
        "or a velocity, set `delta: false`."
    )
