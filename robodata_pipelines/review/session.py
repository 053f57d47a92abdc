"""The datasets under review: for each, its episodes with their decisions, at the version that is published now."""

import gc
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from robodata_pipelines.analysis.findings import examined, find, is_indexed, true_manifest, without_repeats
from robodata_pipelines.analysis.smoothness import smoothness_in_tables
from robodata_pipelines.dataset.labels import LANGUAGE, STAGE_LISTS, SUBTASK_INDEX
from robodata_pipelines.dataset.metadata import INFO
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import SUB_TASKS, open_any
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.config import CONFIG_FILE, LabConfig, config_path
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.records import BY_INDEX, Reviewed, Timeline
from robodata_pipelines.manifest.root import MANIFEST
from robodata_pipelines.pixels import Array
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.ordering import natural
from robodata_pipelines.review.builds import Builds
from robodata_pipelines.review.commands import how_to_build
from robodata_pipelines.review.recorded import RecordedEpisodes, subtask_texts_in
from robodata_pipelines.review.review_files import ReviewFile, StorageOptions, review_files_of
from robodata_pipelines.review.table import SHOWN, UNDECIDED, Piece, Row, fields_of
from robodata_pipelines.settings.labels import Labels, uncut_name
from robodata_pipelines.startup import without_collections
from robodata_pipelines.storage.location import LocalLocation, Location
from robodata_pipelines.storage.places import current_root, locate
from robodata_pipelines.storage.store import SAFE_NAME
from robodata_pipelines.workers.pools import open_workers

Edits = Mapping[str, Mapping[str, Any]]
"""By a row's id: the fields of its decision that are to change."""
_KINDS, _MOST_OPEN, _MOST_TEXTS = ("lerobot", "merged", "cropped"), 4, 500


class OutdatedError(RobodataError):
    """The page has asked on the strength of what is no longer so. To ask the same again is of no use."""


@dataclass(frozen=True)
class ReviewTarget:
    """A dataset to review. In a lab, `crop` is where its crop lies, and `lab` is the robodata.yaml."""

    place: Location
    source: Location | None = None
    options: StorageOptions = None
    crop: Location | None = None
    lab: Path | None = None

    def version(self) -> str:
        """Changes when another version is published."""
        root = current_root(self.place)
        return fingerprint(str(root), [(root / path).entry() for path in (INFO, MANIFEST)])[:16]


