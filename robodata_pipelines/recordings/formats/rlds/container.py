"""One shard of an RLDS dataset."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.container import MAX_OBJECTS, Container, Stored, Tree, plain, reading
from robodata_pipelines.recordings.formats.rlds.conventions import convention_for
from robodata_pipelines.recordings.formats.rlds.description import FEATURES, INFO, Feature, read_features, read_info
from robodata_pipelines.recordings.formats.rlds.example import Values, lists_in
from robodata_pipelines.recordings.formats.rlds.records import Record, RecordFile
from robodata_pipelines.recordings.formats.rlds.steps import NoArrayError, Rows, step_count
from robodata_pipelines.storage.location import Location

_Form = dict[str, tuple[int, ...] | str]
"""By key, of what only a record can tell: the shape of a row, or why the key may make no feature."""


class RldsContainer(Container):
    """It holds one record at a time. An array's path starts with its record's place, so reading needs no search."""

    name, known_as, is_sharded = "rlds", "RLDS", True
    file_pattern = re.compile(r"\.tfrecord-\d+(-of-\d+)?$")
    described_by = FEATURES, INFO

    @staticmethod
    def split_of(name: str) -> str:
        return match[1] if (match := re.search(r"-(\w+)\.tfrecord-[^/]*$", name)) else ""

    @staticmethod
    def shards_in(folder: Location) -> list[str]:
        return list(read_info(folder).shards)

    def _open_file(self) -> None:
        self._file, self._features = RecordFile(self.location), read_features(self.location.parent)
        self._by_key = {feature.key: feature for feature in self._features if feature.is_per_step}
        self._opened: _OpenRecord | None = None

    def close(self) -> None:
        self._file.close()
        self._opened = None

    def _open(self, record: Record, checks: bool = False) -> "_OpenRecord":
        checks = checks or not self.skims
        if not self._opened or self._opened.record != record or checks > self._opened.is_checked:
            self._opened = None
            self._opened = _OpenRecord(self._file, record, self._features, checks)
        return self._opened

    @contextmanager
    def _blaming_damage(self, record: Record) -> Iterator[None]:
        """Whatever is odd in a record that was only skimmed, a wrong checksum is the better explanation."""
        try:
            with reading("its record"):
                yield
        except BadEpisodeError:
            if self.skims:
                self._open(record, checks=True)
            raise

    def _rows(self, path: str) -> Rows:
        return self._open(_record_of(path)).rows(self._by_key[path.partition("/")[2]])

    def _stored(self, path: str) -> Stored:
        rows = self._rows(path)
        return Stored(self.file, path, (rows.count, *rows.shape), rows.dtype).checked()

    def _slice(self, path: str, start: int, stop: int) -> Array:
        with self._blaming_damage(_record_of(path)):
            return self._rows(path).read(start, stop)

    def tree(self) -> Tree:
        info, entry = read_info(self.location.parent), self.location.entry()
        if self.location.name not in info.shards:
            raise BadEpisodeError(f"the {INFO} beside it lists no such shard. Fetch its own, or remove the shard")
        convention = convention_for(info.name, self._features)
        layout = f"RLDS, by the conventions of {convention.name}" if convention.name else "RLDS"
        tree, usual = Tree(layout=layout, convention=convention), _Form()
        records = self._file.records(entry.size if entry else 0, info.shards[self.location.name])
        if len(records) * len(self._features) > MAX_OBJECTS:
            raise BadEpisodeError(f"it holds more than the limit of {MAX_OBJECTS:,} arrays. Write smaller shards")
        for label, record in ((str(number), record) for number, record in enumerate(records)):
            try:
                if isinstance(record, str):
                    raise BadEpisodeError(record)
                with self._blaming_damage(record):
                    # An episode that is unlike the others can cost them a feature, so damage must not be the cause.
                    if (form := self._open(record).form) != usual:
                        self._open(record, checks=True)
                    self._add(tree, label, self._open(record))
                    usual = form
            except BadEpisodeError as error:
                tree.episodes[label] = str(error)
        return tree

    def _add(self, tree: Tree, label: str, opened: "_OpenRecord") -> None:
        arrays, attrs, convention = {}, dict[str, Any](), tree.convention
        for feature in self._features:
            key, path = feature.key, f"{opened.record.start}-{opened.record.stop}/{feature.key}"
            try:
                if not feature.is_per_step:
                    attrs[key] = opened.attribute(feature)
                    continue
                arrays[key] = self._stored(path)
            except NoArrayError as reason:
                tree.skipped[key] = str(reason)
                continue
            if feature.kind == "image" and arrays[key].dtype == object and min(feature.shape, default=0) > 0:
                tree.pictures[path] = (*feature.shape, 1)[:3], feature.dtype
            tree.bgr.update([path] * (key in convention.bgr))
        if convention.success and (noted := attrs.get(convention.success[0])):
            attrs["success"] = convention.success[1] in str(noted)
        tree.episodes[label] = arrays
        tree.attrs[label] = attrs | ({"split": split} if (split := self.split_of(self.file)) else {})


def _record_of(path: str) -> Record:
    return Record(*map(int, path.partition("/")[0].split("-")))


class _OpenRecord:
    """Read whole and checked; or else skimmed, which reads only what is asked for."""

    def __init__(self, file: RecordFile, record: Record, features: list[Feature], is_checked: bool) -> None:
        self.record, self.is_checked, self._file, self._features = record, is_checked, file, features
        self._payload, self._rows = file.payload(record) if is_checked else None, dict[str, Rows]()

    @cached_property
    def _lists(self) -> dict[str, Values]:
        if (payload := self._payload) is None:
            return lists_in(self._file.read, self.record.start, self.record.stop)
        return lists_in(lambda start, stop: payload[start:stop], 0, len(payload))

    @cached_property
    def _steps(self) -> int:
        return step_count(self._features, self._lists)

    def rows(self, feature: Feature) -> Rows:
        if feature.path not in self._rows:
            self._rows[feature.path] = Rows(feature, self._lists, self._steps if feature.is_per_step else 1)
        return self._rows[feature.path]

    def attribute(self, feature: Feature) -> Any:
        if feature.sequences or feature.kind == "image" or feature.shape not in ((), (1,)):
            raise NoArrayError("it is neither a single value nor one for each step")
        return plain(self.rows(feature).read(0, 1).item())

    @property
    def form(self) -> _Form:
        """Empty if all is as features.json says."""
        form: _Form = {} if self._steps else {"": "no steps"}
        for feature in (feature for feature in self._features if feature.is_per_step and feature.kind):
            try:
                rows = self.rows(feature)
                if feature.sequences > 1 or -1 in feature.shape:
                    form[feature.key] = rows.shape
                elif feature.kind != "image" and rows.dtype == object and not _are_texts(rows):
                    form[feature.key] = "no texts"
            except NoArrayError as reason:
                form[feature.key] = str(reason)
        return form


def _are_texts(rows: Rows) -> bool:
    """By the first row, which also decides what the survey takes them for."""
    return all(content.decode(errors="ignore").encode() == content for content in rows.read(0, min(rows.count, 1)).flat)
