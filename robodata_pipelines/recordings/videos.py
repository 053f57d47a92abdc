"""Tells from their paths which videos are the cameras of which recordings."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection

from robodata_pipelines.recordings.formats import stem
from robodata_pipelines.recordings.formats.folders.finding import folders_of
from robodata_pipelines.recordings.model import Video

SIDE_VIDEO = re.compile(r"(?:^|/)videos/(\d+)/([^/]+)\.mp4$", re.IGNORECASE)
"""Diffusion Policy's, for the episodes of a buffer."""
_TIMES = re.compile(
    r"(?:(.*?)[_.-]?(?:frame_)?(?:time_?stamps?|times|ts)(?:_[num]?s)?|(.*))\.(?:json|csv|tsv|txt|npy|parquet)",
    re.IGNORECASE,
)
_NO_CAMERA = re.compile(r"video|preview|replay|vis(uali[sz]ation)?|render(ed)?|debug|overlay|combined", re.IGNORECASE)


def videos_beside(recordings: Collection[str], files: Collection[str]) -> dict[str, list[Video]]:
    """By recording: `x/top.mp4` and `x_top.mp4` for `x.hdf5`, and those in a folder that holds no other recording."""
    video_files = sorted(path for path in files if path.lower().endswith(".mp4") and not SIDE_VIDEO.search(path))
    if not video_files:
        return {}
    stems = {stem(path): path for path in recordings}
    counts = Counter(folder for path in recordings for folder in folders_of(path))
    lone = {posixpath.dirname(path): path for path in recordings if counts[posixpath.dirname(path)] == 1}
    times, neighbours = defaultdict(list), Counter(map(posixpath.dirname, video_files))
    for path in files:
        if match := _TIMES.fullmatch(posixpath.basename(path)):
            times[posixpath.dirname(path), (match[1] or match[2] or "").lower()].append(path)
    videos: dict[str, list[Video]] = defaultdict(list)
    for path in video_files:
        base, folder = path[: -len(".mp4")], posixpath.dirname(path)
        cuts = [at for at, sign in enumerate(base) if sign in "/_-." and base[:at] in stems]
        lone_folder = next((above for above in list(folders_of(path))[:3] if above in lone), None)
        if cuts:
            owner, name = stems[base[: cuts[-1]]], base[cuts[-1] + 1 :]
        elif lone_folder is not None and not _is_anothers(base, lone[lone_folder]):
            owner, name = lone[lone_folder], base[len(lone_folder) :].lstrip("/")
        else:
            continue
        words = [word for word in name.split("/") if word.lower() not in ("videos", "recordings", "mp4")]
        words = words[:-1] if len(words) > 1 and words[-1].lower() in ("rgb", "color", "video") else words
        unnamed = times[folder, ""] if neighbours[folder] == 1 else []
        time_files = times[folder, posixpath.basename(base).lower()] + unnamed
        if (camera := "_".join(words)) and not _NO_CAMERA.fullmatch(camera):
            videos[owner].append(Video(camera, path, tuple(sorted(time_files))))
    return dict(videos)


def _is_anothers(video: str, recording: str) -> bool:
    """Such as a preview with the recording's name, or the video of an episode whose recording has not landed yet."""
    name = stem(posixpath.basename(recording))
    family, inside = name.rstrip("0123456789"), video.removeprefix(posixpath.dirname(recording)).lstrip("/")
    return video == stem(recording) or (family != name and bool(re.match(rf"{re.escape(family)}\d", inside)))
