"""Checks a dataset from any writer: its structure, its checksums, its statistics and, if given, its source."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from robodata_pipelines.analysis import checks, measuring
from robodata_pipelines.analysis.relative import relative_in
from robodata_pipelines.analysis.stats_check import episode_findings, stats_findings
from robodata_pipelines.dataset.features import BOOKKEEPING
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import is_v2, open_any
from robodata_pipelines.engine.source import Source, SourceContext, SourceEpisodes
from robodata_pipelines.errors import RobodataError, VerificationError, some, storage_faults
from robodata_pipelines.manifest.integrity import examine
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.operations.verify_episode import EpisodeComparison
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.recordings.ordering import natural
from robodata_pipelines.remarks import Remark, reasons, render, warning
from robodata_pipelines.settings.labels import repeated_name
from robodata_pipelines.settings.layers import Layer, arguments, config_layers, overridden, resolve_settings
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import StatsSettings
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.sources.lerobot import DatasetSource
from robodata_pipelines.sources.members import Member
from robodata_pipelines.sources.merged import MergeSource, published_fill
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import Place, current_root, locate
from robodata_pipelines.workers.pools import open_workers
from robodata_pipelines.workers.tasks import Failure, Workers

_REMEDY = "`robodata stats --force` recomputes it."
_V2_REMEDY = "`robodata export --force` writes an export with right statistics."


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    """What `verify` returns when it finds no fault: the kinds of check that it ran, and any warnings."""

    path: str
    episodes: int
    frames: int
    checks: list[str]
    warnings: list[str]


@storage_faults()
def verify(
    dataset: Place,
    source: Place | Sequence[Place] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> VerifyResult:
    """Raises `RobodataError` with the problems, if there are any.

    With `source`, it also compares all numbers and pictures with the recordings, or for a crop with the
    dataset that it was cut from. For a merge, `source` is its members, or the folder that holds them.
    `config` gives the mapping for a dataset that another tool converted.
    """
    location = locate(dataset, storage_options)
    places = source if isinstance(source, Sequence) and not isinstance(source, str) else [source] * bool(source)
    origins = [locate(place, storage_options) for place in places if place]
    root = current_root(location)
    opened = open_any(root)
    snapshot = Snapshot.open(opened.root, with_records=True)
    manifest, records = (snapshot.root, snapshot.records()) if snapshot else (None, [])
    problems = [f"{fault}. `robodata convert` makes a copy without this fault." for fault in opened.faults]
    done = ["metadata", "tables", "videos"]
    if snapshot:
        published = examine(snapshot, thorough=True)
        problems += [f"{path} is missing or damaged. Build again with `force`." for path in sorted(published.damaged)]
        text = "is not as robodata wrote it: another tool changed or added it."
        problems += [f"{path} {text}" for path in sorted(published.edited)]
        done.append("checksums")
    # By file: the unused frames that the manifest accounts for.
    margins = Counter[str]()
    for part in (part for record in records for part in record.parts.values()):
        margins[part.file] += sum(part.margins)
    with open_workers(workers, scheduler, location, *origins) as pool:
        pool.check_access(opened.root)
        structural, remarks = checks.find_problems(opened, pool, None, progress, margins)
        problems += structural
        if not structural and not opened.faults:
            options = StatsSettings(**manifest.stats_options) if manifest else StatsSettings()
            method = "merged" if manifest and options.quantiles == "merged" else "exact"
            # The trainers that read v2 take them for absolute, whatever they are.
            relative, remedy = (None, _V2_REMEDY) if is_v2(root) else (relative_in(opened, manifest), _REMEDY)
            options = options.model_copy(update={"quantiles": method, "relative_actions": relative})
            # A build measures the pictures before the codec. The checksums show that they are still the same.
            known = {
                (camera, index): summary
                for index, record in enumerate(() if problems else records)
                for camera, summary in record.pictures.items()
                if not summary.decoded and camera in opened.info.videos
            }
            measured = measuring.measure(opened, measuring.measurable(opened.info), options, pool, known, progress)
            for text, is_certain in (*stats_findings(opened, measured, manifest), *episode_findings(opened, measured)):
                problems += [f"{text} {remedy}"] * is_certain
                remarks += [] if is_certain else [warning("doubtful_stats", f"{text} {remedy}")]
            remarks += measured.remarks
            done.append("statistics")
            if origins:
                layers = config_layers(config, storage_options)
                comparison = _SourceCheck(opened, snapshot, location, layers, storage_options)
                problems += comparison.compare(origins, pool, remarks, progress)
                done.append("source")
    if problems:
        lines = "".join(f"\n- {problem}" for problem in problems[:20])
        more = f"\n- and {len(problems) - 20} more" if len(problems) > 20 else ""
        raise VerificationError(f"{location} failed verification:{lines}{more}", problems)
    episodes, frames = len(opened.episodes), opened.frames
    return render(VerifyResult(path=str(location), episodes=episodes, frames=frames, checks=done, warnings=[]), remarks)


@dataclass
class _SourceCheck:
    """Compares the dataset at `location` with what a build of it would be given now. `layers` are from `--config`."""

    dataset: Dataset
    snapshot: Snapshot | None
    location: Location
    layers: list[Layer]
    storage_options: Mapping[str, Any] | None
    computed: set[str] = field(default_factory=set)
    """The features whose `function` only the manifest names. It is not run, so they cannot be compared."""

    def compare(
        self, sources: Sequence[Location], workers: Workers, remarks: list[Remark], progress: OnProgress | None
    ) -> list[str]:
        """The problems in all numbers and pictures. Warnings are added to `remarks`."""
        dataset, snapshot, listed, computed = self.dataset, self.snapshot, self._list(sources, workers), self.computed
        by_name = {episode.source: episode for episode in listed.opened(listed.ready)}
        names = [repeated_name(entry.source) for entry in snapshot.entries] if snapshot else list(by_name)
        if len(names) != len(dataset.episodes):
            return [f"The source has {len(names)} usable episodes, but the dataset has {len(dataset.episodes)}."]
        if computed:
            text = (
                f"What a `function` made ({some(computed)}) was not compared: robodata never runs code that a dataset "
                "names. To compare it, give the settings with --config."
            )
            remarks.append(warning("not_compared", text, features=computed))
        left_out = set(snapshot.root.left_out if snapshot else ())
        wanted = {each.source for each in listed.ready if left_out.isdisjoint((each.source, each.original))}
        if unpublished := sorted(wanted.difference(names), key=natural):
            text = "The source has these episodes, but the dataset lacks them."
            remarks.append(warning("unpublished", text, unpublished))
        common = [name for name in listed.info.features if name in dataset.info.features and name not in BOOKKEEPING]
        if not common:
            raise RobodataError(
                "No feature of the dataset has a name that the source maps to. Give the mapping with --config."
            )
        if unmatched := [name for name in dataset.info.features if name not in (*common, *BOOKKEEPING, *computed)]:
            text = f"These features have no counterpart in the source, and were not compared: {some(unmatched)}."
            remarks.append(warning("not_compared", text, features=unmatched))
        problems, tasks, common = [], [], [name for name in common if name not in computed]
        for episode, name in zip(dataset.episodes, names, strict=True):
            if name in by_name:
                features = {key: dataset.info.features[key] for key in common}
                pictures = {key: Pictures.of(dataset, key, episode) for key in common if features[key].is_picture}
                table = dataset.root / episode.data_file, dataset.row_starts[episode.index]
                parts = snapshot.record(episode.index).parts if snapshot else {}
                published = episode.index, episode.length, table, features, pictures, parts
                tasks.append(EpisodeComparison(by_name[name], *published))
            elif snapshot and snapshot.entries[episode.index].missing:
                text = f"Episode {episode.index} was kept without this source, and was not compared."
                remarks.append(warning("not_compared", text, [name]))
            else:
                problems.append(f"Episode {episode.index} came from {name}, which is now gone or unusable.")
        outcomes = workers.map(tasks, Meter(progress, "Comparing with the source", [task.length for task in tasks]))
        for task, outcome in zip(tasks, outcomes, strict=True):
            texts = (
                [f"the source cannot be read as before ({outcome.reason})"] if isinstance(outcome, Failure) else outcome
            )
            problems += [f"Episode {task.index} differs from {task.subject}: {text}." for text in texts]
        return problems

    def _list(self, sources: Sequence[Location], workers: Workers) -> SourceEpisodes:
        """The source applies the same steps as for the build."""
        manifest = self.snapshot.root if self.snapshot else None
        operation = manifest.operation if manifest else "convert"
        source: Source
        if manifest and operation == "merge":
            source = self._members(manifest, sources)
        elif len(sources) > 1:
            raise RobodataError("This dataset is no merge, so it has just one source. Give --source once.")
        elif manifest and operation == "crop":
            source = FolderSource(sources[0], manifest.made_with, operation=operation).inner
            if not isinstance(source, DatasetSource):
                raise RobodataError(
                    "This dataset is a crop. Give the LeRobot dataset that it was cut from as the source."
                )
        else:
            stored = manifest.settings_of("", self._trusted) if manifest and not self.layers else None
            settings = self._at_the_rate(stored or resolve_settings(sources[0], None, *self.layers))
            source = FolderSource(sources[0], settings, operation=operation)
        published = [self.snapshot] if self.snapshot else []
        context = replace(SourceContext.of(manifest, workers), published=published, chooses=not published)
        listed = source.list_episodes(context)
        if not listed.ready:
            raise RobodataError(f"{some(sources)} has no usable episode to compare with. {reasons(listed.remarks)}")
        return listed

    def _members(self, manifest: ManifestRoot, sources: Sequence[Location]) -> MergeSource:
        """Those that are not given are looked for where they were."""
        followed = {origin.member: self.location.follow(origin.place) for origin in manifest.origins}
        recorded = {member: locate(place, self.storage_options) for member, place in followed.items()}
        places = dict(recorded)
        for source in sources:
            matching = [name for name, place in recorded.items() if place.resolved() == source.resolved()]
            matching = matching or [name for name, place in recorded.items() if place.name == source.name]
            below = {} if matching else {name: source / place.name for name, place in recorded.items()}
            inside = {name: place for name, place in below.items() if place.exists()}
            if len(matching) != 1 and not inside:
                raise RobodataError(f"{source} is none of this merge's members, which are {some(recorded.values())}.")
            places |= inside or {matching[0]: source}
        members = []
        for name, place in places.items():
            settings = self._at_the_rate(manifest.settings_of(name, self._trusted))
            settings._is_member = True
            members.append(Member(name, FolderSource(place, settings)))
        return MergeSource(
            members, self.location.name, DatasetSettings(), published_fill(manifest.schema), only_compares=True
        )

    def _trusted(self, values: dict[str, Any]) -> dict[str, Any]:
        """A manifest lies inside a dataset, so a `function` in it runs only if `--config` names the same."""
        features, config = dict(values.get("features", {})), json.dumps([layer.values for layer in self.layers])
        for name, feature in features.items():
            if feature.get("function") and f'"function": {json.dumps(feature["function"])}' not in config:
                self.computed.add(name)
                features[name] = {key: feature[key] for key in feature if key not in ("function", "names", "dtype")}
        return values | {"features": features}

    def _at_the_rate(self, settings: DatasetSettings) -> DatasetSettings:
        if settings.resample:
            return settings
        result = overridden(settings, [arguments(fps=self.dataset.info.fps * settings.every_nth)])
        result._folders = settings._folders
        return result
