"""Compares a dataset with what it was made from: every number, and a sample of the pictures."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from robodata_pipelines import pixels
from robodata_pipelines.analysis.measuring import Pictures
from robodata_pipelines.build.pieces import Source, Trace
from robodata_pipelines.build.result import Meter, OnProgress
from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.tables import TableReader, to_numpy
from robodata_pipelines.dataset.video_reader import sample_indices
from robodata_pipelines.errors import BadEpisodeError, RobodataError, some
from robodata_pipelines.inputs import folder as intake
from robodata_pipelines.inputs.lerobot import Derivation
from robodata_pipelines.inputs.mapped import episodes_of
from robodata_pipelines.pixels import Array
from robodata_pipelines.published.manifest import Manifest
from robodata_pipelines.recordings.mapping.columns import FourthChannelVariesError
from robodata_pipelines.recordings.survey import survey
from robodata_pipelines.settings import layers as settings_files
from robodata_pipelines.settings.layers import Layer
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.store import current_root
from robodata_pipelines.transforms.crop import CameraCrop
from robodata_pipelines.workers.tasks import Workers

_PICTURES = 8
_COARSE = 16
_MEAN_ERROR, _BLOCK_ERROR = 10, 60
"""In levels of 255, between pictures reduced to 16×16, which averages a codec's noise away."""


def compare(
    dataset: Dataset,
    manifest: Manifest | None,
    origin: Location,
    layers: list[Layer],
    workers: Workers,
    warnings: list[str],
    progress: OnProgress | None,
) -> list[str]:
    sources = _sources(dataset, manifest, origin, layers)
    by_name = {source.name: source for source in sources}
    names = [record.source for record in manifest.episodes] if manifest else list(by_name)
    if len(names) != len(dataset.episodes):
        return [f"The source has {len(names)} usable episodes, but the dataset has {len(dataset.episodes)}."]
    if unpublished := [name for name in by_name if name not in set(names)]:
        warnings.append(f"The source has episodes that the dataset lacks: {some(unpublished)}.")
    common = [name for name in sources[0].features if name in dataset.info.features and name not in BOOKKEEPING]
    if not common:
        raise RobodataError(
            f"No feature of the dataset has a name that {origin} maps to. Give the mapping with --config."
        )
    if unmatched := [name for name in dataset.info.features if name not in (*common, *BOOKKEEPING)]:
        warnings.append(f"These features have no counterpart in the source, and were not compared: {some(unmatched)}.")
    problems, tasks = [], []
    for episode, name in zip(dataset.episodes, names, strict=True):
        if name in by_name:
            features = {one: dataset.info.features[one] for one in common}
            pictures = {one: Pictures.of(dataset, one, episode) for one in common if features[one].is_picture}
            table = dataset.root / episode.data_file, dataset.row_starts[episode.index]
            tasks.append(_Comparison(by_name[name], episode.index, episode.length, table, features, pictures))
        elif manifest and manifest.episodes[episode.index].missing:
            warnings.append(f"Episode {episode.index} was kept without its source {name}, and was not compared.")
        else:
            problems.append(f"Episode {episode.index} came from {name}, which is now gone or unusable.")
    found = workers.map(tasks, Meter(progress, "Comparing with the source", [task.length for task in tasks]))
    return problems + [problem for one in found for problem in one]


def _sources(dataset: Dataset, manifest: Manifest | None, origin: Location, layers: list[Layer]) -> Sequence[Source]:
    listing = intake.find_recordings(current_root(origin))
    if listing.lerobot_roots:
        original = Dataset(listing.folder / listing.lerobot_roots[0])
        crops = {
            name: CameraCrop(tuple(one["box"]), tuple(one["size"]), tuple(one["source_shape"]), one["nearest"])
            for name, one in (manifest.settings.get("crops", {}) if manifest else {}).items()
        }
        sources = Derivation(original, original.info, DatasetSettings(), crops).sources()
        every = [{name: Pictures.of(original, name, one) for name in original.info.videos} for one in original.episodes]
        return [
            replace(source, pictures=videos | source.pictures) for source, videos in zip(sources, every, strict=True)
        ]
    if manifest and manifest.operation == "crop":
        raise RobodataError("This dataset is a crop. Give the LeRobot dataset that it was cut from as the source.")
    if manifest and not layers:
        # As defaults, so that an entry that no longer applies to anything is no error.
        stored = Layer("The manifest", manifest.settings, is_default=True)
        settings = settings_files.dataset_settings([stored])
    else:
        settings = intake.resolve_settings(origin, None, *layers)
    rate = settings_files.arguments(fps=dataset.info.fps * settings.every_nth)
    settings = settings_files.overridden(settings, [rate])
    plan = intake.take_in(survey(listing, settings), settings, origin.name, manifest).plan
    if not plan.episodes:
        raise RobodataError(f"{origin} has no usable episode to compare with. {intake.reasons(plan.rejected)}")
    return episodes_of(plan, listing.folder, settings)[1]


