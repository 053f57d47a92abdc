"""The datasets under review: for each, its table of episodes with their decisions, and how that is searched."""

import gc
import re
import shlex
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from robodata_pipelines.analysis.findings import examined, find, true_manifest
from robodata_pipelines.dataset.metadata import INFO
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import open_any
from robodata_pipelines.errors import RobodataError, storage_faults
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.config import CONFIG_FILE, LabConfig, config_path
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.records import Reviewed
from robodata_pipelines.manifest.root import MANIFEST
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.recordings.model import Attributes
from robodata_pipelines.remarks import Finding, Remark
from robodata_pipelines.review.review_files import ReviewFile, StorageOptions, review_files_of
from robodata_pipelines.settings.decisions import Decision
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, locate
from robodata_pipelines.storage.store import SAFE_NAME
from robodata_pipelines.workers.pools import open_workers

UNDECIDED = Decision("")
_OBVIOUS = ("task", "fps", "one_episode")
"""Attributes that say nothing new."""
_MILD = {"idle_start": 1, "outlying_length": 2, "outlying_motion": 2, "time_gap": 2, "at_limit": 3, "duplicate": 3}
"""How much a kind of finding weighs, where that is less than the others' 5."""
Edits = Mapping[str, Mapping[str, str]]
"""By a row's id: the fields of its decision that are to change."""
_KINDS, _MOST_OPEN = ("lerobot", "merged", "cropped"), 4


@dataclass(eq=False)
class Row:
    """An episode. `index` is None if the dataset does not have it, since a review has dropped it."""

    index: int | None
    source: str
    identity: str
    length: int
    task: str
    review_file: ReviewFile
    name: str
    """What its source calls it."""
    attributes: Attributes = field(default_factory=dict)
    findings: list[Remark] = field(default_factory=list)
    is_corrected: bool = False
    """Whether its task in the dataset comes from a review."""
    is_archived: bool = False
    trimmed: tuple[int, int] = (0, 0)
    decided: Decision = UNDECIDED
    id: str = ""

    @property
    def is_pending(self) -> bool:
        """Whether the dataset does not follow its decision yet."""
        is_writable = not self.review_file.obstacle
        if (self.index is None) != (self.decided.decision == "drop"):
            return is_writable or self.decided is not UNDECIDED
        is_stale = self.task != self.decided.task if self.decided.task else self.is_corrected and is_writable
        return self.index is not None and is_stale

    @cached_property
    def kinds(self) -> set[str]:
        return {finding.kind for finding in self.findings}

    @cached_property
    def severity(self) -> int:
        return sum(_MILD.get(kind, 5) for kind in self.kinds)

    @cached_property
    def words(self) -> str:
        attributes = (f"{name}={value}" for name, value in self.attributes.items())
        findings = (f"{finding.kind.replace('_', ' ')} {finding.text}" for finding in self.findings)
        return "\n".join((self.source, self.task, *attributes, *findings)).casefold()

    def to_json(self) -> dict[str, Any]:
        findings = []
        for remark in self.findings:
            if spot := remark.spot:
                finding = Finding.of(remark)
                shown = {"kind": remark.kind, "message": finding.message, "feature": finding.feature}
                findings.append(shown | {"frame": spot.frame, "dimension": spot.dimension})
        plain = ("id", "index", "source", "length", "task", "is_pending", "is_archived", "trimmed")
        return {name: getattr(self, name) for name in plain} | {
            "attributes": {name: str(value) for name, value in self.attributes.items() if name not in _OBVIOUS},
            "findings": findings,
            "decided": {name: getattr(self.decided, name) for name in ("decision", "reason", "task")},
            "obstacle": self.review_file.obstacle,
        }


SHOWN: dict[str, Callable[[Row], object]] = {
    "all": lambda row: True,
    "findings": lambda row: row.findings,
    "undecided": lambda row: not row.decided.decision and row.index is not None,
    "kept": lambda row: row.decided.decision == "keep",
    "dropped": lambda row: row.decided.decision == "drop" or row.index is None,
    "pending": lambda row: row.is_pending,
}
_ORDERS: dict[str, Callable[[Row], Any]] = {
    "worst": lambda row: -row.severity,
    "source": lambda row: 0,
    "length": lambda row: row.length,
    "task": lambda row: (row.decided.task or row.task).casefold(),
    "decision": lambda row: row.decided.decision or "~",
}


