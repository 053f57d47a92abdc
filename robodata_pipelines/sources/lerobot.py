"""Episodes from a LeRobot dataset. Video that no setting touches is copied."""

from collections.abc import Callable, Container, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from robodata_pipelines.analysis.relative import relative_in
from robodata_pipelines.dataset.features import ACTION, BOOKKEEPING, STATE, Feature
from robodata_pipelines.dataset.labels import LANGUAGE, PROPORTIONS, SUBTASK_INDEX, mark_feature
from robodata_pipelines.dataset.metadata import INFO, STATS, TASKS
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.pictures import picture_at
from robodata_pipelines.dataset.reader import VideoSpan
from robodata_pipelines.dataset.v2 import MODALITY, V2Dataset, open_any
from robodata_pipelines.dataset.video_writer import codec_notices
from robodata_pipelines.engine.episodes import Copy, Episode, SourceFile, StoredTable
from robodata_pipelines.engine.source import SourceContext, SourceEpisodes
from robodata_pipelines.engine.tasks import ChecksumTask
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.integrity import CONTENT_FOLDERS, damaged_source
from robodata_pipelines.manifest.preprocessing import PREPROCESSING, Stage, followed_by, read_preprocessing
from robodata_pipelines.manifest.records import BY_INDEX, TABLE, EpisodeRecord, Reviewed
from robodata_pipelines.manifest.root import MANIFEST_FOLDER, DamagedManifestError
from robodata_pipelines.manifest.sharing import older_names, read_episode_notes, with_names
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.discovery import Listing
from robodata_pipelines.recordings.mapping.candidates import RATE, SchemaFinder
from robodata_pipelines.recordings.mapping.mapper import names_stream
from robodata_pipelines.recordings.mapping.plan import Plan, PlannedEpisode, make_plan
from robodata_pipelines.recordings.mapping.rates import refuse_relabelling
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.model import Contents, Stream
from robodata_pipelines.recordings.signals import is_small, signals_among
from robodata_pipelines.recordings.survey import Survey
from robodata_pipelines.remarks import Remark, notice, warning
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.folders_above import (
    above_a_dataset,
    files_above,
    review_of_dataset,
    with_exclusions_above,
)
from robodata_pipelines.settings.labels import NO_LABELS, Labels
from robodata_pipelines.settings.layers import Layer, overridden
from robodata_pipelines.settings.options import SIZE_CAPS, DatasetSettings
from robodata_pipelines.sources.content import (
    SUCCESS,
    encoding_of,
    episode_of,
    recipes_of,
    success_becomes_feature,
    timeline_of,
)
from robodata_pipelines.sources.incremental import MappedRecordings
from robodata_pipelines.sources.lerobot_content import DatasetContent, DatasetReader
from robodata_pipelines.sources.lerobot_cuts import Cutter
from robodata_pipelines.sources.lerobot_features import (
    DeclaredMapper,
    features_of,
    has_same_numbers,
    is_labels,
    is_laid_as_stored,
)
from robodata_pipelines.sources.lerobot_survey import (
    examine_videos,
    own_columns,
    splits_of,
    survey_dataset,
    unknown_names,
    with_absent_cameras,
)
from robodata_pipelines.sources.lerobot_times import shifted_spans
from robodata_pipelines.sources.mapped import MappedSource, common_of, still_ignored
from robodata_pipelines.sources.pending import Pending, by_numbers, pending_for
from robodata_pipelines.sources.prescan import prescan
from robodata_pipelines.sources.side_files import extras_of, with_sources_terms, without_tables_by_row
from robodata_pipelines.sources.side_tables import side_tables, with_lasting_numbers
from robodata_pipelines.sources.upstream import has_a_store, holds_held_out
from robodata_pipelines.storage.location import Entry, LocalLocation, Location, is_stray_file
from robodata_pipelines.storage.places import current_root
from robodata_pipelines.workers.tasks import Workers, close_cached_handles