class ReviewSession:
    """It reads the dataset once. `refresh` then follows the review files."""

    def __init__(self, target: ReviewTarget, progress: OnProgress | None) -> None:
        self.target, self.version, root = target, target.version(), current_root(target.place)
        # Our own metadata needs no repair, which would read every table.
        is_ours = (root / MANIFEST).exists() and (root / "meta/episodes").exists()
        self.dataset = Dataset(root) if is_ours else open_any(root)
        snapshot = true_manifest(self.dataset, with_records=False)
        self.manifest = manifest = snapshot.root if snapshot else None
        if is_ours and snapshot and is_indexed(snapshot):
            # Its build has checked that each table holds just its episodes, in their order.
            tables = (list(episodes) for _, episodes in groupby(self.dataset.episodes, attrgetter("data_file")))
            lengths = ([episode.length for episode in episodes[:-1]] for episodes in tables)
            self.dataset.row_starts = [start for own in lengths for start in accumulate(own, initial=0)]
        # Now, and not while somebody waits for the first episode.
        self.dataset.row_starts  # noqa: B018
        self.review_files = review_files_of(target.place, target.source, target.options)
        for file in self.review_files.values():
            file.aliases = manifest.identities | manifest.aliases if manifest else {}
        self.builds = Builds(target.place, self.review_files, target.options)
        self.recorded, archived = RecordedEpisodes(self.builds), self.builds.archived()
        with open_workers(None, None, root) as workers:
            inputs = examined(self.dataset, workers, progress, snapshot)
        by_episode = defaultdict(list)
        for finding in find(inputs):
            by_episode[finding.spot and finding.spot.episode].append(finding)
        self.general = [finding.text for finding in by_episode[None]]
        reviewed, rows = manifest.reviewed if manifest else Reviewed(), []
        corrected, fps, cut = set(reviewed.corrected), float(self.dataset.info.fps), dict[object, Row]()
        for index, episode in without_repeats(inputs.episodes):
            name = episode.name
            if not (row := cut.get(_recorded_as(name, episode.identity)) if cut else None):
                rows.append(row := self._row(uncut_name(name), episode.identity, 0, episode.tasks[0][0]))
            timeline = episode.timeline or Timeline.plain(episode.length, episode.trimmed, fps)
            row.add(Piece(index, timeline, episode.length, by_episode.get(index, ())))
            row.is_corrected |= not corrected.isdisjoint((row.source, name))
            row.attributes, row.trimmed, row.built = episode.attributes, episode.trimmed, episode.labels
            row.is_archived |= episode.missing or name in archived
            if row.built.ranges:
                cut[_recorded_as(name, episode.identity)] = row
        for place, gone in enumerate((*reviewed.dropped, *reviewed.unwanted)):
            if (key := _recorded_as(gone.source, gone.identity)) in cut:
                continue
            rows.append(row := self._row(uncut_name(gone.source), gone.identity, gone.length, gone.task))
            row.attributes, row.built = gone.attributes, Labels(rating=gone.rating)
            row.is_unwanted = place >= len(reviewed.dropped)
            if row.source != gone.source:
                cut[key] = row
        self.rows: dict[str, Row] = {}
        for row in sorted(rows, key=lambda row: natural(row.source)):
            # It outlasts a rebuild, which an index does not.
            row.id = f"{row.identity}/{row.source}"
            row.id += f"/{row.index}" * (row.id in self.rows)
            self.rows[row.id] = row
        for file in self.review_files.values():
            file.may_be_empty = any(build.keeps_missing for build in self.builds.of(file))
        self._stamps: object = None
        self._measured: dict[int, float | None] = {}
        self.motions: dict[str, tuple[Array, Timeline]] = {}
        """By a row's id, for the episodes that proposals have read last."""
        columns = {*self.dataset.info.features, *self.dataset.episode_table.column_names}
        self._has_subtasks = not columns.isdisjoint((SUBTASK_INDEX, LANGUAGE, SUB_TASKS, *STAGE_LISTS))
        # A review's own texts stay in that table after they are mended, and should not be offered again.
        self.subtask_texts = subtask_texts_in(root) if any(map(self.may_have_subtasks, rows)) else {}

    def _row(self, source: str, identity: str, length: int, task: str) -> Row:
        prefix = max(filter(source.startswith, self.review_files), key=len, default=None)
        if prefix is None:
            # It is kept from a member that the merge no longer has.
            prefix = source[: source.find("/") + 1]
            self.review_files[prefix] = ReviewFile(self.target.place)
        file, name = self.review_files[prefix], source.removeprefix(prefix)
        # The parts that a later build has cut from one episode share its name, and so its decision.
        name += " (dropped)" * (file.identities.get(name, identity) != identity)
        file.identities[name] = identity
        return Row(source, identity, length, task, file, name)

    def refresh(self) -> None:
        files = self.review_files.values()
        for file in files:
            file.refresh()
        if (stamps := [(file.obstacle, file.stamp()) for file in files]) == self._stamps:
            return
        reviews = {file: file.review() for file in files}
        decided = {file: review.by_episode(file.identities) for file, review in reviews.items()}
        self._unmatched = [text for file in files for text in file.unmatched(reviews[file], self.builds.left_out(file))]
        for row in self.rows.values():
            row.decided = decided[row.review_file].get(row.name, UNDECIDED)
        shown = {name: list(filter(test, self.rows.values())) for name, test in SHOWN.items()}
        self.counts, self._pending = {name: len(rows) for name, rows in shown.items()}, shown["pending"]
        self._texts = _most_used(each.text for row in self.rows.values() for each in row.decided.subtasks or ())
        self._marks = _most_used(name for row in self.rows.values() for name, _ in row.decided.marks)
        self._stamps = stamps

    def row(self, key: str) -> Row:
        if key not in self.rows:
            raise OutdatedError("That episode is no longer in the dataset, or was recorded again. Choose it anew.")
        return self.rows[key]

    def measure(self, rows: Collection[Row]) -> None:
        """Gives them their smoothness. That reads their tables, so it waits until they are shown or sorted by it."""
        dataset, measured = self.dataset, self._measured
        indices = sorted({piece.index for row in rows for piece in row.pieces} - measured.keys())
        spans = [span for index in indices for span in dataset.runs([index])]
        # A damaged table is reported when its episode is opened.
        with suppress(RobodataError):
            values = smoothness_in_tables(spans, dataset.info.features, float(dataset.info.fps))
            measured.update(zip(indices, values, strict=True))
        for row in rows:
            found = (measured.get(piece.index) for piece in row.pieces)
            row.smoothness = min((value for value in found if value is not None), default=None)

    def may_have_subtasks(self, row: Row) -> bool:
        """Of its own. Only a LeRobot dataset, whose episodes have numbers for names, is a source with subtasks."""
        return self._has_subtasks and bool(BY_INDEX.fullmatch(row.name))

    def decide(self, edits: Edits) -> Edits:
        """Returns the edits that would undo these."""
        rows, undo = [self.row(key) for key in edits], dict[str, dict[str, Any]]()
        files = dict.fromkeys(row.review_file for row in rows)
        for obstacle in filter(None, (file.obstacle for file in files)):
            raise RobodataError(f"Nothing was saved. {obstacle}")
        for file in files:
            ids = {row.name: row.id for row in rows if row.review_file is file}
            before = file.change({name: edits[key] for name, key in ids.items()})
            for name, key in ids.items():
                fields = fields_of(before.get(name, UNDECIDED))
                undo[key] = {field: fields[field] for field in edits[key]}
        self._stamps = None
        return undo

    def summary(self) -> dict[str, Any]:
        files, target = self.review_files.values(), self.target
        writable = [str(file.folder / file.name) for file in files if not file.obstacle]
        kinds = Counter(kind for row in self.rows.values() if row.findings for kind in row.kinds)
        return {
            "version": self.version,
            "path": str(target.place),
            "fps": float(self.dataset.info.fps),
            "has_camera": bool(self.dataset.info.pictures),
            "counts": self.counts,
            "kinds": dict(kinds.most_common()),
            "general": self.general,
            "subtask_texts": _most_used([*self._texts, *self.subtask_texts.values()]),
            "mark_names": self._marks,
            "files": [path.removeprefix(f"{Path.cwd()}/") for path in writable],
            "obstacles": list(dict.fromkeys(file.obstacle for file in files if file.obstacle)),
            "unmatched": self._unmatched,
            "how_to_build": self._how_to_build(),
        }

    def _how_to_build(self) -> dict[str, str]:
        try:
            return how_to_build(self.builds, self._pending, self.target.lab)
        except RobodataError as error:
            # A mistake in robodata.yaml stops builds, but need not stop the review.
            return {"text": f"No build can run now. {error}", "command": "", "warning": ""}


