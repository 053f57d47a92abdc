"""Episodes from a LeRobot dataset. Video that no setting touches is offered for copying."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from typing import Self

import numpy as np

from robodata_pipelines.analysis.checks import declares
from robodata_pipelines.analysis.relative import relative_in
from robodata_pipelines.dataset.features import (
    ACTION,
    BOOKKEEPING,
    PICTURE_AXES,
    STATE,
    Feature,
    plain_number,
    task_columns,
)
from robodata_pipelines.dataset.metadata import EPISODES, INFO, STATS, TASKS
from robodata_pipelines.dataset.pictures import picture_at
from robodata_pipelines.dataset.reader import StoredEpisode
from robodata_pipelines.dataset.v2 import MODALITY, V2Dataset, open_any
from robodata_pipelines.dataset.video_writer import Encoding, codec_notices
from robodata_pipelines.engine.card import card
from robodata_pipelines.engine.offer import Copy, Episode, Extras, Input, Offer, Precedent, SourceFile
from robodata_pipelines.engine.pieces import ChecksumTask
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest import format1
from robodata_pipelines.manifest.manifest import EPISODE_LISTS, MANIFEST, DamagedManifestError, read_manifest
from robodata_pipelines.manifest.preparation import PREPARATION, Stage, followed_by, read_chains
from robodata_pipelines.manifest.records import TABLE, Reviewed
from robodata_pipelines.manifest.state import CARD, damaged_source
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.discovery import Listing
from robodata_pipelines.recordings.kinds import LABEL_WORDS, is_named_camera
from robodata_pipelines.recordings.mapping.candidates import Matching
from robodata_pipelines.recordings.mapping.columns import Column, KeySlice
from robodata_pipelines.recordings.mapping.plan import Plan, PlannedEpisode, make_plan
from robodata_pipelines.recordings.mapping.sampling import MOST_LABELS, MappingChoices, Sampler
from robodata_pipelines.recordings.model import Contents, Stream
from robodata_pipelines.recordings.survey import Survey
from robodata_pipelines.remarks import Remark, about, notice, warning
from robodata_pipelines.settings.decisions import REVIEW, Review
from robodata_pipelines.settings.files import SCHEMA_FILES, SETTINGS_FILES
from robodata_pipelines.settings.layers import Layer, overridden
from robodata_pipelines.settings.options import SHAPING, SIZE_CAPS, DatasetSettings
from robodata_pipelines.sources.lerobot_content import DatasetContent, DatasetReader
from robodata_pipelines.sources.lerobot_mapper import DeclaredMapper
from robodata_pipelines.sources.lerobot_survey import extra_columns, survey_dataset
from robodata_pipelines.sources.lerobot_v2 import examine_videos, has_true_splits, own_files, unknown_names
from robodata_pipelines.sources.mapped import Intake, encoding_of, episode_of, feature_of, offer_of, recipes_of
from robodata_pipelines.sources.prescan import with_gists
from robodata_pipelines.sources.reviewed import apply_review
from robodata_pipelines.storage.location import Entry, LocalLocation, Location, is_litter
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.workers.tasks import Workers, close_cached_handles

_REWRITTEN = (INFO, STATS, TASKS, MANIFEST, PREPARATION, REVIEW, *SETTINGS_FILES, *SCHEMA_FILES.values())
_NOT_SIDE_FILES = ("data/", "videos/", "images/", EPISODES, EPISODE_LISTS, ".cache/", ".git/")
_NOT_IN_FORMAT_1 = {
    *SHAPING,
    *SIZE_CAPS,
    "depth_unit",
    "tasks",
    "exclude",
    "only_successful",
    "split_on",
    "episode_length",
}


@dataclass
class DatasetInput(Input):
    """A dataset from any writer, at the path `inside` below its location. `is_quiet` gives fewer notices."""

    inside: str = ""
    is_quiet: bool = False

    def __post_init__(self) -> None:
        self._stamp = self._look()
        self.dataset = dataset = open_any(self._stamp[0])
        info, self.manifest = dataset.info, None
        if absent := [name for name in BOOKKEEPING if name not in info.features]:
            raise RobodataError(f"{dataset.root} has no {some(absent)}. Write it again.")
        with suppress(DamagedManifestError):
            self.manifest = read_manifest(dataset.root)
        records, known, files = (one.episodes, one.labels, one.files) if (one := self.manifest) else ([], [], {})
        self.records = records if [one.length for one in records] == [one.length for one in dataset.episodes] else []
        """Its episodes' sources, if robodata made it and no other tool has changed them."""
        # Declared shapes come in both orders and are sometimes wrong, so sizes are taken from the pixels.
        self.pictures = {
            camera: picture_at(dataset, camera, dataset.first_usable, 0).copy() for camera in info.pictures
        }
        self.labels = [
            name for name, one in self.pictures.items() if name in known or _is_labels(name, info.features[name], one)
        ]
        self._signatures = {path: entry.link_signature for path, entry in dataset.files.items()}
        # A tool that rewrites a video changes its size. A flipped bit does not.
        sized = {
            path: one for path, one in files.items() if path in dataset.files and dataset.files[path].size == one.size
        }
        self._checksums = {path: one.checksum for path, one in sized.items() if path.startswith("videos/")}
        # In an encrypted bucket, each version's copy of a file has another ETag.
        same = {path: one.checksum for path, one in sized.items() if dataset.files[path].stamp == one.stamp}
        self._identities = self._signatures | ({} if isinstance(dataset.root, LocalLocation) else same)
        self._intact = same.keys()
        self.indices = {dataset.name_of(episode.index): episode.index for episode in dataset.episodes}
        """Each episode's position, by its name."""

    @classmethod
    def unchanged(cls, location: Location, name: str, settings: DatasetSettings) -> Self:
        """The dataset as it is. Of the settings, only those for the output's statistics and versions count."""
        return cls(location, name, settings.only("stats", "keep_versions", "modality"), is_quiet=True)

    def _look(self) -> tuple[Location, Entry | None]:
        root = current_root(self.location) / self.inside
        return root, (root / INFO).entry()

    def reopen(self) -> bool:
        if has_changed := self._look() != self._stamp:
            close_cached_handles()
            self.__post_init__()
        return has_changed

    def vouch(self, episodes: Sequence[Episode], workers: Workers) -> None:
        spans = (
            (one, span)
            for one in episodes
            for span in self.dataset.episodes[self.indices[one.recording]].videos.values()
        )
        decoded = {
            span.file
            for one, span in spans
            if self.dataset.root / span.file not in {copy.file.location for copy in one.copies.values()}
        }
        paths = sorted(decoded.intersection(self._checksums))
        found = workers.map([ChecksumTask(self.dataset.root / path) for path in paths], light=True)
        if damaged := [path for path, checksum in zip(paths, found, strict=True) if checksum != self._checksums[path]]:
            raise damaged_source(self.location, damaged)

    def take_in(self, precedent: Precedent, workers: Workers) -> Intake:
        dataset, info = self.dataset, self.dataset.info
        self._applied, decisions, remarks = self._settings_to_apply(precedent)
        cache = None if precedent.force else precedent.cache
        # An episode's name holds no folder here, so both files count as lying at the top.
        folders = dict.fromkeys((dataset.root, self.location if self.inside else dataset.root))
        review = Review([one for folder in folders for one in Review.read(folder, [REVIEW]).decisions])
        if isinstance(dataset, V2Dataset):
            examine_videos(dataset, self._signatures, cache, workers)
            remarks += unknown_names(info, self._applied)
        known = str(self.location), self._identities, self._intact
        found = list(survey_dataset(dataset, self.records, self.pictures, self._applied, *known))
        self._tables = {episode.source: rows for episode, rows in found}
        surveyed = Survey(Listing(dataset.root), {"": Contents(tuple(episode for episode, _ in found))})
        mapper = partial(DeclaredMapper, info.features, [name for name in self.labels if name not in info.videos])
        reader = DatasetReader(dataset.root, info, self._signatures)
        plan = make_plan(surveyed, self.name, Matching(self._applied, Sampler(reader, decisions, Workers()), mapper))
        # Tables cannot hang or crash their reader, and one pass over a file beats a task for each episode.
        with Workers() as here:
            with_gists(
                plan,
                self._applied,
                lambda _: lambda: reader,
                dataset.root,
                cache,
                here,
                bool(review.decisions) or precedent.has_dropped,
            )
        reviewed = apply_review(plan, review, self.settings.keep_missing)
        plan.remarks += [*remarks, *dataset.remarks]
        return Intake(plan, surveyed.episodes, reader, review, reviewed)

    def _settings_to_apply(self, precedent: Precedent) -> tuple[DatasetSettings, MappingChoices, list[Remark]]:
        """An output of format 1 was made without most settings. It stays so until they change, or until `force`."""
        settings, decisions = self.settings, dict(precedent.decisions)
        given = settings.model_dump(mode="json", include=_NOT_IN_FORMAT_1, exclude_unset=True)
        if settings.fps == self.dataset.info.fps or settings.inherited("fps"):
            given.pop("fps", None)
        if (
            decisions.pop(format1.UNAPPLIED, "") not in (format1.ANY, fingerprint(given))
            or precedent.force
            or not given
        ):
            return settings, decisions, []
        text = (
            f"The dataset was published without applying {some(sorted(given), 20)}, and stays so, since policies may "
            "be trained on it. `force` applies them."
        )
        applied = settings.only(*settings.model_fields_set - _NOT_IN_FORMAT_1)
        return applied, decisions | {format1.UNAPPLIED: fingerprint(given)}, [warning("unapplied_settings", text)]

    def offer(self, precedent: Precedent, workers: Workers) -> Offer:
        taken, dataset, source = self.take_in(precedent, workers), self.dataset, self.dataset.info
        plan, settings = taken.plan, self._applied
        offer = offer_of(taken, settings, precedent, fingerprint([one.signature for one in taken.found]))
        left_out = [one.original or one.source for one in taken.found if one.source in plan.excluded]
        uses = Counter(one.original for one in taken.found)
        originals = {one.source: one.original for one in taken.found if one.original and uses[one.original] == 1}
        offer = replace(
            offer,
            reviewed=(self.manifest.reviewed if self.manifest else Reviewed()) + offer.reviewed,
            originals=originals,
            left_out=[*(self.manifest.left_out if self.manifest else ()), *left_out],
        )
        if not plan.episodes or not plan.fps:
            return offer
        fps, columns = plan.fps, plan.columns
        keeps_rate = fps == source.fps and settings.every_nth == 1
        is_retimed = (
            not keeps_rate or len(taken.found) > len(dataset.episodes) or dataset.has_wrong_times or bool(settings.trim)
        )
        copied = {one.name: one.inputs[0].key for one in columns if one.is_video and one.as_stored and keeps_rate}
        made = (column for column in columns if column.is_video and column.name not in copied)
        encodings = {one.name: encoding_of(one, fps, settings.codec, precedent.default_quality) for one in made}
        features = self._features(plan, encodings, fps, is_retimed)
        recipes = recipes_of(columns, encodings, fps, settings.every_nth, is_retimed=is_retimed)
        content = partial(DatasetContent, dataset.root, "", features, fps, False)
        episodes, file, is_old = [], cache(self._file), isinstance(dataset, V2Dataset)
        for planned in plan.episodes:
            streams, rows = {one.key: one for one in planned.raw.streams}, self._tables[planned.raw.source]
            reader = DatasetReader(
                dataset.root, source, {one.file: self._signatures[one.file] for one in (rows, *streams.values())}
            )
            stored, copies = dataset.episodes[self.indices[planned.raw.recording]], {}
            for name, key in copied.items():
                copies[name] = self._copy(file(streams[key].file), key, stored, planned, rows)
            episodes.append(
                replace(
                    episode_of(content(planned, reader, rows, is_retimed, is_old), recipes, encodings), copies=copies
                )
            )
        caps = {cap: getattr(settings if cap in settings.model_fields_set else source, cap) for cap in SIZE_CAPS}
        is_uncut = keeps_rate and len(taken.found) == len(dataset.episodes) and (is_old or not is_retimed)
        same_rows = is_uncut and sum(episode.length for episode in episodes) == dataset.frames
        is_same = same_rows and {(one.name, one.as_stored) for one in columns} == {
            (one.key, True) for one in plan.episodes[0].raw.streams
        }
        if self.records and not is_retimed and _has_same_numbers(columns, source.features):
            tables = (self.records[self.indices[one.recording]].parts[TABLE] for one in episodes)
            known = (table.traits if table.file in self._intact else None for table in tables)
            episodes = [replace(one, traits=traits) for one, traits in zip(episodes, known, strict=True)]
        before = read_chains(dataset.root / PREPARATION)
        before = before or ({"": (Stage(unknown=self.location.name),)} if self.manifest else {})
        relaid = {name for name in (ACTION, STATE) if not any(_is_laid_as_stored(one, name) for one in columns)}
        extras, is_retold = self._extras(), settings.given("task") or settings.tasks or taken.reviewed.corrected
        if MODALITY in extras.files and relaid & source.features.keys():
            extras = replace(extras, files={path: one for path, one in extras.files.items() if path != MODALITY})
            text = f"{MODALITY} is left out, because the settings rearrange {some(sorted(relaid))}. Set `modality`."
            plan.remarks.append(warning("side_files", text))
        if task_columns(features) and list(dataset.task_texts) != list(range(len(set(dataset.tasks)))):
            text = "holds task numbers. The tasks had gaps or duplicates, and were renumbered. Check it, or `drop` it."
            plan.remarks += [about(name, warning("task_numbers", text)) for name in task_columns(features)]
        if not is_same and not settings.is_member and (side := sorted(extras.files)):
            text = f"Copied unchanged, and so describing the source rather than the output: {some(side)}."
            plan.remarks.append(warning("side_files", text))
        if copied:
            text = f"This is a LeRobot {dataset.version} dataset. Its video is copied without encoding: {some(copied)}."
            plan.remarks += [notice("copied", text, features=copied)] * (not self.is_quiet)
        return replace(
            offer,
            info=replace(source, fps=fps, features=features, robot_type=plan.robot_type or source.robot_type, **caps),
            episodes=episodes,
            remarks=[*plan.remarks, *codec_notices(encodings, settings.codec)],
            is_ordered=not settings.keep_missing,
            is_numbered=True,
            tasks=dataset.tasks if (same_rows and not is_retold) or task_columns(features) else (),
            former_recipes={format1.recipes_of_dataset({}, {})[TABLE]: recipes[TABLE]} if is_same else {},
            extras=extras,
            labels=[one.name for one in columns if one.kind == "labels" or one.inputs[0].key in self.labels],
            spare={},
            settings=self._with_modality(settings, relaid),
            relative_actions=relative_in(dataset, self.manifest),
            relative_from="source",
            chains=followed_by(before, offer.chains[""][0]) if not (before and is_same) else before,
        )

    def _with_modality(self, settings: DatasetSettings, relaid: Container[str]) -> DatasetSettings:
        """The source's groups of joints are handed on to an export, for each feature whose values stay in place."""
        stored = self.manifest.settings.get("modality", {}) if self.manifest else {}
        groups = {
            key: stored[key]
            for key, name in (("state", STATE), ("action", ACTION))
            if stored.get(key) and name not in relaid and not getattr(settings.modality, key)
        }
        return overridden(settings, [Layer("The source", {"modality": groups})]) if groups else settings

    def _copy(self, file: SourceFile, key: str, stored: StoredEpisode, planned: PlannedEpisode, rows: Stream) -> Copy:
        span, fps, (before, after) = stored.videos[key], self.dataset.info.fps, planned.trimmed
        start = span.start + rows.seconds + before / fps if rows.seconds or before else span.start
        stop = span.stop if round((span.stop - start) * fps) == planned.length else start + planned.length / fps
        if planned.raw.label:
            return Copy(file, start, stop, planned.trimmed)
        if isinstance(self.dataset, V2Dataset):
            footage, size = self.dataset.footage[span.file], self.dataset.files[span.file].size
            unused = round((start - footage.start) * fps)
            margins = unused, footage.frames - unused - planned.length
            return Copy(file, start, stop, margins, None, footage.header, size)
        part = self.records[stored.index].parts.get(key) if self.records and span.file in self._checksums else None
        if part is None:
            return Copy(file, start, stop, planned.trimmed)
        margins = before + part.margins[0], after + part.margins[1]
        return Copy(file, start, stop, margins, None if before or after else part.pictures.get(""))

    def _features(
        self, plan: Plan, encodings: Mapping[str, Encoding], fps: Fraction, is_retimed: bool
    ) -> dict[str, Feature]:
        """In the source's order. A feature that is not made anew keeps all that its writer declared."""
        declared, features = self.dataset.info.features, {}
        order = {key: place for place, key in enumerate(declared)}
        for column in plan.columns:
            name, key, encoding = column.name, column.inputs[0].key, encodings.get(column.name)
            feature = declared[key]
            if encoding and feature.is_depth_video:
                feature = feature.remade(column.shape, encoding.info)
            elif encoding or not column.as_stored:
                feature = replace(feature_of(column, encoding), other=_unit_of(column, declared))
            elif column.names != feature.dimensions and feature.is_number:
                feature = replace(feature, names=list(column.names))
            elif feature.is_picture and not (feature.names and declares(feature, column.shape[:2])):
                sides = {"video.height": column.shape[0], "video.width": column.shape[1]}
                info = {key: sides.get(key, value) for key, value in feature.info.items()}
                feature = replace(feature, shape=column.shape, names=PICTURE_AXES, info=info)
                text = "had no axis names or a wrong size in info.json, which crashes training. That is mended."
                plan.remarks.append(about(name, warning("mended", text, features=[name])))
            features[name] = (
                replace(feature, info=feature.info | {"depth_unit": column.unit}) if column.unit else feature
            )
            order.setdefault(name, order[key])
        renewed = ("timestamp", "frame_index") if is_retimed else ()
        features |= {name: BOOKKEEPING[name] if name in renewed else declared[name] for name in BOOKKEEPING}
        for name in (name for name, feature in features.items() if is_retimed and "fps" in feature.other):
            features[name] = replace(features[name], other=features[name].other | {"fps": plain_number(fps)})
        return {name: features[name] for name in sorted(features, key=order.__getitem__)}

    def _file(self, path: str) -> SourceFile:
        """In a bucket the root changes with every version, so the signature is taken of the dataset's own place."""
        return SourceFile(
            self.dataset.root / path,
            fingerprint(str(self.location), path, self._identities[path]),
            self._checksums.get(path, ""),
        )

    def _extras(self) -> Extras:
        dataset, columns = self.dataset, extra_columns(self.dataset)
        # Our card would describe the source rather than the copy. Anyone else's is a side file.
        ours = card(dataset.info, len(dataset.episodes), dataset.frames, dataset.tasks, self.records).encode()
        own = {*_REWRITTEN, *([CARD] if (dataset.root / CARD).read_if_present() == ours else ())}
        own |= own_files(dataset) if isinstance(dataset, V2Dataset) else set()
        stored = {} if isinstance(dataset, V2Dataset) else dataset.stored_stats or {}
        return Extras(
            {
                path: self._file(path)
                for path in dataset.files
                if path not in own and not path.startswith(_NOT_SIDE_FILES) and not is_litter(path)
            },
            stats={name: one for name, one in stored.items() if name not in dataset.info.features},
            splits=None
            if isinstance(dataset, V2Dataset) and not has_true_splits(dataset)
            else dataset.declared.get("splits"),
            episode_columns=columns if columns.num_columns else None,
            indices=self.indices,
        )