class Query(BaseModel):
    """Which rows the table shows, and in what order. An episode has to hold every word of `search`."""

    search: str = Field(default="", max_length=500)
    show: Literal["all", "findings", "undecided", "kept", "dropped", "pending"] = "all"
    kind: str = ""
    sort: Literal["worst", "source", "length", "task", "decision"] = "worst"
    reverse: bool = False

    def of(self, rows: Iterable[Row]) -> list[Row]:
        rows = [row for row in rows if SHOWN[self.show](row) and (not self.kind or self.kind in row.kinds)]
        for quoted, word in re.findall(r'"([^"]+)"|(\S+)', self.search.casefold()):
            fits = re.compile(rf"(?<!\w){re.escape(quoted)}(?!\w)" if quoted else re.escape(word)).search
            rows = [
                row for row in rows if fits(row.words) or fits(f"{row.decided.reason}\n{row.decided.task}".casefold())
            ]
        return sorted(rows, key=_ORDERS[self.sort])[:: -1 if self.reverse else 1]


@dataclass(frozen=True)
class ReviewTarget:
    """A dataset to review. `crop` is where its crop lies, and `lab_name` what `robodata build` calls it, in a lab."""

    place: Location
    source: Location | None = None
    options: StorageOptions = None
    crop: Location | None = None
    lab_name: str = ""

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
        snapshot = true_manifest(self.dataset)
        self.manifest = manifest = snapshot.root if snapshot else None
        # Now, and not while somebody waits for the first episode.
        self.dataset.row_starts  # noqa: B018
        self.review_files = review_files_of(target.place, target.source, target.options)
        with open_workers(None, None, root) as workers:
            inputs = examined(self.dataset, workers, progress, snapshot)
        by_episode = defaultdict(list)
        for finding in find(inputs):
            by_episode[finding.spot and finding.spot.episode].append(finding)
        self.general = [finding.text for finding in by_episode[None]]
        reviewed, rows = manifest.reviewed if manifest else Reviewed(), []
        corrected = set(reviewed.corrected)
        for index, episode in inputs.episodes:
            record = snapshot.record(index) if snapshot else None
            row = self._row(index, episode.name, episode.identity, episode.length, episode.tasks[0][0])
            row.findings, row.is_corrected = by_episode.get(index, []), episode.name in corrected
            if record:
                row.attributes, row.is_archived, row.trimmed = record.attributes, record.missing, record.lineage.trimmed
            rows.append(row)
        for gone in reviewed.dropped:
            rows.append(self._row(None, gone.source, gone.identity, gone.length, gone.task))
            rows[-1].attributes = gone.attributes
        self.rows: dict[str, Row] = {}
        for row in sorted(rows, key=lambda row: natural(row.source)):
            # It outlasts a rebuild, which an index does not.
            row.id = f"{row.identity}/{row.source}"
            row.id += f"/{row.index}" * (row.id in self.rows)
            self.rows[row.id] = row
        self._stamps: object = None

    def _row(self, index: int | None, source: str, identity: str, length: int, task: str) -> Row:
        prefix = max((start for start in self.review_files if source.startswith(start)), key=len, default=None)
        if prefix is None:
            # It is kept from a member that the merge no longer has.
            prefix = source[: source.find("/") + 1]
            self.review_files[prefix] = ReviewFile(self.target.place)
        file, name = self.review_files[prefix], source.removeprefix(prefix)
        # The parts that a later build has cut from one episode share its name, and so its decision.
        name += " (dropped)" * (file.identities.get(name, identity) != identity)
        file.identities[name] = identity
        return Row(index, source, identity, length, task, file, name)

    def refresh(self) -> None:
        if (stamps := [file.stamp() for file in self.review_files.values()]) == self._stamps:
            return
        decided = {file: file.review().by_episode(file.identities) for file in self.review_files.values()}
        for row in self.rows.values():
            row.decided = decided[row.review_file].get(row.name, UNDECIDED)
        self.counts = {name: sum(map(bool, map(test, self.rows.values()))) for name, test in SHOWN.items()}
        self._stamps = stamps

    def row(self, key: str) -> Row:
        if key not in self.rows:
            raise RobodataError("That episode is no longer in the dataset, or was recorded again. Choose it anew.")
        return self.rows[key]

    def decide(self, edits: Edits) -> Edits:
        """Returns the edits that would undo these."""
        rows, undo = [self.row(key) for key in edits], dict[str, dict[str, str]]()
        files = dict.fromkeys(row.review_file for row in rows)
        for obstacle in filter(None, (file.obstacle for file in files)):
            raise RobodataError(f"Nothing was saved. {obstacle}")
        for file in files:
            ids = {row.name: row.id for row in rows if row.review_file is file}
            before = file.change({name: edits[key] for name, key in ids.items()})
            for name, key in ids.items():
                undo[key] = {field: getattr(before.get(name, UNDECIDED), field) for field in edits[key]}
        self._stamps = None
        return undo

    def summary(self) -> dict[str, Any]:
        files, (text, command) = self.review_files.values(), self._how_to_build()
        writable = [str(file.folder / file.name) for file in files if not file.obstacle]
        kinds = Counter(kind for row in self.rows.values() if row.findings for kind in row.kinds)
        return {
            "version": self.version,
            "revision": fingerprint(self.version, self._stamps),
            "path": str(self.target.place),
            "fps": float(self.dataset.info.fps),
            "has_camera": bool(self.dataset.info.pictures),
            "counts": self.counts,
            "kinds": dict(kinds.most_common()),
            "general": self.general,
            "files": [path.removeprefix(f"{Path.cwd()}/") for path in writable],
            "obstacles": list(dict.fromkeys(file.obstacle for file in files if file.obstacle)),
            "how_to_build": {"text": text, "command": command},
        }

    def _how_to_build(self) -> tuple[str, str]:
        """A sentence, and the command that it leads up to."""
        target, manifest = self.target, self.manifest
        if target.lab_name:
            return "Dagster's sensor builds them by itself. Without it, run:", f"robodata build {target.lab_name}"
        place, sources = str(target.place), [str(file.source) for file in self.review_files.values()]
        if not manifest or sources == [place]:
            command = ["robodata", "convert", sources[0], f"{place}_reviewed"]
            return "This dataset stays as it is. To make a copy that follows them, run:", shlex.join(command)
        origins = [target.place.follow(origin.place) for origin in manifest.origins]
        resolved = {file.source.resolved() for file in self.review_files.values()}
        is_direct = {*origins} == resolved or manifest.operation == "convert"
        first = "" if is_direct else "First build again the datasets that it is made from. "
        output = place.removesuffix("_val") if manifest.operation == "merge" else place
        command = ["robodata", manifest.operation, *(sources if is_direct else origins), output]
        return f"{first}Run its command again, with the options that you used before:", shlex.join(command)