@dataclass(frozen=True)
class _Comparison:
    source: Source
    index: int
    length: int
    table: tuple[Location, int]
    features: dict[str, Feature]
    pictures: dict[str, Pictures]

    @property
    def subject(self) -> str:
        return self.source.name

    def __call__(self) -> list[str]:
        try:
            differences = [f"it has {self.length} frames, not {self.source.length}"]
            if self.source.length == self.length:
                differences = list(dict([*self._numbers(), *self._pictures()]).values())
        except (BadEpisodeError, FourthChannelVariesError) as error:
            differences = [f"the source cannot be read as before ({error})"]
        return [f"Episode {self.index} differs from {self.source.name}: {text}." for text in differences]

    def _numbers(self) -> Iterator[tuple[str, str]]:
        stored = [name for name, feature in self.features.items() if feature.dtype != "video"]
        frame, reported = 0, set()
        with closing(TableReader(self.table[0], stored)) as reader:
            for block in self.source.rows(Trace()):
                count = len(block["frame_index"])
                rows = pa.concat_tables(reader.read(self.table[1] + frame, count))
                for name in (name for name in stored if name in block and name not in reported):
                    if (row := self._first_difference(name, rows[name], block[name])) is not None:
                        reported.add(name)
                        yield name, f"'{name}' is not the same in frame {frame + row}"
                frame += count

    def _first_difference(self, name: str, stored: pa.ChunkedArray, wanted: "pa.Array | list[Array]") -> int | None:
        feature = self.features[name]
        if isinstance(wanted, list):
            cells = stored.to_pylist()
            same = [
                _alike(pixels.decode(cells[row]["bytes"]), picture, exactly=cells[row]["bytes"][:2] != b"\xff\xd8")
                for row, picture in enumerate(wanted)
            ]
        elif feature.is_number:
            ours = to_numpy(stored, feature.shape, name).reshape(len(stored), -1)
            theirs = to_numpy(wanted, self.source.features[name].shape, name).reshape(len(stored), -1)
            if ours.shape != theirs.shape:
                return 0
            # Other converters narrow float64.
            theirs = theirs.astype(ours.dtype) if ours.dtype.kind == "f" else theirs
            same = ((ours == theirs) | ((ours != ours) & (theirs != theirs))).all(axis=1).tolist()
        else:
            same = [a == b for a, b in zip(stored.to_pylist(), wanted.to_pylist(), strict=True)]
        return same.index(False) if False in same else None

    def _pictures(self) -> Iterator[tuple[str, str]]:
        frames = sample_indices(self.length, _PICTURES)
        for name, pictures in self.pictures.items():
            if self.source.features[name].dtype != "video":
                continue
            stored = [picture.copy() for picture in pictures.at(frames)]
            for frame, picture, wanted in zip(frames, stored, self.source.frames_at(name, frames), strict=True):
                if not _alike(picture, wanted, exactly=picture.dtype != np.uint8):
                    yield name, f"'{name}' shows another picture in frame {frame}"
                    break


def _alike(first: Array, second: Array, exactly: bool) -> bool:
    if exactly or first.shape != second.shape:
        return first.shape == second.shape and np.array_equal(first, second, equal_nan=True)
    size = max(1, min(_COARSE, first.shape[0] // 4)), max(1, min(_COARSE, first.shape[1] // 4))
    error = np.abs(pixels.resize_smooth(first, size).astype(np.int16) - pixels.resize_smooth(second, size))
    return bool(error.mean() <= _MEAN_ERROR and error.max() <= _BLOCK_ERROR)
