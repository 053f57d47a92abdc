"""The messages in a bag: each encoding, and each kind of picture."""

import base64
import io
import json
import struct
from operator import itemgetter

import av
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, message_factory, text_format, timestamp_pb2
from mcap.writer import Writer
from PIL import Image
from rosbags.typesys import get_types_from_msg

from robodata_pipelines import RobodataError
from robodata_pipelines.recordings.formats.bags.decoding import UndecodableError, decoder_for
from robodata_pipelines.recordings.formats.bags.files import Channel
from robodata_pipelines.recordings.formats.bags.pictures import picture_of
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.storage.places import locate
from tests.support.reading import convert
from tests.support.recordings import TOP, paint
from tests.support.timed import EPOCH, JOINTS, Bag, Rig, jpeg

COLOURS = np.broadcast_to(np.uint8([200, 100, 30]), (4, 6, 3))
DEPTH = np.arange(24, dtype=np.uint16).reshape(4, 6, 1) * 100


def png(values):
    file = io.BytesIO()
    Image.fromarray(values[..., 0]).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("rgb8", COLOURS, COLOURS),
        ("bgr8", COLOURS[..., ::-1], COLOURS),
        ("16UC1", DEPTH.astype(">u2"), DEPTH),
        ("32FC1", DEPTH.astype("<f4"), DEPTH),
        ("bayer_rggb8", np.tile(np.uint8([[200, 100], [100, 30]]), (2, 3)), COLOURS),
        ("bayer_gbrg8", np.tile(np.uint8([[100, 30], [200, 100]]), (2, 3)), COLOURS),
        ("yuv422", np.tile(np.uint8([82, 121, 177, 121]), (4, 3)), COLOURS),
        ("yuv422_yuy2", np.tile(np.uint8([121, 82, 121, 177]), (4, 3)), COLOURS),
    ],
)
def test_raw_pictures_with_padded_rows(encoding, stored, expected):
    rows = [row.tobytes() + b"\7" * 5 for row in stored]
    message = {"height": 4, "width": 6, "encoding": encoding, "step": len(rows[0]), "data": b"".join(rows) + b"tail"}
    picture = picture_of(message | {"is_bigendian": stored.dtype.byteorder == ">"})
    assert np.abs(picture.astype(float) - expected).max() <= (3 if "yuv" in encoding else 0)


