"""What an output remembers only to save time. Every value lies under a key of all that it depends on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.dataset.tables import read_table, to_arrow
from robodata_pipelines.errors import RobodataError, StorageError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.release import release
from robodata_pipelines.serialization import dump, load
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Failure, Task

Value = TypeVar("Value")


class CacheTable(Generic[Value]):
    """One file of the cache. A value is parsed only when it is asked for. A damaged file counts as empty."""

    def __init__(self, cache: "Cache", name: str, kind: type[Value]) -> None:
        self._file, self._kind = cache.folder / f"{name}.parquet" if cache.folder and cache.writes else None, kind
        self._rows: dict[str, int] = {}
        self._new: dict[str, bytes] = {}
        self._values = pa.chunked_array([], pa.large_binary())
        try:
            table = read_table(cache.folder / f"{name}.parquet") if cache.folder and cache.reads else None
        except StorageError:
            raise
        except RobodataError:
            return
        if table and table.schema.metadata == {b"release": release().encode()}:
            self._values = table["value"]
            self._rows = {key: row for row, key in enumerate(table["key"].to_numpy().tolist())}

    def __contains__(self, key: str) -> bool:
        return key in self._rows or key in self._new

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows | self._new)

    def get(self, key: str) -> Value | None:
        content: Any = self._new.get(key) or (self._values[self._rows[key]].as_py() if key in self._rows else None)
        return content if self._kind is bytes or content is None else load(content, self._kind)

    def put(self, key: str, value: Value) -> None:
        self._new[key] = value if isinstance(value, bytes) else dump(value, self._kind)

    def save(self, keys: Iterable[str]) -> None:
        """Keeps only the values of these keys."""
        wanted = [key for key in keys if key in self]
        old, new = [key for key in wanted if key not in self._new], [key for key in wanted if key in self._new]
        if self._file is None or not (new or len(old) < len(self._rows)):
            return
        kept = self._values.take(to_arrow(np.array([self._rows[key] for key in old], np.int64)))
        values = pa.chunked_array([*kept.chunks, pa.array([self._new[key] for key in new], pa.large_binary())])
        table = pa.table([pa.array(old + new, pa.string()), values], ["key", "value"], metadata={"release": release()})
        # Whoever writes without the lock may find its temporary file cleared away by a build.
        with suppress(FileNotFoundError), self._file.writing() as path:
            options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
            pq.write_table(table, path, row_group_size=5000, compression="zstd", **options)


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
        """Each task's result, by its key. Only those that the table lacks are run."""
        if not tasks:
            return {}
        table = self.table(name, kind)
        results: dict[str, Value | Failure] = {key: value for key in tasks if (value := table.get(key)) is not None}
        missing = [key for key in tasks if key not in results]
        for key, result in zip(missing, run([tasks[key] for key in missing]), strict=True):
            results[key] = result
            if not isinstance(result, Failure):
                table.put(key, result)
        if missing:
            table.save(table)
        return results
