"""What the name of a topic with pictures says: which camera it shows, and whether it is depth."""

import re

_TRANSPORT = re.compile(r"/(compressed(Depth|_video)?|zstd|theora|ffmpeg|foxglove|h26[45]|hevc|(svt)?av1|avif)$", re.I)
_ALIGNED_TO = re.compile(r"_to_[a-z]+", re.IGNORECASE)
_CONTENT = re.compile(
    r"(?P<depth>depth|(?<![a-z])(range|distance)(?![a-z]))"
    r"|infra|therm|confidence|disparity|amplitude|intensity|reflect|noise|(?<![a-z])(n?ir|near_?ir|conf)(?![a-z])",
    re.IGNORECASE,
)


def camera_topic(topic: str) -> str:
    """`top/image_raw` for `top/image_raw/compressed`, and for every other transport of those pictures."""
    return _TRANSPORT.sub("", topic)


def names_depth(topic: str) -> bool:
    """The last word that tells counts, as in `depth_camera/ir`. If there is none, the transport may."""
    words = list(_CONTENT.finditer(_ALIGNED_TO.sub("", camera_topic(topic))))
    return bool(words[-1]["depth"]) if words else topic.lower().endswith("/compresseddepth")
