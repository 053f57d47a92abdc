"""MCAP, rosbag2 and ROS 1 bags, as other libraries write them and as real robots have."""

import base64
import io
import json
import struct

import av
import numpy as np
import pytest
import yaml
from google.protobuf import descriptor_pb2, message_factory, text_format, timestamp_pb2
from mcap.reader import make_reader
from mcap.writer import Writer
from mcap_ros2.decoder import DecoderFactory
from PIL import Image
from rosbags.highlevel import AnyReader
from rosbags.typesys import get_types_from_msg

import robodata_pipelines as robodata
from robodata_pipelines import Preprocessor, RobodataError, inspect, verify
from robodata_pipelines.recordings.formats.bags.decoding import UndecodableError, decoder_for
from robodata_pipelines.recordings.formats.bags.messages import Channel
from robodata_pipelines.recordings.formats.bags.pictures import picture_of
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.storage.places import locate
from tests.support.lab import shown
from tests.support.reading import Output, command, convert, merge
from tests.support.recordings import TOP, age, paint
from tests.support.servers import DaskCluster
from tests.support.timed import EPOCH, JOINTS, Bag, Rig, jpeg

KINDS = ["mcap", "sqlite", "ros1"]


@pytest.mark.parametrize("kind", KINDS)
def test_jitter_a_late_start_a_dropout_a_step_back_and_joints_in_changing_order(raw, out, kind):
    rigs = [Rig.of(1), Rig.of(2, late=0.6), Rig.of(3), Rig.of(4)]
    rigs[2].camera = np.delete(rigs[2].camera, np.s_[20:35])
    bags = [Bag(kind).add_rig(rig, number) for number, rig in enumerate(rigs)]
    bags[3].messages[200:] = [(time - 300_000_000, *rest) for time, *rest in bags[3].messages[200:]]
    for number, bag in enumerate(bags):
        bag.write(raw, f"take_{number}")
    output = convert(raw)
    assert (rigs[0].check(output), rigs[1].check(output, 1)) == (True, True)
    assert output.features["action"]["names"] == output.features["observation.state"]["names"] == list(JOINTS)
    dropout, back = (one.reason for one in output.result.rejected)
    assert ("compressed' is silent for 0.5" in dropout, "steps back by 0.2" in back) == (True, True)
    assert (verify(out, raw, workers=0).warnings, convert(raw).result.status) == ([], "skipped")
    assert output.tasks[0] == ("Wave." if kind == "mcap" else "raw")
    assert rigs[0].check(convert(raw, out.with_name("slow"), fps=12), fps=12)


@pytest.mark.parametrize(
    ("kind", "compression"), [("ros1", "BZ2"), ("ros1", "LZ4"), ("sqlite", "FILE"), ("sqlite", "MESSAGE")]
)
def test_compressed_bags_also_as_the_only_source(raw, out, kind, compression):
    rig = Rig.of()
    assert rig.check(convert(Bag(kind).add_rig(rig).write(raw, compression=compression), out))


def test_a_split_bag_is_one_episode_and_waits_until_it_is_closed(raw):
    rig, whole = Rig.of(), Bag("mcap").add_rig(Rig.of())
    whole.write(raw, "first")
    for number, messages in enumerate((whole.messages[:150], whole.messages[150:])):
        part = Bag("mcap")
        part.messages = messages
        part.write(raw / "second", f"second_{number}")
    assert convert(raw).result.waiting == ["second"]
    age(raw)
    assert "ros2 bag reindex" in convert(raw).result.rejected[0].reason
    about = {"relative_file_paths": ["second_0.mcap", "second_1.mcap"], "custom_data": {"operator": "ann"}}
    (raw / "second/metadata.yaml").write_text(yaml.safe_dump({"rosbag2_bagfile_information": about}))
    assert rig.check(convert(raw), 1)
    assert inspect(raw, workers=0).episodes[1].attributes["operator"] == "ann"


@pytest.mark.parametrize(
    ("kind", "remedy"), [("mcap", "mcap recover"), ("ros1", "rosbag reindex"), ("sqlite", "cannot be read")]
)
def test_a_bag_that_was_cut_off_is_set_aside_with_its_remedy(raw, kind, remedy):
    bag = Bag(kind).add_rig(Rig.of())
    bag.write(raw, "a")
    file = next(bag.write(raw, "b").glob("*.db3")) if kind == "sqlite" else bag.write(raw, "b")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert kind == "sqlite" or convert(raw).result.waiting == [file.name]
    age(raw)
    result = convert(raw).result
    assert (result.episodes, remedy in result.rejected[0].reason) == (1, True)


