"""Any edit to a source reaches the dataset, and `verify --source` sees it until then."""

import json

import h5py
import pytest
import zarr

from robodata_pipelines import RobodataError, verify
from tests.support.layouts import as_buffer, as_flat, as_groups
from tests.support.reading import convert
from tests.support.recordings import buffer_arrays, ids, paint, write_hdf5
from tests.support.spoiling import DATA, cell
from tests.support.videos import write_video

TWO = [(0, 40), (1, 40)]


@pytest.mark.parametrize(
    ("store", "file", "key"),
    [(as_groups, "all.hdf5", "demo_0/top"), (as_flat, "flat.hdf5", "top"), (as_buffer, "buffer.zarr", "data/top")],
)
def test_pictures_are_painted_over_while_an_episode_is_added(raw, out, encodings, store, file, key):
    store(raw, TWO)
    convert(raw)
    store(raw, [*TWO, (2, 40)])
    if store is as_buffer:
        zarr.open_group(raw / file)[key][2:4] = paint([777, 778])
    else:
        with h5py.File(raw / file, "a") as opened:
            opened[key][2:4] = paint([777, 778])
    with pytest.raises(RobodataError, match="another picture in frame 2"):
        verify(out, raw, workers=0)
    encodings.clear()
    assert (convert(raw).numbers()[:5], len(encodings)) == ([0, 1, 777, 778, 4], 2)
    assert verify(out, raw, workers=0).warnings == []


def test_one_pixel_is_enough(raw, out):
    as_groups(raw, TWO)
    convert(raw)
    with h5py.File(raw / "all.hdf5", "a") as file:
        file["demo_1/top"][3, 0, 0, 0] += 1
    with pytest.raises(RobodataError, match=r"Episode 1 .* was encoded from other pictures"):
        verify(out, raw, workers=0)
    assert convert(raw).result.converted == 1


def test_a_video_and_a_sidecar_beside_a_recording_are_edited(raw, out):
    def record(number, shown, task):
        write_hdf5(raw / f"take_{number}.hdf5", buffer_arrays([(number, 40)]) | {"top": None}, mode="w-")
        edit(number, shown, task)

    def edit(number, shown, task):
        write_video(raw / f"take_{number}_top.mp4", paint(shown))
        (raw / f"take_{number}.json").write_text(json.dumps({"task": task}))

    record(0, ids(0, 40), "Pick.")
    convert(raw)
    edit(0, [0, 1, 777, *range(3, 40)], "Push.")
    with pytest.raises(RobodataError, match="another picture in frame 2"):
        verify(out, raw, workers=0)
    record(1, ids(1, 40), "Pick.")
    output = convert(raw)
    assert (output.numbers()[:4], output.tasks[0]) == ([0, 1, 777, 3], "Push.")


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("settings", [{}, {"cameras": {"top": {"resize": [16, 24]}}}])
def test_a_lerobot_source_is_edited(raw, out, tmp_path, is_ours, settings):
    as_groups(raw, TWO)
    video = next(convert(raw).root.glob("videos/*/*/*.mp4"))
    if not is_ours:
        (out / "meta/robodata.json").unlink()
    convert(out, tmp_path / "copy", settings)
    write_video(video, paint([0, 1, 777, *range(3, 40), *ids(1, 40)]))
    cell(DATA, "action", 41, [5.0] * 4)(out)
    with pytest.raises(RobodataError, match=r"(?s)another picture in frame 2.*'action' is not the same in frame 1"):
        verify(tmp_path / "copy", out, workers=0)
    output = convert(out, tmp_path / "copy", settings)
    assert (output.numbers()[:4], output["action"][41].tolist()) == ([0, 1, 777, 3], [5] * 4)
