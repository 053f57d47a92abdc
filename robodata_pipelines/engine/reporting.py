"""What a build tells the user of its changes: in the settings, in the episodes, and in what reviews have decided."""

import glob
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from robodata_pipelines.dataset.features import ACTION, STATE, Feature
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.engine.changes import EpisodeChange, Kind, Reason
from robodata_pipelines.engine.guards import ALLOW_REMOVAL
from robodata_pipelines.engine.result import obstacles
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import counted, some
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import Dropped, Reviewed
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.remarks import Level, Remark, about, notice, set_aside, warning
from robodata_pipelines.settings.labels import uncut_name
from robodata_pipelines.settings.options import STEP_SETTINGS, DatasetSettings

_WITHOUT_EFFECT = {"keep_versions", "strict"}


def differing_settings(
    before: DatasetSettings, now: DatasetSettings, steps: Collection[str]
) -> dict[tuple[str, str], tuple[Any, Any]]:
    """By subfolder and key: the two values, each None where it is not set. `steps` are those that either applied."""
    ignored = _WITHOUT_EFFECT | STEP_SETTINGS.keys() - {*steps}

    def values(settings: DatasetSettings) -> dict[tuple[str, str], Any]:
        dump = partial(DatasetSettings.model_dump, mode="json", exclude_defaults=True, exclude=ignored, by_alias=True)
        top, folders = dump(settings), settings._folders
        nested = {(folder, key): value for folder, each in folders.items() for key, value in dump(each).items()}
        return {("", key): top[key] for key in top} | {at: nested[at] for at in nested if nested[at] != top.get(at[1])}

    old, new = values(before), values(now)
    return {key: (old.get(key), new.get(key)) for key in sorted(old | new) if old.get(key) != new.get(key)}


def changed_settings(previous: ManifestRoot, listed: SourceEpisodes) -> Iterator[Remark]:
    """One that is gone gets a warning, since that may be a slip."""
    differing = differing_settings(previous.made_with, listed.settings, (*previous.steps, *listed.steps))
    for (folder, key), values in differing.items():
        path, values = _difference(key, *values)
        was, now = ("not set" if value is None else _shortened(value) for value in values)
        text = f"`{path}`{f' in `{folder}`' * bool(folder)} was {was} in the last build, and is now {now}."
        yield (warning if values[1] is None else notice)("settings_changed", text)