@dataclass
class DatasetSource(MappedSource):
    """A dataset from any writer, at the path `inside` below its location.

    One of ours that is as it was written is listed from its index. `dataset` then holds only the shards in use.
    """

    inside: str = ""

    def __post_init__(self) -> None:
        self._stamp, self.snapshot = self._look(), None
        with suppress(DamagedManifestError):
            self.snapshot = Snapshot.open(self._stamp[0])
        self.manifest = self.snapshot.root if self.snapshot else None
        self._is_indexed = self.snapshot is not None and _is_as_written(self.snapshot)
        self._absent: dict[str, str] = {}
        """By camera: a video that it lacks."""
        self._open_shards([])
        self._require_videos()
        dataset, info, root = self.dataset, self.dataset.info, self.manifest
        if absent := [name for name in BOOKKEEPING if name not in info.features]:
            raise RobodataError(f"{dataset.root} has no {some(absent)}. Write it again.")
        # Declared shapes come in both orders and are sometimes wrong, so sizes are taken from the pixels.
        self.pictures = {
            camera: picture_at(dataset, camera, dataset.first_usable, 0).copy() for camera in info.pictures
        }
        known, files = (root.schema.labels, root.files) if root else ((), {})
        pictures, features = self.pictures.items(), info.features
        self._labels = [name for name, picture in pictures if name in known or is_labels(name, features[name], picture)]
        self._signatures = {path: entry.link_signature for path, entry in dataset.files.items()}
        # A tool that rewrites a video changes its size. A flipped bit does not.
        sizes = {path: entry.size for path, entry in dataset.files.items()}
        sized = {path: file for path, file in files.items() if sizes.get(path) == file.size}
        self._checksums = {path: file.checksum for path, file in sized.items() if path.startswith("videos/")}
        # In an encrypted bucket, each version's copy of a file has another ETag.
        self._intact = {path: file.checksum for path, file in sized.items() if dataset.files[path].stamp == file.stamp}
        self._identities = self._signatures | ({} if isinstance(dataset.root, LocalLocation) else self._intact)
        # Whoever has copied one of our datasets may copy a newer one over it, which rewrites its videos in place.
        self._is_plain_copy = isinstance(dataset.root, LocalLocation) and not has_a_store(dataset.root)
        self._videos: dict[str, list[str]] = {}
        """By episode: the files of its videos."""

    def _open_shards(self, indices: Sequence[int]) -> None:
        """Of an indexed dataset, the first and those with these episodes; otherwise all."""
        snapshot = self.snapshot
        self.records: Sequence[EpisodeRecord] = ()
        """Those of the opened episodes, if robodata made the dataset and no other tool has changed them."""
        if snapshot and self._is_indexed:
            self.dataset = RepairedDataset(snapshot.folder, only=snapshot.episode_files([0, *indices]))
            self.records = [snapshot.record(index) for index in self.dataset.numbers]
            return
        self.dataset = open_any(self._stamp[0], needs_videos=False)
        self._absent = self.dataset.without_absent_videos()
        with suppress(DamagedManifestError):
            if snapshot and _has_same_places(self.dataset, snapshot.records()):
                self.records = snapshot.records()

    def _require_videos(self) -> None:
        if needed := [name for name in self._absent if not _is_dropped(name, self.settings)]:
            command = "first `robodata convert` it with" if self.operation == "crop" else "set"
            raise RobodataError(
                f"{self.dataset.root} is not a finished LeRobot v3.0 dataset: it points to {self._absent[needed[0]]}, "
                "which is missing. If it is being recorded or copied, wait until that ends; otherwise restore it. To "
                f"do without those videos, {command} `drop: [{', '.join(needed)}]`."
            )

    def _look(self) -> tuple[Location, Entry | None]:
        root = current_root(self.location) / self.inside
        return root, (root / INFO).entry()

    def reopen(self) -> bool:
        if has_changed := self._look() != self._stamp:
            close_cached_handles()
            self.__post_init__()
        return has_changed

    def verify_files(self, episodes: Sequence[Episode], workers: Workers) -> None:
        root, decoded = self.dataset.root, set[str]()
        for episode in episodes:
            copied = {copy.file.location for copy in episode.copies.values()}
            decoded.update(path for path in self._videos[episode.recording] if root / path not in copied)
        paths = sorted(decoded.intersection(self._checksums))
        checksums = workers.map([ChecksumTask(root / path) for path in paths], light=True)
        if damaged := [path for path, now in zip(paths, checksums, strict=True) if now != self._checksums[path]]:
            raise damaged_source(self.location, damaged)

    def _begin(self, context: SourceContext) -> tuple[DatasetSettings, Review, Mapping[str, str]]:
        dataset, settings, self._remarks = self.dataset, self.settings, list[Remark]()
        # A crop takes the dataset as it is.
        if self.operation == "crop":
            settings = settings.only("stats", "keep_versions", "modality", "license", "share_attributes")
        settings = self._with_sources_forms(settings)
        names = {*(context.schema.ignored[""].names if "" in context.schema.ignored else ())}
        given = settings.model_dump(mode="json", include=names, exclude_unset=True)
        if settings.fps == dataset.info.fps or settings.inherited("fps"):
            given.pop("fps", None)
        ignored = still_ignored(context.schema, "", given) if given else None
        self._applied, self._ignored = settings, {"": ignored} if ignored else {}
        if ignored:
            self._applied = settings.only(*settings.model_fields_set - names)
            text = f"The dataset was published without applying {some(sorted(given), 20)}, and stays so, since policies"
            self._remarks.append(warning("unapplied_settings", f"{text} may be trained on it. `force` applies them."))
        above, self._pending = files_above(self.location, is_recording=False), Pending()
        if self.operation != "crop":
            self._applied = with_exclusions_above(self._applied, above_a_dataset(above))
        folders = dict.fromkeys((dataset.root, self.location if self.inside else dataset.root))
        review = review_of_dataset([*folders], above)
        if self.snapshot and (self._is_indexed or self.records):
            self._pending = pending_for(self.location / self.inside, self.snapshot, context.earlier)
            review = Review([*self._pending.decisions, *by_numbers(review, self.snapshot.entries).decisions])
            self._remarks += self._pending.remarks
            self._known_identities = self.snapshot.root.identities
        else:
            self._known_identities = read_episode_notes(dataset.root).identities
        if self.snapshot and self._is_indexed:
            info = fingerprint(repr(dataset.info), self._labels)
            entries = self.snapshot.entries
            keys = [f"{info} {entry.content} {entry.identity} {entry.name} {entry.attributes}" for entry in entries]
            self.names = [f"episode {index}" for index in range(len(keys))]
            self._frames = self.snapshot.frames
        else:
            self.names = [dataset.name_of(episode.index) for episode in dataset.episodes]
            keys, self._frames = [fingerprint(self._identities)] * len(self.names), dataset.frames
        self._keys = {name: f"{name} {key}" for name, key in zip(self.names, keys, strict=True)}
        return self._applied, review, self._keys

    def _with_sources_forms(self, settings: DatasetSettings) -> DatasetSettings:
        """Subtasks stay in the forms that the source was built with, unless others are given or its tasks are."""
        if not (root := self.manifest) or "subtasks_as" in settings.model_fields_set:
            return settings
        forms = {form for layer in (root.settings, *root.folders.values()) for form in layer.get("subtasks_as", ())}
        if settings.given("task") or (self.operation == "crop" and self.settings.crop and self.settings.crop.task):
            forms -= {"task"}
        return overridden(settings, [Layer("The source", {"subtasks_as": sorted(forms)})]) if forms else settings

    def _map(self, names: Set[str], context: SourceContext, needs_identity: bool) -> MappedRecordings:
        if self._is_indexed:
            self._open_shards([int(name.removeprefix("episode ")) for name in names])
        dataset, info, settings, remarks = self.dataset, self.dataset.info, self._applied, list(self._remarks)
        if isinstance(dataset, V2Dataset):
            examine_videos(dataset, self._signatures, context.cache, context.workers)
            remarks += unknown_names(info, settings)
        reader = DatasetReader(dataset.root, info, self._signatures)
        known, cutter = (str(self.location), self._identities, self._intact), Cutter(dataset, reader, settings)
        wholes = survey_dataset(dataset, self.records, self.pictures, *known, names)
        surveyed = [piece for whole in wholes for piece in cutter.pieces(*whole)]
        remarks += cutter.notices
        absent = [
            name for name in dataset.declared["features"] if name not in info.features and _is_dropped(name, settings)
        ]
        surveyed = [(with_absent_cameras(raw, rows, absent), rows) for raw, rows in surveyed]
        survey = Survey(Listing(dataset.root), {"": Contents(tuple(episode for episode, _ in surveyed))})
        mapper = partial(DeclaredMapper, info.features, [name for name in self._labels if name not in info.videos])
        sampler = Sampler(reader, context.schema.choices, Workers())
        plan = make_plan(survey, self.name, SchemaFinder(settings, sampler, mapper), self._undecided)
        # A dataset that is published at this rate keeps it, and a merge checks its own members.
        is_new_rate = str(plan.fps) != context.schema.choices.get(RATE) and not settings.is_member
        if is_new_rate and settings.fps and settings.given("fps") and not settings.relabel_fps:
            refuse_relabelling(float(info.fps), float(settings.fps))
        raws = {episode.source: episode for episode, _ in surveyed}

        def signals(source: str) -> list[list[Stream]]:
            small = {stream.key: stream for stream in raws[source].streams if is_small(stream)}
            return [[small[key]] for key in signals_among({key: key for key in small})]

        # Tables cannot hang or crash their reader, and one pass over a file beats a task for each episode.
        with Workers() as here:
            prescan(
                plan, signals, settings, lambda _: lambda: reader, dataset.root, context.cache, here, needs_identity
            )
        plan.remarks += [*remarks, *dataset.remarks]
        root, state = self.manifest, fingerprint(self._identities)
        common = common_of(plan, settings, replace(context.schema, ignored=self._ignored), state)
        common = replace(common, reviewed=root.reviewed if root else Reviewed(), left_out=root.left_out if root else ())
        common = replace(common, aliases=root.aliases if root else {}, mistakes=self._pending.mistakes)
        if root and root.schema.cuts:
            common = replace(
                common, schema=replace(common.schema, cuts=fingerprint(common.schema.cuts, root.schema.cuts))
            )
        common, make = self._episodes(plan, common, {episode.source: rows for episode, rows in surveyed})
        episodes = {planned.raw.source: make(planned) for planned in plan.episodes} if make else {}
        return MappedRecordings(survey, plan, reader, common, episodes, make=make)

    def _episodes(
        self, plan: Plan, common: SourceEpisodes, tables: Mapping[str, Stream]
    ) -> tuple[SourceEpisodes, Callable[[PlannedEpisode], Episode] | None]:
        dataset, declared, settings, fps = self.dataset, self.dataset.info, self._applied, plan.fps
        columns = plan.columns
        if not plan.episodes or not fps:
            return common, None
        stride = plan.episodes[0].stride
        keeps_rate, is_v2 = fps == declared.fps and stride == 1, isinstance(dataset, V2Dataset)
        is_split = any(":" in source for source in tables)
        is_retimed = not keeps_rate or is_split or dataset.has_wrong_times or bool(settings.trim)
        self._is_uncut = keeps_rate and not is_split and (is_v2 or not is_retimed)
        videos = [column for column in columns if column.is_video]
        copied = {video.name: video.inputs[0].key for video in videos if video.as_stored and keeps_rate}
        made, quality = (video for video in videos if video.name not in copied), common.schema.default_quality
        encodings = {video.name: encoding_of(video, fps, settings.codec, quality) for video in made}
        features = features_of(declared.features, plan, encodings, fps, is_retimed)
        marks_success = bool(settings.success) and success_becomes_feature(plan, settings)
        features |= {SUCCESS: Feature("bool", (1,))} if marks_success else {}
        recipes = recipes_of(columns, encodings, fps, stride, is_retimed=is_retimed, marks_success=marks_success)
        content = partial(DatasetContent, dataset.root, "", features, fps, marks_success)
        keeps_numbers = (
            self.records and not (is_retimed or marks_success) and has_same_numbers(columns, declared.features)
        )
        by_name = {dataset.name_of(episode.index): episode for episode in dataset.episodes}
        records, file, added = self.records, cache(self._file), own_columns(dataset).to_pylist()

        def make(planned: PlannedEpisode) -> Episode:
            raw, stored = planned.raw, by_name[planned.raw.recording]
            self._videos[raw.recording], rows = [span.file for span in stored.videos.values()], tables[raw.source]
            signatures = {stream.file: self._signatures[stream.file] for stream in (rows, *raw.streams)}
            reader = DatasetReader(dataset.root, declared, signatures)
            record = records[stored.index] if records else None
            table = record.parts[TABLE] if record and keeps_numbers and not planned.piece else None
            table, stored_table = table if table and table.file in self._intact else None, None
            # The parts that are made from a dataset outside a merge hold its index columns too.
            if table and record and settings.is_member and not BY_INDEX.fullmatch(record.recording):
                source = replace(file(table.file), checksum=self._intact[table.file])
                stored_table = StoredTable(source, rows.start, record.length, table.id, table.size)
            read, own = content(planned, reader, rows, is_retimed, is_v2), added[stored.index] if added else {}
            timeline, labels = timeline_of(planned, fps), NO_LABELS
            if record and record.identity == raw.identity:
                first = round(rows.seconds * declared.fps)
                timeline, labels = record.timeline(float(declared.fps)).of(range(first, first)), record.lineage.labels
            episode = episode_of(read, recipes, encodings, timeline)
            return replace(
                episode,
                lineage=replace(episode.lineage, labels=_still_held(labels, features, settings)),
                copies={
                    name: self._copy(file(stored.videos[key].file), key, stored.videos[key], record, planned, rows)
                    for name, key in copied.items()
                },
                summary=table.summary if table else None,
                stored_table=stored_table,
                own_columns=shifted_spans(own, read.shift) if own and read.shift else own,
            )

        if copied and self.operation == "convert":
            text = f"This is a LeRobot {dataset.version} dataset. Its video is copied without encoding: {some(copied)}."
            plan.remarks.append(notice("copied", text, features=copied))
        caps = {cap: getattr(settings if cap in settings.model_fields_set else declared, cap) for cap in SIZE_CAPS}
        labels = (column.name for column in columns if column.kind == "labels" or column.inputs[0].key in self._labels)
        robot = plan.robot_type or declared.robot_type
        return replace(
            common,
            info=replace(declared, fps=fps, features=features, robot_type=robot, **caps),
            schema=replace(common.schema, labels=tuple(labels)),
            remarks=[*plan.remarks, *codec_notices(encodings, settings.codec)],
            is_ordered=not settings.keep_missing,
            is_numbered=True,
            optional={},
        ), make

    def _complete(self, listed: SourceEpisodes, mapped: MappedRecordings) -> SourceEpisodes:
        dataset, settings, columns, remarks = self.dataset, self._applied, mapped.plan.columns, list(listed.remarks)
        same_rows = self._is_uncut and sum(episode.length for episode in listed.ready) == self._frames
        same_rows = same_rows and len(listed.ready) == len(self.names)
        stored = {(stream.key, True) for stream in mapped.plan.episodes[0].raw.streams}
        is_same = same_rows and {(column.name, column.as_stored) for column in columns} == stored
        before = read_preprocessing(dataset.root / PREPROCESSING)
        before = with_names(before, older_names(self.manifest, before))
        before = before or ({"": (Stage(unknown=self.location.name),)} if self.snapshot else {})
        relaid = {name for name in (ACTION, STATE) if not any(is_laid_as_stored(column, name) for column in columns)}
        extras = extras_of(dataset, settings, self._file)
        if MODALITY in extras.files and relaid & dataset.info.features.keys():
            del extras.files[MODALITY]
            text = f"{MODALITY} is left out, because the settings rearrange {some(sorted(relaid))}. Set `modality`."
            remarks.append(warning("side_files", text))
        if not same_rows and not settings.is_member:
            extras, moved = without_tables_by_row(extras)
            remarks += moved
        tables = {table.path for table in side_tables(replace(listed, extras=extras)).values()}
        remade = {PROPORTIONS} if any(episode.labels.subtasks for episode in listed.ready) else set()
        if not is_same and not settings.is_member and (others := sorted(extras.files.keys() - tables - remade)):
            text = "Copied unchanged, and so describing the source rather than the output"
            remarks.append(warning("side_files", f"{text}: {some(others)}."))
        is_corrected = listed.reviewed.corrected != mapped.common.reviewed.corrected
        has_other_tasks = settings.given("task") or settings.tasks or settings.reword or is_corrected
        listed = replace(
            listed,
            remarks=remarks,
            tasks=dataset.tasks if same_rows and not has_other_tasks else (),
            extras=extras,
            declares_splits=bool(splits_of(dataset)),
            is_held_out=holds_held_out(self.location / self.inside, self.manifest),
            settings=with_sources_terms(self._with_modality(settings, relaid), extras, self.manifest),
            relative_actions=relative_in(dataset, self.manifest),
            relative_from="source",
            preprocessing=before if before and is_same else followed_by(before, listed.preprocessing[""][0]),
        )
        return with_lasting_numbers(listed, dataset.task_texts, self._context.schema.choices)

    def _with_modality(self, settings: DatasetSettings, relaid: Container[str]) -> DatasetSettings:
        """The source's groups of joints are handed on to an export, for each feature whose values stay in place."""
        stored = self.snapshot.root.settings.get("modality", {}) if self.snapshot else {}
        groups = {
            key: stored[key]
            for key, name in (("state", STATE), ("action", ACTION))
            if stored.get(key) and name not in relaid and not getattr(settings.modality, key)
        }
        return overridden(settings, [Layer("The source", {"modality": groups})]) if groups else settings

    def _copy(
        self,
        file: SourceFile,
        key: str,
        span: VideoSpan,
        record: EpisodeRecord | None,
        planned: PlannedEpisode,
        rows: Stream,
    ) -> Copy:
        fps, (before, after) = self.dataset.info.fps, planned.trimmed
        start = span.start + rows.seconds + before / fps if rows.seconds or before else span.start
        stop = span.stop if round((span.stop - start) * fps) == planned.length else start + planned.length / fps
        if isinstance(self.dataset, V2Dataset) and not planned.raw.label:
            scan, size = self.dataset.scans[span.file], self.dataset.files[span.file].size
            unused = round((start - scan.start) * fps)
            return Copy(file, start, stop, (unused, scan.frames - unused - planned.length), None, scan.header, size)
        part = record.parts.get(key) if record and span.file in self._checksums else None
        if planned.raw.label:
            lead = round(rows.seconds * fps) if planned.raw.label == "0" else 0
            return Copy(file, start, stop, (lead + before, after + rows.samples - rows.rows))
        if part is None:
            return Copy(file, start, stop, planned.trimmed)
        # Each of our files becomes one of the output, to which its later episodes are added.
        header = part.header and fingerprint(part.header, self.location.name, span.file)
        margins = (before + part.margins[0], after + part.margins[1])
        pictures = None if before or after else part.pictures.get("")
        return Copy(file, start, stop, margins, pictures, header, digest=fingerprint(part.id, before, planned.length))

    def _file(self, path: str) -> SourceFile:
        """In a bucket the root changes with every version, so the signature is taken of the dataset's own place."""
        signature = fingerprint(str(self.location), path, self._identities[path])
        is_ours = bool(self.records) and path in self._checksums and not self._is_plain_copy
        is_shareable = self.settings.is_member and is_ours
        return SourceFile(self.dataset.root / path, signature, self._checksums.get(path, ""), is_shareable)


