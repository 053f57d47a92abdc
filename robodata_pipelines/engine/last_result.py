"""Answers a build at once if nothing that it would read has changed since the last one."""

from dataclasses import dataclass, replace

from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import dump, load
from robodata_pipelines.release import release
from robodata_pipelines.remarks import Level, Remark, render
from robodata_pipelines.storage.store import Store

_NOTE = "last-result.json"
_OF_ONE_RUN = (
    *("settings_changed", "replaced", "corrected", "repaired", "undropped", "not_pruned", "not_trimmed"),
    *("not_finite", "relative_actions", "merged_quantiles", "sampled_quantiles"),
)
"""A build that has nothing to write, and so measures nothing, makes none of these remarks."""


@dataclass(frozen=True)
class _Note:
    """A result, under a fingerprint of the input and the output that it is true of."""

    key: str
    result: BuildResult
    remarks: list[Remark]


@dataclass(frozen=True)
class LastResult:
    """`mark` is a fingerprint of the input and its settings, from before the build. Without one, nothing is noted."""

    store: Store
    mark: str

    def _key(self) -> str:
        root = self.store.current()
        files = {path: entry.link_signature for path, entry in root.walk().items()} if root else None
        return fingerprint(release(), self.mark, str(self.store.location), files)

    def recall(self) -> BuildResult | None:
        note = load((self.store.cache / _NOTE).read_if_present(), _Note) if self.mark else None
        return render(note.result, note.remarks) if note and note.key == self._key() else None

    def keep(self, result: BuildResult) -> None:
        """Not if an episode is left over, since time or another try can change that."""
        is_held = any(one.kind == "held_open" for one in result._remarks)
        if self.mark and not (result.rejected or result.waiting or is_held):
            remarks = [one for one in result._remarks if one.kind not in _OF_ONE_RUN or one.level == Level.FINDING]
            again = replace(result, status="skipped", converted=0, converted_frames=0, reused=result.episodes, moved=[])
            (self.store.cache / _NOTE).write_bytes(dump(_Note(self._key(), render(again, []), remarks)))
