"""Recordings whose streams have clocks of their own. Each sample holds its own time, and each picture its number."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from mcap.writer import Writer as McapWriter
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from tests.support.recordings import TOP, number_in, paint

EPOCH = 1_750_000_000_123_456_789
JOINTS = ("elbow", "gripper", "waist")
"""A joint's value is the sample's time in seconds, plus 100 for each place in this list."""


@dataclass
class Rig:
    """The times of each stream, in nanoseconds from EPOCH."""

    camera: np.ndarray
    state: np.ndarray
    action: np.ndarray

    @classmethod
    def of(cls, seed=0, seconds=2, late=0.0):
        rng = np.random.default_rng(seed)

        def ticks(rate, start, jitter):
            steady = np.arange(start, seconds, 1 / rate)
            return np.rint((0.01 + steady + rng.uniform(-jitter, jitter, len(steady))) * 1e6).astype(np.int64) * 1000

        return cls(ticks(30, late + rng.uniform(0, 0.03), 0.004), ticks(100, 0, 0.002), ticks(50, 0.05, 0.003))

    def values(self, name):
        return getattr(self, name)[:, None] / 1e9 + 100 * np.arange(3)

    def check(self, output, episode=0, camera=TOP, fps=30):
        """That one steady grid explains every row, with the latest sample of each stream and no picture lost."""
        rows = slice(sum(output.lengths[:episode]), sum(output.lengths[: episode + 1]))
        found = {"camera": np.array([number_in(picture) for picture in output[camera][rows]])}
        for name, feature in (("state", "observation.state"), ("action", "action")):
            found[name] = np.searchsorted(getattr(self, name), np.rint(output[feature][rows, 0] * 1e9) - 10)
            assert np.allclose(output[feature][rows], self.values(name)[found[name]], rtol=0, atol=1e-9)
        steps = np.arange(len(found["camera"])) * 1e9 / fps
        clocks = {name: np.append(getattr(self, name), np.inf) for name in found}
        earliest = max((clocks[name][taken] - steps).max() for name, taken in found.items())
        latest = min((clocks[name][taken + 1] - steps).min() for name, taken in found.items())
        start, end = max(clock[0] for clock in clocks.values()), min(clock[-2] for clock in clocks.values())
        assert earliest < latest + 1000
        assert (earliest < start + 1e9 / fps, earliest + steps[-1] <= end + 1000 < latest + steps[-1] + 1e9 / fps) == (
            True,
            True,
        )
        assert fps != 30 or set(np.diff(found["camera"])) == {1}
        return True


def jpeg(picture):
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=95)
    return np.frombuffer(file.getvalue(), np.uint8)


class Bag:
    """Written by rosbags, or as MCAP by mcap. `kind` is ros1, mcap or sqlite."""

    def __init__(self, kind):
        self.kind, self.messages = kind, []
        self.store = get_typestore(Stores.ROS1_NOETIC if kind == "ros1" else Stores.ROS2_JAZZY)

    def new(self, kind, *values, **fields):
        return self.store.types[kind.replace("/", "/msg/")](*values, **fields)

    def header(self, time):
        stamp = self.new("builtin_interfaces/Time", *divmod(0 if time is None else int(EPOCH + time), 10**9))
        return self.new("std_msgs/Header", stamp=stamp, frame_id="", **({"seq": 0} if self.kind == "ros1" else {}))

    def add(self, topic, time, message):
        serialize = self.store.serialize_ros1 if self.kind == "ros1" else self.store.serialize_cdr
        self.messages.append(
            (int(EPOCH + time), topic, message.__msgtype__, bytes(serialize(message, message.__msgtype__)))
        )

    def add_joints(self, topic, time, names, values, stamp=None):
        header, empty = self.header(time if stamp is None else stamp), np.empty(0)
        self.add(topic, time, self.new("sensor_msgs/JointState", header, list(names), np.array(values), empty, empty))

    def add_rig(
        self,
        rig,
        seed=0,
        state="/follower/joint_states",
        action="/leader/joint_states",
        camera="/top/image_raw/compressed",
    ):
        rng = np.random.default_rng(seed)
        for name, topic in (("state", state), ("action", action)):
            for time, values in zip(getattr(rig, name), rig.values(name), strict=True) if topic else ():
                order = rng.permutation(3) if time > getattr(rig, name)[0] else np.arange(3)
                self.add_joints(topic, time, np.array(JOINTS)[order].tolist(), values[order])
        for time, picture in zip(rig.camera, paint(range(len(rig.camera))), strict=True) if camera else ():
            self.add(
                camera,
                time,
                self.new("sensor_msgs/CompressedImage", self.header(time), "rgb8; jpeg compressed bgr8", jpeg(picture)),
            )
        self.messages.sort()
        return self

    def write(self, folder, name="take", compression=None):
        folder.mkdir(parents=True, exist_ok=True)
        types = {topic: kind for _, topic, kind, _ in self.messages}
        if self.kind == "mcap":
            with (path := folder / f"{name}.mcap").open("wb") as file:
                writer = McapWriter(file, chunk_size=max(20_000, 8 * max(len(message[3]) for message in self.messages)))
                writer.start("ros2")
                texts = {
                    topic: self.store.generate_msgdef(kind, ros_version=2)[0].encode() for topic, kind in types.items()
                }
                channels = {
                    topic: writer.register_channel(topic, "cdr", writer.register_schema(kind, "ros2msg", texts[topic]))
                    for topic, kind in types.items()
                }
                for time, topic, _, payload in self.messages:
                    writer.add_message(channels[topic], time, payload, time)
                writer.add_metadata("episode", {"task": "Wave."})
                writer.finish()
            return path
        path = folder / (f"{name}.bag" if self.kind == "ros1" else name)
        writer = rosbag1.Writer(path) if self.kind == "ros1" else rosbag2.Writer(path, version=9)
        if compression and self.kind == "ros1":
            writer.set_compression(writer.CompressionFormat[compression])
        elif compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
        with writer:
            connections = {
                topic: writer.add_connection(topic, kind, typestore=self.store) for topic, kind in types.items()
            }
            for time, topic, _, payload in self.messages:
                writer.write(connections[topic], time, payload)
        return path


def two_cameras(number, kind="mcap"):
    """Half a second of a `Rig` with a second camera, and 2 MB of a topic that makes no feature."""
    rig, bag = Rig.of(number, seconds=0.5), Bag(kind)
    bag.add_rig(rig).add_rig(rig, state="", action="", camera="/wrist/image_raw/compressed")
    for time in rig.camera[:10]:
        noise = np.random.default_rng(time).integers(1, 255, 200_000, np.uint8)
        bag.add(
            "/ballast", time, bag.new("std_msgs/UInt8MultiArray", bag.new("std_msgs/MultiArrayLayout", [], 0), noise)
        )
    bag.messages.sort()
    return bag


def takes(folder, numbers):
    """A short MCAP bag for each number. Its joints are those of a `Rig`, plus 1,000 times that number."""
    for number in numbers:
        rig, bag = Rig.of(number, seconds=0.5), Bag("mcap")
        rig.values = lambda name, rig=rig, number=number: Rig.values(rig, name) + 1000 * number
        bag.add_rig(rig).write(folder, f"take_{number}")
    return folder


def takes_in(dataset):
    """The numbers of those takes, in the dataset's order."""
    states = (pq.read_table(file)["observation.state"].to_pylist() for file in sorted(Path(dataset).glob("data/*/*")))
    return list(dict.fromkeys(int(row[0] // 1000) for rows in states for row in rows))
