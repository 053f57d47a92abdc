"""For the first build after a migration: which recipes of manifest format 1 stand for today's.

That format's recipe was a dump of the objects that made a part, so it can be worked out only with the source at hand.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import TABLE
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.sources.content import MappedContent

_COLUMN = ("name", "kind", "inputs", "shape", "dtype", "picture", "ahead", "is_video", "quality")
_PICTURE = ("geometry", "fourth", "fourth_value", "pixel_range", "bgr", "flip", "size")


def old_recipes(listed: SourceEpisodes) -> dict[str, str | Remark]:
    """For each old recipe: today's, or why such a part is wrong."""
    renewed: dict[str, str | Remark] = {}
    for episode in listed.examples:
        if "crop" in listed.steps:
            old = _of_crop(next(iter(listed.preprocessing.values()))[-1].parameters["cameras"], episode)
        else:
            old = _of_mapping(episode)
        renewed |= {recipe: episode.recipes[part] for part, recipe in old.items()}
        text = "were encoded with their colours out of place. They are encoded again, if their source is present."
        for name, video in episode.encodings.items():
            if name in old and video.pix_fmt == "yuv420p" and video.height % 4 and not video.width % 32:
                renewed[old[name]] = warning("corrected", f"The pictures of '{name}' {text}", features=[name])
    return renewed


def _of_mapping(episode: Episode) -> dict[str, str]:
    """By part."""
    if not isinstance(content := episode.content, MappedContent):
        return {}
    columns, timing = content.planned.columns, (content.fps, int(content.planned.stride))
    if content.planned.stride.denominator > 1:
        return {}
    if content.is_as_stored:
        return _of_crop({}, episode)
    table = fingerprint([_dumped(column) for column in columns if not column.is_video], timing, content.marks_success)
    dumped = {column.name: _dumped(column) for column in columns if column.name in episode.encodings}
    return {TABLE: table} | {
        name: fingerprint(dumped[name], asdict(episode.encodings[name]), timing) for name in dumped
    }


def _dumped(column: Column) -> dict[str, Any]:
    values = {key: value for key, value in asdict(column).items() if key in _COLUMN[column.is_video :]}
    values["picture"] = values["picture"] and {key: values["picture"][key] for key in _PICTURE}
    values["inputs"] = [{"key": source.key, "part": source.part} for source in column.inputs]
    # What that release could not do must not pass for anything that it made.
    is_new = column.change or column.delta or any(source.picks for source in column.inputs)
    return values | ({"new": column.step} if is_new else {})


def _of_crop(crops: Mapping[str, Any], episode: Episode) -> dict[str, str]:
    """Without `crops`, of a dataset that was taken over as it is."""
    encodings = {name: asdict(encoding) for name, encoding in episode.encodings.items() if name in crops}
    videos = {name: fingerprint(name, crops[name], encoding) for name, encoding in encodings.items()}
    return {TABLE: fingerprint({name: crop for name, crop in crops.items() if name not in videos})} | videos
