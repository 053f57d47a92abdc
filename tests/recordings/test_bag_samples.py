"""The public bags of real robots, compared with what other libraries read from them."""

import io

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory
from PIL import Image
from rosbags.highlevel import AnyReader

from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.storage.places import locate
from tests.support.reading import command, convert
from tests.support.timed import Bag


def latest(path, topic, field):
    """By rosbags, the log times and the values of a topic."""
    with AnyReader([path], default_typestore=Bag("sqlite").store) as reader:
        wanted = [connection for connection in reader.connections if connection.topic == topic]
        messages = [
            (time, reader.deserialize(raw, connection.msgtype)) for connection, time, raw in reader.messages(wanted)
        ]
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
    times, rows = latest(
        samples / name, topic, lambda message: [message.position[message.name.index(joint)] for joint in names]
    )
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
                        joints = zip(
                            tree.attrs[f"{path}/position"]["names"], first(name, f"{path}/position"), strict=True
                        )
                        assert dict(joints) == dict(zip(message.name, message.position, strict=True))
                    elif schema.name.endswith("Image"):
                        assert first(name, path) == bytes(message.data)
        assert reader.container("robocodec_test_3.mcap").tree().arrays["lowdim/joint/data"].shape == (1, 14)
        assert Image.open(io.BytesIO(first("3.mcap", "camera/depth/compressed/png/camid_1/data"))).size == (1280, 720)
        tree = reader.container("robocodec_test_18.bag").tree()
        depths = [path for path in tree.arrays if path.endswith("compressedDepth")]
        assert (len(depths), first("18.bag", next(name for name in depths if "cam_h" in name)).max()) == (3, 2621)
