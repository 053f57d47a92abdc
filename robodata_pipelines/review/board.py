"""One version of a dataset under review: its rows, their decisions, and what the page says of the whole."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robodata_pipelines.analysis.findings import find
from robodata_pipelines.analysis.findings.examining import examined, true_manifest
from robodata_pipelines.dataset.metadata import INFO
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import open_any
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.manifest import MANIFEST
from robodata_pipelines.manifest.records import Reviewed
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.discovery import natural
from robodata_pipelines.review.homes import Home, Options, homes_of
from robodata_pipelines.review.rows import SHOWN, UNDECIDED, Row
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.workers.startup import open_workers

Wishes = Mapping[str, Mapping[str, str]]
"""By a row's id: the fields of its decision that are to change."""


@dataclass(frozen=True)
class Subject:
    """A dataset to review. `crop` is where its crop lies, and `lab_name` what `robodata build` calls it, in a lab."""

    place: Location
    source: Location | None = None
    options: Options = None
    crop: Location | None = None
    lab_name: str = ""

    def version(self) -> str:
        """Changes when another version is published."""
        root = current_root(self.place)
        return fingerprint(str(root), [(root / path).entry() for path in (INFO, MANIFEST)])[:16]


class Board:
    """It reads the dataset once. `refresh` then follows the review files."""

    def __init__(self, subject: Subject, progress: OnProgress | None) -> None:
        self.subject, self.version, root = subject, subject.version(), current_root(subject.place)
        # Our own metadata needs no mending, which would read every table.
        self.dataset = (
            Dataset(root) if (root / MANIFEST).exists() and (root / "meta/episodes").exists() else open_any(root)
        )
        self.manifest = manifest = true_manifest(self.dataset)
        # Now, and not while somebody waits for the first episode.
        self.dataset.row_starts  # noqa: B018
        self.homes = homes_of(subject.place, subject.source, subject.options)
        with open_workers(None, None, root) as workers:
            evidence = examined(self.dataset, workers, progress, manifest)
        by_episode = defaultdict(list)
        for finding in find(evidence):
            by_episode[finding.spot and finding.spot.episode].append(finding)
        self.general = [finding.text for finding in by_episode[None]]
        reviewed, rows = manifest.reviewed if manifest else Reviewed(), []
        corrected = set(reviewed.corrected)
        for one in evidence.episodes:
            record = manifest.episodes[one.index] if manifest else None
            row = self._row(
                one.index, one.source, record.identity if record else one.traits.identity, one.length, one.task
            )
            row.findings, row.is_corrected = by_episode.get(one.index, []), one.source in corrected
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
        prefix = max((one for one in self.homes if source.startswith(one)), key=len, default=None)
        if prefix is None:
            # It is kept from a member that the merge no longer has.
            prefix = source[: source.find("/") + 1]
            self.homes[prefix] = Home(self.subject.place)
        home, name = self.homes[prefix], source.removeprefix(prefix)
        # The pieces that a later build has cut from one episode share its name, and so its decision.
        name += " (dropped)" * (home.identities.get(name, identity) != identity)
        home.identities[name] = identity
        return Row(index, source, identity, length, task, home, name)

    def refresh(self) -> None:
        if (stamps := [home.stamp() for home in self.homes.values()]) == self._stamps:
            return
        decided = {id(home): home.review().by_episode(home.identities) for home in self.homes.values()}
        for row in self.rows.values():
            row.decided = decided[id(row.home)].get(row.name, UNDECIDED)
        self.counts = {name: sum(map(bool, map(test, self.rows.values()))) for name, test in SHOWN.items()}
        self._stamps = stamps

    def row(self, key: str) -> Row:
        if key not in self.rows:
            raise RobodataError("That episode is no longer in the dataset, or was recorded again. Choose it anew.")
        return self.rows[key]

    def decide(self, wishes: Wishes) -> Wishes:
        """Returns the wishes that would undo these."""
        rows, undoing = [self.row(key) for key in wishes], dict[str, dict[str, str]]()
        homes = list({id(row.home): row.home for row in rows}.values())
        for obstacle in filter(None, (home.obstacle for home in homes)):
            raise RobodataError(f"Nothing was saved. {obstacle}")
        for home in homes:
            own = [row for row in rows if row.home is home]
            before = home.change({row.name: wishes[row.id] for row in own})
            undoing |= {
                row.id: {key: getattr(before.get(row.name, UNDECIDED), key) for key in wishes[row.id]} for row in own
            }
        self._stamps = None
        return undoing

    def summary(self) -> dict[str, Any]:
        kinds = Counter(
            kind for row in self.rows.values() if row.findings for kind in {one.kind for one in row.findings}
        )
        return {
            "version": self.version,
            "revision": fingerprint(self.version, self._stamps),
            "path": str(self.subject.place),
            "fps": float(self.dataset.info.fps),
            "has_camera": bool(self.dataset.info.pictures),
            "counts": self.counts,
            "kinds": dict(kinds.most_common()),
            "general": self.general,
            "files": [
                str(home.folder / home.file).removeprefix(f"{Path.cwd()}/")
                for home in self.homes.values()
                if not home.obstacle
            ],
            "obstacles": list(dict.fromkeys(home.obstacle for home in self.homes.values() if home.obstacle)),
            "how_to_build": self._how_to_build(),
        }

    def _how_to_build(self) -> dict[str, str]:
        subject, manifest = self.subject, self.manifest
        if subject.lab_name:
            return {
                "text": "Dagster's sensor builds them by itself. Without it, run:",
                "command": f"robodata build {subject.lab_name}",
            }
        place, sources = str(subject.place), [str(home.source) for home in self.homes.values()]
        if not manifest or sources == [place]:
            command = ["robodata", "convert", sources[0], f"{place}_reviewed"]
            return {
                "text": "This dataset stays as it is. To make a copy that follows them, run:",
                "command": shlex.join(command),
            }
        origins = [subject.place.follow(origin.place) for origin in manifest.origins]
        is_direct = {*origins} == {
            home.source.resolved() for home in self.homes.values()
        } or manifest.operation == "convert"
        first = "" if is_direct else "First build again the datasets that it is made from. "
        command = [
            "robodata",
            manifest.operation,
            *(sources if is_direct else origins),
            place.removesuffix("_val") if manifest.operation == "merge" else place,
        ]
        return {
            "text": f"{first}Run its command again, with the options that you used before:",
            "command": shlex.join(command),
        }
