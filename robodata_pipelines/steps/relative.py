"""`relative_to`: stores the action as its difference from the state, or from the action of the row before."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from robodata_pipelines.dataset.features import ACTION, STATE, Feature
from robodata_pipelines.dataset.masks import masks_among
from robodata_pipelines.dataset.tables import feature_column, to_numpy
from robodata_pipelines.deferred import rotations
from robodata_pipelines.engine.episodes import Block, Episode, ReadReport, Wrapped
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import BadEpisodeError, RobodataError, some
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.arms import joint_words
from robodata_pipelines.recordings.mapping import deltas, evidence
from robodata_pipelines.recordings.mapping.deltas import ABSOLUTE, ADDED, Parts
from robodata_pipelines.recordings.mapping.values import nearest_rotations, read_rotations, written_rotations
from robodata_pipelines.recordings.units import TO_RADIANS
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import FeatureSettings
from robodata_pipelines.steps.step import Step, apply_step

_TURN = re.compile(r"orient|euler|rpy|quat|angle\d_[xyz]|(?<![a-z])(rot|rotvec|rotation)(?![a-z])", re.IGNORECASE)
_POSE = re.compile(r"pose|cartesian", re.IGNORECASE)


def with_relative_action(listed: SourceEpisodes) -> SourceEpisodes:
    settings, features = listed.settings, listed.info.features
    given = _given(settings, ACTION)
    for folder, own in ((folder, _given(below, ACTION)) for folder, below in settings._folders.items()):
        if (own.relative_to, own.absolute) != (given.relative_to, given.absolute):
            raise RobodataError(
                f"The settings of {folder} change `relative_to` or its `absolute`, but all actions of a dataset must "
                "mean the same. Set those for the whole dataset."
            )
    if not given.relative_to or ACTION not in features:
        return listed
    action = features[ACTION].plain
    if action.relative_to:
        kept = deltas.with_absolute((ADDED,) * action.shape[0], action.dimensions, given.absolute)
        is_same = [part == ABSOLUTE for part in kept] == [part == ABSOLUTE for part in action.relative_parts]
        if is_same and action.relative_to == given.relative_to:
            return listed
        raise RobodataError(
            f"'{ACTION}' is relative already, with another `relative_to` or `absolute`. Build from its recordings."
        )
    return apply_step(listed, Relative.of(settings, listed))


def _given(settings: DatasetSettings, name: str) -> FeatureSettings:
    return settings.features.get(name) or FeatureSettings()


@dataclass(frozen=True)
class Relative(Step):
    """The action's `reference` is the state, or itself. `places` has each value's there, and 0 for an absolute one."""

    name = "relative_to"
    reference: str
    parts: Parts
    places: tuple[int, ...]

    @classmethod
    def of(cls, settings: DatasetSettings, listed: SourceEpisodes) -> "Relative":
        given, features = _given(settings, ACTION), listed.info.features
        reference = STATE if given.relative_to == "state" else ACTION
        for name in (ACTION, reference):
            if not (name in features and features[name].is_number and len(features[name].plain.shape) == 1):
                raise RobodataError(f"`relative_to` needs '{name}' as a vector. Define it under `features`.")
            if name in masks_among(features):
                raise RobodataError(f"'{name}' is filled in some episodes. Set `relative_to` in the merge that did so.")
        action, other = features[ACTION].plain, features[reference].plain
        named = deltas.named_rotations(action.dimensions) or (ADDED,) * action.shape[0]
        named = deltas.with_absolute(named, action.dimensions, given.absolute)
        moved = [place for place, part in enumerate(named) if part != ABSOLUTE]
        pairs = _paired(action, other, moved) if reference == STATE else dict(zip(moved, moved, strict=True))
        own, others = _stated_forms(given, action), _stated_forms(_given(settings, reference), other)
        parts = list(named)
        for place, paired in pairs.items():
            if len(forms := {own[place], others[paired]} - {""}) > 1:
                raise RobodataError(f"The action and the state have rotations as {some(sorted(forms))}. Set one `to`.")
            parts[place] = forms.pop() if forms else parts[place]
        _check_rotations(tuple(parts), action.dimensions)
        return cls(reference, tuple(parts), tuple(pairs.get(place, 0) for place in range(len(parts))))

    @property
    def is_needed_on_the_robot(self) -> bool:
        return True

    def schema(self, listed: SourceEpisodes) -> SourceEpisodes:
        action = listed.info.features[ACTION]
        action = replace(action, dtype=np.result_type(action.dtype, np.float32).name)
        action = action.relative("state" if self.reference == STATE else "previous", self.parts)
        return replace(listed, info=replace(listed.info, features=listed.info.features | {ACTION: action}))

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        return replace(
            episode,
            content=_Relative(episode.content, self, listed.info.features),
            features=episode.features | {ACTION: listed.info.features[ACTION]},
            summary=None,
            recipes=episode.recipes_with(self.recipe),
        )

    def differences(self, actions: Array, references: Array) -> Array:
        """Both are (row, value). A rotation's is the turn about the fixed axes that leads to the action."""
        starts = references[:, self.places]
        rows = np.where(np.array(self.parts) == ADDED, actions - starts, actions)
        for places, form in deltas.rotations_in(self.parts):
            start = read_rotations(starts[:, places], form, self.reference)
            rows[:, places] = deltas.written_turns(read_rotations(actions[:, places], form, ACTION) * start.inv(), form)
        return rows

    def restored(self, differences: Array, references: Array) -> Array:
        """`references` has the state of each row, or the one action before the first."""
        starts, is_chain = references[:, self.places], self.reference == ACTION
        moves = np.cumsum(differences, axis=0) if is_chain else differences
        rows = np.where(np.array(self.parts) == ADDED, moves + starts, differences)
        for places, form in deltas.rotations_in(self.parts):
            try:
                turns = nearest_rotations(differences[:, places], form)
                start = read_rotations(starts[:, places], form, self.reference)
            except (ValueError, BadEpisodeError):
                raise RobodataError(f"The action or the observation holds no {form} rotation.") from None
            reached = (deltas.composed(turns) if is_chain else turns) * start
            # A controller may take a quaternion of the other sign for a whole turn.
            signs = np.where((reached.as_quat() * start.as_quat()).sum(axis=1, keepdims=True) < 0, -1, 1)
            rows[:, places] = written_rotations(rotations.Rotation.from_quat(reached.as_quat() * signs), form)
        return rows


