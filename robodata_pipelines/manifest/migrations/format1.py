"""From format 1 to format 2. Format 1 was one file, without a checksum, origins or attributes."""

from pathlib import PurePosixPath
from typing import Any

from robodata_pipelines.manifest.migrations import format2
from robodata_pipelines.manifest.records import COPIED
from robodata_pipelines.manifest.root import MANIFEST
from robodata_pipelines.storage.location import Location


def migrate(stored: dict[str, Any], folder: Location) -> None:
    settings, choices = stored["settings"], stored["decisions"]
    if crops := settings.get("crops"):
        boxes, sizes = ({name: crop[key] for name, crop in crops.items()} for key in ("box", "size"))
        settings["crop"] = {"crop_params": boxes, "resize_size": sizes, "task": settings.pop("task")}
    if settings.pop("crops", None) == {}:
        choices[format2.UNAPPLIED] = format2.ANY
    choices |= {format2.RULES: "1", format2.BY_ROW: "true"}
    if settings.get("stats", {}).get("quantiles") == "exact":
        # It wrote its defaults out, and that was one.
        del settings["stats"]["quantiles"]
    ends: dict[str, int] = {}
    for record in stored["episodes"]:
        record["recording"] = record["recording"] or record["source"]
        record["warnings"] = [{"level": "warning", "kind": "black_camera", "text": text} for text in record["warnings"]]
        subfolders = PurePosixPath(record["recording"]).parents[:-1]
        choices |= {f"{format2.IGNORED_IN}{subfolder}": format2.ANY for subfolder in subfolders}
        # In place of a checksum: each part starts where the one before it in its file ends.
        for part in (part for part in record["parts"].values() if part["recipe"] != COPIED):
            if part["start"] != ends.get(part["file"], 0) or part["file"] not in stored["files"]:
                raise ValueError("the places of its parts do not add up")
            ends[part["file"]] = part["start"] + record["length"]
    file = (folder / MANIFEST).entry()
    stored |= {"origins": [], "inherited": None, "time": file.modified if file else 0}
    stored["default_quality"] = {"h264": 23, "small_h264": 21, "av1": 30}