def lab_targets(file: Path) -> dict[str, ReviewTarget]:
    """By their paths from the output root."""
    lab, targets = LabConfig.load(file), {}
    for kind in _KINDS:
        for key in sorted(filter(SAFE_NAME.fullmatch, (lab.output / kind).children())):
            place, crop = lab.output / kind / key, lab.output / "cropped" / key if kind == "lerobot" else None
            source = lab.raw / lab.entries[key] if kind != "merged" and key in lab.entries else None
            name = key.removesuffix("_val") if kind == "merged" and key not in lab.merges else key
            if is_published(place):
                targets[f"{kind}/{key}"] = ReviewTarget(place, source, lab.settings.storage_options, crop, name)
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
                    session = ReviewSession(target, progress)
                    # It lives long, and each search of a large one for cycles would stall the page for half a second.
                    gc.unfreeze()
                    gc.collect()
                    gc.freeze()
                others = [item for item in self._sessions.items() if item[0] != key]
                self._sessions = dict([*others[1 - _MOST_OPEN :], (key, session)])
                yield session


def open_sessions(
    dataset: str | None, source: str | None, options: StorageOptions, progress: OnProgress
) -> SessionCache:
    """One dataset is read now, so that its faults end the command and its table is there at once."""
    if dataset is None:
        if source or not config_path().is_file():
            raise RobodataError(f"Give a dataset, or run this without --source in a folder with a {CONFIG_FILE}.")
        return SessionCache(partial(lab_targets, LabConfig.load().file))
    place = locate(dataset, options)
    known = lab_targets(config_path()).values() if config_path().is_file() and not source else ()
    target = next((target for target in known if target.place == place), None)
    target = target or ReviewTarget(place, locate(source, options) if source else None, options)
    sessions = SessionCache(lambda: {place.name: target})
    with sessions.open(place.name, progress) as session:
        session.refresh()
    return sessions
