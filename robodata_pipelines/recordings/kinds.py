"""Tells what a stream holds from its shape, name and topic: a camera, depth, labels or numbers."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.topics import names_depth

Kind = Literal["camera", "depth", "labels", "numeric", "text"]
RANGE_MARGIN = 0.25
"""How far outside their range pixels may stray, as after a bicubic resize, before they count as something else."""
_PICTURE = re.compile(r"image|img|rgb|bgr|pixel|colou?r|gr[ae]y", re.IGNORECASE)
_CAMERA = re.compile(r"cam|view|frame|video|vision", re.IGNORECASE)
_DEPTH = re.compile(r"depth", re.IGNORECASE)
LABEL_WORDS = re.compile(r"seg|mask|label|instance|semantic|class", re.IGNORECASE)
_NUMBERS = re.compile(
    r"(?<!view)point|cloud|pcd|xyz|normals?($|_)|flow|intrinsic|extrinsic|matrix|pose$|position|cam2[a-z]|feat|embed|latent",
    re.I,
)


@dataclass(frozen=True)
class Geometry:
    """The sides and channels of a stored picture."""

    height: int
    width: int
    channels: int
    channels_first: bool = False


def geometry(shape: tuple[int, ...]) -> Geometry | None:
    if len(shape) == 2:
        return Geometry(*shape, 1)
    if len(shape) == 3 and shape[2] in (1, 3, 4):
        return Geometry(*shape)
    if len(shape) == 3 and shape[0] in (1, 3, 4):
        return Geometry(shape[1], shape[2], shape[0], channels_first=True)
    return None


def apparent_kind(stream: Stream) -> Kind:
    """From the name, shape and type. A camera that is not 8-bit colour still has to show it in a sample."""
    return _kind(stream.key, stream.shape, stream.dtype, stream.form, stream.role)


@lru_cache(4096)
def _kind(key: str, shape: tuple[int, ...], dtype: str, form: str, role: str) -> Kind:
    if form == "text":
        return "text"
    picture = geometry(shape)
    leaf = key.rsplit("/", 1)[-1]
    if picture and role == "camera" and picture.channels == 1 and not LABEL_WORDS.search(leaf):
        # A JPEG of depth is only a preview.
        if names_depth(key) and (dtype != "uint8" or form == "array"):
            return "depth"
        if not LABEL_WORDS.search(key):
            return "camera"
    if picture is None or (_NUMBERS.search(leaf) and form == "array" and dtype != "uint8"):
        return "numeric"
    side, is_bytes = min(picture.height, picture.width), dtype == "uint8"
    if _DEPTH.search(key) and role != "camera" and picture.channels == 1 and side > 1 and not LABEL_WORDS.search(leaf):
        return "depth"
    has_channels = len(shape) == 3
    if _PICTURE.search(key) or role == "camera":
        smallest = 1 if has_channels else 2 if is_bytes else 8
    else:
        smallest = 4 if is_bytes and has_channels else 8 if _CAMERA.search(key) else 16
        if not has_channels and dtype.startswith("float") and not _CAMERA.search(key):
            return "numeric"
    if side < smallest and form == "array":
        return "numeric"
    # Depth that is packed into colour channels needs every bit too.
    if LABEL_WORDS.search(key) or _DEPTH.search(leaf) or dtype == "bool":
        return "labels" if is_bytes or dtype == "bool" else "numeric"
    return "camera"


def holds_pictures(stream: Stream) -> bool:
    return apparent_kind(stream) in ("camera", "depth", "labels")


def is_named_camera(key: str) -> bool:
    return bool(_PICTURE.search(key) or _CAMERA.search(key))


def is_required(stream: Stream) -> bool:
    """Pictures, actions and states: a policy learns from these."""
    return roles.holds_signal(stream.key, stream.dtype) or apparent_kind(stream) in ("camera", "depth")


def may_be_required(path: str, simulated: bool) -> bool:
    """The same for an array that cannot be opened, so that only its path can tell."""
    parts = path.split("/")
    keys = ["/".join(parts[start:]) for start in range(len(parts))]
    is_extra = any(roles.role(key, simulated) in ("extra", "next") for key in keys)
    named = is_named_camera(path) or _DEPTH.search(path)
    return parts[-1] == "episode_ends" or (not is_extra and (bool(named) or any(map(roles.is_signal, keys))))
