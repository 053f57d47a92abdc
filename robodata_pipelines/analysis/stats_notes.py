"""Keeps what was measured of each full run of episodes, so that an append measures only the last one."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np

from robodata_pipelines.dataset.table_stats import Moments, Portion
from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.manifest.records import FileRecord
from robodata_pipelines.release import release
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.store import Store

_MOMENTS = len(fields(Moments))
_DIGEST_BYTES = Hasher().digest_size
"""A note is the digest of an npz file, and then that file."""


@dataclass
class StatsNotes:
    """A note is named by what was measured, so none can be out of date. Without a folder, none is kept."""

    folder: Location | None = None
    checksums: Mapping[str, str] = field(default_factory=dict)
    """Of the data files, by path."""
    afresh: bool = False
    _used: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, store: Store, files: Mapping[str, FileRecord], afresh: bool) -> Self:
        return cls(store.cache / "stats", {path: file.checksum for path, file in files.items()}, afresh)

    def _name(self, key: object) -> str:
        self._used.add(name := f"{fingerprint(release(), key)}.note")
        return name

    def read(self, key: object) -> dict[str, Portion]:
        """By feature. Empty if the note is absent or damaged."""
        name = self._name(key)
        content = (self.folder / name).read_if_present() if self.folder and not self.afresh else None
        if not content or Hasher(packed := content[_DIGEST_BYTES:]).digest() != content[:_DIGEST_BYTES]:
            return {}
        note = np.load(io.BytesIO(packed))
        return {feature: _portion(note, number) for number, feature in enumerate(note["features"].tolist())}

    def write(self, key: object, portions: Mapping[str, Portion]) -> None:
        if self.folder is None:
            return
        arrays = {"features": np.array(list(portions))}
        for number, one in enumerate(portions.values()):
            arrays[f"episodes{number}"] = np.concatenate([list(vars(one.moments).values()), one.levels])
            arrays |= {f"points{number}": one.points, f"weights{number}": one.weights}
            arrays[f"sampled{number}"] = np.array(one.sampled_rows)
        np.savez(packed := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        (self.folder / self._name(key)).write_bytes(Hasher(packed.getbuffer()).digest() + packed.getvalue())

    def tidy(self) -> None:
        """Removes the notes that were not asked for."""
        if self.folder and self._used:
            for name in self.folder.children().keys() - self._used:
                (self.folder / name).remove()


def _portion(note: np.lib.npyio.NpzFile, number: int) -> Portion:
    episodes, points, weights, sampled = (
        note[f"{key}{number}"] for key in ("episodes", "points", "weights", "sampled")
    )
    moments = Moments(episodes[0].astype(np.int64), *episodes[1:_MOMENTS])
    return Portion(moments, episodes[_MOMENTS:], points, weights, int(sampled))