def test_joints_that_share_a_topic_have_times_of_their_own(raw, out):
    rig = Rig.of()

    def record(gripper):
        bag = Bag("mcap").add_rig(rig, state=None)
        for time in rig.state:
            bag.add_joints("/joint_states", time, ["waist", "elbow"], [time / 1e9 + 200, time / 1e9])
        for time in gripper:
            bag.add_joints("/joint_states", time, ["gripper"], [time / 1e9 + 100])
        bag.messages.sort()
        return bag.write(raw).parent

    state = convert(record(rig.state[30::10] + 7000))["observation.state"] - [0, 100, 200]
    assert np.allclose(
        state[:, 1],
        ((rig.state[30::10] + 7000) / 1e9)[np.searchsorted(rig.state[30::10] / 1e9, state[:, 0] + 1e-7) - 1],
    )
    assert (np.allclose(state[:, 0], state[:, 2]), state.min() > 0.3) == (True, True)
    with pytest.raises(RobodataError, match="'gripper' in 'joint_states/position' is silent"):
        convert(record(np.delete(rig.state, np.s_[50:120])), out.with_name("other"))


def test_header_stamps_by_choice_and_other_joints_are_no_match(raw, out):
    rig, bag = Rig.of(), Bag("mcap")
    bag.add_rig(rig, state=None)
    for time, values in zip(rig.state, rig.values("state"), strict=True):
        bag.add_joints("/joint_states", time + 80_000_000, JOINTS, values, stamp=time)
    bag.messages.sort()
    bag.write(raw)
    assert rig.check(convert(raw, settings={"align": {"time": "header"}}))
    logged = convert(raw, out.with_name("log"))
    assert np.allclose(np.mean(logged["action"] - logged["observation.state"]), 0.075, atol=0.01)
    bag.messages = [(*one[:3], one[3].replace(b"waist", b"wrist")) for one in bag.messages]
    bag.write(raw, "z")
    assert "wrist, not" in convert(raw, settings={"align": {"time": "header"}}).result.rejected[0].reason


@pytest.mark.parametrize("kind", ["ros1", "mcap"])
def test_every_topic_is_accounted_for_and_a_mapping_is_written_to_edit(raw, out, tmp_path, kind):
    rig, bag = Rig.of(), Bag(kind)
    bag.add_rig(rig, state="/arm/joint_states", action=None)
    new, none = bag.new, np.empty(0)

    def trajectory(time, values, points=1):
        point = new(
            "trajectory_msgs/JointTrajectoryPoint",
            values[::-1].copy(),
            none,
            none,
            none,
            new("builtin_interfaces/Duration", 0, 0),
        )
        return new("trajectory_msgs/JointTrajectory", bag.header(None), list(JOINTS[::-1]), [point] * points)

    for time, values in zip(rig.action, rig.values("action"), strict=True):
        vector, turn = new("geometry_msgs/Vector3", *values), new("geometry_msgs/Quaternion", 0, 0.6, 0, 0.8)
        bag.add("/arm_controller/joint_trajectory", time, trajectory(time, values))
        bag.add("/planned", time, trajectory(time, values, 3))
        bag.add(
            "/hand/commands", time, new("std_msgs/Float64MultiArray", new("std_msgs/MultiArrayLayout", [], 0), values)
        )
        bag.add(
            "/force",
            time,
            new("geometry_msgs/WrenchStamped", bag.header(time), new("geometry_msgs/Wrench", vector, vector)),
        )
        bag.add("/cmd_vel", time, new("geometry_msgs/Twist", vector, vector))
        bag.add("/tool", time, new("geometry_msgs/Pose", new("geometry_msgs/Point", *values), turn))
        bag.add("/motor", time, new("sensor_msgs/Temperature", bag.header(time), values[0], 0.0))
        bag.add("/cloud", time, new("sensor_msgs/PointCloud", bag.header(time), [], []))
    bag.messages.sort()
    bag.write(raw)
    found = inspect(raw, fps=30, workers=0, write_config=raw / "dataset.yaml")
    assert {key.key.split("/")[0] for key in found.keys} == {topic.split("/")[1] for _, topic, _, _ in bag.messages}
    assert all(words in " ".join(found.notices) for words in ("planner's", "point clouds", "'motor' has fields"))
    text = (raw / "dataset.yaml").read_text().replace('      # - "arm_controller/', '      - "arm_controller/')
    (raw / "dataset.yaml").write_text(text.replace("rename:\n", "rename:\n  motor/temperature: observation.heat\n"))
    output = convert(raw)
    assert rig.check(output)
    for name in (
        "observation.force.wrench.torque",
        "observation.tool.position",
        "action.cmd_vel.linear",
        "action.hand.commands.data",
    ):
        assert np.array_equal(output[name], output["action"]), name
    assert np.array_equal(output["observation.heat"], output["action"][:, 0])
    assert output.features["observation.tool.orientation"]["names"] == list("xyzw")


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
    found = picture_of(message | {"is_bigendian": stored.dtype.byteorder == ">"})
    assert np.abs(found.astype(float) - expected).max() <= (3 if "yuv" in encoding else 0)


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
        {"joints": [{"name": name, "position": one} for name, one in zip(JOINTS, row, strict=True)]}
        for row in rig.values("state")
    ]