def _recorded_as(name: str, identity: str) -> tuple[str, str]:
    """The same for all pieces of an episode, also where each has only a number for a name."""
    member, _, last = name.rpartition("/")
    return member if BY_INDEX.fullmatch(last) else uncut_name(name), identity


def _most_used(texts: Iterable[str]) -> list[str]:
    return [text for text, _ in Counter(filter(None, texts)).most_common(_MOST_TEXTS)]


def lab_targets(file: Path) -> dict[str, ReviewTarget]:
    """By their paths from the output root."""
    lab, targets = LabConfig.load(file), {}
    for kind in _KINDS:
        for key in sorted(filter(SAFE_NAME.fullmatch, (lab.output / kind).children())):
            place, crop = lab.output / kind / key, lab.output / "cropped" / key if kind == "lerobot" else None
            source = lab.raw / lab.entries[key] if kind != "merged" and key in lab.entries else None
            if is_published(place):
                targets[f"{kind}/{key}"] = ReviewTarget(place, source, lab.settings.storage_options, crop, lab.file)
    return targets


class SessionCache:
    """Keeps the sessions that were asked for last, each at the version that is published now."""

    def __init__(self, targets: Callable[[], dict[str, ReviewTarget]]) -> None:
        self.targets = targets
        self._sessions: dict[str, ReviewSession] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    @contextmanager
    def open(self, key: str, progress: OnProgress | None = None) -> Iterator[ReviewSession]:
        """Nobody else uses the session meanwhile."""
        with storage_faults():
            session = self._sessions.get(key)
            if not (target := session.target if session else self.targets().get(key)):
                raise RobodataError(f"There is no dataset '{key}' here. If it is new, wait until it is built.")
            with self._locks[key]:
                session = self._sessions.get(key)
                while session is None or session.version != target.version():
                    # It lives long, and each search of a large one for cycles would stall the page for half a second.
                    with without_collections():
                        session = ReviewSession(target, progress)
                        if self._sessions:
                            gc.unfreeze()
                            gc.collect()
                others = [item for item in self._sessions.items() if item[0] != key]
                self._sessions = dict([*others[1 - _MOST_OPEN :], (key, session)])
                yield session


def _lab_of(place: Location) -> Path | None:
    """The robodata.yaml of the lab whose output this is, even if the command runs in another folder."""
    above = place.path.parents if isinstance(place, LocalLocation) else ()
    for file in (config_path(), *(folder / CONFIG_FILE for folder in above)):
        with suppress(RobodataError, OSError):
            output = LabConfig.load(file).output
            if place.parent in (output / kind for kind in (*_KINDS, "exported")):
                return file
    return None


def open_sessions(
    dataset: str | None, source: str | None, options: StorageOptions, progress: OnProgress
) -> SessionCache:
    """One dataset is read now, so that its faults end the command and its table is there at once."""
    if dataset is None:
        if source or not config_path().is_file():
            raise RobodataError(f"Give a dataset, or run this without --source in a folder with a {CONFIG_FILE}.")
        return SessionCache(partial(lab_targets, LabConfig.load().file))
    place = locate(dataset, options)
    lab = _lab_of(place)
    known = lab_targets(lab).values() if lab else ()
    target = next((target for target in known if target.place == place), ReviewTarget(place, None, options, lab=lab))
    if source:
        target = replace(target, source=locate(source, options))
    sessions = SessionCache(lambda: {place.name: target})
    with sessions.open(place.name, progress) as session:
        session.refresh()
    return sessions