def _is_laid_as_stored(column: Column, name: str) -> bool:
    is_turned = column.change and (column.change.rotation or column.change.function)
    return column.name == name and column.inputs == (KeySlice(name),) and not is_turned


def _has_same_numbers(columns: Sequence[Column], declared: Mapping[str, Feature]) -> bool:
    made = [(one.name, one.inputs[0].key, one.as_stored) for one in columns if one.kind == "numeric"]
    return made == [(name, name, True) for name, one in declared.items() if one.is_number and name not in BOOKKEEPING]


def _unit_of(column: Column, declared: Mapping[str, Feature]) -> dict[str, object]:
    """The unit that its sources declare, as long as no setting changes the values. A merge compares it."""
    units: list[object] = []
    for source in column.inputs if column.kind == "numeric" and not column.change else ():
        unit = declared[source.key].unit
        is_cut = source.index and isinstance(unit, list) and (len(unit),) == declared[source.key].shape
        units.append(np.array(unit)[source.index].tolist() if is_cut else unit)
    return {"unit": units[0] if units.count(units[0]) == len(units) else units} if units and all(units) else {}


def _is_labels(name: str, feature: Feature, picture: Array) -> bool:
    """By name; or a lossless grey image with a handful of values, under a name that does not say 'camera'."""
    is_grey = feature.dtype == "image" and picture.dtype == np.uint8 and bool((picture == picture[..., :1]).all())
    has_classes = (
        is_grey and 1 < len(np.unique(picture)) <= MOST_LABELS and not is_named_camera(name.rpartition(".")[2])
    )
    return bool(LABEL_WORDS.search(name)) or has_classes
