"""A lab's merges: which datasets and paths each holds, what is stale of it, and building it."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property

from robodata_pipelines.engine.result import BuildResult
from robodata_pipelines.engine.run import RunOptions
from robodata_pipelines.errors import RobodataError, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.lab.datasets import summarize
from robodata_pipelines.lab.outputs import last_inputs, last_request, read_output, record
from robodata_pipelines.lab.staleness import LEROBOT, MERGED, ListingSummary, MergeState, fingerprints_of
from robodata_pipelines.lab.watching import FolderWatch
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.manifest.root import BuildInputs
from robodata_pipelines.operations import merge
from robodata_pipelines.operations.builds import build_export
from robodata_pipelines.operations.recall import Asked
from robodata_pipelines.progress import OnProgress
from robodata_pipelines.recordings.discovery import discover
from robodata_pipelines.recordings.formats import stem
from robodata_pipelines.recordings.ordering import natural
from robodata_pipelines.remarks import Remark, render, warning
from robodata_pipelines.settings.decisions import REVIEW
from robodata_pipelines.settings.folders_above import files_above
from robodata_pipelines.settings.layers import Layer, validate
from robodata_pipelines.settings.merge_options import MergeSettings
from robodata_pipelines.settings.merges import MemberSpec
from robodata_pipelines.settings.request import Request
from robodata_pipelines.sources.upstream import held_out_place, is_held_out_side
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root


class LabMerge:
    """One entry of `merges`, as the lab is now."""

    def __init__(self, lab: LabConfig, key: str) -> None:
        self.lab, self.key, self.entry = lab, key, lab.merge(key)
        self.place, self.exported = (lab.output / kind / key for kind in ("merged", "exported"))
        self.held_out = held_out_place(self.place)
        self._remarks: list[Remark] = []

    def _keys(self, spec: MemberSpec) -> list[str]:
        """The lab's datasets that an entry of `from` names, archived ones too. A path names none."""
        names: dict[str, tuple[str, ...]] = {key: (key, stem(name), name) for key, name in self.lab.entries.items()}
        names |= {key: (key,) for key in self.lab.published if key not in names}
        keys = [key for key in names if any(name == spec.text or fnmatchcase(name, spec.text) for name in names[key])]
        return sorted(keys, key=natural)

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(key for spec in self.entry.members for key in self._keys(spec)))

    @cached_property
    def _places(self) -> list[merge.MemberPlace]:
        places = []
        for spec in self.entry.members:
            if "/" in spec.text:
                places += merge.find_paths(spec, self.lab.settings.storage_options, self.lab.file.parent)
            elif not (keys := self._keys(spec)):
                raise RobodataError(
                    f"{spec.layer.where(())}: there is no dataset '{spec.text}'. For a folder beside robodata.yaml, "
                    f"write ./{spec.text}. {suggest(spec.text, self.lab.entries)}"
                )
            else:
                places += filter(None, (self._lab_member(key, spec, len(keys) > 1 or "*" in spec.text) for key in keys))
        if not places:
            raise RobodataError(
                f"No member of the merge '{self.key}' is built yet. List some under `from`, and build them."
            )
        return places

    def _lab_member(self, key: str, spec: MemberSpec, may_lack: bool) -> merge.MemberPlace | None:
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
        return merge.MemberPlace(crop if self.entry.settings.cropped else home, (spec.layer,), home)

    def _watch(self, waits: bool) -> FolderWatch:
        """The lab's own datasets are published whole, and have waited for their folders already."""
        has_folders = any(not place.home for place in self._places)
        return FolderWatch.of(self.place, "merge", self.lab.settings.settle_seconds if waits and has_folders else 0)

    def read_state(self, thorough: bool = False, waits: bool = True) -> MergeState:
        """Unless it `waits`, files that are missing count as gone for good."""
        listings, settings, folders = {}, {}, {}
        for name, member in merge.by_name(self._places).items():
            root = current_root(member.location)
            settings[name] = fingerprints_of(LEROBOT, own := self.entry.for_member(name, root, member.layers))
            if member.home:
                output = read_output(member.location)
                state = output.state + self._unapplied_reviews(member.home)
                listings[name] = ListingSummary(signature=state, quiet=state, modified=output.time)
            else:
                folders[name] = root, (listing := discover(root, own.episode_folders))
                listings[name] = summarize(listing, self.lab.settings.settle_seconds)
        members = ListingSummary(
            signature=fingerprint({name: (listings[name].signature, settings[name]) for name in listings}),
            quiet=fingerprint({name: (listings[name].quiet, settings[name]) for name in listings}),
            is_busy=any(listing.is_busy for listing in listings.values()),
            modified=max(listing.modified for listing in listings.values()),
            folders=self._watch(waits).look(folders),
        )
        values = self.entry.settings.model_dump(
            mode="json", exclude_defaults=True, exclude={"keep_versions", "export"}, by_alias=True
        )
        values |= self.entry.settings.model_dump(mode="json", include={"holdout"}, exclude_unset=True)
        values |= {"relative_actions": True} if self.entry.settings.stats.chooses_actions else {}
        return MergeState(
            settings={key: fingerprint(value)[:16] for key, value in values.items()},
            members=members,
            merged=read_output(self.place, "merge", thorough=thorough),
            held_out=read_output(self.held_out, thorough=thorough),
            exported=read_output(self.exported, "export", thorough=thorough) if self.entry.settings.export else None,
        )

    def _unapplied_reviews(self, dataset: Location) -> str:
        """A fingerprint of those that may concern the merge, though they give that dataset no new version."""
        raw, files = self.lab.raw / self.lab.entries.get(dataset.name, dataset.name), [current_root(dataset) / REVIEW]
        if self.entry.settings.keep_missing or dataset.name not in self.lab.entries:
            files += [raw / REVIEW, *(above.file for above in files_above(raw, is_recording=False))]
        signatures = [entry.signature for file in files if (entry := file.entry())]
        return fingerprint(signatures)[:8] if signatures else ""

    def build(
        self, settles: bool, progress: OnProgress | None, force: bool = False, allow_removal: bool = False
    ) -> tuple[BuildResult, BuildInputs]:
        lab, waits = self.lab.settings, settles and not allow_removal
        watch, before = self._watch(waits), self.read_state(waits=waits)
        before.members.folders.require_whole()
        may_remove = before.members.folders.may_remove and (watch.has_vanished or not watch.seconds)
        source = merge.open_members(self._places, self.entry, self.key, lab.settle_seconds if settles else 0)

        def inputs(remarks: Sequence[Remark]) -> BuildInputs:
            """From before the work, so that whatever changes during it makes the merge stale."""
            has_side = is_held_out_side(self.held_out)
            may_grow = any(member.source.may_grow for member in source.members)
            listed = BuildInputs(before.members.signature, before.settings, quiet=before.members.quiet)
            return replace(listed, may_grow=may_grow, has_holdout=has_side).with_outcome(remarks)

        def confirmed(remarks: Sequence[Remark]) -> BuildInputs:
            folders = {member.name: member.source for member in source.members if not member.home}
            watch.confirm({name: (folder.location, folder.listing) for name, folder in folders.items()}, may_remove)
            return inputs(remarks)

        run = RunOptions(force, lab.workers, lab.scheduler, progress, allow_removal, inputs=confirmed)
        # A command's --holdout holds until robodata.yaml gives another.
        last, share = last_inputs(self.place, "merge"), last_request(self.place).flags.get("holdout")
        holds = share is not None and last and last.settings.get("holdout") == before.settings.get("holdout")
        flags = Layer(f"What {self.place} remembers", {"holdout": share} if holds else {})
        settings = validate(MergeSettings, [flags]) if holds else self.entry.settings
        run = replace(run, waits_for_vanished=not may_remove, request=Request(flags=dict(flags.values)))
        built = merge.build_merge(source, settings, self.place, run)
        record(self.place, "merge", recorded := inputs(built._remarks))
        return watch.explained(render(built, [*self._remarks, *built._remarks])), recorded

    def export(self, progress: OnProgress | None, force: bool = False) -> BuildResult:
        lab, state = self.lab.settings, self.read_state()
        if not state.merged.version:
            raise RobodataError(f"{self.place} is not built yet. Materialize {MERGED} first.")
        inputs = BuildInputs(state.merged.state, state.export_settings)
        run = RunOptions(force, lab.workers, lab.scheduler, progress, inputs=lambda _: inputs)
        built = build_export(self.place, self.exported, Asked(self.entry.shared.only("keep_versions", "modality")), run)
        record(self.exported, "export", inputs)
        return built
