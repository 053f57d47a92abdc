"""A picture is the one that a player shows at that row's time."""

import numpy as np
import pytest

from tests.support.reading import convert, crop
from tests.support.recordings import TOP, add_aloha, paint, vectors, write_zarr
from tests.support.videos import as_played, ffmpeg, turn, write_video

CAMERA = "observation.images.camera_0"
CHART = np.array(
    [[(220, 30, 30), (30, 200, 40), (20, 40, 220)], [(16, 16, 16), (240, 240, 240), (200, 140, 60)]], np.uint8
)


def beside_a_buffer(raw, rows, **arrays):
    write_zarr(raw / "buffer.zarr", {"action": vectors(0, rows)} | arrays, [rows])
    return raw / "videos/0/0.mp4"


@pytest.mark.parametrize("options", [{}, {"movflags": "frag_keyframe+empty_moov"}])
def test_each_frame_has_its_own_time(raw, options):
    write_video(beside_a_buffer(raw, 17), paint(range(30)), [*range(10), *range(30, 50)], **options)
    assert convert(raw, fps=10).numbers(CAMERA) == [0, 3, 6, *[9] * 7, 10, 13, 16, 19, 22, 25, 28]


def test_no_row_gets_a_frame_from_its_future(raw):
    write_video(beside_a_buffer(raw, 6), paint(range(14)), range(48, 62), fps=24)
    assert convert(raw, fps=10).numbers(CAMERA) == [0, 2, 4, 7, 9, 12]


def tagged(path, space, span, matrix, pixels="yuv420p"):
    plain = write_video(path.with_name("plain.mov"), np.stack([CHART.repeat(16, 0).repeat(16, 1)] * 4))
    scale = f"scale=out_color_matrix={space.removesuffix('nc')}:out_range={span}"
    ffmpeg("-i", plain, "-vf", scale, "-pix_fmt", pixels, "-colorspace", space, "-color_range", span, "-crf", 1, path)
    plain.unlink()
    turn(path, matrix)
    return as_played(path)


def centres(picture):
    return picture[8::16, 8::16].astype(int)


TAGS = pytest.mark.parametrize(
    "tags",
    [
        ("bt709", "tv", (1, 0, 0, 1)),
        ("bt709", "pc", (0, 1, -1, 0)),
        ("smpte170m", "pc", (0, -1, 1, 0)),
        ("bt2020nc", "pc", (-1, 0, 0, -1), "yuv420p10le"),
        ("smpte170m", "tv", (-1, 0, 0, 1)),
    ],
)


@TAGS
def test_a_side_video_with_colour_tags_and_a_turn(raw, tags):
    played = tagged(beside_a_buffer(raw, 4), *tags)
    picture = convert(raw, settings={"cameras": {"*": {"storage": "image"}}})[CAMERA][0]
    assert picture.shape == played.shape
    assert np.abs(centres(picture) - centres(played)).max() <= 3
    assert np.abs(np.sort(centres(picture), axis=None) - np.sort(CHART, axis=None)).max() <= 8


@TAGS
def test_the_same_in_a_dataset(raw, out, tags):
    add_aloha(raw, 0, 4)
    convert(raw)
    played = tagged(out / f"videos/{TOP}/chunk-000/file-000.mp4", *tags)
    picture = crop(out, crop_params={TOP: (0, 0, *played.shape[:2])}, resize_size=None)[TOP][0]
    assert np.abs(centres(picture) - centres(played)).max() <= 6
