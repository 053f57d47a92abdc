"""Pictures in a bag, written as ROS's drivers and image_transport's plugins write them: with OpenCV."""

import gzip
import struct
from itertools import groupby

import cv2
import numpy as np
import pytest
import zstandard

from robodata_pipelines import Preprocessor, RobodataError
from robodata_pipelines.recordings.formats.bags.pictures import picture_of
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.storage.places import locate
from tests.support.reading import convert
from tests.support.recordings import TOP
from tests.support.timed import Bag, Rig

COLOUR, YUV = [200, 100, 30], (121, 82, 177)
RGB = np.full((32, 48, 3), COLOUR, np.uint8)
RGBA = np.dstack([RGB, np.full((32, 48), 255, np.uint8)])
MOSAIC = np.tile(np.uint8([[200, 100], [100, 30]]), (16, 24))
DEPTH = np.random.default_rng(0).integers(0, 2**16, (32, 48), np.uint16) * (np.arange(48) % 7 > 1)
RIG = Rig.of(seconds=0.5)


def image(encoding, values):
    return {"encoding": encoding, "height": 32, "width": 48, "step": values[0].nbytes, "data": values.tobytes()}


def compressed(words, values):
    return {"format": words, "data": cv2.imencode("." + words.split()[1], values)[1].tobytes()}


def zstd(encoding, values, pack=gzip.compress):
    header = struct.pack("<II?II", 32, 48, False, values[0].nbytes, len(encoding)) + encoding.encode()
    return {"format": "zstd", "data": header + pack(values.tobytes())}


def rvl(words, depth):
    numbers, previous = [0] * bool(depth.flat[0]), 0
    for is_measured, run in groupby(depth.ravel().tolist(), bool):
        numbers.append(len(run := list(run)))
        for value in run if is_measured else ():
            numbers.append(2 * (value - previous) if value >= previous else 2 * (previous - value) - 1)
            previous = value
    numbers += [0] * (not depth.flat[-1])
    octal = [[int(digit) for digit in f"{number:o}"[::-1]] for number in numbers]
    text = "".join(
        f"{digit + 8 * (place < len(digits)):x}" for digits in octal for place, digit in enumerate(digits, 1)
    )
    words32 = [int(text[at : at + 8].ljust(8, "0"), 16) for at in range(0, len(text), 8)]
    return {"format": words, "data": struct.pack(f"<iffII{len(words32)}I", 0, 500, -2, *depth.shape[::-1], *words32)}


def record(raw, topics, times=None):
    bag = Bag("mcap").add_rig(RIG, camera=None)
    for topic, fields in topics.items():
        fields = fields | {"data": np.frombuffer(fields["data"], np.uint8)}
        kind, more = ("CompressedImage", {}) if "format" in fields else ("Image", {"is_bigendian": 0})
        for time in (times or {}).get(topic, RIG.camera):
            bag.add(f"/{topic}", time, bag.new(f"sensor_msgs/{kind}", header=bag.header(time), **fields, **more))
    bag.messages.sort()
    return bag.write(raw)


def tree_of(file):
    with StreamReader(locate(file.parent)) as reader:
        return reader.container(file.name).tree()


def colours(output):
    names = (name for name in output.features if name.startswith("observation.images."))
    return {name.rpartition(".")[2]: output[name].mean(axis=(0, 1, 2)) for name in names}


def test_every_form_of_a_colour_picture_shows_the_same_colour(raw):
    bgr, wide = RGB[..., ::-1], RGB.astype(np.uint16) * 257
    messages = [
        image("8UC3", bgr),
        image("8UC4", RGBA[..., [2, 1, 0, 3]]),
        image("rgb16", wide),
        image("bgra16", RGBA[..., [2, 1, 0, 3]].astype(np.uint16) * 257),
        image("bayer_rggb16", MOSAIC.astype(np.uint16) * 257),
        image("mjpeg", cv2.imencode(".jpg", bgr)[1]),
        compressed("rgb8; jpeg compressed bgr8", bgr),
        compressed("rgb8; jpeg compressed rgb8", RGB),
        compressed("8UC3; jpeg compressed ", bgr),
        compressed("rgba16; png compressed bgr16", wide[..., ::-1]),
        compressed("rgb8; tiff compressed ", RGB),
        compressed("bgr8; tiff compressed ", bgr),
        compressed("bayer_rggb8; jpeg compressed ", MOSAIC),
        compressed("bayer_rggb8; jpeg compressed bgr8", bgr),
        compressed("bayer_bggr16; png compressed ", MOSAIC[::-1, ::-1].astype(np.uint16) * 257),
        zstd("bgr8", bgr),
        zstd("8UC3", bgr, zstandard.compress),
    ]
    record(raw, {f"c{number}/image_raw": message for number, message in enumerate(messages)})
    output = convert(raw, settings={"cameras": {"*": {"storage": "image"}}})
    errors = {name: np.abs(colour - COLOUR).max() for name, colour in colours(output).items()}
    assert (len(errors), [name for name, error in errors.items() if error > 2]) == (len(messages), [])
    assert "read as BGR" in output.remarks