def _still_held(labels: Labels, features: Container[str], settings: DatasetSettings) -> Labels:
    """A built dataset's, without those whose columns the settings leave out."""
    if not labels.has_times:
        return labels
    marks = tuple(mark for mark in labels.marks if mark_feature(mark[0]) in features)
    is_dropped = any(name in settings.rename or _is_dropped(name, settings) for name in (SUBTASK_INDEX, LANGUAGE))
    is_held = SUBTASK_INDEX in features or LANGUAGE in features or "task" in settings.subtasks_as or not is_dropped
    return replace(labels, marks=marks, subtasks=labels.subtasks if is_held else None)


def _is_dropped(camera: str, settings: DatasetSettings) -> bool:
    stream = Stream(camera, "", camera, 0, (), "")
    return any(names_stream(entry, stream, roles.camera_name(camera)) for entry in settings.drop)


def _has_same_places(dataset: RepairedDataset, records: Sequence[EpisodeRecord]) -> bool:
    """Whether its metadata points to the frames that the manifest has for each episode."""
    if [record.length for record in records] != [episode.length for episode in dataset.episodes]:
        return False
    for episode, record in zip(dataset.episodes, records, strict=True):
        for camera, span in episode.videos.items():
            part = record.parts.get(camera)
            start = part and (part.span[0] if part.span else part.start / dataset.info.fps)
            if part and (part.file != span.file or abs((start or 0) - span.start) * dataset.info.fps > 0.5):
                return False
    return True


def _is_as_written(snapshot: Snapshot) -> bool:
    """Whether the index can stand for the dataset's own metadata."""
    present = {path: (entry.size, entry.stamp) for path, entry in snapshot.folder.walk().items()}
    files, read = snapshot.root.files, (*CONTENT_FOLDERS, INFO, TASKS, STATS, MANIFEST_FOLDER)
    return snapshot.episode_files([0]) is not None and all(
        path in files and present.get(path) == (files[path].size, files[path].stamp)
        for path in {*present, *files}
        if path.startswith(read) and not is_stray_file(path)
    )
