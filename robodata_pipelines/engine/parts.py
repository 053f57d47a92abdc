"""Knows the parts that were made before, published or staged, and which of them still match the sources."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.engine.episodes import Copy, Episode, SourceFile
from robodata_pipelines.engine.tasks import ChecksumTask, DigestTask, OldDigestTask
from robodata_pipelines.hashing import fingerprint, unlabelled
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.migrations.sampled_digests import SAMPLED
from robodata_pipelines.manifest.records import COPIED, TABLE, EpisodeRecord, Part
from robodata_pipelines.progress import Meter, OnProgress
from robodata_pipelines.remarks import Remark
from robodata_pipelines.serialization import load
from robodata_pipelines.storage.location import Location, for_each
from robodata_pipelines.workers.tasks import Failure, Workers

_Key = tuple[str, str, str, int, str]


class KnownParts:
    """A signature says what may have changed, and costs a stat. A digest says what did, and costs a read."""

    def __init__(
        self, folder: Location, published: Published | None, old_recipes: Mapping[str, str | Remark], cache: Cache
    ) -> None:
        self._published, self._old_recipes, self._cache = published, old_recipes, cache
        self.folder = folder
        """Where the staged parts lie."""
        self.force = not cache.reads
        self.records: dict[int, EpisodeRecord] = {}
        """The published episodes that were loaded, by index."""
        self.corrections: list[Remark] = []
        self._cached_digests = cache.table("digests", str)
        self._digests: dict[_Key, str] = {}
        self._intact_staged: dict[str, bool] = {}
        self._source_files: dict[str, tuple[Location, str]] = {}
        self.shareable: set[Location] = set()
        """The source's files that may be linked to."""
        self._known: list[EpisodeRecord] = []
        self._by_source = defaultdict[str, list[EpisodeRecord]](list)
        self._by_part = defaultdict[tuple[int, str, str], list[EpisodeRecord]](list)
        self._by_recipes = defaultdict[frozenset[str], list[EpisodeRecord]](list)
        self._twins: dict[tuple[frozenset[str], ...], dict[object, list[EpisodeRecord]]] = {}
        self._copies: dict[str, Part] = {}
        self._staged_files = folder.walk().keys()
        names = [name for name in self._staged_files if name.endswith(".json")]
        for content in for_each(folder, lambda name: (folder / name).read_if_present(), names):
            if staged := load(content, EpisodeRecord):
                self._add(staged)

    def check_staged(self, workers: Workers) -> None:
        """After an interrupted build they can be most of a dataset, which is too much for one process to read."""
        staged = (part for record in self._known for part in record.parts.values() if part.is_staged)
        parts = [part for part in staged if part.file in self._staged_files]
        checksums = workers.map([ChecksumTask(self.folder / part.file) for part in parts], light=True)
        self._intact_staged |= {part.file: now == part.id for part, now in zip(parts, checksums, strict=True)}

    def load(self, indices: Iterable[int]) -> None:
        """Only the published episodes that were loaded can be matched, or give their parts."""
        for index in (index for index in indices if index not in self.records):
            assert self._published
            record = self._published.snapshot.record(index)
            for name, part in record.parts.items():
                if isinstance(today := self._old_recipes.get(part.recipe), str):
                    record = record.with_part(name, replace(part, recipe=today))
                elif today:
                    self.corrections.append(replace(today, episodes=(record.source,)))
            self.records[index] = record
            self._add(record)

    def add_made(self, record: EpisodeRecord) -> None:
        self._add(record)
        self._intact_staged |= {part.file: True for part in record.parts.values()}

    def _add(self, record: EpisodeRecord) -> None:
        self._known.append(record)
        self._by_source[record.source].append(record)
        self._by_recipes[_recipes(record)].append(record)
        self._twins.clear()
        for part in record.parts.values():
            if part.recipe == COPIED:
                self._copies[part.digest or part.id] = part
                continue
            self._by_part[record.length, unlabelled(part.recipe), part.digest].append(record)
            if not _is_sampled(part):
                self._digests[_key(record, part.recipe)] = part.digest

    def _digest(self, episode: Episode, recipe: str) -> str | None:
        key = _key(episode, recipe)
        return self._digests[key] if key in self._digests else self._cached_digests.get(fingerprint(*key))

    def digests(self, episode: Episode) -> dict[str, str]:
        """By part, as far as they are known."""
        return {part: digest for part, recipe in episode.recipes.items() if (digest := self._digest(episode, recipe))}

    def take_digests(
        self,
        episodes: Sequence[Episode],
        archived_lengths: Collection[int],
        workers: Workers,
        progress: OnProgress | None,
    ) -> None:
        """Reads the episodes that may be something made before. The others get their digests as they are made."""
        states = set(map(_state, episodes))
        moved = (record for record in self._known if _state(record) not in states)
        unexplained = {(record.length, recipe) for record in moved for recipe in _recipes(record)}
        unexplained |= self._sampled_recipes()
        tasks = []
        for episode in episodes if unexplained or archived_lengths else ():
            parts = [
                part
                for part, recipe in episode.recipes.items()
                if episode.length in archived_lengths or (episode.length, unlabelled(recipe)) in unexplained
                if not self._digest(episode, recipe)
            ]
            tasks += [DigestTask(episode, parts)] if parts else []
        lengths, subjects = [task.episode.length for task in tasks], [task.subject for task in tasks]
        meter = Meter(progress, "Looking for changes", lengths, 0, subjects)
        for task, digests in zip(tasks, workers.map(tasks, meter), strict=True):
            for part, digest in () if isinstance(digests, Failure) else digests.items():
                self._digests[_key(task.episode, task.episode.recipes[part])] = digest

    def _sampled_recipes(self) -> set[tuple[int, str]]:
        """With the length of their episodes."""
        parts = ((record.length, part) for record in self.records.values() for part in record.parts.values())
        return {(length, unlabelled(part.recipe)) for length, part in parts if _is_sampled(part)}

    def renew_sampled_digests(self, episodes: Iterable[Episode], workers: Workers, progress: OnProgress | None) -> None:
        """Gives today's digest to each part of an older manifest format whose source is still the same."""
        if not (sampled := self._sampled_recipes()):
            return
        tasks = []
        for episode in episodes:
            recipes = {part: unlabelled(episode.recipes[part]) for part in self.digests(episode)}
            parts = [part for part, recipe in recipes.items() if (episode.length, recipe) in sampled]
            tasks += [OldDigestTask(episode, parts)] if parts else []
        lengths, subjects = [task.episode.length for task in tasks], [task.subject for task in tasks]
        meter = Meter(progress, "Comparing with the older release", lengths, 0, subjects)
        renewed: dict[int, EpisodeRecord] = {}
        pairs = zip(tasks, workers.map(tasks, meter), strict=True)
        matches = [match for task, old in pairs if not isinstance(old, Failure) for match in self._matches(task, old)]
        # Where several episodes have a record's numbers and sample, the one of its name decides.
        for _, record, parts_now in sorted(matches, key=lambda match: match[0]):
            renewed[id(record)] = replace(record, parts=renewed.get(id(record), record).parts | parts_now)
        self.records = {index: renewed.get(id(record), record) for index, record in self.records.items()}
        known, self._known = self._known, []
        for lookup in (self._by_source, self._by_part, self._by_recipes):
            lookup.clear()
        for record in known:
            self._add(renewed.get(id(record), record))

    def _matches(
        self, task: OldDigestTask, old_digests: Mapping[str, list[str]]
    ) -> Iterator[tuple[bool, EpisodeRecord, dict[str, Part]]]:
        """Each record of the task's episode: whether it has the episode's name, and its parts that still match."""
        episode, today = task.episode, dict[tuple[str, str], str]()
        table = unlabelled(episode.recipes[TABLE])
        for name, digest in self.digests(episode).items():
            forms = digest, *(SAMPLED + form for form in (digest, *old_digests.get(name, ())))
            today |= {(unlabelled(episode.recipes[name]), form): digest for form in forms}
        named = [record for record in self._by_source.get(episode.source, ()) if record.length == episode.length]
        tables = (key for key in today if key[0] == table)
        # A few equal pictures do not make two episodes the same. Their numbers have to agree, if they can be compared.
        records = [record for key in tables for record in self._by_part.get((episode.length, *key), ())]
        for record in records + [record for record in named if table not in _recipes(record)]:
            same = {name: part for name, part in record.parts.items() if _content(part) in today}
            parts = {name: replace(part, digest=today[_content(part)]) for name, part in same.items()}
            yield record.source == episode.source, record, parts

    def cache_digests(self, episodes: Iterable[Episode]) -> None:
        """For a build that publishes nothing, so that files that were only touched are not read again."""
        digests: dict[str, str] = {}
        for episode in episodes:
            known = self.digests(episode)
            digests |= {fingerprint(*_key(episode, episode.recipes[part])): known[part] for part in known}
        for key in (key for key in digests if key not in self._cached_digests):
            self._cached_digests.put(key, digests[key])
        self._cached_digests.save(digests)

    def take_checksums(self, files: Collection[SourceFile], workers: Workers) -> None:
        """Of the files that are copied. Each is read only when its signature is new."""
        tasks = {file.signature: ChecksumTask(file.location) for file in files if not file.checksum}
        checksums = self._cache.run("checksums", str, tasks, lambda missing: workers.map(missing, light=True))
        self._source_files = {
            file.alias: (file.location, file.checksum or str(checksums[file.signature])) for file in files
        }
        self.shareable = {file.location for file in files if file.is_shareable}

    def twins(self, episode: Episode) -> list[list[EpisodeRecord]]:
        """The records made from the same content, as far as their recipes allow a comparison.

        Thousands may be alike, so they come in lists that all such episodes share, with those of its name first.
        """
        digests = self._contents(episode)

        def content(record: EpisodeRecord, recipes: Collection[str]) -> object:
            return record.length, frozenset(pair for pair in map(_content, record.parts.values()) if pair[0] in recipes)

        named, others = [], []
        for recipes, records in self._by_recipes.items():
            if not (common := recipes.intersection(digests)):
                continue
            if (recipes, common) not in self._twins:
                by_content = self._twins.setdefault((recipes, common), {})
                for record in records:
                    by_content.setdefault(content(record, common), []).append(record)
            wanted = episode.length, frozenset((recipe, digests[recipe]) for recipe in common)
            alike = (record for record in self._by_source.get(episode.source, ()) if _recipes(record) == recipes)
            named += [record for record in alike if content(record, common) == wanted]
            others.append(self._twins[recipes, common].get(wanted, []))
        return [named, *others]

    def shares_a_part(self, episode: Episode, record: EpisodeRecord) -> bool:
        return not self._contents(episode).items().isdisjoint(map(_content, record.parts.values()))

    def _contents(self, episode: Episode) -> dict[str, str]:
        return {unlabelled(episode.recipes[part]): digest for part, digest in self.digests(episode).items()}

    def reusable(self, episode: Episode) -> EpisodeRecord:
        """The episode with the parts that need not be made, and the warnings from when they were."""
        parts, warnings = {}, dict[Remark, None]()
        for name, digest in self.digests(episode).items():
            wanted = episode.recipes[name], digest
            alike = itertools.islice(self._alike(episode, *wanted), 1 if self.force else None)
            for record in itertools.chain.from_iterable(alike):
                candidates = filter(None, (record.parts.get(name), *record.parts.values()))
                part = next((part for part in candidates if (part.recipe, part.digest) == wanted), None)
                if not part or record.length != episode.length:
                    continue
                is_fresh = self._is_unpublished(part) and _state(record) == _state(episode)
                if (not self.force or is_fresh) and self.is_intact(part):
                    parts[name] = part
                    warnings |= dict.fromkeys(record.warnings if {*record.parts} <= {TABLE, *episode.features} else ())
                    break
        parts |= {name: self._copied(episode, copy) for name, copy in episode.copies.items()}
        return episode.record(parts, warnings)

    def _alike(self, episode: Episode, recipe: str, digest: str) -> Iterator[list[EpisodeRecord]]:
        """A published part comes before a staged one, which would have to be packed."""
        named = self._by_source.get(episode.source, ())
        yield sorted(named, key=lambda record: any(map(self._is_unpublished, record.parts.values())))
        yield self._by_part.get((episode.length, unlabelled(recipe), digest), [])

    def _is_unpublished(self, part: Part) -> bool:
        return part.is_staged or part.file in self._source_files

    def _copied(self, episode: Episode, copy: Copy) -> Part:
        span = copy.start, copy.stop
        by_place = fingerprint(self.locate(copy.file.alias)[1], *span, episode.length)
        named = (part for record in self._by_source.get(episode.source, ()) for part in record.parts.values())
        same = (part for part in named if part.id == by_place or (copy.digest and part.digest == copy.digest))
        twin = None if self.force else self._copies.get(copy.digest or by_place)
        # Two episodes must not point to the same frames, so another's video is taken only if it can be cut out.
        published = None if self.force else next(same, twin if copy.header else None)
        if published and self.is_intact(published):
            return replace(published, digest=copy.digest)
        pictures = twin.pictures if twin else {"": copy.pictures} if copy.pictures else {}
        part = Part(copy.digest or by_place, COPIED, copy.digest, copy.file.alias, 0, copy.size, copy.header, pictures)
        return replace(part, span=span, margins=copy.margins)

    def is_intact(self, part: Part) -> bool:
        if part.file in self._source_files:
            return True
        if not part.is_staged:
            return bool(self._published and self._published.is_intact(part.file))
        if part.file not in self._intact_staged:
            file = self.folder / part.file
            self._intact_staged[part.file] = file.exists() and file.checksum() == part.id
        return self._intact_staged[part.file]

    def locate(self, path: str) -> tuple[Location, str]:
        """Where the file that a part names lies: published, in the source, or staged. And its checksum, if known."""
        if self._published and path in self._published.root.files:
            return self._published.folder / path, self._published.root.files[path].checksum
        return self._source_files.get(path) or (self.folder / path, "")


def _is_sampled(part: Part) -> bool:
    return part.digest.startswith(SAMPLED)


def _recipes(record: EpisodeRecord) -> frozenset[str]:
    return frozenset(unlabelled(part.recipe) for part in record.parts.values())


def _content(part: Part) -> tuple[str, str]:
    return unlabelled(part.recipe), part.digest


def _state(episode: Episode | EpisodeRecord) -> tuple[str, str, str]:
    return episode.source, episode.signature, episode.reading


def _key(episode: Episode | EpisodeRecord, recipe: str) -> _Key:
    return episode.source, episode.signature, episode.reading, episode.length, unlabelled(recipe)
