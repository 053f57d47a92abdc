"""Knows what has been made before, published or as pieces, and which of it still matches the sources."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from robodata_pipelines.analysis.stats_notes import StatsNotes
from robodata_pipelines.dataset.picture_stats import PictureSummary
from robodata_pipelines.engine.offer import Episode, Offer, SourceFile
from robodata_pipelines.engine.pieces import ChecksumTask, DigestTask
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import COPIED, TABLE, EpisodeRecord, FileRecord, Part, dump, load
from robodata_pipelines.manifest.state import Published
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.remarks import Remark
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.store import Store
from robodata_pipelines.workers.tasks import Failure, Workers

_Key = tuple[str, str, str, int, str]
_WHOLE = "whole "
_DIGESTS, _CHECKSUMS = "digests.json", "checksums.json"


class PartCache:
    """A signature says what may have changed, and costs a stat. A digest says what did, and costs a read."""

    def __init__(
        self, store: Store, published: Published | None, former: Mapping[str, str | Remark], force: bool
    ) -> None:
        self._store, self._notes, self.pieces = store, store.cache, store.pieces
        self._published, self._former, self._force = published, former, force
        self._noted = load((store.cache / _DIGESTS).read_if_present(), dict[str, str]) or {}
        self._digests: dict[_Key, str] = {}
        """Those that this build has taken, and those of pieces."""
        self._sound_pieces: dict[str, bool] = {}
        self._copied: dict[str, tuple[Location, str]] = {}
        self._twins: dict[tuple[frozenset[str], ...], dict[object, list[EpisodeRecord]]] = {}
        self.corrections: list[Remark] = []
        self.published = [self._renewed(record) for record in (published.manifest.episodes if published else ())]
        self._records = list(self.published)
        self._by_source: dict[str, list[EpisodeRecord]] = defaultdict(list)
        for record in self.published:
            self._by_source[record.source].append(record)
        for name in self.pieces.walk():
            if name.endswith(".json") and (piece := load((self.pieces / name).read_if_present(), EpisodeRecord)):
                self._add(self._renewed(piece))

    def _renewed(self, record: EpisodeRecord) -> EpisodeRecord:
        for name, part in record.parts.items():
            if isinstance(today := self._former.get(part.recipe), str):
                record = replace(record, parts=record.parts | {name: replace(part, recipe=today)})
            elif today:
                self.corrections.append(replace(today, episodes=(record.source,)))
        return record

    def _add(self, record: EpisodeRecord) -> None:
        self._records.append(record)
        self._by_source[record.source].append(record)
        self._digests |= _digests_in(record)
        self._twins.clear()
        for index in ("_by_content", "_by_recipes"):
            vars(self).pop(index, None)

    def add_made(self, record: EpisodeRecord) -> None:
        self._add(record)
        self._sound_pieces |= {part.file: True for part in record.parts.values()}

    @cached_property
    def _by_content(self) -> dict[tuple[int, str, str], list[EpisodeRecord]]:
        """This and the next two are made only when needed, which an append spares."""
        index = defaultdict(list)
        for record in self._records:
            for part in record.parts.values():
                index[record.length, part.recipe, part.digest].append(record)
        return index

    @cached_property
    def _by_recipes(self) -> dict[frozenset[str], list[EpisodeRecord]]:
        index = defaultdict(list)
        for record in self._records:
            index[frozenset(part.recipe for part in record.parts.values())].append(record)
        return index

    @cached_property
    def _summaries(self) -> dict[object, dict[str, PictureSummary]]:
        old = () if self._force else self.published
        copied = ((record, *one) for record in old for one in record.parts.items() if one[1].recipe == COPIED)
        return {key: part.pictures for one, name, part in copied for key in (part.id, _key(one, name))}

    def _digest(self, episode: Episode, recipe: str) -> str | None:
        key = _key(episode, recipe)
        own = (_digests_in(record).get(key) for record in self._by_source.get(episode.source, ()))
        digest = self._digests.get(key) or next(filter(None, own), None)
        return digest or (self._noted.get(fingerprint(*key)) if self._noted else None)

    def digests(self, episode: Episode) -> dict[str, str]:
        known = {part: self._digest(episode, recipe) for part, recipe in episode.recipes.items()}
        return {part: digest for part, digest in known.items() if digest}

    def take_digests(self, offer: Offer, workers: Workers, progress: OnProgress | None) -> None:
        """Reads the episodes that may be something made before. The others get their digests as they are made."""
        current = {episode.source: episode for episode in offer.episodes}
        moved = (
            one for one in self._records if one.source not in current or _state(one) != _state(current[one.source])
        )
        unexplained = {(record.length, part.recipe) for record in moved for part in record.parts.values()}
        tasks = []
        for episode in offer.episodes if unexplained else ():
            parts = [one for one, recipe in episode.recipes.items() if (episode.length, recipe) in unexplained]
            known = self.digests(episode) if parts else {}
            if parts := [part for part in parts if part not in known]:
                tasks.append(DigestTask(episode, parts))
        # New episodes explain why a shared file has changed. Without any, every picture in it is compared.
        growing = {*offer.busy, *(one.recording for one in offer.episodes if one.source not in self._by_source)}
        tasks += [
            replace(task, whole=True)
            for task in tasks
            if task.episode.sampled and task.episode.recording not in growing
        ]
        meter = Meter(
            progress, "Looking for changes", [task.episode.length for task in tasks], 0, [one.subject for one in tasks]
        )
        for task, digests in zip(tasks, workers.map(tasks, meter), strict=True):
            for part, digest in () if isinstance(digests, Failure) else digests.items():
                self._digests[_key(task.episode, _WHOLE * task.whole + task.episode.recipes[part])] = digest

    def remember(self, episodes: Sequence[Episode]) -> None:
        """For a build that publishes nothing, so that files that were only touched are not read again."""
        published = set(map(_state, self.published))
        touched = (episode for episode in episodes if _state(episode) not in published)
        digests = {
            fingerprint(*_key(one, one.recipes[part])): digest
            for one in touched
            for part, digest in self.digests(one).items()
        }
        if digests != self._noted:
            (self._notes / _DIGESTS).write_bytes(dump(digests, dict[str, str]))

    def take_checksums(self, files: Collection[SourceFile], workers: Workers) -> None:
        """Of the files that are copied. Each is read only when its signature is new."""
        note = self._notes / _CHECKSUMS
        known = (load(note.read_if_present(), dict[str, str]) or {}) if files and not self._force else {}
        known |= {file.signature: file.checksum for file in files if file.checksum}
        if unknown := [file for file in files if file.signature not in known]:
            found = workers.map([ChecksumTask(file.location) for file in unknown], light=True)
            known |= {file.signature: checksum for file, checksum in zip(unknown, found, strict=True)}
            note.write_bytes(dump({file.signature: known[file.signature] for file in files}, dict[str, str]))
        self._copied = {path_of(file): (file.location, known[file.signature]) for file in files}

    def stats_notes(self, files: Mapping[str, FileRecord]) -> StatsNotes:
        return StatsNotes.of(self._store, files, self._force)

    def twins(self, episode: Episode) -> list[list[EpisodeRecord]]:
        """The records made from the same content, as far as their recipes allow a comparison.

        Thousands may be alike, so they come in lists that all such episodes share, with its own records first.
        """
        digests = {episode.recipes[part]: digest for part, digest in self.digests(episode).items()}

        def content(record: EpisodeRecord, recipes: Collection[str]) -> object:
            return record.length, frozenset(
                (one.recipe, one.digest) for one in record.parts.values() if one.recipe in recipes
            )

        own, others = [], []
        for recipes, records in self._by_recipes.items() if digests else ():
            if not (common := recipes.intersection(digests)):
                continue
            if (recipes, common) not in self._twins:
                index = self._twins.setdefault((recipes, common), {})
                for record in records:
                    index.setdefault(content(record, common), []).append(record)
            wanted = episode.length, frozenset((recipe, digests[recipe]) for recipe in common)
            named = (
                one
                for one in self._by_source.get(episode.source, ())
                if {part.recipe for part in one.parts.values()} == recipes
            )
            own += [record for record in named if content(record, common) == wanted]
            # A few equal pictures do not make two episodes the same; their numbers have to agree too.
            if not episode.sampled or episode.recipes[TABLE] in common:
                others.append(self._twins[recipes, common].get(wanted, []))
        return [own, *others]

    def shares_a_part(self, episode: Episode, record: EpisodeRecord) -> bool:
        own = {(episode.recipes[part], digest) for part, digest in self.digests(episode).items()}
        return any((one.recipe, one.digest) in own for one in record.parts.values())

    def at_hand(self, episode: Episode) -> EpisodeRecord:
        """The episode with the parts that need not be made, and the warnings from when they were."""
        old = self._unchanged(episode)
        parts = {name: old.parts[name] for name in episode.recipes} if old else {}
        warnings = dict.fromkeys(old.warnings if old and {*old.parts} <= {TABLE, *episode.features} else ())
        twins = self.twins(episode) if episode.sampled and not old else None
        for name, digest in () if old else self.digests(episode).items():
            wanted = episode.recipes[name], digest
            alike = itertools.islice(twins or self._alike(episode, *wanted), 1 if self._force else None)
            whole = self._digest(episode, _WHOLE + wanted[0])
            for record in itertools.chain.from_iterable(alike):
                is_own = _state(record) == _state(episode)
                matching = (part for _, part in sorted(record.parts.items(), key=lambda item: item[0] != name))
                part = next((one for one in matching if (one.recipe, one.digest) == wanted), None)
                if record.length != episode.length or (part and whole and part.whole_digest not in ("", whole)):
                    continue
                if part and (not self._force or (is_own and part.is_piece)) and self.is_intact(part):
                    parts[name] = part
                    warnings |= dict.fromkeys(record.warnings if {*record.parts} <= {TABLE, *episode.features} else ())
                    break
        for name, copy in episode.copies.items():
            file, span = path_of(copy.file), (copy.start, copy.stop)
            identity = fingerprint(self.locate(file)[1], *span, episode.length)
            # The identity changes whenever another episode is added to the source's file.
            summary = self._summaries.get(identity) or self._summaries.get(_key(episode, name))
            summary = summary or ({"": copy.summary} if copy.summary else {})
            parts[name] = Part(identity, COPIED, identity, file, 0, copy.size, copy.header, summary, span, copy.margins)
        record = episode.record(parts, warnings)
        # The published object itself, so that memory holds one, and later steps can tell that it is the same.
        return old if old and old == record else record

    def _unchanged(self, episode: Episode) -> EpisodeRecord | None:
        """Its published record, if nothing suggests that any part has to be made again. Most episodes have one."""
        records = self._by_source.get(episode.source, ())
        if self._force or len(records) != 1 or _key(old := records[0], "") != _key(episode, ""):
            return None
        for name, recipe in episode.recipes.items():
            part = old.parts.get(name)
            if not (part and part.recipe == recipe and part.digest and not part.is_piece and self.is_intact(part)):
                return None
            if self._digests and _key(episode, _WHOLE + recipe) in self._digests:
                return None
        return old

    def _alike(self, episode: Episode, recipe: str, digest: str) -> Iterator[list[EpisodeRecord]]:
        yield self._by_source.get(episode.source, [])
        yield self._by_content.get((episode.length, recipe, digest), [])

    def is_intact(self, part: Part) -> bool:
        if not part.is_piece:
            return bool(self._published and self._published.is_intact(part.file))
        if part.file not in self._sound_pieces:
            file = self.pieces / part.file
            self._sound_pieces[part.file] = file.exists() and file.checksum() == part.id
        return self._sound_pieces[part.file]

    def is_input(self, path: str) -> bool:
        return path in self._copied

    def locate(self, path: str) -> tuple[Location, str]:
        """Where the file that a part names lies: in the input, published, or as a piece. And its checksum, if known."""
        if self._published and path in self._published.manifest.files:
            return self._published.root / path, self._published.manifest.files[path].checksum
        return self._copied.get(path) or (self.pieces / path, "")


def path_of(file: SourceFile) -> str:
    """What a part calls a file of the input, until it is published."""
    return f"input/{file.signature}"


def _state(episode: Episode | EpisodeRecord) -> tuple[str, str, str]:
    return episode.source, episode.signature, episode.reading


def _key(episode: Episode | EpisodeRecord, recipe: str) -> _Key:
    return episode.source, episode.signature, episode.reading, episode.length, recipe


def _digests_in(record: EpisodeRecord) -> dict[_Key, str]:
    parts = record.parts.values()
    wholes = {_key(record, _WHOLE + part.recipe): part.whole_digest for part in parts if part.whole_digest}
    return wholes | {_key(record, part.recipe): part.digest for part in parts}
