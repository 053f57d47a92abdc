"""The messages in a bag: each encoding, and each kind of picture."""

import base64
import io
import json
import struct

import av
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, message_factory, text_format, timestamp_pb2
from mcap.writer import Writer
from PIL import Image
from rosbags.typesys import get_types_from_msg

from robodata_pipelines.recordings.formats.bags.pictures import picture_of
from robodata_pipelines.recordings.formats.bags.decoding import UndecodableError, decoder_for
from robodata_pipelines.recordings.formats.bags.files import Channel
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