def test_json_messages(raw):
    def topic(name, kind, times, messages):
        return name, kind, times, [json.dumps(message).encode() for message in messages]

    rig = Rig.of()
    commands = ({"name": JOINTS, "position": row} for row in rig.values("action").tolist())
    pictures = (
        {"format": "jpeg", "data": base64.b64encode(jpeg(one)).decode()} for one in paint(range(len(rig.camera)))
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
    pictures = ({"format": "jpeg", "data": jpeg(one).tobytes()} for one in paint(range(len(rig.camera))))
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


def test_merges_reviews_and_the_robot_take_bags(raw, out, tmp_path):
    rigs = [Rig.of(number) for number in range(3)]
    for number, kind in enumerate(KINDS):
        Bag(kind).add_rig(rigs[number]).write(raw, f"take_{number}")
    (raw / "review.yaml").write_text("- {source: take_0.mcap, decision: drop}")
    output = merge([raw], out)
    assert (rigs[1].check(output), rigs[2].check(output, 1), len(output.lengths)) == (True, True, 2)
    prepare, observation = Preprocessor(out), {"top/image_raw/compressed": jpeg(paint([3])[0]).tobytes()}
    made = prepare(observation | {"follower/joint_states/position": {"waist": 3, "elbow": 1, "gripper": 2}})
    assert (made["observation.state"].tolist(), made[TOP].shape) == ([1, 2, 3], (32, 48, 3))
    assert prepare.restore_action([4, 5, 6]) == {
        "leader/joint_states/position": dict(zip(JOINTS, (4, 5, 6), strict=True))
    }
    with pytest.raises(RobodataError, match="as a dict by joint"):
        prepare(observation | {"follower/joint_states/position": [3, 1, 2]})


def test_from_a_bucket_on_dask(raw, out, bucket, s3_server, tmp_path, request):
    cluster = DaskCluster(tmp_path / "dask")
    request.addfinalizer(cluster.stop)
    rigs = [Rig.of(number) for number in range(3)]
    for number, kind in enumerate(KINDS):
        Bag(kind).add_rig(rigs[number]).write(raw, f"take_{number}")
    s3_server.fs.put(str(raw), f"{bucket}/raw", recursive=True)
    robodata.convert(f"{bucket}/raw", out, fps=30, scheduler=cluster.address)
    assert all(rig.check(Output(out), number) for number, rig in enumerate(rigs))


@pytest.mark.slow
def test_the_sensor_takes_a_bag_that_lands(lab):
    lab.configure(defaults={"fps": 30, "crop": False})
    for number, kind in enumerate(KINDS[:2]):
        Bag(kind).add_rig(rig := Rig.of(number)).write(lab.raw / "arm", f"take_{number}")
        assert shown(lab.catch_up()["arm"], "lerobot_dataset")["episodes_encoded"] == 1
        assert (rig.check(lab.output("arm"), number), lab.wanted()) == (True, {})


def latest(path, topic, field):
    """By rosbags, the log times and the values of a topic."""
    with AnyReader([path], default_typestore=Bag("sqlite").store) as reader:
        own = [one for one in reader.connections if one.topic == topic]
        messages = [(time, reader.deserialize(raw, one.msgtype)) for one, time, raw in reader.messages(own)]
    return np.array([time for time, _ in messages]), [field(message) for _, message in messages]


@pytest.mark.parametrize(
    ("name", "topic", "settings", "seconds", "joints"),
    [
        (
            "bag1-widowx/waist_diagnostics.bag",
            "/wx200/joint_states",
            {"rename": {"wx200/commands/joint_single/cmd": "action"}},
            104,
            8,
        ),
        ("bag2-mcap", "/joint_states", {}, 94, 10),
        ("bag2-sqlite", "/joint_states", {}, 28, 2),
    ],
)
def test_real_bags(samples, out, name, topic, settings, seconds, joints):
    output = convert(samples / name, out, settings, fps=10)
    names = output.features["observation.state"]["names"]
    times, rows = latest(samples / name, topic, lambda one: [one.position[one.name.index(joint)] for joint in names])
    assert (len(names), abs(output.lengths[0] / 10 - seconds) < 1.5) == (joints, True)
    steps, rows = np.arange(output.lengths[0]) * 10**8, np.array(rows)
    # The grid starts when the last stream has. One such time has to make every row the latest message.
    starts, state = times[0] + np.arange(0, 2 * 10**9, 10**5), output["observation.state"]
    for step, row in zip(steps, state, strict=True):
        starts = starts[
            np.any(
                [
                    (rows[np.searchsorted(times, starts + step + slack, "right") - 1] == row).all(axis=1)
                    for slack in (0, 10**5)
                ],
                axis=0,
            )
        ]
    assert len(starts)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bag2-split", "no joints, pictures"),
        ("bag2-zstd", "no joints, pictures"),
        ("teleop-messages", "no moment in common"),
    ],
)
def test_real_bags_that_hold_no_episode(samples, out, name, text):
    done = command("convert", samples / name, out, "--fps", 30, "--workers", 0)
    assert (done.returncode, text in done.stderr) == (3 if name == "teleop-messages" else 1, True)