@pytest.mark.parametrize(("order", "expected"), [("bgr", COLOUR), ("rgb", COLOUR[::-1])])
def test_color_order_decides_for_a_type_that_names_no_colours(raw, order, expected):
    record(raw, {"top/image_raw/zstd": zstd("8UC3", RGB[..., ::-1])})
    output = convert(raw, settings={"cameras": {"top": {"color_order": order, "storage": "image"}}})
    assert (output[TOP] == expected).all()
    joints = dict.fromkeys(output.features["observation.state"]["names"], 0.0)
    live = Preprocessor(output.root)({"top/image_raw/zstd": RGB[..., ::-1], "follower/joint_states/position": joints})
    assert (live[TOP] == expected).all()


@pytest.mark.parametrize("padding", [0, 16])
@pytest.mark.parametrize("encoding", ["nv12", "nv21", "nv24", "yuv420"])
def test_planar_yuv(encoding, padding):
    y, u, v = YUV
    rows = {"nv12": [[u, v] * 24] * 16, "nv21": [[v, u] * 24] * 16, "nv24": [[u, v] * 48] * 32}
    rows = [[y] * 48] * 32 + rows.get(encoding, [[u] * 24] * 16 + [[v] * 24] * 16)
    data = b"".join(bytes(row) + bytes(padding * len(row) // 48) for row in rows)
    for step in (48 + padding, len(data) // 32):
        picture = picture_of({"encoding": encoding, "height": 32, "width": 48, "step": step, "data": data})
        assert np.abs(picture - RGB.astype(float)).max() <= 3


def test_a_bayer_picture_that_the_plugin_made_grey_is_not_demosaiced(raw):
    record(raw, {"top/compressed": compressed("bayer_rggb8; jpeg compressed mono8", MOSAIC)})
    assert np.ptp(convert(raw, settings={"cameras": {"top": {"storage": "image"}}})[TOP], axis=3).max() == 0


def test_depth_in_every_form(raw):
    halved = DEPTH // 2
    forms = {
        "a/depth/image_raw/compressedDepth": (rvl("16UC1; compressedDepth rvl", DEPTH), DEPTH),
        "b/image/compressedDepth": (rvl("32FC1; compressedDepth rvl", DEPTH), (DEPTH > 0) * 500 / (DEPTH + 2.0)),
        "c/depth/image_raw/zstd": (zstd("16UC1", DEPTH), DEPTH),
        "d/depth/image_raw/compressed": (compressed("16UC1; png compressed ", DEPTH), DEPTH),
        "e/Depth_0/image/data": (image("mono16", DEPTH), DEPTH),
        "f/aligned_depth_to_infra1/image_raw": (image("16SC1", -halved.astype("i2")), -halved.astype("i2")),
        "g/depth": (image("32SC1", DEPTH.astype("i4")), DEPTH),
        "h/depth": (image("64FC1", DEPTH / 8), DEPTH / 8),
    }
    record(raw, {topic: message for topic, (message, _) in forms.items()})
    output = convert(raw)
    names = [name for name in output.features if name.startswith("observation.depth.")]
    assert len(names) == len(forms)
    for name, (_, expected) in zip(names, forms.values(), strict=True):
        assert np.allclose(output[name], expected, rtol=1e-6, atol=0), name
    assert [output.features[name]["info"]["depth_unit"] for name in names[:4]] == ["mm", "m", "mm", "mm"]


@pytest.mark.parametrize("depth", [DEPTH | 1, DEPTH * 0, DEPTH[:, ::-1]])
def test_rvl_without_holes_and_with_nothing_else(depth):
    assert np.array_equal(picture_of(rvl("16UC1; compressedDepth rvl", depth))[..., 0], depth)


def test_a_type_alone_makes_no_depth_and_a_preview_is_left_out(raw, out):
    topics = {
        "thermal/image_raw": image("mono16", DEPTH),
        "depth_camera/ir/image_raw": image("16UC1", DEPTH),
        "a/infra1/image_raw/compressedDepth": rvl("16UC1; compressedDepth rvl", DEPTH),
        "zed/depth/confidence_map": image("32FC1", DEPTH.astype("f4")),
        "stereo/disparity": image("32FC1", DEPTH.astype("f4")),
        "b/image_raw": image("16UC1", DEPTH),
        "depth_camera/infra2/image_raw": image("mono8", MOSAIC),
        "c/ir/compressed": compressed("mono16; jpeg compressed mono8", MOSAIC),
        "f/depth/compressed": compressed("mono8; jpeg compressed", MOSAIC),
        "d/depth/image_raw/compressed": compressed("16UC1; jpeg compressed ", MOSAIC),
        "e/depth/image_raw/compressed": {"format": "16UC1; jpeg compressed mono8", "data": b""},
    }
    record(raw, topics)
    output = convert(raw)
    assert not [name for name, feature in output.features.items() if "depth_unit" in feature.get("info", ())]
    assert (len(colours(output)), output.remarks.count("8-bit preview")) == (3, 1)
    assert all(f"'{side}/depth/image_raw/compressed'" in output.remarks for side in "de")
    assert (output["observation.thermal.pixels_raw"][..., 0] == DEPTH).all()
    output = convert(raw, out.with_name("told"), {"kinds": {"b/image_raw": "depth"}})
    assert (output["observation.depth.b"] == DEPTH).all()


TWINS = {
    "top/image_raw": image("rgb8", RGB),
    "top/image_raw/zstd": zstd("rgb8", RGB),
    "top/image_raw/compressed": compressed("rgb8; jpeg compressed bgr8", RGB[..., ::-1]),
    "top/image_raw/compressedDepth": {"format": "rgb8; compressedDepth png", "data": b""},
    "top/image_raw/avif": {"format": "avif", "data": b"\0\0\0 ftypavif"},
}


@pytest.mark.parametrize(
    ("times", "preferred"),
    [
        ({}, "top/image_raw"),
        ({"top/image_raw": RIG.camera[::3]}, "top/image_raw/zstd"),
        ({"top/image_raw": RIG.camera[:7], "top/image_raw/zstd": RIG.camera[8:]}, "top/image_raw/compressed"),
    ],
)
def test_of_twins_the_most_faithful_whole_one_is_preferred(raw, times, preferred):
    tree = tree_of(record(raw, TWINS, times))
    assert tree.twins == {topic: preferred for topic in [*TWINS][:3] if topic != preferred}
    assert (tree.broken, {*tree.skipped}) == ({}, {*[*TWINS][3:]})


def test_twins_are_one_camera_of_the_dataset(raw):
    record(raw, TWINS)
    output = convert(raw, settings={"cameras": {"top": {"storage": "image"}}})
    assert ([*colours(output)], (output[TOP] == COLOUR).all()) == (["top"], True)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (image("mono12p", DEPTH), "'mono12p', is not read"),
        (image("nv12", MOSAIC), "do not fit"),
        (zstd("mono8", MOSAIC, lambda _: zstandard.compress(bytes(1 << 24))), "unpacks to far more"),
        (zstd("mono8", MOSAIC, lambda _: gzip.compress(bytes(1 << 24))), "unpacks to far more"),
        ({"format": "16UC1; compressedDepth rvl", "data": struct.pack("<12xII8x", 48, 32)}, "does not hold 32×48"),
        ({"format": "16UC1; compressedDepth rvl", "data": struct.pack("<12xII", 10**6, 10**6)}, "beyond the limit"),
    ],
)
def test_a_camera_that_cannot_be_read_is_named_with_the_cause(raw, message, cause):
    assert tree_of(record(raw, {"top": message})).roles["top"] == "camera"
    with pytest.raises(RobodataError, match=f"'top' cannot be read .*{cause}"):
        convert(raw)
