"""Where decisions are kept: with the source that an episode first came from, however many builds ago."""

import posixpath
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import filelock

from robodata_pipelines.errors import RobodataError, some, storage_faults
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.manifest import DamagedManifestError, read_root
from robodata_pipelines.recordings.formats import ending
from robodata_pipelines.review.writing import edited
from robodata_pipelines.settings.decisions import REVIEW, Decision, Review, read_review, review_beside
from robodata_pipelines.storage.location import LocalLocation, Location, private_temp_folder
from robodata_pipelines.storage.places import cache_of, current_root, locate

_LONGEST_CHAIN, _MOST_FOLDERS = 16, 1000
Options = Mapping[str, Any] | None


@dataclass
class Home:
    """One source. `identities` has each of its episodes that the dataset knows of, by its name in the source."""

    source: Location
    identities: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _is_one_recording(self) -> bool:
        return bool(ending(self.source.name)) or not ((entry := self.source.entry()) is None or entry.is_dir)

    @property
    def folder(self) -> Location:
        return self.source.parent if self._is_one_recording else self.source

    @property
    def file(self) -> str:
        """Where new decisions go."""
        return review_beside(self.source.name) if self._is_one_recording else REVIEW

    @cached_property
    def files(self) -> list[str]:
        """That one, and those that a review of a subfolder or of one recording has left."""
        recordings = {name.partition(":")[0] for name in self.identities if ":" in name}
        folders = {name[:end] for name in self.identities for end, sign in enumerate(name, 1) if sign == "/"}
        others = [*map(review_beside, recordings), *(folder + REVIEW for folder in sorted(folders, key=len))]
        inside = (path for path in others[:_MOST_FOLDERS] if path == posixpath.normpath(path) and path[:1] not in "./")
        return list({self.file, *(path for path in inside if (self.folder / path).exists())})

    @cached_property
    def obstacle(self) -> str:
        """Why no decision can be saved, found out by trying."""
        try:
            with storage_faults():
                if not self.source.exists():
                    return f"Its source, {self.source}, is not there. Start again with --source and the recordings."
                if _is_output(self.source):
                    return f"robodata made {self.source} from an unknown folder. Start again, and give it as --source."
                self._target(self.file)
                probe = self.folder / f".{uuid.uuid4().hex}.tmp"
                probe.write_bytes(b"")
                probe.remove()
        except RobodataError as error:
            return f"{self.folder / self.file} cannot be written. {error}"
        return ""

    def _target(self, path: str) -> Location:
        """A link stays one."""
        if not self.folder.contains(file := self.folder / path):
            raise RobodataError(f"{file} is a link that leads out of its folder, which no build follows. Copy it in.")
        return locate(file.resolved()) if isinstance(file, LocalLocation) else file

    def review(self) -> Review:
        return Review.read(self.folder, self.files)

    def stamp(self) -> object:
        return [entry and entry.signature for entry in ((self.folder / path).entry() for path in self.files)]

    def change(self, wishes: Mapping[str, Mapping[str, str]]) -> dict[str, Decision]:
        """Sets these fields of these episodes, and returns what was decided before. The files are read afresh."""
        if self.obstacle:
            raise RobodataError(self.obstacle)
        with filelock.FileLock(private_temp_folder() / f"review-{fingerprint(self.folder.resolved())}.lock"):
            # Somebody may save the file in an editor meanwhile.
            while True:
                stamp, review = self.stamp(), self.review()
                before, texts = review.by_episode(self.identities), self._texts(review, wishes)
                if stamp == self.stamp():
                    break
            for path, text in texts.items():
                self._target(path).write_bytes(text.encode())
        return before

    def _texts(self, review: Review, wishes: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
        """An episode ends up with one entry, in the place of its first. One that it shares with a copy stays."""
        before, changes = review.by_episode(self.identities), dict[Decision, Decision | None]()
        places, shared = dict[str, Decision](), set[str]()
        for decision, names in review.matches(self.identities):
            if any(name in wishes for name in names):
                changes[decision] = None
                places.setdefault(names[0], decision)
                shared.update(names)
            elif not names and decision.folder + decision.source in wishes:
                # It was about an earlier take.
                changes[decision] = None
        copies, added = _repeated(self.identities.values()), []
        for name in {**wishes, **dict.fromkeys(shared)}:
            identity, place = self.identities[name], places.get(name)
            own = replace(before.get(name, Decision(name)), **wishes.get(name, {}))  # type: ignore[arg-type]
            source = name.removeprefix(place.folder) if place else name
            own = replace(
                own,
                source=source,
                content=identity,
                only_this_copy=identity in copies,
                reason=own.decision and own.reason,
            )
            if place:
                changes[place] = own if own.decision or own.task else None
            elif own.decision or own.task:
                added.append(own)
        texts = {}
        for path in {one.file for one in changes} | ({self.file} if added else set()):
            own_changes, file = {old: new for old, new in changes.items() if old.file == path}, self.folder / path
            texts[path] = edited(read_review(file), own_changes, added if path == self.file else [], str(file))
        return texts


def _repeated(identities: Iterable[str]) -> set[str]:
    seen, repeated = set[str](), set[str]()
    for identity in filter(None, identities):
        (repeated if identity in seen else seen).add(identity)
    return repeated


def _is_output(place: Location) -> bool:
    """Rather than somebody's copy of one. An output's versions and pins lie in a folder beside it."""
    return (
        cache_of(place).parent.exists() and _origins_of(place) is not None if ".robodata/" not in str(place) else True
    )


def _origins_of(place: Location) -> list[tuple[str, str]] | None:
    """Each member's name and place. None if robodata did not make it."""
    with suppress(DamagedManifestError):
        if (entry := place.entry()) and entry.is_dir and (root := read_root(current_root(place))):
            return [(origin.member, place.follow(origin.place)) for origin in root.origins]
    return None


def sources_of(place: Location, options: Options, depth: int = 0) -> dict[str, Location]:
    """By what the names of its episodes start with."""
    origins = [(member, locate(text, options)) for member, text in _origins_of(place) or ()]
    if not origins or depth > _LONGEST_CHAIN or not (_is_output(place) or all(one.exists() for _, one in origins)):
        return {"": place}
    return {
        f"{member}/" * bool(member) + prefix: source
        for member, origin in origins
        for prefix, source in sources_of(origin, options, depth + 1).items()
    }


def homes_of(dataset: Location, given: Location | None, options: Options) -> dict[str, Home]:
    """`given` replaces the only source, or the one with its name."""
    sources = sources_of(dataset, options)
    if given:
        if not given.exists():
            raise RobodataError(f"{given} does not exist. Give the folder that the dataset was made from.")
        own = [prefix for prefix, one in sources.items() if len(sources) == 1 or one.name == given.name]
        if len(own) != 1:
            raise RobodataError(f"{given} is none of this merge's sources, which are {some(sources.values())}.")
        sources[own[0]] = given
    return {prefix: Home(source) for prefix, source in sources.items()}
