"""Knows what has been made before, published or as pieces, and which of it still matches the sources."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from robodata_pipelines.build.pieces import ChecksumTask, DigestTask, Failure, Source
from robodata_pipelines.build.result import Meter, OnProgress
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.published.manifest import TABLE, EpisodeRecord, Part, dump, load
from robodata_pipelines.published.state import Published
from robodata_pipelines.storage.location import Entry, Location
from robodata_pipelines.storage.store import Store
from robodata_pipelines.workers.tasks import Workers

_DIGESTS, _CHECKSUMS = "digests.json", "checksums.json"


def is_piece(part: Part) -> bool:
    return "/" not in part.file


class Ledger:
    """A signature says what may have changed, and costs a stat. A digest says what did, and costs a read."""

    def __init__(self, store: Store, published: Published | None, force: bool) -> None:
        self._store, self._published, self._force = store, published, force
        self._pieces = store.pieces
        self._by_content: dict[tuple[int, str, str], list[EpisodeRecord]] = defaultdict(list)
        self._records: list[EpisodeRecord] = []
        self._cached = load((store.cache / _DIGESTS).read_if_present(), dict[str, str]) or {}
        self._digests = dict(self._cached)
        self._sound_pieces: dict[str, bool] = {}
        for record in published.manifest.episodes if published else ():
            self._add(record)
        for name in self._pieces.walk():
            if name.endswith(".json") and (piece := load((self._pieces / name).read_if_present(), EpisodeRecord)):
                self._add(piece)

    def _add(self, record: EpisodeRecord) -> None:
        self._records.append(record)
        for part in record.parts.values():
            self._digests[fingerprint(record.source, record.signature, record.length, part.recipe)] = part.digest
            self._by_content[record.length, part.recipe, part.digest].append(record)

    def add_made(self, record: EpisodeRecord) -> None:
        self._add(record)
        self._sound_pieces |= {part.file: True for part in record.parts.values()}

    def digests(self, source: Source) -> dict[str, str]:
        known = {part: self._digests.get(self._key(source, part)) for part in source.recipes}
        return {part: digest for part, digest in known.items() if digest}

    @staticmethod
    def _key(source: Source, part: str) -> str:
        return fingerprint(source.name, source.signature, source.length, source.recipes[part])

    def take_digests(self, sources: Sequence[Source], workers: Workers, progress: OnProgress | None) -> None:
        """Reads the sources that may be something made before. The others get their digests as they are made."""
        current = {(source.name, source.signature) for source in sources}
        unexplained = {
            (record.length, part.recipe)
            for record in self._records
            if (record.source, record.signature) not in current
            for part in record.parts.values()
        }
        tasks = []
        for source in sources:
            known = self.digests(source)
            parts = [one for one, recipe in source.recipes.items() if (source.length, recipe) in unexplained]
            if parts := [part for part in parts if part not in known]:
                tasks.append(DigestTask(source, parts))
        meter = Meter(progress, "Looking for changes", [task.source.length for task in tasks])
        for task, digests in zip(tasks, workers.map(tasks, meter, light=len(tasks) <= 4), strict=True):
            if not isinstance(digests, Failure):
                self._digests |= {self._key(task.source, part): digest for part, digest in digests.items()}

    def remember(self, sources: Sequence[Source]) -> None:
        """For a build that publishes nothing, so that files that were only touched are not read again."""
        published = {
            (one.source, one.signature) for one in (self._published.manifest.episodes if self._published else ())
        }
        touched = [source for source in sources if (source.name, source.signature) not in published]
        digests = {self._key(source, part): one for source in touched for part, one in self.digests(source).items()}
        if digests != self._cached:
            (self._store.cache / _DIGESTS).write_bytes(dump(digests, dict[str, str]))

    def checksums(self, home: str, files: Mapping[str, tuple[Location, Entry]], workers: Workers) -> dict[str, str]:
        """Of files that are copied as they are. Each is read only when its size or stamp is new."""
        note = self._store.cache / _CHECKSUMS
        known = load(note.read_if_present(), dict[str, str]) or {}
        keys = {path: fingerprint(home, path, entry.version) for path, (_, entry) in files.items()}
        unknown = [path for path, key in keys.items() if key not in known or self._force]
        found = workers.map([ChecksumTask(files[path][0]) for path in unknown], light=True)
        known |= {keys[path]: digest for path, digest in zip(unknown, found, strict=True)}
        if unknown:
            note.write_bytes(dump({key: known[key] for key in keys.values()}, dict[str, str]))
        return {path: known[key] for path, key in keys.items()}

    def twins(self, source: Source) -> list[EpisodeRecord]:
        """The records made from the same content, as far as their recipes allow a comparison."""
        digests = {source.recipes[part]: digest for part, digest in self.digests(source).items()}
        found = {id(one): one for pair in digests.items() for one in self._by_content.get((source.length, *pair), ())}
        twins = []
        for record in found.values():
            own = {(part.recipe, part.digest) for part in record.parts.values()}
            common = {recipe for recipe, _ in own} & set(digests)
            # A few equal pictures do not make two episodes the same; their numbers have to agree too.
            convincing = record.source == source.name or not source.sampled or source.recipes[TABLE] in common
            if convincing and all((recipe, digests[recipe]) in own for recipe in common):
                twins.append(record)
        return twins

    def reusable(self, source: Source) -> tuple[dict[str, Part], tuple[str, ...]]:
        """The parts that need not be made, and the warnings from when they were."""
        twins = self.twins(source) if source.sampled else None
        parts: dict[str, Part] = {}
        warnings: dict[str, None] = {}
        for name, digest in self.digests(source).items():
            wanted = source.recipes[name], digest
            records = self._by_content.get((source.length, *wanted), []) if twins is None else twins
            for record in sorted(records, key=lambda record: record.source != source.name):
                is_own = (record.source, record.signature) == (source.name, source.signature)
                matching = sorted(record.parts.items(), key=lambda item: item[0] != name)
                part = next((part for _, part in matching if (part.recipe, part.digest) == wanted), None)
                if part and (not self._force or (is_own and is_piece(part))) and self.is_sound(part):
                    parts[name] = part
                    warnings |= dict.fromkeys(record.warnings if set(record.parts) <= {*source.recipes} else ())
                    break
        return parts, tuple(warnings)

    def is_sound(self, part: Part) -> bool:
        if not is_piece(part):
            return bool(self._published and self._published.is_sound(part.file))
        if part.file not in self._sound_pieces:
            file = self._pieces / part.file
            self._sound_pieces[part.file] = file.exists() and file.checksum() == part.id
        return self._sound_pieces[part.file]

    def locate(self, part: Part) -> Location:
        return (self._pieces if is_piece(part) or self._published is None else self._published.root) / part.file

    def record(self, source: Source) -> EpisodeRecord | None:
        """The episode, if all its parts are at hand."""
        parts, warnings = self.reusable(source)
        record = EpisodeRecord(source.name, source.recording, source.signature, source.length, source.tasks, parts)
        return (
            replace(record, warnings=warnings, absent_chunks=source.absent_chunks)
            if len(parts) == len(source.recipes)
            else None
        )
