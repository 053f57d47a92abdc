"""One output's way through a build: plan, make, finish."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from robodata_pipelines.analysis.findings import find
from robodata_pipelines.analysis.findings.summaries import FindingInputs
from robodata_pipelines.analysis.relative import check_relative, relative_in
from robodata_pipelines.dataset.metadata import STATS, Stats
from robodata_pipelines.engine import guards, reporting
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.changes import EpisodeChange, Kind, moves, reported
from robodata_pipelines.engine.commit import commit
from robodata_pipelines.engine.comparing import RetentionPolicy, compare, features_key
from robodata_pipelines.engine.diff import diff, with_vanished_kept, without
from robodata_pipelines.engine.making import make
from robodata_pipelines.engine.parts import KnownParts
from robodata_pipelines.engine.plan import VersionPlan, Writer
from robodata_pipelines.engine.result import BuildResult, obstacles, repo_id, train_command
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.engine.source import Source, SourceEpisodes, State
from robodata_pipelines.errors import PassingError, RefusedError, RobodataError, introduced, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.integrity import open_output
from robodata_pipelines.manifest.preprocessing import PREPROCESSING, dump_preprocessing
from robodata_pipelines.manifest.records import EpisodeRecord
from robodata_pipelines.manifest.root import FORMAT, FileRecord, ManifestRoot, Origin
from robodata_pipelines.progress import Progress
from robodata_pipelines.remarks import Level, Remark, concerned, notice, render, still_written, warning
from robodata_pipelines.serialization import load
from robodata_pipelines.settings.functions import digests_of
from robodata_pipelines.settings.options import STEP_SETTINGS, DatasetSettings
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.storage.store import Store
from robodata_pipelines.workers.tasks import Workers


@dataclass(frozen=True)
class Output:
    """Where a build publishes. The engine only records `operation`, so that no other replaces the output unasked."""

    location: Location
    name: str
    operation: str
    writer: Writer
    remedy: str = ""
    """For a source that lacks the published episodes. Without one, the output follows its source: it loses episodes
    and features with it unasked, and only `force` gives it another."""
    select: Callable[[SourceEpisodes], SourceEpisodes] = lambda listed: listed
    role: str = ""
    """For an output beside the main one: how errors introduce it."""


class OptionalUnreadableError(Exception):
    """Features that no policy needs cannot be read in some episode. The build goes again without them."""


class OutputBuild:
    """While the build holds the output's lock. Each attempt begins with `plan`."""

    def __init__(self, source: Source, output: Output, store: Store, workers: Workers, run: RunOptions) -> None:
        self._source, self._output, self._store, self._workers, self._run = source, output, store, workers, run
        self.cache = Cache(store.cache, reads=not run.force, writes=not run.dry_run)
        self._allows_removal = run.allow_removal or (run.force and not output.remedy)
        self._may_remove = run.allow_removal or not output.remedy
        self._converted: set[str] = set()
        self._open()

    def _open(self) -> None:
        with self._faults():
            self._published = open_output(self._store, self._output.operation, self._run.force)
        self.previous, self._is_outdated = self._published.root if self._published else None, False

    @contextmanager
    def _faults(self, are_refusals: bool = False) -> Iterator[None]:
        try:
            with introduced(f"{self._output.role}, {self._output.location}") if self._output.role else nullcontext():
                yield
        except RobodataError as error:
            if not are_refusals or isinstance(error, PassingError):
                raise
            raise RefusedError(str(error), reported(self.changes)) from None

    def plan(self, listed: SourceEpisodes) -> bool:
        """Finds the changes, and raises if a guard refuses them. False if there is nothing to publish for now."""
        if self._is_outdated:
            self._open()
        listed, published, run = self._output.select(listed), self._published, self._run
        self._listed, self._remarks, self.changes = listed, list(listed.remarks), list[EpisodeChange]()
        self.can_go_on = False
        if listed.settings.keep_missing and not self._allows_removal and self._store.current() and not published:
            raise RobodataError(
                f"{self._store.location} has lost meta/robodata.json, its record of the episodes. A build would keep "
                "only those whose recordings are present, and archived episodes would be lost. Copy the dataset away "
                "first, then run with `allow_removal`."
            )
        if not any(episode.state is State.READY for episode in listed.episodes):
            return False
        self._listed = listed = self._with_choice_of_actions(self._output.writer.prepare(listed))
        settings = list(reporting.changed_settings(self.previous, listed)) if self.previous else []
        if settings and run.progress:
            run.progress(Progress(f"Settings have changed: {' '.join(remark.text for remark in settings)}"))
        self._parts = KnownParts(self._store.staged_parts, published, listed.old_recipes, self.cache)
        self._retention = RetentionPolicy(listed, published, self._parts.is_intact)
        self._opened, self._comparison = compare(
            published, listed, self._parts, self._retention, self._workers, run.progress
        )
        old_place = self._other_place()
        entries, before = (published.snapshot.entries, published.root.made_with) if published else ([], listed.settings)
        self.changes = self._limited(diff(entries, before, listed, self._comparison, bool(old_place)))
        if run.waits_for_vanished and (vanished := with_vanished_kept(self.changes, self._comparison)):
            self._remarks.append(still_written(vanished))
        self._records = dict(self._comparison.opened)
        self._remarks += [*self._parts.corrections, *settings, *reporting.lost_chunks(self.changes)]
        if published and published.root.operation != self._output.operation:
            text = f"`force` replaces an output of {published.root.operation}. Even its archived episodes go."
            self._remarks.append(warning("other_operation", text))
        with self._faults(are_refusals=True):
            guards.refuse_if_strict(listed.settings, self._remarks)
            if published and not self._may_remove:
                guards.refuse_lost_features(published, listed, run.force)
            if old_place is not None and not (self._allows_removal or listed.settings.keep_missing):
                remedy = self._output.remedy or "Choose another destination, or replace it with `force`."
                guards.refuse_other_source(self.changes, listed, old_place, str(self._source), remedy)
            if before.keep_missing and not (listed.settings.keep_missing or self._allows_removal):
                keeping = replace(listed, settings=listed.settings.model_copy(update={"keep_missing": True}))
                remedy = guards.ALLOW_REMOVAL if self._output.remedy else "run once with `force` (--force)"
                guards.refuse_losing_archived(diff(entries, before, keeping, self._comparison, bool(old_place)), remedy)
            if not self._may_remove:
                guards.refuse_many_vanished(self.changes)
            if listed.relative_actions:
                staying = (change.listed or change.kept for change in self.changes)
                check_relative(listed.info, listed.relative_actions, [episode.length for episode in staying if episode])
            return self._check_staying()

    def _check_staying(self) -> bool:
        waiting = {episode.source for episode in self._listed.episodes if episode.state is State.WAITING}
        waiting.update(concerned(self._remarks, Level.WAITING))
        must_wait = guards.must_wait(self.changes, waiting, self._remarks, self._may_remove)
        self.can_go_on = not must_wait and any(change.listed for change in self.changes)
        return self.can_go_on

    def _with_choice_of_actions(self, listed: SourceEpisodes) -> SourceEpisodes:
        """The settings decide whether actions are relative; else what `stats` was last told; else the source."""
        published, options = self._published, listed.settings.stats
        if options.chooses_actions:
            return replace(listed, relative_actions=options.relative_actions, relative_from="settings")
        # As after lerobot's own recompute_stats.
        folder = published.folder if published and published.edited == {STATS} else None
        if folder and (relative := relative_in(self._output.writer.open(folder, None), self.previous)):
            return replace(listed, relative_actions=relative, relative_from="command")
        if published and published.root.relative_from == "command":
            return replace(listed, relative_actions=published.root.relative_actions, relative_from="command")
        return listed

    def _other_place(self) -> str | None:
        """Where the last source was, if that is not this one: an empty text if the manifest does not say."""
        before, now = _places(self.previous.origins if self.previous else []), self._origins()
        gone = [place for place in before if place not in _places(now)]
        if (before and not gone) or self._move() in self.cache.table("moves", bool):
            return None
        return self._store.location.follow(gone[0]) if gone else ""

    def _origins(self) -> list[Origin]:
        return self._source.origins(self._store.location, self._listed.state)

    def _move(self) -> str:
        """In the cache, it says that the manifest's recordings were found unchanged in this place."""
        return fingerprint(self.previous and self.previous.origins, _places(self._origins()))

    def _limited(self, changes: list[EpisodeChange]) -> list[EpisodeChange]:
        limit, ready = self._run.limit, self._listed.ready
        if not limit or limit >= len(ready):
            return changes
        first = {episode.source for episode in ready[:limit]}
        self._remarks.append(
            notice("trial", f"A trial of the first {limit} of {len(ready)} episodes; a full run reuses them.")
        )
        return [change for change in changes if change.old or change.source in first]

    def _unmade(self) -> dict[str, list[str]]:
        """By source: the parts that have to be made."""
        records = filter(None, (self._records.get(change.source) for change in self.changes if change.listed))
        names = {record.source: [name for name, part in record.parts.items() if not part.id] for record in records}
        return {source: unmade for source, unmade in names.items() if unmade}

    def make(self) -> bool:
        """Makes the missing parts. An episode that fails stays as it is published. False as for `plan`."""
        listed, unmade = self._listed, self._unmade()
        wanted = [(self._opened[source], names) for source, names in unmade.items()]
        reused = sum(change.listed is not None for change in self.changes) - len(wanted)
        with self._faults():
            made = make(wanted, reused, self._source, self._parts, self._workers, self._run.progress)
            self._records |= made.records
            self._converted |= made.records.keys()
            fixed = self._published.features if self._published and not self._run.force else ()
            if names := [name for key, name in listed.optional.items() if key in made.unreadable and name not in fixed]:
                raise OptionalUnreadableError(*names)
            self._remarks += made.failures.values()
            self.changes = without(self.changes, made.failures, self._comparison)
            guards.refuse_if_strict(listed.settings, self._remarks)
            return self._check_staying()

    def finish(self) -> BuildResult:
        """Commits the changes, unless there are none or this is a dry run."""
        listed, published, run, remarks = self._listed, self._published, self._run, self._remarks
        remarks += reporting.on_changes(self.changes, published.root, listed) if published else []
        plan = self._version_plan()
        is_same = self._is_same(plan)
        inputs = {} if not published else published.root.inputs if is_same else published.root.inputs_after_a_change()
        if run.inputs and not self._output.role:
            final_remarks = reporting.on_version(remarks, plan.entries, plan.info, ())
            inputs = inputs | {self._output.operation: run.inputs(final_remarks)}
        plan.root, plan.is_same = replace(plan.root, inputs=inputs), is_same and not (published and published.foreign)
        must_write, root = not is_same or self._has_other_notes(plan), self.previous
        if must_write and not run.dry_run:
            keep = listed.settings.keep_versions
            # A new manifest alone must not push an old version out.
            keep = keep + 1 if keep and is_same else keep
            with self._faults():
                root, of_commit = commit(self._store, plan, listed.stats, keep, self.cache, self._workers, run.progress)
            remarks, self._is_outdated = [*remarks, *of_commit], True
        elif published and not run.dry_run:
            self._parts.cache_digests(self._opened.values())
            if _places(published.root.origins) != _places(self._origins()):
                (table := self.cache.table("moves", bool)).put(self._move(), True)
                table.save([self._move()])
        remarks = [remark for remark in remarks if not is_same or remark.kind != "settings_changed"]
        return self._result(plan, root, is_same, remarks)

    def _version_plan(self) -> VersionPlan:
        listed, settings = self._listed, self._listed.settings
        root = ManifestRoot(
            operation=self._output.operation,
            writer=self._output.writer.name,
            origins=self._origins(),
            settings=_stored(settings),
            inherited=sorted(settings._inherited),
            folders={folder: _stored(below) for folder, below in settings._folders.items()},
            steps=listed.steps,
            stats_options=settings.stats.method,
            relative_actions=listed.relative_actions,
            relative_from=listed.relative_from,
            features=features_key(listed.info),
            schema=listed.schema,
            functions=digests_of(settings),
            left_out=sorted(listed.left_out),
            reviewed=reporting.reviewed(self.changes, self.previous, listed),
        )
        staying = [change for change in self.changes if change.kind is not Kind.REMOVE]
        entries, records, own_columns = [], {}, dict[int, Mapping[str, Any]]()
        snapshot = self._published.snapshot if self._published else None
        for index, change in enumerate(staying):
            entry, record = self._next(change)
            entries.append(entry)
            if record and not (snapshot and change.old and record == snapshot.record(change.old_index)):
                records[index] = record
            if record and change.listed:
                own_columns[index] = self._opened[change.source].own_columns
        return VersionPlan(
            self._output.writer,
            self._published,
            root,
            listed.info,
            entries,
            old_indices=[change.old_index for change in staying],
            preprocessing=dump_preprocessing(listed.preprocessing),
            records=records,
            own_columns=own_columns,
            given_tasks=listed.tasks,
            extras=listed.extras,
            declares_splits=listed.declares_splits,
            locate=self._parts.locate,
        )

    def _next(self, change: EpisodeChange) -> tuple[IndexEntry, EpisodeRecord | None]:
        """Its entry in the next index, and its record if that may differ from the published one."""
        if change.listed and (record := self._records.get(change.source)):
            return IndexEntry.of(record, change.listed.key), record
        assert change.old
        assert self._published
        record, kept = self._comparison.retained.get(change.old_index), change.kept
        if not kept or (kept is change.old and not record):
            return change.old, None
        record = record or self._published.snapshot.record(change.old_index)
        record = replace(record, source=kept.source, tasks=kept.tasks)
        record = replace(record, missing=kept.missing, is_detached=kept.is_detached)
        return IndexEntry.of(record, self._retention.key if kept.missing else ""), record

    def _is_same(self, plan: VersionPlan) -> bool:
        published, listed = self._published, self._listed
        if not published or self._run.force or published.damaged:
            return False
        if any(change.kind is not Kind.KEEP for change in self.changes) or not plan.has_same_content:
            return False
        before, pairs = published.root, zip(published.snapshot.entries, plan.entries, strict=True)
        has_same_names = all(old.source == new.source and old.missing == new.missing for old, new in pairs)
        # Statistics that were asked for with other options stand until the settings change.
        has_same_stats = listed.settings.stats.method in (before.stats_options, before.made_with.stats.method)
        return has_same_names and has_same_stats and before.relative_actions == listed.relative_actions

    def _has_other_notes(self, plan: VersionPlan) -> bool:
        """Whether the manifest changes in a way that is worth a version, though the dataset's files do not."""
        assert self._published
        snapshot, file = self._published.snapshot, self._published.root.files.get(PREPROCESSING)

        def notes(root: ManifestRoot) -> object:
            return root.format, root.schema, root.reviewed, [root.settings.get(name) for name in STEP_SETTINGS]

        keeps = self._listed.settings.keep_missing
        old = ((snapshot.record(index), record) for index, record in plan.records.items())
        return (
            notes(snapshot.root) != notes(replace(plan.root, format=FORMAT))
            or (keeps != snapshot.root.made_with.keep_missing and (keeps or self._allows_removal))
            or not plan.is_described
            or not (file and file.checksum == FileRecord.of(plan.preprocessing or b"").checksum)
            or any((was.attributes, was.lineage) != (now.attributes, now.lineage) for was, now in old)
        )

    def _result(
        self, plan: VersionPlan, root: ManifestRoot | None, is_same: bool, remarks: list[Remark]
    ) -> BuildResult:
        listed, location, dry_run = self._listed, self._store.location, self._run.dry_run
        features, labels, name = plan.info.features, listed.schema.labels, repo_id(self._output.name)
        remarks = reporting.on_version(remarks, plan.entries, plan.info, labels)
        if not dry_run:
            stats = load((current_root(location) / STATS).read_if_present(), Stats) or {}
            remarks += find(FindingInputs.of(plan.info, stats, plan.entries, labels))
            if self._published and (damaged := self._published.damaged):
                remarks.append(warning("repaired", f"Damaged or missing files were rebuilt: {some(sorted(damaged))}."))
        converted = self._unmade() if dry_run else self._converted
        lengths = [entry.length for entry in plan.entries if entry.source in converted]
        # ACT learns absolute actions, which relative statistics would normalise wrongly.
        suits_act = not (obstacles(features) or listed.relative_actions or dry_run)
        folder = str(location) if isinstance(location, LocalLocation) else "PULLED_FOLDER"
        result = BuildResult(
            status="planned" if dry_run else "skipped" if is_same else "written",
            path=str(location),
            repo_id=name,
            version=root.version if root else "",
            episodes=len(plan.entries),
            frames=plan.first_frames[-1],
            converted=len(lengths),
            converted_frames=sum(lengths),
            reused=len(plan.entries) - len(lengths),
            fps=float(plan.info.fps),
            size_bytes=sum(file.size for file in root.files.values()) if root else 0,
            seconds=time.monotonic() - self._run.started,
            features={name: feature.to_json() for name, feature in features.items()},
            changes=reported(self.changes),
            moved=moves(self.changes),
            train_command=train_command(features, name, folder) if suits_act else None,
            _would_write=not is_same,
        )
        return render(replace(result, **listed.reported), remarks)

    def unchanged(self) -> BuildResult:
        """For when there is nothing to publish. That is an error, unless episodes are still being written."""
        remarks, source = self._remarks, self._source
        if not concerned(remarks, Level.WAITING):
            with self._faults():
                raise guards.nothing_usable(str(source), remarks)
        snapshot = self._published.snapshot if self._published else None
        result = BuildResult(
            status="planned" if self._run.dry_run else "skipped",
            path=str(self._store.location),
            repo_id=repo_id(self._output.name),
            version=snapshot.root.version if snapshot else "",
            episodes=len(snapshot.entries) if snapshot else 0,
            frames=snapshot.frames if snapshot else 0,
            reused=len(snapshot.entries) if snapshot else 0,
        )
        levels = Level.SET_ASIDE, Level.WAITING
        return render(result, [remark for remark in remarks if remark.level in levels or remark.kind == "held_open"])


def _places(origins: Sequence[Origin]) -> list[str]:
    return [origin.home or origin.place for origin in origins]


def _stored(settings: DatasetSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude_unset=True, by_alias=True)
