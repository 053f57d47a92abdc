"""What an output remembers only to save time. Every value lies under a key of all that it depends on."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.release import release
from robodata_pipelines.serialization import dump, load
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Failure, Task

Value = TypeVar("Value")
_GROUP_ROWS = 1000


class CacheTable(Generic[Value]):
    """One file of the cache. A value is unpacked only when it is asked for. A damaged file counts as empty."""

    def __init__(self, cache: "Cache", name: str, kind: type[Value]) -> None:
        file, self._kind = cache.folder / f"{name}.table" if cache.folder else None, kind
        self._file = file if cache.writes else None
        self._rows: dict[str, int] = {}
        self._new: dict[str, bytes] = {}
        self._groups: dict[int, pa.ChunkedArray] = {}
        content = (file.read_if_present() if file and cache.reads else None) or b""
        # The file ends with a checksum of the rest.
        if content and Hasher(stored := content[:-16]).digest() == content[-16:]:
            self._stored = pq.ParquetFile(pa.BufferReader(stored))
            if self._stored.schema_arrow.metadata == {b"release": release().encode()}:
                keys = self._stored.read(["key"], use_threads=False)["key"].to_numpy().tolist()
                self._rows = {key: row for row, key in enumerate(keys)}

    def __contains__(self, key: str) -> bool:
        return key in self._rows or key in self._new

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows | self._new)

    def get(self, key: str) -> Value | None:
        content: Any = self._new.get(key)
        if content is None and key in self._rows:
            group, row = divmod(self._rows[key], _GROUP_ROWS)
            if group not in self._groups:
                self._groups[group] = self._stored.read_row_group(group, ["value"], use_threads=False)["value"]
            content = self._groups[group][row].as_py()
        return content if self._kind is bytes or content is None else load(content, self._kind)

    def put(self, key: str, value: Value) -> None:
        self._new[key] = value if isinstance(value, bytes) else dump(value, self._kind)

    def save(self, keys: Iterable[str]) -> None:
        """Keeps only the values of these keys."""
        wanted = set(keys)
        old, new = (self._rows.keys() & wanted) - self._new.keys(), [key for key in self._new if key in wanted]
        if self._file is None or not (new or len(old) < len(self._rows)):
            return
        batches = self._stored.iter_batches(_GROUP_ROWS, use_threads=False) if old else ()
        stored = (row for batch in batches for row in zip(*batch.to_pydict().values(), strict=True) if row[0] in old)
        rows, file = itertools.chain(stored, ((key, self._new[key]) for key in new)), pa.BufferOutputStream()
        schema = pa.schema({"key": pa.string(), "value": pa.large_binary()}, {"release": release()})
        with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False, write_statistics=False) as writer:
            while group := list(itertools.islice(rows, _GROUP_ROWS)):
                writer.write_table(pa.table(list(zip(*group, strict=True)), schema=schema))
        content = bytes(file.getvalue())
        # Whoever writes without the lock may find its temporary file cleared away by a build.
        with suppress(FileNotFoundError):
            self._file.write_bytes(content + Hasher(content).digest())


@dataclass(frozen=True)
class Cache:
    """A folder of tables. `force` reads none of them, and a dry run writes none."""

    folder: Location | None = None
    reads: bool = True
    writes: bool = True

    def of_member(self, name: str) -> Self:
        return replace(self, folder=self.folder and self.folder / f"member-{fingerprint(name)}")

    def table(self, name: str, kind: type[Value]) -> CacheTable[Value]:
        return CacheTable(self, name, kind)

    def run(
        self,
        name: str,
        kind: type[Value],
        tasks: Mapping[str, Task[Value | Failure]],
        run: Callable[[list[Any]], list[Any]],
    ) -> dict[str, Value | Failure]:
        """Each task's result, by its key. Only those that the table lacks are run.

        The tasks may be only some of the table's. So a result stays until another of its subject replaces it.
        """
        if not tasks:
            return {}
        table = self.table(name, kind)
        stored = {key: f"{fingerprint(task.subject)[:16]} {key}" for key, task in tasks.items()}
        found = {key: table.get(stored[key]) for key in tasks}
        results: dict[str, Value | Failure] = {key: value for key, value in found.items() if value is not None}
        missing = [key for key in tasks if key not in results]
        for key, result in zip(missing, run([tasks[key] for key in missing]), strict=True):
            results[key] = result
            if not isinstance(result, Failure):
                table.put(stored[key], result)
        if missing:
            subjects = {key.partition(" ")[0] for key in stored.values()}
            table.save([*stored.values(), *(key for key in table if key.partition(" ")[0] not in subjects)])
        return results
