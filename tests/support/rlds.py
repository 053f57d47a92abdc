"""Writes RLDS as tensorflow-datasets does, with the protobuf library."""

import io
import json
import struct
import zlib
from dataclasses import dataclass

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from PIL import Image

from tests.support.recordings import ids, paint, vectors

CAMERA = "observation.images.image"


def _example_class():
    field, file = descriptor_pb2.FieldDescriptorProto, descriptor_pb2.FileDescriptorProto(name="e", syntax="proto3")
    lists = {"Bytes": field.TYPE_BYTES, "Floats": field.TYPE_FLOAT, "Integers": field.TYPE_INT64}
    for name, kind in lists.items():
        file.message_type.add(name=name).field.add(name="value", number=1, type=kind, label=field.LABEL_REPEATED)
    feature = file.message_type.add(name="Feature")
    for number, name in enumerate(lists, 1):
        feature.field.add(name=name.lower(), number=number, type_name=name)
    entry = file.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name="Feature")
    features = file.message_type.add(name="Features")
    features.field.add(name="feature", number=1, type_name="Entry", label=field.LABEL_REPEATED)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name="Features")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


Example = _example_class()


@dataclass
class As:
    """Rows that are stored as jpeg, png, bytes, zlib or a sequence; and their declared shape, if not their own."""

    encoding: str
    rows: object
    shape: tuple | None = None


def _picture(picture, kind):
    picture = picture.view(np.uint8) if picture.dtype == np.float32 else picture
    Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture).save(file := io.BytesIO(), kind, quality=90)
    return file.getvalue()


def _node(kind, **content):
    classes = {"featuresDict": "features_dict.FeaturesDict", "tensor": "tensor_feature.Tensor"}
    classes |= {"image": "image_feature.Image", "text": "text_feature.Text", "sequence": "sequence_feature.Sequence"}
    return {"pythonClassName": f"tensorflow_datasets.core.features.{classes[kind]}", kind: content}


def _stored(value):
    """Its node in features.json, and its lists by the ending of their keys."""
    value = value if isinstance(value, As) else As("none", value)
    rows, encoding = value.rows, value.encoding
    if isinstance(rows[0], str):
        return _node("text"), {"": [text.encode() for text in rows]}
    first = np.asarray(rows[0])
    shape = value.shape or first.shape[encoding == "sequence" :]
    declared = {"shape": {"dimensions": list(map(str, shape))}, "dtype": first.dtype.name}
    if encoding in ("jpeg", "png"):
        return _node("image", **declared, encodingFormat=encoding), {"": [_picture(row, encoding) for row in rows]}
    if encoding == "sequence":
        lists = {"/ragged_flat_values": np.concatenate(rows), "/ragged_row_lengths_0": np.array(list(map(len, rows)))}
        return _node("sequence", feature=_node("tensor", **declared, encoding="none"), length="-1"), lists
    node = _node("tensor", **declared, encoding=encoding)
    if encoding == "none":
        return node, {"": np.asarray(rows)}
    packed = [zlib.compress(row.tobytes()) if encoding == "zlib" else row.tobytes() for row in rows]
    has_shapes = shape.count(-1) > 1
    return node, {"/value": packed, "/shape": np.array([row.shape for row in rows])} if has_shapes else {"": packed}


def _nested(nodes):
    groups = {}
    for path, node in nodes.items():
        name, _, rest = path.partition("/")
        groups.setdefault(name, {})[rest] = node
    return _node("featuresDict", features={name: inner.get("") or _nested(inner) for name, inner in groups.items()})


def serialized(steps):
    """features.json, and the `Example`. A key that starts with a slash is a single value outside the steps."""
    inside, outside, example = {}, {}, Example()
    for key, value in steps.items():
        path, nodes = (key[1:], outside) if key[0] == "/" else (f"steps/{key}", inside)
        nodes[key.lstrip("/")], lists = _stored([value] if key[0] == "/" else value)
        for ending, values in lists.items():
            feature = example.features.feature.add(key=path + ending).value
            if isinstance(values, list):
                feature.bytes.value.extend(values)
            elif values.dtype.kind == "f":
                feature.floats.value.extend(values.ravel().tolist())
            else:
                feature.integers.value.extend(values.astype(np.int64).ravel().tolist())
    sequence = _node("sequence", feature=_nested(inside), length="-1")
    sequence["pythonClassName"] = "tensorflow_datasets.core.features.dataset_feature.Dataset"
    return _nested(outside | {"steps": sequence}), example.SerializeToString()


def record(payload):
    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def write_rlds(folder, name="lab", **splits):
    """Each split is a list of shards, which are lists of episodes. Returns the paths of the shards."""
    (folder := folder / "1.0.0").mkdir(parents=True, exist_ok=True)
    paths, listed = [], []
    for split, shards in splits.items():
        lengths = []
        for index, episodes in enumerate(shards):
            paths.append(folder / f"{name}-{split}.tfrecord-{index:05d}-of-{len(shards):05d}")
            lengths.append(0)
            with paths[-1].open("wb") as file:
                for each in episodes:
                    features, payload = serialized(each)
                    file.write(record(payload))
                    lengths[-1] += 1
        listed.append({"name": split, "shardLengths": list(map(str, lengths)), "numBytes": "0"})
    info = {"name": name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": listed}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps(features))
    return paths


def episode(number, length=4, size=(32, 48), **changes):
    """A change to None takes a key out."""
    steps = {
        "action": vectors(number, length),
        "observation/image": As("jpeg", paint(ids(number, length), size)),
        "observation/state": vectors(number, length, seed=1),
        "language_instruction": [f"Task {number}."] * length,
        "is_first": np.arange(length) == 0,
        "/episode_metadata/file_path": f"take_{number}.npy",
    }
    return {key: value for key, value in (steps | changes).items() if value is not None}


def droid(number, length, cameras, outcome="success", instructions=("Pick up the cube.", "", "")):
    """The keys of DROID, with three cameras."""
    widths = {"cartesian_position": 6, "joint_position": 7, "gripper_position": 1}
    keys = {"action": 7} | {f"observation/{key}": width for key, width in widths.items()}
    for key, width in widths.items():
        keys |= {f"action_dict/{key}": width, f"action_dict/{key.replace('position', 'velocity')}": width}
    steps = {key: np.float64(vectors(number, length, width, seed)) for seed, (key, width) in enumerate(keys.items())}
    names = "exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"
    steps |= {f"observation/{name}": As("jpeg", pictures) for name, pictures in zip(names, cameras, strict=True)}
    for ending, text in zip(("", "_2", "_3"), instructions, strict=True):
        steps[f"language_instruction{ending}"] = [text] * length
    is_last = np.arange(length) == length - 1
    steps |= {"is_first": is_last[::-1], "is_last": is_last, "is_terminal": is_last}
    steps |= {"reward": np.float32(is_last), "discount": np.ones(length, np.float32)}
    return steps | {"/episode_metadata/file_path": f"/data/lab/{outcome}/{number}/trajectory.h5"}
