"""What the two JSON files beside the shards say: the features that a record holds, and the shards that there are."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.formats.container import MAX_KEYS, MAX_NESTING, reading
from robodata_pipelines.recordings.model import NotARecordingError
from robodata_pipelines.storage.location import Location

FEATURES, INFO = "features.json", "dataset_info.json"
STEPS = "steps/"
MAX_JSON_BYTES, MAX_EPISODES = 16 << 20, 100_000
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_KINDS = ("featuresDict", "sequence", "tensor", "image", "text", "classLabel")


@dataclass(frozen=True)
class Feature:
    """A leaf of features.json. Its `shape` is that of one step, with -1 for an axis of unknown size."""

    path: str
    kind: str
    """Empty for one that is not read, such as audio."""
    shape: tuple[int, ...] = ()
    dtype: str = "string"
    encoding: str = "none"
    sequences: int = 0
    """How many sequences it lies in, the steps included."""
    is_optional: bool = False

    @property
    def key(self) -> str:
        return self.path.removeprefix(STEPS if self.is_per_step else "episode_metadata/")

    @property
    def is_per_step(self) -> bool:
        return self.path.startswith(STEPS)


@dataclass(frozen=True)
class Info:
    """`shards` has each file's number of episodes, by its name."""

    name: str
    shards: dict[str, int]


def _load(file: Location) -> Any:
    if not (entry := file.entry()):
        raise BadEpisodeError(f"there is no {file.name} beside it, which says what its records hold. Fetch that too")
    if entry.size > MAX_JSON_BYTES:
        raise BadEpisodeError(f"{file.name} is beyond the limit of {MAX_JSON_BYTES >> 20} MiB. Fetch it again")
    return json.loads(file.read_bytes())


def read_features(folder: Location) -> list[Feature]:
    with reading(FEATURES):
        root, features = _load(folder / FEATURES), []
        if "type" in root:
            raise BadEpisodeError(f"{FEATURES} has an old form. Build the dataset with a newer tensorflow-datasets")
        for feature in _leaves(root, "", 0, 0):
            features.append(feature)
            if len(features) > MAX_KEYS:
                raise BadEpisodeError(f"{FEATURES} has more than the limit of {MAX_KEYS:,} keys. Stack them")
    if not any(feature.is_per_step and feature.sequences for feature in features):
        raise NotARecordingError(f"its {FEATURES} has no sequence `steps`, so it is not RLDS")
    return sorted(features, key=lambda feature: feature.path)


def _leaves(node: dict[str, Any], path: str, sequences: int, depth: int) -> Iterator[Feature]:
    if depth > MAX_NESTING:
        raise BadEpisodeError(f"{FEATURES} is nested beyond the limit of {MAX_NESTING} levels. Flatten it")
    kind = next((kind for kind in _KINDS if kind in node), "")
    content = node.get(kind, {})
    if kind == "featuresDict":
        for name, child in content.get("features", {}).items():
            yield from _leaves(child, f"{path}/{name}" if path else name, sequences, depth + 1)
    elif kind == "sequence":
        yield from _leaves(content["feature"], path, sequences + 1, depth + 1)
    else:
        shape = tuple(max(-1, int(size)) for size in content.get("shape", {}).get("dimensions", ()))
        dtype = str(content.get("dtype", "int64" if kind == "classLabel" else "string"))
        dtype = "string" if dtype in ("object", "str") else dtype
        encoding = str(content.get("encodingFormat" if kind == "image" else "encoding") or "none").lower()
        yield Feature(path, kind, shape, dtype, encoding, sequences, bool(content.get("optional")))


def read_info(folder: Location) -> Info:
    with reading(INFO):
        info, shards = _load(folder / INFO), dict[str, int]()
        for split in info["splits"]:
            lengths = [int(length) for length in split.get("shardLengths", ())]
            if max(len(shards) + len(lengths), *lengths, 0) > MAX_EPISODES:
                cause = f"{INFO} lists more than the limit of {MAX_EPISODES:,} shards, or episodes in a shard"
                raise BadEpisodeError(f"{cause}. If it is not damaged, build the dataset with other shards")
            words = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
            words["NUM_SHARDS"] = f"{len(lengths):05d}"
            pieces = re.split(r"\{(\w+)\}", split.get("filepathTemplate") or _TEMPLATE)
            for index, length in enumerate(lengths):
                words |= {"SHARD_INDEX": f"{index:05d}", "SHARD_X_OF_Y": f"{index:05d}-of-{len(lengths):05d}"}
                name = "".join(words[piece] if place % 2 else piece for place, piece in enumerate(pieces[:16]))
                if len(name) > 255:
                    raise ValueError("a shard's name is too long")
                shards[name] = length
        return Info(str(info["name"]), shards)
