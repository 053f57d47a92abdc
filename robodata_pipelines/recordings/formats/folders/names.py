"""What the name of a file or folder says that it holds."""

import posixpath
import re
from collections.abc import Container
from datetime import UTC, datetime, timedelta
from functools import lru_cache

PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".exr", ".ppm", ".pgm")
"""The last four cannot be decoded, which a notice then says."""
VIDEOS = (".mp4",)
TABLES = (".csv", ".tsv", ".parquet", ".json", ".jsonl", ".ndjson", ".npy", ".npz", ".pkl", ".pickle")
DATE = re.compile(
    r"(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)[T _]+(\d\d?)[-:_]?(\d\d)[-:_]?(\d\d)(?:[.,_](\d+))?\s*(Z|[+-]\d\d:?\d\d)?", re.I
)
_EPOCH = re.compile(r"(?<!\d)([1-4]\d{9})(?:_(\d{7,9})|[._]?(\d{3}|\d{6}|\d{9})|\.(\d+))?(?!\d)")
"""Seconds since 1970, with the nanoseconds as a number of their own, or with a fraction."""
EPISODE = re.compile(
    r"(?<![a-z])(episode|ep|demo|demonstration|traj|trajectory|rollout|take)[_\- ]?\d+([_\-T]\d+)*", re.IGNORECASE
)
TIMES = re.compile(r"(.*?)[_.-]?(?:frame_)?(?<![a-z])(?:time_?stamps?|times|ts)(?:_[num]?s)?", re.IGNORECASE)
"""The stem of a file of times, with the name of what it times."""
SIGNAL = re.compile(
    r"actions?|(observation[._]|robot_)?states?|q(pos|vel)|joints|joint_(states?|pos|positions?|angles)", re.IGNORECASE
)
_CONTENT = (
    "images?|imgs?|pictures?|photos?|frames?|rgb|colou?rs?|depths?|videos?|mp4|cams?|cameras?|obs|observations?|actions?"
    "|states?|joints?|qpos|poses?|lowdim|proprio|annotations?|labels?|tables?|csvs?|jsons?|logs?|data|sensors?"
)
_PARTS = "left|right|arms?|hands?|grippers?|wrist|head|top|front|side|base|leader|follower|robot|imu|force|transformed"
_CONTENT_NAME = re.compile(rf"(({_CONTENT})[\W\d_]*)+|cam(era)?[_-].*|.*[_-](cam|camera|images|rgb|depth)", re.I)
_PART_NAME = re.compile(rf"(({_CONTENT}|{_PARTS})[\W\d_]*)+", re.IGNORECASE)
_STRAY_WORDS = (
    r"previews?|thumbs?|thumbnails?|plots?|figures|screenshots?|vis|viz|visuali[sz][a-z]+|debug|overlays?|combined"
    r"|calib[a-z]*|(in|ex)trinsics?|backup|checkpoints"
)
_STRAY_FILE = re.compile(rf"(?<![a-z])({_STRAY_WORDS})(?![a-z])", re.IGNORECASE)
_STRAY_FOLDER = re.compile(rf"(({_STRAY_WORDS}|{_CONTENT}|{_PARTS})[\W\d_]*)+", re.IGNORECASE)
_PREFIX = re.compile(r"[A-Za-z][A-Za-z_\- ]*\d+[_\-.](?=.*\d)")
_COPY = re.compile(r"(( -)? copy( \(?\d+\)?)?| ?\(\d+\))(?=\.\w+$)", re.IGNORECASE)
_NOTE = re.compile(
    r"(.*[_.-])?(meta|metadata|info|config|settings|params|instructions?|tasks?|summary|stats|features)([_.-].*)?", re.I
)


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def has_ending(path: str, endings: tuple[str, ...]) -> bool:
    return path.lower().endswith(endings)


def is_table(path: str) -> bool:
    """A text is one only by its name, as `actions.txt` is."""
    if has_ending(path, (".txt",)):
        return bool(SIGNAL.fullmatch(stem(path)) or TIMES.fullmatch(stem(path)))
    return has_ending(path, TABLES)


def prefix_of(picture: str) -> str:
    """What may name an episode at the start of a picture's name, as in `run3_0017.jpg`."""
    return match[0] if (match := _PREFIX.match(picture)) and (EPISODE.search(match[0]) or not is_part(match[0])) else ""


def is_content(name: str) -> bool:
    """Such as `images` or `states`, which say what kind of data lies there."""
    return bool(_CONTENT_NAME.fullmatch(name))


@lru_cache(4096)
def is_part(name: str) -> bool:
    """The same, or a part of the robot, such as `left_arm`. Such a folder lies within an episode."""
    return is_content(name) or bool(_PART_NAME.fullmatch(name))


@lru_cache(4096)
def is_stray_folder(name: str) -> bool:
    """Such as `previews` or `calib_images`. A `chunk-000` is of a LeRobot dataset that is half copied."""
    return bool((_STRAY_FILE.search(name) and _STRAY_FOLDER.fullmatch(name)) or re.fullmatch(r"chunk-\d+", name))


def is_stray_file(path: str, others: Container[str]) -> bool:
    """A preview, a calibration, or the copy that a file manager has made of one of the `others`."""
    name, original = stem(path), _COPY.sub("", path)
    is_aside = _STRAY_FILE.search(name) and not (has_ending(path, TABLES) and EPISODE.search(name))
    return bool(is_aside) or (original != path and original in others)


def is_note(path: str) -> bool:
    """Whether a JSON file describes its episode, and holds no steps."""
    return has_ending(path, (".json",)) and bool(_NOTE.fullmatch(stem(path)))


def family(name: str) -> str:
    """Equal for names that differ only in their numbers."""
    return re.sub(r"\d+", "#", name.lower())


def time_in(name: str) -> tuple[int, str] | None:
    """The time of day in a name, in nanoseconds since 1970, and the rest of the name."""
    if date := DATE.search(name):
        try:
            return nanoseconds(date), name[: date.start()] + name[date.end() :]
        except ValueError:
            pass
    if epoch := _EPOCH.search(name):
        fraction = int(epoch[2] or (epoch[3] or epoch[4] or "").ljust(9, "0")[:9])
        return int(epoch[1]) * 10**9 + fraction, name[: epoch.start()] + name[epoch.end() :]
    return None


def nanoseconds(date: re.Match[str]) -> int:
    """A date without a zone counts as UTC, so that no machine reads it otherwise."""
    text = "{}-{}-{}T{:0>2}:{}:{}".format(*date.groups()[:6]) + (date[8] or "Z").upper()
    seconds = (datetime.fromisoformat(text) - datetime.fromtimestamp(0, UTC)) // timedelta(seconds=1)
    return seconds * 10**9 + int((date[7] or "").ljust(9, "0")[:9])
