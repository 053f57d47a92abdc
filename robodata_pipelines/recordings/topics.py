"""Which topics of a bag are the state and the action, and what its cameras are called."""

import re
from collections.abc import Sequence

from robodata_pipelines.recordings.model import Stream

_SIDE = re.compile(r"left|right", re.IGNORECASE)
_WANTED = {
    "observation.state": ("joint state", re.compile(r"follower|puppet|slave", re.IGNORECASE)),
    "action": ("joint command", re.compile(r"leader|master|gello", re.IGNORECASE)),
}
_PLUMBING = re.compile(
    r"compressed\w*|image_\w+|image|images|raw|data|h26[45]|ffmpeg|video|foxglove|jpe?g|png|colou?r|rgb", re.IGNORECASE
)


def evident(feature: str, streams: Sequence[Stream]) -> list[str]:
    """The follower's or the leader's; else the only one, or the only pair of a left and a right one. Else none."""
    role, words = _WANTED[feature]
    keys = sorted(stream.key for stream in streams if stream.role == role)
    keys = [key for key in keys if words.search(key)] or keys
    return keys if len({_SIDE.sub("", key) for key in keys}) == 1 else []


def evident_keys(streams: Sequence[Stream]) -> list[str]:
    return [key for feature in _WANTED for key in evident(feature, streams)]


def short_key(key: str) -> str:
    """`wrist/color/image_raw/compressed` is `wrist`, and its depth `wrist/depth`."""
    words = [word for word in key.split("/") if not _PLUMBING.fullmatch(word)] or ["camera"]
    return "/".join("depth" if "depth" in word.lower() and place else word for place, word in enumerate(words))
