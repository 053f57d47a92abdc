"""One version of a dataset under review: its rows, their decisions, and what the page says of the whole."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robodata_pipelines.analysis.findings import find
from robodata_pipelines.analysis.findings.summaries import examined, true_manifest
from robodata_pipelines.dataset.metadata import INFO
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import open_any
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import Reviewed
from robodata_pipelines.manifest.root import MANIFEST
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.review.review_files import ReviewFile, StorageOptions, review_files_of
from robodata_pipelines.review.rows import SHOWN, UNDECIDED, Row
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.workers.startup import open_workers

Edits = Mapping[str, Mapping[str, str]]
"""By a row's id: the fields of its decision that are to change."""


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
