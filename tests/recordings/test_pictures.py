"""Pictures in every form that recordings hold them, and the videos that they become."""

import cv2
import numpy as np
import pytest

from tests.support.reading import Output, command, convert
from tests.support.recordings import TOP, add_aloha, aloha, encoded, ids, padded, paint, vectors, write_hdf5

KEY = "observations/images/top"


def one_camera(raw, pictures, key=KEY, episode=0):
    write_hdf5(raw / f"episode_{episode}.hdf5", {"action": vectors(episode, len(pictures)), key: pictures})
    return raw


FORMS = {
    "channels first": lambda pictures: np.moveaxis(pictures, 3, 1),
    "grey": lambda pictures: pictures[..., 0],
    "grey with an axis": lambda pictures: pictures[..., :1],
    "float 0..1": lambda pictures: pictures / 255,
    "float16 0..1": lambda pictures: (pictures / 255).astype(np.float16),
    "float 0..255": lambda pictures: pictures.astype(np.float32),
    "int64": lambda pictures: pictures.astype(np.int64),
    "constant alpha": lambda pictures: np.pad(pictures, [(0, 0)] * 3 + [(0, 1)], constant_values=255),
    "variable JPEG": encoded,
    "variable PNG": lambda pictures: encoded(pictures, "PNG"),
    "padded PNG": lambda pictures: padded(encoded(pictures, "PNG")),
    "fixed JPEG": lambda pictures: np.array(encoded(pictures)),
    "grey JPEG": lambda pictures: encoded(pictures[..., 0]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_camera(raw, form):
    pictures = paint(ids(0, 5) + 4321)
    output = convert(one_camera(raw, FORMS[form](pictures)))
    assert [name for name in output.features if "top" in name] == [TOP]
    assert output.features[TOP]["shape"] == [32, 48, 3]
    assert np.abs(output[TOP] - pictures.astype(int)).mean() < 3
    assert ("fourth channel" in output.remarks) == (form == "constant alpha")


def test_a_mask_that_the_sample_missed_is_kept(raw):
    pictures = np.pad(paint(ids(0, 300), (8, 8)), [(0, 0)] * 3 + [(0, 1)])
    pictures[2, 3, 3, 3] = 1
    assert np.array_equal(convert(one_camera(raw, pictures))[f"{TOP}_mask"][..., 0], pictures[..., 3])


def test_an_episode_in_another_range_is_set_aside_unless_the_range_is_given(raw):
    for episode, scale in enumerate((1, 255, 1)):
        one_camera(raw, paint(ids(episode, 4)).astype(np.float32) / scale, episode=episode)
    output = convert(raw)
    assert (output.lengths, "never exceeds 1" in output.result.rejected[0].reason) == ([4, 4], True)
    assert convert(raw, settings={"cameras": {"top": {"pixel_range": 255}}})[TOP][8:].max() <= 3


def test_the_range_is_decided_across_the_dataset_and_then_kept(raw):
    one_camera(raw, np.full((4, 32, 48, 3), 0.9, np.float32))
    one_camera(raw, paint(ids(1, 4)).astype(np.float32), episode=1)
    output = convert(raw)
    assert output[TOP][:4].max() <= 3
    assert output.numbers()[4:] == [1000, 1001, 1002, 1003]
    assert "is black in every" in output.remarks
    (raw / "episode_1.hdf5").unlink()
    assert convert(raw)[TOP].max() <= 3
    assert convert(raw, settings={"cameras": {"top": {"pixel_range": "0..1"}}})[TOP].mean() == pytest.approx(
        229.5, abs=3
    )


@pytest.mark.parametrize("value", [200, -3, np.nan])
def test_a_later_frame_outside_the_range_names_the_setting(raw, value):
    convert(one_camera(raw, paint(ids(0, 4)) / 255))
    later = paint(ids(1, 4)) / 255
    later[2, 0, 0] = value
    output = convert(one_camera(raw, later, episode=1))
    assert output.holds([(0, 4)])
    assert "row 2" in output.result.rejected[0].reason
    assert "pixel_range" in output.result.rejected[0].reason


@pytest.mark.parametrize("scale", [1, 50])
def test_floats_that_are_no_pixels_stay_numeric(raw, scale):
    values = np.random.default_rng(0).normal(0, scale, (3, 16, 16, 3)).astype(np.float32)
    output = convert(one_camera(raw, values, "obs/image"))
    assert np.array_equal(output["observation.pixels"], values)
    assert "stays numeric" in output.remarks


@pytest.mark.parametrize(
    ("key", "shape"), [("obs/seg", (20, 24)), ("obs/instance_image", (20, 24, 3)), ("obs/layers", (20, 24, 1))]
)
def test_labels_are_lossless(raw, key, shape):
    labels = np.random.default_rng(0).integers(0, 9, (3, *shape), np.uint8)
    output = convert(one_camera(raw, labels, key))
    stored = output[f"observation.images.{key[4:]}"]
    assert np.array_equal(stored, np.broadcast_to(labels.reshape(3, 20, 24, -1), stored.shape))


def test_depth_has_a_unit_only_where_one_is_given(raw):
    depth = np.random.default_rng(0).random((3, 20, 24), np.float32)
    depth[0, 0, :2] = np.nan, np.inf
    write_hdf5(
        raw / "a.h5", {"action": vectors(0, 3), "a_depth": depth, "b_depth": depth}, {"a_depth": {"units": "meters"}}
    )
    output = convert(raw)
    assert [output.features[f"observation.depth.{letter}"]["info"].get("depth_unit") for letter in "ab"] == ["m", None]
    assert np.array_equal(output["observation.depth.b"], depth, equal_nan=True)
    assert output.stats["observation.depth.a"]["max"] == [[[depth[np.isfinite(depth)].max()]]]
    output = convert(raw, settings={"cameras": {"b_depth": {"depth_unit": "mm"}}})
    assert (output.features["observation.depth.b"]["info"]["depth_unit"], output.result.converted) == ("mm", 0)


@pytest.mark.parametrize("exchanged", [False, True])
def test_red_comes_back_red(raw, exchanged):
    red = np.zeros((32, 48, 3), np.uint8) + np.array([255, 0, 0], np.uint8)
    # OpenCV takes its input as BGR. Mobile ALOHA and RoboTwin hand it RGB.
    jpeg = cv2.imencode(".jpg", red if exchanged else red[..., ::-1])[1].tobytes()
    settings = {"cameras": {"top": {"color_order": "bgr"}}} if exchanged else {}
    assert np.abs(convert(one_camera(raw, padded([jpeg] * 2)), settings=settings)[TOP] - red.astype(int)).max() < 6


@pytest.mark.parametrize("codec", ["h264", "av1"])
@pytest.mark.slow
def test_odd_and_tiny_sizes_keep_their_size(raw, out, codec):
    sizes = [
        (47, 63),
        (16, 16),
        (64, 16),
        (24, 200),
        (1, 1),
        (2, 2),
        (3, 500),
        (32, 32),
        (32, 256),
        (256, 32),
        (34, 50),
        (2, 32),
        (90, 160),
    ]
    cameras = {f"images/c{h}x{w}": np.full((3, h, w, 3), (200, 120, 40), np.uint8) for h, w in sizes}
    write_hdf5(raw / "a.h5", cameras | {"action": vectors(0, 3)})
    assert command("convert", raw, out, "--fps", 30, "--codec", codec, fresh=True).returncode == 0
    output = Output(out)
    for height, width in sizes:
        pictures = output[f"observation.images.c{height}x{width}"]
        assert pictures.shape == (3, height, width, 3)
        assert np.abs(pictures - np.array([200, 120, 40])).max() < 8
    assert output.features["observation.images.c32x32"]["info"]["video.codec"] == codec


@pytest.mark.parametrize(
    ("fps", "rate"), [("29.97", 29.97), ("30000/1001", 30000 / 1001), (12.5, 12.5), (0.75, 0.75), (1000, 1000)]
)
def test_fractional_rates_stay_exact(raw, fps, rate):
    output = convert(aloha(raw, (400, 300)), fps=fps)
    assert output.info["fps"] == rate
    assert output.episodes[1][f"videos/{TOP}/from_timestamp"] == pytest.approx(400 / rate, rel=1e-15)
    assert np.array_equal(output["timestamp"][:400], (np.arange(400) / rate).astype(np.float32))
    assert output.holds([(0, 400), (1, 300)])


def test_no_video_file_passes_1000_seconds(raw):
    output = convert(aloha(raw, (400, 400, 400)), fps=1)
    assert [episode[f"videos/{TOP}/to_timestamp"] for episode in output.episodes] == [400, 800, 400]


def test_opencv_reads_the_default_video(raw, out):
    add_aloha(raw, 0)
    convert(raw)
    video = cv2.VideoCapture(str(out / f"videos/{TOP}/chunk-000/file-000.mp4"))
    assert [video.read()[0] for _ in range(7)] == [True] * 6 + [False]
