"""The loop behind every output: take an offer, order it, make the missing parts, assemble, and publish."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from robodata_pipelines.analysis.findings import find
from robodata_pipelines.analysis.findings.evidence import FindingInputs
from robodata_pipelines.analysis.findings.examining import lacking_traits
from robodata_pipelines.analysis.relative import relative_in, relative_joints
from robodata_pipelines.dataset.metadata import STATS, Stats
from robodata_pipelines.dataset.v2 import open_any
from robodata_pipelines.engine.assembly import Assembly, DamageFoundError, with_new_notes
from robodata_pipelines.engine.blueprint import Blueprint
from robodata_pipelines.engine.card import repo_id
from robodata_pipelines.engine.changes import changed_settings, replaced
from robodata_pipelines.engine.dropped import returned, reviewed_now
from robodata_pipelines.engine.guards import (
    Keeper,
    distrust_lost_chunks,
    fault_of,
    refuse_if_strict,
    refuse_losing_archived,
    refuse_lost_features,
    refuse_many_vanished,
    refuse_other_source,
)
from robodata_pipelines.engine.last_result import LastResult
from robodata_pipelines.engine.making import make
from robodata_pipelines.engine.offer import Input, Offer, Precedent, Transform
from robodata_pipelines.engine.order import EpisodeOrder, draw_up
from robodata_pipelines.engine.part_cache import PartCache
from robodata_pipelines.engine.result import BuildResult, black_cameras, result_of, with_records
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.manifest.preparation import PREPARATION
from robodata_pipelines.manifest.records import BuildInputs, Manifest, Origin, load
from robodata_pipelines.manifest.state import Published, check_apart, claim, refuse_foreign
from robodata_pipelines.progress import OnProgress, Progress
from robodata_pipelines.recordings.mapping.candidates import LEFT_OUT
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError
from robodata_pipelines.recordings.mapping.sampling import fourth_varies
from robodata_pipelines.remarks import Level, Remark, concerned, notice, reasons, render, sentences, warning
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, open_store
from robodata_pipelines.storage.store import Store
from robodata_pipelines.workers.startup import open_workers
from robodata_pipelines.workers.tasks import Workers

_PLACE = "source"
"""In the cache: a fingerprint of the manifest's source, and of another place where the same recordings were found."""


@dataclass(frozen=True)
class RunOptions:
    """How one build runs. These are arguments, not settings: the next build does not remember them."""

    force: bool = False
    workers: int | None = None
    scheduler: str | None = None
    progress: OnProgress | None = None
    allow_removal: bool = False
    limit: int | None = None
    follows_source: bool = False
    """Whether the output loses episodes and features with its source, unasked."""
    basis: Callable[[Sequence[Remark]], BuildInputs] | None = None
    """For a step of a lab's pipeline: gives what the manifest is to record of it."""
    before_publishing: Callable[[Workers], list[Remark]] | None = None
    """Called when every guard has passed and every part is made."""
    assembly: type[Assembly] = Assembly
    pool: Workers | None = None
    """Workers that are open already."""
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise RobodataError(f"`limit` must be at least 1, not {self.limit}.")

    @property
    def may_remove(self) -> bool:
        return self.allow_removal or self.follows_source


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """The records of all episodes live to the end. Searching them for cycles would take a fifth of an append's time."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, 10_000))
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@_fewer_collections()
def build(
    operation: str, source: Input, transforms: Sequence[Transform], destination: Location, run: RunOptions
) -> BuildResult:
    """Publishes the input's episodes at `destination`, each changed by the transforms in turn."""
    for location in source.locations:
        check_apart(location, destination)
    store = open_store(destination)
    refuse_foreign(store)
    pool = nullcontext(run.pool) if run.pool else None
    with store.locked(run.progress), pool or open_workers(run.workers, run.scheduler, *source.locations) as workers:
        is_plain = not (run.force or run.limit or run.basis or transforms)
        last = LastResult(store, source.mark() if is_plain else "")
        if result := last.recall():
            return replace(result, seconds=time.monotonic() - run.started)
        # They load their modules while this process reads the manifest.
        workers.warm_up()
        if workers.is_remote:
            probe = store.cache / "seen-by-workers"
            probe.write_bytes(b"")
            workers.check_access(*source.locations, probe)
        result = _Build(operation, source, store, claim(store, operation, run.force), workers, run).finish(transforms)
        if source.is_all_marked:
            last.keep(result)
        return result


