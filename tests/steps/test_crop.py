"""Crops against torchvision, on datasets from lerobot's writer and from ours."""

import json

import av
import numpy as np
import pyarrow as pa
import pytest

from robodata_pipelines import RobodataError, verify
from tests.support.columns import add_column
from tests.support.lerobots import NEW
from tests.support.reading import Output, convert, crop, snapshot
from tests.support.recordings import TOP, WRIST, add_aloha, aloha, ids, number_in, paint, vectors, write_hdf5
from tests.support.written import LENGTHS, STILL

SIDE = "observation.images.side"


def test_centre_square_by_default(lerobot, written):
    (written / "meta/notes.bin").write_bytes(b"side file")
    before, source = snapshot(written), Output(written)
    output = crop(written)
    read = lerobot.read(output.root)
    assert np.abs(read[TOP] - lerobot.resized(source[TOP], (0, 16, 64, 64), (128, 128))).mean() < 3
    assert np.abs(read[STILL] - lerobot.resized(source[STILL], (0, 5, 30, 30), (128, 128))).max() <= 1.01
    assert [number_in(picture) for picture in read[SIDE]] == read["action"][:, 0].tolist()
    assert (output.lengths, read["task"]) == (list(LENGTHS), source.tasks)
    assert output.table.drop_columns(STILL).equals(source.table.drop_columns(STILL))
    assert [output.info[key] for key in ("fps", "robot_type")] == [30, "test_arm"]
    assert [output.features[name]["dtype"] for name in (TOP, STILL)] == ["video", "image"]
    assert (output.features[TOP]["shape"], output.features[TOP]["names"]) == (
        [128, 128, 3],
        ["height", "width", "channels"],
    )
    assert [output.features[TOP]["info"][f"video.{key}"] for key in ("height", "width", "codec")] == [128, 128, "h264"]
    assert np.ravel(output.stats[TOP]["mean"]) == pytest.approx(read[TOP].mean(axis=(0, 1, 2)) / 255, abs=0.01)
    assert json.loads((output.root / "meta/crop_params.json").read_text())[TOP] == [0, 16, 64, 64]
    assert (output.root / "meta/notes.bin").read_bytes() == b"side file"
    assert output.result.repo_id == "local/written_cropped"
    assert verify(output.root, written, workers=0).frames == sum(LENGTHS)
    assert snapshot(written) == before


@pytest.mark.parametrize("size", [(16, 16), (21, 33), None])
def test_a_manual_box_leaves_other_cameras_alone(lerobot, written, size):
    source, box = Output(written), (3, 9, 47, 63)
    output = crop(written, crop_params={"top": box}, resize_size=size, task="One task.")
    read = lerobot.read(output.root)
    assert np.abs(read[TOP] - lerobot.resized(source[TOP], box, size or box[2:])).mean() < 5
    video = f"videos/{SIDE}/chunk-000/file-000.mp4"
    assert (output.root / video).read_bytes() == (written / video).read_bytes()
    assert output.table[STILL].equals(source.table[STILL])
    assert output.features[SIDE] == source.features[SIDE]
    assert set(read["task"]) == {"One task."}


def test_a_recorded_dataset_is_adopted_without_encoding(lerobot, written, out):
    output, source = convert(written, out, fps=None), Output(written)
    assert snapshot(out / "videos") == snapshot(written / "videos")
    assert output.table.equals(source.table)
    assert output.stats["next.reward"]["q10"] == pytest.approx([np.quantile(source["next.reward"], 0.1)])
    assert lerobot.read(out)["task"] == source.tasks
    assert convert(written, out, fps=None).result.status == "skipped"
    assert crop(out).numbers(SIDE) == source["action"][:, 0].tolist()
    assert verify(written, workers=0).episodes == 3