def test_depth_raw_pictures_and_video_that_is_joined_late(raw):
    rig, bag = Rig.of(), Bag("mcap")
    bag.add_rig(rig, camera=None)
    bag.store.register(
        get_types_from_msg(
            "builtin_interfaces/Time timestamp\nuint8[] data\nstring format", "foxglove_msgs/msg/CompressedVideo"
        )
    )
    codec = av.CodecContext.create("libx264", "w")
    codec.height, codec.width, codec.pix_fmt, codec.options = (
        32,
        48,
        "yuv420p",
        {"g": "10", "tune": "zerolatency", "sc_threshold": "0"},
    )
    for number, (time, picture) in enumerate(zip(rig.camera, paint(range(len(rig.camera))), strict=True)):
        frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
        frame.pts, header = number, bag.header(time)
        (packet,) = codec.encode(frame)
        if number > 3:
            bag.add(
                "/top/h264",
                time,
                bag.new("foxglove_msgs/CompressedVideo", header.stamp, np.frombuffer(bytes(packet), np.uint8), "h264"),
            )
        bag.add(
            "/side/color/image_raw", time, bag.new("sensor_msgs/Image", header, 32, 48, "bgr8", 0, 0, picture.ravel())
        )
        for name, words in (("near", "16UC1"), ("far", "32FC1")):
            content = np.frombuffer(struct.pack("<iff", 0, 500, -2) + png(DEPTH * (number + 1) // 100), np.uint8)
            bag.add(
                f"/{name}/depth/image_rect_raw/compressedDepth",
                time,
                bag.new("sensor_msgs/CompressedImage", header, f"{words}; compressedDepth png", content),
            )
    bag.messages.sort()
    bag.write(raw)
    output = convert(raw)
    numbers = output.numbers()
    assert (numbers[:2], numbers == output.numbers("observation.images.side")) == ([10, 11], True)
    stored = np.stack([(DEPTH * (number + 1) // 100)[..., 0] for number in numbers])
    assert np.array_equal(output["observation.depth.near"], stored)
    assert np.allclose(output["observation.depth.far"], np.where(stored > 0, 500 / (stored + 2.0), 0))
    assert [output.features[f"observation.depth.{name}"]["info"]["depth_unit"] for name in ("near", "far")] == [
        "mm",
        "m",
    ]


def write_mcap(path, encoding, schema, topics, **options):
    """`schema` is a language and a definition. Each topic is its name, its type, its log times and its payloads."""
    with path.open("wb") as file:
        writer = Writer(file, **options)
        writer.start()
        for topic, kind, times, payloads in topics:
            channel = writer.register_channel(topic, encoding, writer.register_schema(kind, *schema))
            for time, payload in zip((EPOCH + times).tolist(), payloads, strict=True):
                writer.add_message(channel, time, payload, 0)
        writer.finish()


def joint_states(rig):
    return [
        {"joints": [{"name": name, "position": position} for name, position in zip(JOINTS, row, strict=True)]}
        for row in rig.values("state")
    ]


def test_json_messages(raw):
    def topic(name, kind, times, messages):
        return name, kind, times, [json.dumps(message).encode() for message in messages]

    rig = Rig.of()
    commands = ({"name": JOINTS, "position": row} for row in rig.values("action").tolist())
    pictures = (
        {"format": "jpeg", "data": base64.b64encode(jpeg(picture)).decode()}
        for picture in paint(range(len(rig.camera)))
    )
    topics = [
        topic("joints", "foxglove.JointStates", rig.state, joint_states(rig)),
        topic("joint_cmd", "sensor_msgs/JointState", rig.action, commands),
        topic("top", "foxglove.CompressedImage", rig.camera, pictures),
    ]
    write_mcap(raw / "a.mcap", "json", ("jsonschema", b"{}"), topics, use_chunking=False)
    assert rig.check(convert(raw))


PROTOBUF = """
name: "rig.proto" package: "foxglove" syntax: "proto3" dependency: "google/protobuf/timestamp.proto"
message_type { name: "Joint"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "position" number: 2 type: TYPE_DOUBLE }
  field { name: "velocity" number: 3 type: TYPE_DOUBLE proto3_optional: true oneof_index: 0 }
  oneof_decl { name: "_velocity" } }
message_type { name: "JointStates"
  field { name: "timestamp" number: 1 type_name: ".google.protobuf.Timestamp" }
  field { name: "joints" number: 2 type_name: "Joint" label: LABEL_REPEATED } }
message_type { name: "JointState"
  field { name: "timestamp" number: 1 type_name: ".google.protobuf.Timestamp" }
  field { name: "name" number: 2 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "position" number: 3 type: TYPE_DOUBLE label: LABEL_REPEATED } }
message_type { name: "CompressedImage"
  field { name: "timestamp" number: 1 type_name: ".google.protobuf.Timestamp" }
  field { name: "data" number: 2 type: TYPE_BYTES }
  field { name: "format" number: 3 type: TYPE_STRING } }
"""


def test_protobuf_messages_by_their_own_stamps_and_an_absent_field_is_no_zero(raw):
    rig = Rig.of()
    files = [
        text_format.Parse(PROTOBUF, descriptor_pb2.FileDescriptorProto()),
        descriptor_pb2.FileDescriptorProto.FromString(timestamp_pb2.DESCRIPTOR.serialized_pb),
    ]
    kinds = message_factory.GetMessages(files)
    definition = descriptor_pb2.FileDescriptorSet(file=files).SerializeToString()

    def topic(name, kind, times, messages, delay=0):
        stamps = (divmod(time, 10**9) for time in (EPOCH + times).tolist())
        payloads = [
            kinds[kind](timestamp={"seconds": seconds, "nanos": nanos}, **fields).SerializeToString()
            for (seconds, nanos), fields in zip(stamps, messages, strict=True)
        ]
        return name, kind, times + delay, payloads

    commands = ({"name": JOINTS[::-1], "position": row[::-1]} for row in rig.values("action").tolist())
    pictures = ({"format": "jpeg", "data": jpeg(picture).tobytes()} for picture in paint(range(len(rig.camera))))
    topics = [
        topic("joints", "foxglove.JointStates", rig.state, joint_states(rig), delay=80_000_000),
        topic("joint_cmd", "foxglove.JointState", rig.action, commands),
        topic("top", "foxglove.CompressedImage", rig.camera, pictures),
    ]
    write_mcap(raw / "a.mcap", "protobuf", ("protobuf", definition), topics)
    output = convert(raw, settings={"align": {"time": "header"}})
    assert rig.check(output)
    assert {name for name in output.features if name.startswith("observation")} == {"observation.state", TOP}


@pytest.mark.parametrize("encoding", ["ros1", "cdr"])
def test_a_definition_runs_nothing(tmp_path, encoding):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    text = f'string B=a"""; {code} #\nint32 import'
    payload = (b"\0\1\0\0" if encoding == "cdr" else b"") + struct.pack("<i", 7) + bytes(8)
    assert list(decoder_for(Channel("a", "pack/Odd", encoding, text.encode()))(payload).values()) == [7]
    for kind, text in ((f"pack/X({code})", "int32 a"), ("pack/Odd", f"int32 a;{code}"), ("pack/Odd", "pack/Odd again")):
        with pytest.raises(UndecodableError):
            decoder_for(Channel("a", kind, encoding, text.encode()))
    assert not (tmp_path / "ran").exists()


DISORDERS = {
    "shuffled": lambda messages: [messages[row] for row in np.random.default_rng(0).permutation(len(messages))],
    "a block late": lambda messages: messages[:100] + messages[200:300] + messages[100:200] + messages[300:],
    "halves exchanged": lambda messages: messages[170:] + messages[:170],
    "dealt out": lambda messages: (by_topic := sorted(messages, key=itemgetter(1)))[::2] + by_topic[1::2],
}


@pytest.mark.parametrize(("kind", "disorder"), [*zip(["sqlite", "ros1", "mcap", "mcap"], DISORDERS, strict=True)])
def test_messages_are_read_in_log_order(raw, kind, disorder):
    bag = Bag(kind).add_rig(rig := Rig.of())
    bag.messages = DISORDERS[disorder](bag.messages)
    bag.write(raw)
    assert rig.check(convert(raw))


@pytest.mark.parametrize("seconds", [0.1, 0.6, 1, 3600])
def test_a_clock_that_was_set_back_with_its_stamps_is_a_fault(raw, seconds):
    rig = Rig.of()
    rig.state -= (rig.state > 1e9) * int(seconds * 1e9)
    bag = Bag("mcap")
    for time, values in zip(rig.state, rig.values("state"), strict=True):
        bag.add_joints("/joint_states", time, JOINTS, values)
    bag.write(raw)
    with pytest.raises(RobodataError, match="steps back"):
        convert(raw)


def test_a_planned_move_among_single_commands_is_skipped(raw):
    bag, none = Bag("mcap").add_rig(rig := Rig.of(), action=None), np.empty(0)
    single = [(time, [values]) for time, values in zip(rig.action, rig.values("action"), strict=True)]
    for time, rows in [(0, np.ones((2, 3))), *single, (10**9, np.ones((5, 3)))]:
        start = bag.new("builtin_interfaces/Duration", 0, 0)
        points = [bag.new("trajectory_msgs/JointTrajectoryPoint", row, none, none, none, start) for row in rows]
        bag.add("/arm", time, bag.new("trajectory_msgs/JointTrajectory", bag.header(None), list(JOINTS), points))
    bag.messages.sort()
    bag.write(raw)
    output = convert(raw)
    assert (rig.check(output), "planned moves" in output.remarks) == (True, True)


@pytest.mark.parametrize(
    "kind",
    ["dynamixel_msgs/JointState", "lab/JointStates", "lab/JointTrajectory", "turtlesim/Pose", "lab/Log", "lab/Image"],
)
def test_a_type_that_only_shares_a_standard_name_is_like_any_other(raw, out, kind):
    bag = Bag("ros1").add_rig(rig := Rig.of())
    bag.store.register(get_types_from_msg("string name\nfloat64 velocity\nbyte load", kind.replace("/", "/msg/")))
    for time in rig.state:
        bag.add("/motor", time, bag.new(kind, "pan", 2.5, -1))
    bag.messages.sort()
    bag.write(raw)
    output = convert(raw)
    assert (rig.check(output), [name for name in output.features if "motor" in name]) == (True, [])
    output = convert(
        raw, out.with_name("named"), {"rename": {"motor/velocity": "extra.speed", "motor/load": "extra.load"}}
    )
    assert ({*output["extra.speed"].flat}, {*output["extra.load"].flat}) == ({2.5}, {-1})


def test_the_signs_of_ros1_and_ros2():
    ros1 = decoder_for(Channel("a", "lab/Signs", "ros1", b"byte a\nchar b\nbyte[1] c\ntime d\nduration e"))(
        b"\xff" * 19
    )
    times = [[2**32 - 1] * 2, [-1, -1]]
    assert [ros1["a"], ros1["b"], ros1["c"][0], *([*ros1[key].values()] for key in "de")] == [-1, 255, -1, *times]
    assert decoder_for(Channel("a", "lab/Signs", "cdr", b"byte a\nchar b"))(b"\0\1\0\0\xff\xff") == {"a": 255, "b": 255}


@pytest.mark.parametrize(("topic", "role"), [("joint_states", "joint state"), ("joint_cmd", "joint command")])
def test_joints_that_cannot_be_read_keep_their_role(raw, topic, role):
    bag = Bag("mcap")
    bag.add_joints(topic, 0, JOINTS, [1.0])
    with StreamReader(locate(raw)) as reader:
        tree = reader.container(bag.write(raw).name).tree()
    assert ([*tree.broken], tree.roles) == ([topic], {topic: role})
