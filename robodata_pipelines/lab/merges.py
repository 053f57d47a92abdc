"""A lab's merges: which datasets and paths each holds, what is stale of it, and building it."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property

from robodata_pipelines.engine.output import RunOptions
from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.assets import LEROBOT, MERGED, marks_of
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.outputs import read_output, record
from robodata_pipelines.lab.situation import summary
from robodata_pipelines.lab.staleness import MergeSituation, Recordings, export_marks
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.root import BuildInputs
from robodata_pipelines.operations.export import build_export
from robodata_pipelines.operations.holdout import held_out_place
from robodata_pipelines.operations.members import Found, by_name, find_paths, open_members
from robodata_pipelines.operations.merge import build_merge
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.discovery import discover, natural
from robodata_pipelines.recordings.formats import stem
from robodata_pipelines.remarks import Remark, render, warning
from robodata_pipelines.settings.merges import MemberSpec
from robodata_pipelines.storage.places import current_root


class LabMerge:
    """One entry of `merges`, as the lab is now."""

    def __init__(self, lab: LabConfig, key: str) -> None:
        self.lab, self.key, self.entry = lab, key, lab.merge(key)
        self.place, self.exported = (lab.output / kind / key for kind in ("merged", "exported"))
        self._remarks: list[Remark] = []

    def _keys(self, wish: MemberSpec) -> list[str]:
        """The lab's datasets that a wish names, archived ones too. A path names none."""
        names: dict[str, tuple[str, ...]] = {key: (key, stem(name), name) for key, name in self.lab.entries.items()}
        names |= {key: (key,) for key in self.lab.published if key not in names}
        fitting = (
            key for key, own in names.items() if any(one == wish.text or fnmatchcase(one, wish.text) for one in own)
        )
        return sorted(fitting, key=natural)

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(key for wish in self.entry.members for key in self._keys(wish)))

    @cached_property
    def _found(self) -> list[Found]:
        found = []
        for wish in self.entry.members:
            if "/" in wish.text:
                found += find_paths(wish, self.lab.settings.storage_options, self.lab.file.parent)
            elif not (keys := self._keys(wish)):
                raise RobodataError(
                    f"{wish.layer.where(())}: there is no dataset '{wish.text}'. For a folder beside robodata.yaml, "
                    f"write ./{wish.text}. {suggest(wish.text, self.lab.entries)}"
                )
            else:
                found += filter(None, (self._own(key, wish, len(keys) > 1 or "*" in wish.text) for key in keys))
        if not found:
            raise RobodataError(
                f"No member of the merge '{self.key}' is built yet. List some under `from`, and build them."
            )
        return found

    def _own(self, key: str, wish: MemberSpec, may_lack: bool) -> Found | None:
        home, crop = (self.lab.output / kind / key for kind in ("lerobot", "cropped"))
        if not is_published(home):
            text = f"The dataset {key} is not built yet. Its last run in Dagster, or `robodata build {key}`, says why."
            if not may_lack:
                raise RobodataError(text)
            self._remarks.append(warning("unbuilt_member", text))
            return None
        if self.entry.settings.cropped and not is_published(crop):
            raise RobodataError(
                f"The merge says `cropped: true`, but {key} has no crop. Build it, or remove `cropped`."
            )
        return Found(crop if self.entry.settings.cropped else home, (wish.layer,), home)

    def look_around(self, thorough: bool = False) -> MergeSituation:
        states, times = {}, [0.0]
        for name, one in by_name(self._found).items():
            settings = self.entry.for_member(name, current_root(one.location), one.layers)
            if one.home:
                output = read_output(one.location)
                state, times = Recordings(signature=output.state, quiet=output.state), [*times, output.time]
            else:
                state = summary(discover(current_root(one.location)), self.lab.settings.settle_seconds)
            states[name] = state, marks_of(LEROBOT, settings)
        members = Recordings(
            signature=fingerprint({name: (state.signature, marks) for name, (state, marks) in states.items()}),
            quiet=fingerprint({name: (state.quiet, marks) for name, (state, marks) in states.items()}),
            is_busy=any(state.is_busy for state, _ in states.values()),
            modified=max(*times, *(state.modified for state, _ in states.values())),
        )
        values = self.entry.settings.model_dump(
            mode="json", exclude_defaults=True, exclude={"keep_versions", "export"}, by_alias=True
        )
        values |= {"relative_actions": True} if self.entry.settings.stats.chooses_actions else {}
        return MergeSituation(
            settings={key: fingerprint(value)[:16] for key, value in values.items()},
            members=members,
            merged=read_output(self.place, "merge", thorough=thorough),
            held_out=read_output(held_out_place(self.place), thorough=thorough),
            exported=read_output(self.exported, "export", thorough=thorough) if self.entry.settings.export else None,
        )

    def build(
        self, settles: bool, progress: OnProgress | None, force: bool = False, allow_removal: bool = False
    ) -> tuple[BuildResult, BuildInputs]:
        lab, before = self.lab.settings, self.look_around()
        members = open_members(self._found, self.entry, self.key, lab.settle_seconds if settles else 0)

        def inputs(remarks: Sequence[Remark]) -> BuildInputs:
            """From before the work, so that whatever changes during it makes the merge stale."""
            has_side = bool(self.entry.settings.holdout) and is_published(held_out_place(self.place))
            found = BuildInputs(
                before.members.signature, dict(before.settings), quiet=before.members.quiet, has_holdout=has_side
            )
            return replace(found, may_grow=any(one.source.may_grow for one in members.members)).with_outcome(remarks)

        run = RunOptions(force, lab.workers, lab.scheduler, progress, allow_removal, inputs=inputs)
        built = build_merge(members, self.entry.settings, self.place, run)
        record(self.place, "merge", recorded := inputs(built._remarks))
        return render(built, [*self._remarks, *built._remarks]), recorded

    def export(self, progress: OnProgress | None, force: bool = False) -> BuildResult:
        lab, now = self.lab.settings, self.look_around()
        if not now.merged.version:
            raise RobodataError(f"{self.place} is not built yet. Materialize {MERGED} first.")
        inputs = BuildInputs(now.merged.state, export_marks(now))
        run = RunOptions(force, lab.workers, lab.scheduler, progress, inputs=lambda _: inputs)
        built = build_export(self.place, self.exported, self.entry.shared.only("keep_versions", "modality"), run)
        record(self.exported, "export", inputs)
        return built
