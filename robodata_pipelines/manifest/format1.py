"""Opens what was stored in manifest format 1. Nothing here may change: the fields are those of that release."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from robodata_pipelines.dataset.video_writer import DefaultQuality, Encoding
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import COPIED, TABLE, Manifest, adapter
from robodata_pipelines.recordings.mapping.candidates import FIRST_RULES, RULES
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.remarks import Remark, warning

UNAPPLIED, ANY = "unapplied settings", "any"
"""A decision. Format 1 adopted a LeRobot dataset without applying its settings, and did not record which."""
IGNORED_IN = "ignored settings in "
"""In front of a subfolder, a decision: the dataset.yaml in it that format 1 did not read."""
_COLUMN = ("name", "kind", "inputs", "shape", "dtype", "picture", "ahead", "is_video", "quality")


def migrate(stored: dict[str, Any]) -> Manifest:
    """Format 1 was one file, without origins and attributes. The next build fills those in."""
    settings, decisions = stored["settings"], stored["decisions"]
    if crops := settings.get("crops"):
        boxes, sizes = ({name: one[key] for name, one in crops.items()} for key in ("box", "size"))
        settings["crop"] = {"crop_params": boxes, "resize_size": sizes, "task": settings.pop("task")}
    if settings.pop("crops", None) == {}:
        decisions[UNAPPLIED] = ANY
    decisions[RULES] = FIRST_RULES
    if settings.get("stats", {}).get("quantiles") == "exact":
        # It wrote its defaults out, and that was one.
        del settings["stats"]["quantiles"]
    for record in stored["episodes"]:
        record["recording"] = record["recording"] or record["source"]
        record["warnings"] = [warning("black_camera", text) for text in record["warnings"]]
    added: dict[str, object] = {
        "origins": [],
        "inherited": None,
        "default_quality": DefaultQuality(h264=23, small_h264=21, av1=30),
    }
    manifest: Manifest = adapter(Manifest).validate_python(stored | added)
    # It had no checksum. But each part starts where the one before it in its file ends.
    ends: dict[str, int] = {}
    for episode in manifest.episodes:
        for part in (part for part in episode.parts.values() if part.recipe != COPIED):
            if part.start != ends.get(part.file, 0) or part.file not in manifest.files:
                raise ValueError("the places of its parts do not add up")
            ends[part.file] = part.start + episode.length
    return manifest


def recipes_of_recordings(
    columns: Sequence[Column], encodings: Mapping[str, Encoding], timing: tuple[Fraction, int], marks_success: bool
) -> dict[str, str]:
    """By part: the recipe that format 1 gave it, which was a dump of these objects."""

    def dumped(column: Column) -> dict[str, Any]:
        values = {key: value for key, value in asdict(column).items() if key in _COLUMN[column.is_video :]}
        inputs = [{"key": one.key, "part": one.part} for one in column.inputs]
        # What that release could not do must not pass for anything that it made.
        return (
            values
            | {"inputs": inputs}
            | ({"new": column.step} if column.change or any(one.picks for one in column.inputs) else {})
        )

    table = fingerprint([dumped(column) for column in columns if not column.is_video], timing, marks_success)
    videos = (column for column in columns if column.is_video)
    return {TABLE: table} | {one.name: fingerprint(dumped(one), asdict(encodings[one.name]), timing) for one in videos}


def recipes_of_dataset(crops: Mapping[str, dict[str, Any]], encodings: Mapping[str, Encoding]) -> dict[str, str]:
    """The same for a crop, or without `crops` for an adopted dataset."""
    images = {name: crop for name, crop in crops.items() if name not in encodings}
    videos = {name: fingerprint(name, crops[name], asdict(encoding)) for name, encoding in encodings.items()}
    return {TABLE: fingerprint(images)} | videos


def renewed(
    old: Mapping[str, str], new: Mapping[str, str], encodings: Mapping[str, Encoding]
) -> dict[str, str | Remark]:
    """For each old recipe: the one that stands for the same part today, or why such a part is wrong."""
    wrong = (
        name for name, one in encodings.items() if one.pix_fmt == "yuv420p" and one.height % 4 and not one.width % 32
    )
    text = "were encoded with their colours out of place. They are encoded again, if their source is present."
    corrected = {old[name]: warning("corrected", f"The pictures of '{name}' {text}", features=[name]) for name in wrong}
    return {old[part]: new[part] for part in old} | corrected