def _stated_forms(given: FeatureSettings, feature: Feature) -> Parts:
    """For each value: the form that `rotation` leaves it in, or nothing."""
    parts, rotation = ("",) * feature.shape[0], given.rotation
    return deltas.with_rotation(parts, rotation.to or rotation.source, rotation.at) if rotation else parts


def _paired(action: Feature, state: Feature, places: Sequence[int]) -> dict[int, int]:
    """For these places in the action: that of the same joint in the state."""
    if unnamed := [name for name, feature in ((ACTION, action), (STATE, state)) if not feature.dimensions]:
        raise RobodataError(
            f"`relative_to: state` pairs joints by name, and there are no names in {some(unnamed)}. Give them with "
            f"`features: {{{unnamed[0]}: {{names: [...]}}}}`."
        )
    pairs, joints = dict[int, int](), list(enumerate(state.dimensions))
    for place, name in ((place, action.dimensions[place]) for place in places):
        found = [at for at, joint in joints if joint == name]
        found = found or [at for at, joint in joints if joint_words(joint) == joint_words(name) != []]
        pairs |= {place: found[0]} if len(found) == 1 and found[0] not in pairs.values() else {}
    if lost := [action.dimensions[place] for place in places if place not in pairs]:
        raise RobodataError(
            f"`relative_to: state` finds no single joint in the state for {some(lost, 10)}. The state has "
            f"{some(state.dimensions, 40)}. Give both the same `names`, or list those values under `absolute`."
        )
    for place, paired in pairs.items():
        if len(units := {_unit(action, place), _unit(state, paired)} - {""}) > 1:
            raise RobodataError(
                f"The action and the state have '{action.dimensions[place]}' in {' and '.join(sorted(units))}, so "
                "`relative_to` cannot subtract them. Give one a `scale`, and both the same `unit`."
            )
    return pairs


def _unit(feature: Feature, place: int) -> str:
    unit = feature.unit
    if isinstance(unit, list):
        unit = unit[place] if (len(unit),) == feature.shape else ""
    return str(unit or "").lower()


def _check_rotations(parts: Parts, names: Sequence[str]) -> None:
    """Each has to be whole, and none may be taken for joints."""
    added = [name for name, part in zip(names, parts, strict=False) if part == ADDED]
    count, turns = len(list(deltas.rotations_in(parts))), [*filter(_TURN.search, added)]
    poses = [name for name in added if _POSE.search(name) and not deltas.JOINT.search(name)]
    turns = [name for name in turns if not deltas.JOINT.search(name)]
    if len(turns) > 2 or len(poses) > 3 * max(count, 1) + 2:
        raise RobodataError(
            f"The action seems to hold a rotation among {some(turns or poses, 8)}, which must not be subtracted. Say "
            "which, with `rotation: {from: FORM, at: PLACE}` or with `names` such as qx, qy, qz, qw. If these are "
            "joints, give them `names` that say so."
        )


@dataclass(frozen=True)
class _Relative(Wrapped):
    """The first row has no action before it, and so no change."""

    step: Relative
    features: Mapping[str, Feature]

    def rows(self, report: ReadReport) -> Iterator[Block]:
        last = None
        for block in self.inner.rows(report):
            actions, references = (
                to_numpy(block[name], self.features[name].plain.shape, name).astype(np.float64)
                for name in (ACTION, self.step.reference)
            )
            if self.step.reference == ACTION:
                references, last = np.vstack([actions[:1] if last is None else last, actions[:-1]]), actions[-1:]
            else:
                self._check_units(actions, references)
            rows = self.step.differences(actions, references).astype(self.features[ACTION].dtype)
            yield block | {ACTION: feature_column(rows, self.features[ACTION].plain)}

    def _check_units(self, actions: Array, states: Array) -> None:
        pairs = {place: self.step.places[place] for place, part in enumerate(self.step.parts) if part == ADDED}
        is_stated = self.features[ACTION].unit and self.features[STATE].unit
        if not is_stated and (name := evidence.in_degrees(actions, states, pairs)):
            remedy = f"Under `features`, {TO_RADIANS}, and the same `unit` for both accepts them"
            raise BadEpisodeError(f"its '{name}' is in degrees, and what `relative_to` pairs it with is not. {remedy}")