def _difference(path: str, old: Any, new: Any) -> tuple[str, tuple[Any, Any]]:
    """Leaves out what two mappings share, so that a short text shows how they differ."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return path, (old, new)
    keys = [key for key in old | new if old.get(key, ...) != new.get(key, ...)]
    if len(keys) == 1 and old.get(keys[0]) != new.get(keys[0]):
        return _difference(f"{path}.{keys[0]}", old.get(keys[0]), new.get(keys[0]))
    return path, ({key: old[key] for key in keys if key in old}, {key: new[key] for key in keys if key in new})


def _shortened(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}…"


def reshaped(before: Mapping[str, Feature], now: Mapping[str, Feature]) -> Iterator[Remark]:
    """As when the first episodes never commanded a gripper, and a new one does."""
    for name in (name for name in (ACTION, STATE) if name in before.keys() & now.keys()):
        if (old := list(before[name].shape)) != (new := list(now[name].shape)):
            text = f"had the shape {old}, and now has {new}. A policy that was trained on it before does not fit."
            yield about(name, warning("reshaped", text, features=[name]))


def lost_chunks(changes: Sequence[EpisodeChange]) -> Iterator[Remark]:
    for change in (change for change in changes if change.lost_chunks):
        advice = "Copy them again, or use `force` if they are meant as zeros"
        yield set_aside("lost_chunks", change.source, f"chunks of '{some(change.lost_chunks)}' are gone. {advice}")


def on_changes(changes: Sequence[EpisodeChange], previous: ManifestRoot, listed: SourceEpisodes) -> Iterator[Remark]:
    before, now, added, untrimmed = previous.made_with, listed.settings, {}, []
    for change in changes:
        if change.reason is Reason.CORRECTED:
            text = "An earlier build stored it wrongly. It now matches its source."
            yield warning("corrected", text, [change.source])
        elif change.reason is Reason.SOURCE_CHANGED:
            yield notice("replaced", "The source has changed, so the published episode is replaced.", [change.source])
        elif change.kind is Kind.ADD and change.listed and not change.listed.original:
            # An episode of one of our datasets has been reported by that dataset's build.
            added[change.source] = change.listed.identity
        elif (kept := change.kept) and kept.missing and before.at(kept.recording).trim != now.at(kept.recording).trim:
            untrimmed.append(kept.source)
    ready = {episode.source for episode in listed.ready}
    for change in changes:
        if change.kept and change.old and change.old.source in ready and change.kept.source != change.old.source:
            entry = json.dumps(glob.escape(change.kept.source), ensure_ascii=False)
            text = f"Its name is now another take's, and both stay. To drop the old one, add {entry} to `exclude`, and"
            yield notice("name_reused", f"{text} {ALLOW_REMOVAL}.", [change.old.source])
    for change in changes:
        if change.kept and change.decision and change.decision.ranges not in ((), change.kept.labels.ranges):
            text = "Without its recording this is its only copy, so the review's cut is not applied here. A crop, a"
            yield warning("not_cut", f"{text} merge or an export of this dataset applies it.", [change.source])
    if untrimmed:
        text = "Its recording is gone, so it keeps its length although `trim` has changed."
        yield warning("not_trimmed", text, untrimmed)
    # A file that was moved away from its review.yaml must not bring a bad episode back in silence.
    dropped = {episode.identity for episode in previous.reviewed.dropped} - {""}
    decided = listed.review.by_episode(added) if dropped else {}
    if back := [source for source, identity in added.items() if identity in dropped and source not in decided]:
        yield warning("undropped", "A review had dropped it, but no decision does now, so it is back.", back)


def reviewed(changes: Sequence[EpisodeChange], previous: ManifestRoot | None, listed: SourceEpisodes) -> Reviewed:
    """For the manifest. An episode whose recording is archived stays listed for as long as its decision stands."""
    dropped, corrected = list(listed.reviewed.dropped), list(listed.reviewed.corrected)
    for change in changes:
        if (old := change.old) and change.decision and change.decision.decision == "drop":
            dropped.append(Dropped(uncut_name(old.name), old.identity, old.length, old.tasks[0][0], old.attributes))
        elif old and change.decision and change.decision.task:
            corrected.append(old.name)
    known = {episode.identity for episode in dropped}
    earlier = previous.reviewed.dropped if previous and listed.settings.keep_missing else ()
    others = [episode for episode in earlier if episode.identity not in known]
    decided = listed.review.by_episode({episode.source: episode.identity for episode in others})
    still_dropped = {source for source, decision in decided.items() if decision.decision == "drop"}
    dropped += [episode for episode in others if episode.source in still_dropped]
    once = {(episode.source, episode.identity): episode for episode in dropped}
    return Reviewed(tuple(once.values()), tuple(corrected), listed.reviewed.unwanted)


def on_version(
    remarks: Sequence[Remark], entries: Sequence[IndexEntry], info: Info, labels: Collection[str]
) -> list[Remark]:
    """The remarks, and what there is to say of the episodes that the version has."""
    unusable = {remark.episodes[0] for remark in remarks if remark.level == Level.SET_ASIDE}
    held = unusable.intersection(entry.source for entry in entries)
    final = [
        replace(remark, text=f"{remark.text}. The dataset keeps its earlier copy")
        if remark.level == Level.SET_ASIDE and remark.episodes[0] in held
        else remark
        for remark in remarks
    ]
    final += [replace(remark, episodes=(entry.source,)) for entry in entries for remark in entry.warnings]
    if kept := [entry.source for entry in entries if entry.missing and not entry.is_repeat]:
        text = f"`keep_missing` keeps {counted(len(kept), 'episode')} whose recordings are gone."
        final.append(notice("kept", text, kept))
    final += obstacles(info.features)
    longest = 2048 * info.fps // 1
    if info.videos and (long := [entry.source for entry in entries if entry.length > longest]):
        text = (
            "lerobot keeps time in float32, and misses frames after 2,048 s of an episode. Split them with "
            "`episode_length`, or load the dataset with `tolerance_s=1e-3`."
        )
        final.append(warning("too_long", text, long))
    text = "is black in every sampled frame. Check it, or `drop` it."
    return final + [
        about(camera, warning("black_camera", text, [entry.source], [camera]))
        for entry in entries
        if not entry.is_repeat
        for camera, (black, _) in entry.dead_cameras.items()
        if black == 1 and camera not in labels
    ]