def test_a_source_with_b_frames_and_one_long_group(raw, out):
    convert(aloha(raw, (10, 10, 10)))
    with av.open(str(out / f"videos/{TOP}/chunk-000/file-000.mp4"), "w") as video:
        stream = video.add_stream(
            "libx264", 30, width=48, height=32, options={"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
        )
        for picture in paint(np.concatenate([ids(episode, 10) for episode in range(3)])):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        video.mux(stream.encode())
    assert crop(out, crop_params={TOP: (0, 0, 32, 48)}).holds([(0, 10), (1, 10), (2, 10)])


def test_depth_and_labels_are_never_blended_or_clamped(lerobots, raw, out):
    rng = np.random.default_rng(0)
    depth, labels = rng.normal(0, 9000, (6, 37, 50)).astype(np.float32), rng.integers(0, 3, (6, 37, 50), np.uint8) * 50
    add_aloha(raw, 0, depth=depth, layers=labels)
    convert(raw, settings={"depth_unit": "mm"})
    output = crop(out, resize_size={"depth": (15, 60), "layers": (15, 60), "wrist": None})
    for name, values in (("observation.depth", depth), ("observation.images.layers", labels)):
        expected = lerobots(NEW).resized(values[..., None], (0, 6, 37, 37), (15, 60), nearest=True)
        assert np.array_equal(output[name].reshape(6, 15, 60, -1)[..., :1], expected)
    assert output.features["observation.depth"]["info"] == {"is_depth_map": True, "depth_unit": "mm"}
    assert [output.features[name]["shape"] for name in (TOP, WRIST)] == [[128, 128, 3], [32, 32, 3]]


def test_only_numbers_that_can_be_places_get_a_warning(raw, out):
    add_aloha(raw, 0, bbox=vectors(0, 6), box_force=vectors(9, 6), segment=np.arange(6))
    convert(raw)
    assert "If observation.bbox refer" in crop(out).remarks


def asked(answer, camera=TOP, style="vqa"):
    note = {"style": style, "camera": camera}
    return [note | {"role": "user", "content": "Where?"}, note | {"role": "assistant", "content": json.dumps(answer)}]


def boxes(*corners, form="xyxy"):
    return {"detections": [{"label": "cup", "bbox_format": form, "bbox": list(box)} for box in corners]}


@pytest.mark.parametrize(
    ("flip", "point", "corners", "sides"),
    [
        ("horizontal", [0.0, 0.125], (0.5, 0.25, 1.0, 1.0), (0.5, 0.25, 0.5, 0.75)),
        ("vertical", [1.0, 0.875], (0.0, 0.0, 0.5, 0.75), (0.0, 0.0, 0.5, 0.75)),
        ("both", [0.0, 0.875], (0.5, 0.0, 1.0, 0.75), (0.5, 0.0, 0.5, 0.75)),
    ],
)
def test_boxes_and_points_are_flipped_with_their_camera(raw, out, flip, point, corners, sides):
    def rows(point, corners, sides):
        answers = {"point": point}, boxes(corners), boxes(sides, form="xywh")
        return [*map(asked, answers), asked({"point": [0.1, 0.9]}, WRIST)]

    source = convert(aloha(raw, [4]), out.with_name("source")).root
    before = rows([1.0, 0.125], (0.0, 0.25, 0.5, 1.0), (0.0, 0.25, 0.5, 0.75))
    assert convert(add_column(source, "language_events", pa.array(before), "language"), out).lengths == [4]
    output = convert(source, out, {"cameras": {"top": {"flip": flip}}})
    assert output.table["language_events"].to_pylist() == rows(point, corners, sides)


def test_boxes_and_points_move_into_the_cropped_picture(raw, out):
    # The box below is the right half of the upper half.
    pairs = [
        (asked({"point": [0.75, 0.125]}), asked({"point": [0.5, 0.25]})),
        (asked(boxes((0.25, 0.25, 0.75, 1.0), (0.0, 0.0, 0.25, 0.5))), asked(boxes((0.0, 0.5, 0.5, 1.0)))),
        (asked({"count": 2}) + asked({"point": [0.25, 0.25]}), asked({"count": 2})),
        (asked({"point": [0.1, 0.9]}, WRIST), asked({"point": [0.1, 0.9]}, WRIST)),
        (asked([[0.5, 0.0], [1.0, 0.5]], style="trace"), asked([[0.0, 0.0], [1.0, 1.0]], style="trace")),
        ([], []),
    ]
    convert(aloha(raw, [6]))
    add_column(out, "language_events", pa.array([before for before, _ in pairs]), "language")
    output = crop(out, crop_params={TOP: (0, 24, 16, 24)})
    assert (output.table["language_events"].to_pylist(), output.result.warnings) == ([after for _, after in pairs], [])
    add_column(out, "language_events", pa.array([asked({"point": [40, 3]})] * 6), "language")
    with pytest.raises(RobodataError, match=r"no fractions.*drop: \[language_events\]"):
        crop(out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roi_mode": "manual"}, "needs crop_params"),
        ({"crop_params": {TOP: (-1, 0, 8, 8)}}, "greater than or equal to 0"),
        ({"crop_params": {TOP: (0, 0, 0, 8)}}, "greater than 0"),
        ({"crop_params": {TOP: (0, 0, 8)}}, "top, left, height, width"),
        ({"crop_params": {TOP: (0, 41, 8, 8)}}, "outside the 32×48"),
        ({"crop_params": {"action": (0, 0, 8, 8)}}, f"Valid: {TOP}, {WRIST}"),
        ({"resize_size": (0, 8)}, "greater than 0"),
    ],
)
def test_errors_come_before_any_work(raw, out, tmp_path, options, message):
    convert(aloha(raw))
    before = set(tmp_path.iterdir())
    with pytest.raises(RobodataError, match=message):
        crop(out, **options)
    assert set(tmp_path.iterdir()) == before


def test_only_what_changed_is_cropped(raw, out):
    def counts(**options):
        result = crop(out, crop_params={TOP: (0, 0, 32, 48)}, **options).result
        return result.status, result.converted

    convert(aloha(raw))
    assert [counts(), counts(), counts(force=True)] == [("written", 3), ("skipped", 0), ("written", 3)]
    add_aloha(raw, 3)
    convert(raw)
    assert counts() == ("written", 1)
    (raw / "episode_0.hdf5").unlink()
    convert(raw, task="New words.")
    assert counts() == ("written", 0)
    assert counts(resize_size=(64, 64)) == ("written", 3)
    output = Output(out.parent / "cropped")
    assert output.holds([(1, 7), (2, 5), (3, 6)])
    assert output.numbers(WRIST)[0] == 1500
    assert set(output.tasks) == {"New words."}


@pytest.mark.parametrize("operation", [convert, crop])
def test_other_peoples_folders_are_safe(raw, out, tmp_path, operation):
    convert(aloha(raw))
    source = raw if operation is convert else out
    write_hdf5(tmp_path / "mine/thesis.h5", {"x": 1})
    before = snapshot(tmp_path)
    for destination, message in (
        (tmp_path / "mine", "did not make it"),
        (tmp_path / "mine/thesis.h5", "did not make it"),
        (source / "inner", "inside"),
        (source, "inside"),
        (tmp_path, "around"),
    ):
        with pytest.raises(RobodataError, match=message):
            operation(source, destination, force=True)
    assert snapshot(tmp_path) == before
    (tmp_path / "empty").mkdir()
    assert operation(source, tmp_path / "empty").lengths == [6, 7, 5]