def test_real_messages(samples):
    with StreamReader(locate(samples / "teleop-messages")) as reader:

        def first(name, path):
            return next(reader.container(f"robocodec_test_{name}").blocks(path, 0, 1))[0]

        for name in ("1.mcap", "12.mcap"):
            tree = reader.container(f"robocodec_test_{name}").tree()
            with (samples / f"teleop-messages/robocodec_test_{name}").open("rb") as file:
                for schema, channel, _, message in make_reader(
                    file, decoder_factories=[DecoderFactory()]
                ).iter_decoded_messages():
                    path = channel.topic.strip("/")
                    if schema.name.endswith("JointState") and message.name:
                        found = zip(
                            tree.attrs[f"{path}/position"]["names"], first(name, f"{path}/position"), strict=True
                        )
                        assert dict(found) == dict(zip(message.name, message.position, strict=True))
                    elif schema.name.endswith("Image"):
                        assert first(name, path) == bytes(message.data)
        assert reader.container("robocodec_test_3.mcap").tree().arrays["lowdim/joint/data"].shape == (1, 14)
        assert Image.open(io.BytesIO(first("3.mcap", "camera/depth/compressed/png/camid_1/data"))).size == (1280, 720)
        tree = reader.container("robocodec_test_18.bag").tree()
        depths = [path for path in tree.arrays if path.endswith("compressedDepth")]
        assert (len(depths), first("18.bag", next(one for one in depths if "cam_h" in one)).max()) == (3, 2621)


def test_the_parts_of_a_ros1_bag_are_joined_in_a_folder_of_their_own(raw, tmp_path):
    bag = Bag("ros1").add_rig(rig := Rig.of())
    halves = bag.messages[:170], bag.messages[170:]
    for number, bag.messages in enumerate(halves):
        for folder in (raw / "demo.bag", tmp_path / "loose"):
            bag.write(folder, f"demo_2025-01-01-10-00-0{number}_{number}")
    assert rig.check(convert(raw))
    assert "later part of a split bag" in convert(tmp_path / "loose", tmp_path / "apart").remarks


def test_a_joint_that_was_heard_long_before_the_start_is_silent(raw):
    bag = Bag("mcap").add_rig(Rig.of(seconds=3), state=None)
    for time in range(0, 3 * 10**9, 10**7):
        for joint in ["a"] * (time == 0 or time > 1.1e9) + ["b"] * (time > 1e9):
            bag.add_joints("/joint_states", time, [joint], [time / 1e9])
    bag.messages.sort()
    bag.write(raw)
    with pytest.raises(RobodataError, match=r"'a' in 'joint_states/position' is silent for 1\.11 s"):
        convert(raw)


def test_a_leader_that_stutters_and_then_dies_is_held_with_a_warning(raw):
    rig = Rig.of(seconds=5)
    rig.action = rig.action[(rig.action < 1e9) | ((rig.action > 1.3e9) & (rig.action < 2e9))]
    Bag("mcap").add_rig(rig).write(raw)
    output = convert(raw)
    assert (output["action"][-1, 0], "last command is held" in output.remarks) == (rig.action[-1] / 1e9, True)


def test_an_action_without_names_beside_sorted_joints_is_pointed_out(raw):
    bag = Bag("mcap").add_rig(rig := Rig.of(), action=None)
    for time, values in zip(rig.action, rig.values("action"), strict=True):
        layout = bag.new("std_msgs/MultiArrayLayout", [], 0)
        bag.add("/controller/commands", time, bag.new("std_msgs/Float64MultiArray", layout, values))
    bag.messages.sort()
    bag.write(raw)
    assert "the action has values without names" in convert(raw).remarks