class _SpareUnreadableError(Exception):
    """Features that no policy needs cannot be read in some episode. The build goes again without them."""


@dataclass
class _Build:
    """One build, while it holds its output's lock. It takes another attempt if the first finds out something new."""

    operation: str
    source: Input
    store: Store
    published: Published | None
    workers: Workers
    run: RunOptions
    converted: set[str] = field(default_factory=set)

    @property
    def previous(self) -> Manifest | None:
        return self.published.manifest if self.published else None

    def finish(self, transforms: Sequence[Transform]) -> BuildResult:
        source, precedent = self.source, Precedent.of(self.previous, self.store.cache, self.run.force)
        while True:
            if source.reopen():
                continue
            try:
                offer = source.offer(precedent, self.workers)
                for transform in transforms:
                    offer = transform(offer)
                return self._attempt(offer)
            except DamageFoundError:
                precedent = replace(precedent, decisions=offer.decisions)
            except FourthChannelVariesError as error:
                if source.is_fixed:
                    raise
                precedent = replace(precedent, decisions=fourth_varies(offer.decisions, str(error)))
            except _SpareUnreadableError as error:
                reason = "it cannot be read in some episodes"
                precedent = replace(
                    precedent, decisions=offer.decisions | {LEFT_OUT + name: reason for name in error.args}
                )
            except (RobodataError, OSError):
                # What is made so far is kept, so the new version costs only what has changed in it.
                if not source.reopen():
                    raise

    def _attempt(self, offer: Offer) -> BuildResult:
        run, remarks = self.run, list(offer.remarks)
        if offer.settings.keep_missing and not run.allow_removal and self.store.current() and not self.previous:
            raise RobodataError(
                f"{self.store.location} has lost meta/robodata.json, its record of the episodes. A build would keep "
                "only those whose recordings are present, and archived episodes would be lost. Copy the dataset away "
                "first, then run with `allow_removal`."
            )
        if not offer.episodes:
            return self._nothing_ready(remarks)
        refuse_if_strict(offer.settings, remarks)
        offer = self._with_choice_of_actions(offer)
        if self.published and not run.may_remove:
            refuse_lost_features(self.published, offer, run.force)
        changes = list(changed_settings(self.previous, offer.settings, with_crop=self.operation == "crop"))
        if changes and run.progress:
            run.progress(Progress(f"Settings have changed: {' '.join(change.text for change in changes)}"))
        cache = PartCache(self.store, self.published, offer.former_recipes, run.force)
        remarks += [*cache.corrections, *changes]
        cache.take_digests(offer, self.workers, run.progress)
        order = self._order(offer, cache)
        if run.limit and run.limit < len(offer.episodes):
            first = {episode.source for episode in offer.episodes[: run.limit]}
            order.seats = [seat for seat in order.seats if seat.old or (seat.episode and seat.episode.source in first)]
            text = f"A trial of the first {run.limit} of {len(offer.episodes)} episodes; a full run reuses them."
            remarks.append(notice("trial", text))
        remarks += [] if run.force or offer.settings.missing_chunks == "zeros" else distrust_lost_chunks(order, cache)
        # Before hours of encoding, find out whether the episodes without a source can stay.
        keep = Keeper(offer, self.previous, cache.is_intact)
        if keep.must_wait([seat for seat in order.seats if not seat.episode], remarks, run.may_remove):
            return self._nothing_ready(remarks)
        videos = (copy.file for episode in order.episodes for copy in episode.copies.values())
        cache.take_checksums({*videos, *offer.extras.files.values()}, self.workers)
        made = make(order.episodes, self.source, cache, self.workers, run.progress)
        self.converted |= made.new
        fixed = self.published.features if self.published and not run.force else ()
        if spare := [
            offer.spare[key] for key in made.unreadable if key in offer.spare and offer.spare[key] not in fixed
        ]:
            raise _SpareUnreadableError(*spare)
        remarks += [*made.remarks, *replaced(order, made.records)]
        refuse_if_strict(offer.settings, remarks)
        unmade = [seat for seat in order.seats if seat.episode and seat.episode.source not in made.records]
        if keep.must_wait(unmade, remarks, run.may_remove) or not made.records:
            return self._nothing_ready(remarks)
        records, moved = order.fill(made.records, keep)
        remarks += [*keep.trimmed_otherwise(records), *returned(self.previous, offer, order)]
        remarks += run.before_publishing(self.workers) if run.before_publishing else []
        blueprint = Blueprint(replace(offer, reviewed=reviewed_now(self.previous, offer, order)), records, cache)
        result = replace(result_of(blueprint, self.store.location, self.source.name, self.converted), moved=moved)
        return self._publish(blueprint, cache, result, with_records(remarks, blueprint))

    def _with_choice_of_actions(self, offer: Offer) -> Offer:
        """The settings decide whether actions are relative; else what `stats` was last told; else the source."""
        if offer.settings.stats.chooses_actions:
            offer = replace(offer, relative_actions=offer.settings.stats.relative_actions, relative_from="settings")
        elif (
            self.published
            and self.published.edited == {STATS}
            and (found := relative_in(open_any(self.published.root), self.previous))
        ):
            # As after lerobot's own recompute_stats.
            offer = replace(offer, relative_actions=found, relative_from="command")
        elif self.previous and self.previous.relative_from == "command":
            offer = replace(offer, relative_actions=self.previous.relative_actions, relative_from="command")
        if offer.relative_actions:
            relative_joints(offer.info, offer.relative_actions)
        return offer

    def _order(self, offer: Offer, cache: PartCache) -> EpisodeOrder:
        run, origins = self.run, _places(self.previous.origins if self.previous else [])
        gone = [place for place in origins if place not in self._places]
        is_other = bool(gone or not origins) and (self.store.cache / _PLACE).read_if_present() != self._move
        settings = self.previous.made_with if self.previous else offer.settings
        order = draw_up(cache.published, settings, offer, cache, is_other and bool(origins))
        is_settling = (
            bool(concerned(offer.remarks, Level.WAITING))
            and not any(seat.is_retake for seat in order.seats)
            and not order.vanished
        )
        if is_other and not (run.allow_removal or offer.settings.keep_missing or is_settling):
            before = self.store.location.follow(gone[0]) if gone else ""
            refuse_other_source(order, before, str(self.source), self.operation)
        if self.previous and not run.allow_removal:
            refuse_losing_archived(order, self.previous, offer.settings.keep_missing)
        if not run.may_remove:
            refuse_many_vanished(order, len(cache.published))
        return order

    @cached_property
    def _places(self) -> list[str]:
        return _places(self.source.origins(self.store.location, ""))

    @property
    def _move(self) -> bytes:
        return fingerprint(self.previous and self.previous.origins, *self._places).encode()

    def _publish(
        self, blueprint: Blueprint, cache: PartCache, result: BuildResult, remarks: list[Remark]
    ) -> BuildResult:
        manifest, keep = self.previous, blueprint.offer.settings.keep_versions
        damaged = self.published.damaged if self.published else set()
        is_same = manifest is not None and not self.run.force and not damaged and blueprint.is_content_of(manifest)
        wanted = blueprint.manifest(self.operation, self.source.origins(self.store.location, blueprint.offer.state))
        wanted = replace(wanted, bases=self._bases(remarks, is_same))
        if manifest and is_same and _notes(manifest) == _notes(wanted) and _holds(manifest, blueprint.preparation):
            cache.remember(blueprint.offer.episodes)
            if self._places != _places(manifest.origins):
                (self.store.cache / _PLACE).write_bytes(self._move)
        else:
            with self.store.staging() as stage:
                if self.published and is_same and not self.published.foreign:
                    manifest = with_new_notes(stage, self.published, wanted, blueprint.preparation, self.workers)
                else:
                    assembly = self.run.assembly(blueprint, self.published, cache, self.workers, self.run.progress)
                    manifest, measured = assembly.write(stage, wanted)
                    remarks += measured
            # New notes alone must not push an old version out.
            remarks += self.store.publish(stage, keep + 1 if keep and is_same else keep)
        remarks = [one for one in remarks if not is_same or one.kind != "settings_changed"] + black_cameras(manifest)
        remarks += find(FindingInputs.of(blueprint.info, self._stats(), manifest.episodes, manifest.labels))
        if damaged:
            remarks.append(warning("repaired", f"Damaged or missing files were rebuilt: {some(sorted(damaged))}."))
        size, seconds = sum(file.size for file in manifest.files.values()), time.monotonic() - self.run.started
        status: Literal["skipped", "written"] = "skipped" if is_same else "written"
        return render(replace(result, status=status, size_bytes=size, seconds=seconds), remarks)

    def _stats(self) -> Stats:
        return load((current_root(self.store.location) / STATS).read_if_present(), Stats) or {}

    def _bases(self, remarks: Sequence[Remark], is_same: bool) -> dict[str, BuildInputs]:
        bases = dict(self.previous.bases) if self.previous else {}
        if self.operation in bases and not is_same:
            bases[self.operation] = replace(bases[self.operation], is_handed_on=True)
        if "stats" in bases and not is_same:
            # The statistics are this build's now. The step's overrides still hold.
            bases["stats"] = replace(bases["stats"], source="")
        return bases | ({self.operation: self.run.basis(remarks)} if self.run.basis else {})

    def _nothing_ready(self, remarks: Sequence[Remark]) -> BuildResult:
        if not concerned(remarks, Level.WAITING):
            if any(one.kind == "dropped" for one in remarks) and not reasons(remarks):
                raise RobodataError(
                    f"The review drops every episode of {self.source}, and a dataset cannot be empty. So whatever is "
                    "published still holds them. Keep one, or delete the dataset and take it out of its merges."
                )
            why = (
                reasons(remarks) or " ".join(sentences(remarks, Level.NOTICE)) or "Its recordings hold no episodes yet."
            )
            raise fault_of(remarks)(f"{self.source} has no usable episode, so nothing was published. {why}")
        episodes = self.previous.episodes if self.previous else []
        result = BuildResult(
            status="skipped",
            path=str(self.store.location),
            repo_id=repo_id(self.source.name),
            version=self.previous.version if self.previous else "",
            episodes=len(episodes),
            frames=sum(record.length for record in episodes),
            reused=len(episodes),
        )
        return render(
            result, [one for one in remarks if one.level in (Level.SET_ASIDE, Level.WAITING) or one.kind == "held_open"]
        )


def _places(origins: Sequence[Origin]) -> list[str]:
    return [origin.home or origin.place for origin in origins]


def _holds(manifest: Manifest, preparation: bytes) -> bool:
    file = manifest.files.get(PREPARATION)
    return bool(file and file.checksum == Hasher(preparation).hexdigest()) and not lacking_traits(manifest.episodes)


def _notes(manifest: Manifest) -> object:
    """What a manifest says that can change while the dataset's files stay the same."""
    later = [manifest.settings.get(section) for section in ("crop", "modality")]
    return manifest.format, later, manifest.reviewed, [(one.attributes, one.lineage) for one in manifest.episodes]
