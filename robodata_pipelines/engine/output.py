"""One output's way through a build: plan, make, finish."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from robodata_pipelines.analysis.relative import check_relative, relative_in
from robodata_pipelines.dataset.features import with_shared_frames
from robodata_pipelines.dataset.metadata import STATS
from robodata_pipelines.engine import guards, reporting
from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.changes import EpisodeChange, Kind, Reason, reported
from robodata_pipelines.engine.commit import commit
from robodata_pipelines.engine.comparing import RetentionPolicy, compare, features_key
from robodata_pipelines.engine.cuts import refuse_doubtful_parts, refuse_leftover_parts
from robodata_pipelines.engine.diff import diff, with_vanished_kept, without
from robodata_pipelines.engine.keeping import keep_before, pin_name
from robodata_pipelines.engine.making import make
from robodata_pipelines.engine.outcome import Outcome
from robodata_pipelines.engine.parts import KnownParts
from robodata_pipelines.engine.places import by_split, with_returned
from robodata_pipelines.engine.plan import VersionPlan, Writer
from robodata_pipelines.engine.relabelling import Relabelling
from robodata_pipelines.engine.repeats import repeat_record, with_repeats, without_repeats
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.engine.source import Source, SourceEpisodes, State
from robodata_pipelines.errors import PassingError, RefusedError, RobodataError, introduced
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.baselines import is_up_to_date
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.integrity import open_output
from robodata_pipelines.manifest.preprocessing import PREPROCESSING, dump_preprocessing
from robodata_pipelines.manifest.records import EpisodeRecord
from robodata_pipelines.manifest.root import FORMAT, VANISHED, ManifestRoot, Origin
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.progress import Progress
from robodata_pipelines.remarks import Level, Remark, concerned, notice, warning
from robodata_pipelines.settings.functions import digests_of
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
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

    @property
    def snapshot(self) -> Snapshot | None:
        if self._is_outdated:
            self._open()
        return self._published.snapshot if self._published else None

    @property
    def gives_episodes(self) -> bool:
        """Whether another output takes some of its published ones."""
        return any(change.reason is Reason.OTHER_SIDE for change in self.changes)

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
        snapshot, published, run = self.snapshot, self._published, self._run
        self._listed, self._remarks, self.changes = listed, list(listed.remarks), list[EpisodeChange]()
        self.can_go_on = False
        if listed.settings.keep_missing and not run.allow_removal and self._store.current() and not published:
            raise RobodataError(
                f"{self._store.location} has lost meta/robodata.json, its record of the episodes. A build would keep "
                "only those whose recordings are present, and archived episodes would be lost. Copy the dataset away "
                "first, then run with `allow_removal`."
            )
        usable = (State.READY, State.OTHER_SIDE) if published else (State.READY,)
        if not (any(episode.state in usable for episode in listed.episodes) or self._has_only_archived_left):
            return False
        listed = self._output.writer.prepare(self._with_choice_of_actions(listed))
        self._listed = listed = _in_order_of(published.features if published else {}, listed)
        self._remarks = list(listed.remarks)
        settings = list(reporting.changed_settings(self.previous, listed)) if self.previous else []
        if settings and run.progress and not self._output.role:
            run.progress(Progress(f"Settings have changed: {' '.join(remark.text for remark in settings)}"))
        self._parts = KnownParts(self._store.staged_parts, published, listed.old_recipes, self.cache)
        self._parts.check_staged(self._workers)
        self._retention = RetentionPolicy(listed, published, self._parts.is_intact)
        self._opened, self._comparison = compare(
            published, listed, self._parts, self._retention, self._workers, run.progress
        )
        old_place = self._other_place()
        entries, before = (snapshot.entries, snapshot.root.made_with) if snapshot else ([], listed.settings)
        schema = snapshot.root.schema if snapshot else None
        self.changes = self._limited(diff(entries, before, listed, self._comparison, bool(old_place), schema))
        if run.waits_for_vanished and not old_place:
            vanished = with_vanished_kept(self.changes, self._comparison)
            self._remarks += [Remark(Level.WAITING, VANISHED, "", tuple(vanished))] if vanished else []
        self._relabelling = Relabelling(listed, published, self._comparison.retained)
        self._relabelling.plan(self.changes)
        self._vanished = self.previous.vanished if self.previous else []
        self._records = dict(self._comparison.opened)
        self._remarks += [*self._parts.corrections, *settings, *reporting.lost_chunks(self.changes)]
        if published and not (settings or run.force):
            self._remarks += reporting.reshaped(published.features, listed.info.features)
        if published and published.root.operation != self._output.operation:
            self._remarks.append(
                warning("other_operation", f"`force` replaces an output of {published.root.operation}.")
            )
        with self._faults(are_refusals=True):
            self._guard(old_place)
            return self._check_staying()

    @property
    def _has_only_archived_left(self) -> bool:
        """Whether the recordings that are present can be read, and yet none is wanted, as after `best`."""
        listed = self._listed
        are_left_out = all(episode.state is State.EXCLUDED for episode in listed.episodes)
        return bool(self._published and listed.settings.keep_missing and listed.examples and are_left_out)

    def _guard(self, old_place: str | None) -> None:
        listed, published, run = self._listed, self._published, self._run
        guards.refuse_mistakes(listed)
        refuse_leftover_parts(self.changes)
        if published and not run.allow_removal:
            guards.refuse_other_operation(published.root, self._output.operation)
        guards.refuse_if_strict(listed.settings, self._remarks)
        if published and not self._may_remove:
            guards.refuse_lost_features(published, listed, run.force)
        if old_place is not None and not (self._allows_removal or listed.settings.keep_missing):
            remedy = self._output.remedy or "Choose another destination, or replace it with `force`."
            guards.refuse_other_source(self.changes, listed, old_place, str(self._source), remedy)
        if not run.allow_removal:
            guards.refuse_losing_archived(self.changes, listed.settings)
            refuse_doubtful_parts(self.changes, listed)
        if not self._may_remove:
            guards.refuse_many_vanished(self.changes)
        if listed.relative_actions:
            staying = (change.listed or change.kept for change in self.changes)
            check_relative(listed.info, listed.relative_actions, [episode.length for episode in staying if episode])

    def _check_staying(self) -> bool:
        waiting = {episode.source for episode in self._listed.episodes if episode.state is State.WAITING}
        waiting.update(concerned(self._remarks, Level.WAITING))
        must_wait = guards.must_wait(self.changes, waiting, self._remarks, self._may_remove)
        # One side of a holdout goes on without recordings of its own, and the held-out one even without episodes.
        is_side = any(episode.state is State.OTHER_SIDE for episode in self._listed.episodes)
        kept_ones_suffice = is_side or self._has_only_archived_left
        staying = (change.listed or (kept_ones_suffice and change.kept) for change in self.changes)
        self.can_go_on = not must_wait and (any(staying) or bool(self._output.role and self._published))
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
            self._relabelling.plan(self.changes)
            self._relabelling.make(self._parts.folder, self._workers)
            return self._check_staying()

    def finish(self, is_last: bool = True) -> BuildResult:
        """Commits the changes, unless there are none or this is a dry run. Only the last commit completes a build."""
        listed, published, run, remarks = self._listed, self._published, self._run, self._remarks
        self.changes = with_repeats(self.changes, listed, published)
        if all(change.kind is Kind.REMOVE for change in self.changes):
            return self._withdraw()
        if not listed.is_ordered:
            self.changes, self._vanished = with_returned(self.changes, self._vanished, time.time())
        self.changes = by_split(self.changes) if listed.declares_splits else self.changes
        remarks += reporting.on_changes(without_repeats(self.changes), published.root, listed) if published else []
        plan = self._version_plan()
        is_same = self._is_same(plan)
        if is_same and published and (fault := plan.writer.stats_fault(published, plan.info)):
            is_same = False
            remarks.append(warning("corrected", f"{fault} That is corrected."))
        inputs = {} if not published else published.root.inputs if is_same else published.root.inputs_after_a_change()
        if run.inputs and is_last and not self._output.role:
            final_remarks = reporting.on_version(remarks, plan.entries, plan.info, ())
            inputs = inputs | {self._output.operation: run.inputs(final_remarks)}
        plan.root, plan.is_same = replace(plan.root, inputs=inputs), is_same and not (published and published.foreign)
        must_write, root = not is_same or self._has_other_notes(plan), self.previous
        if must_write and not run.dry_run:
            keep, follows = listed.settings.keep_versions, not self._output.remedy
            # A new manifest alone must not push an old version out.
            keep = keep + 1 if keep and is_same else keep
            with self._faults():
                keeping = keep_before(self._store, published, self.changes, keep, follows, run.allow_removal)
                root, of_commit = commit(
                    self._store, plan, listed.stats, keeping.versions, self.cache, self._workers, run.progress
                )
            remarks, self._is_outdated = [*remarks, *of_commit, *keeping.remarks], True
        elif published and not run.dry_run:
            self._parts.cache_digests(self._opened.values())
            if _places(published.root.origins) != _places(self._origins()):
                (table := self.cache.table("moves", bool)).put(self._move(), True)
                table.save([self._move()])
        remarks = [remark for remark in remarks if not is_same or remark.kind != "settings_changed"]
        converted = self._unmade() if run.dry_run else self._converted
        return self._outcome().built(plan, root, is_same, converted, remarks)

    def _withdraw(self) -> BuildResult:
        """A dataset cannot be empty, and must not go on holding what is dropped or has changed sides."""
        text = f"No episode is held out now, so {self._store.location} is withdrawn."
        if not self._run.dry_run:
            with self._faults():
                text += f" Its last version stays at {self._store.pin(pin_name(self.previous))}."
                self._store.withdraw()
            self._is_outdated = True
        return self._outcome().withdrawn([warning("no_holdout", text)])

    def _version_plan(self) -> VersionPlan:
        listed, settings = self._listed, self._listed.settings
        root = ManifestRoot(
            operation=self._output.operation,
            writer=self._output.writer.name,
            origins=self._origins(),
            settings=_stored(settings),
            request=self._run.request,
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
            vanished=self._vanished,
            holdout=listed.holdout,
            is_held_out=listed.is_held_out,
            is_side=listed.is_side,
            identities=dict(listed.identities),
            aliases=dict(listed.aliases),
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
            if record and change.listed and not change.repeat_of:
                own_columns[index] = self._opened[change.source].own_columns
        labels = [(entry.source, repr(entry.labels)) for entry in entries if entry.labels]
        relabelled, info = self._relabelling.own_columns, listed.info
        if any(change.repeat_of for change in staying):
            info = replace(info, features=with_shared_frames(info.features))
        return VersionPlan(
            self._output.writer,
            self._published,
            replace(root, review_labels=fingerprint(labels)[:16] if labels else ""),
            info,
            entries,
            old_indices=[change.old_index for change in staying],
            preprocessing=dump_preprocessing(listed.preprocessing),
            records=records,
            own_columns=own_columns,
            relabelled={
                index: relabelled[old]
                for index, change in enumerate(staying)
                if (old := change.old_index) in relabelled
            },
            given_tasks=listed.tasks,
            extras=listed.extras.with_unchanged_tables(self._published),
            declares_splits=listed.declares_splits,
            locate=self._parts.locate,
            shareable=self._parts.shareable,
        )

    def _next(self, change: EpisodeChange) -> tuple[IndexEntry, EpisodeRecord | None]:
        """Its entry in the next index, and its record if that may differ from the published one."""
        if change.repeat_of:
            return self._next_repeat(change, change.repeat_of)
        if change.listed and (record := self._records.get(change.source)):
            return IndexEntry.of(record, change.listed.key), record
        assert change.old
        assert self._published
        kept, index = change.kept, change.old_index
        record = self._relabelling.records.get(index) or self._comparison.retained.get(index)
        if not kept or (kept is change.old and not record):
            return change.old, None
        record = record or self._published.snapshot.record(change.old_index)
        record = replace(record, source=kept.source, tasks=kept.tasks)
        record = replace(record, missing=kept.missing, is_detached=kept.is_detached)
        return IndexEntry.of(record, self._retention.key if kept.missing else ""), record

    def _next_repeat(self, repeat: EpisodeChange, change: EpisodeChange) -> tuple[IndexEntry, EpisodeRecord | None]:
        if not (record := self._next(change)[1]):
            if repeat.old and repeat.kind is Kind.KEEP:
                return repeat.old, None
            assert self._published
            record = self._published.snapshot.record(change.old_index)
        record = repeat_record(repeat, record, self._published)
        return IndexEntry.of(record, ""), record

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
        snapshot = self._published.snapshot

        def notes(root: ManifestRoot) -> object:
            remembered = root.request, root.settings, root.identities, root.aliases
            return root.format, root.schema, root.reviewed, root.holdout, root.is_held_out, remembered

        old = ((snapshot.record(index), record) for index, record in plan.records.items())
        return (
            notes(snapshot.root) != notes(replace(plan.root, format=FORMAT))
            or not plan.is_described
            or not is_up_to_date(snapshot.folder / PREPROCESSING, plan.preprocessing or b"{}", plan.version)
            or any((was.attributes, was.lineage) != (now.attributes, now.lineage) for was, now in old)
        )

    def _outcome(self) -> Outcome:
        return Outcome(self._store.location, self._output.name, self._listed, self.changes, self._run)

    def unchanged(self, waits_for: "OutputBuild | None" = None) -> BuildResult:
        """For when there is nothing to publish. That is an error, unless episodes are still being written."""
        if not concerned((waits_for or self)._remarks, Level.WAITING):
            with self._faults():
                raise guards.nothing_usable(str(self._source), self._remarks)
        return self._outcome().unchanged(self.snapshot, self._remarks)


def _in_order_of(published: Collection[str], listed: SourceEpisodes) -> SourceEpisodes:
    """All shards need their columns in one order, and a policy takes its cameras in the order of its training."""
    features = listed.info.features
    if {*published} != {*features}:
        return listed
    return replace(listed, info=replace(listed.info, features={name: features[name] for name in published}))


def _places(origins: Sequence[Origin]) -> list[str]:
    return [origin.home or origin.place for origin in origins]


def _stored(settings: DatasetSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude_unset=True, by_alias=True)
