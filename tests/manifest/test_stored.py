"""What users stored with a release opens whole, and is not encoded again. tests/stored says how it was made."""

import json
import re
import shutil

import fsspec
import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError, pin, verify
from tests.support.faults import with_faults
from tests.support.reading import Output, content, convert, crop, snapshot
from tests.support.recordings import THREE, TOP, add_aloha, aloha, aloha_arrays, buffer, ids, vectors, write_hdf5
from tests.support.servers import PROJECT
from tests.support.v2 import write_video

STORED = PROJECT / "tests/stored"
FOUR = [*THREE, (3, 6)]
ARM = {"fps": 30, "task": "Pick.", "depth_unit": "mm", "keep_missing": True, "keep_versions": 3}
ARM |= {"cameras": {"wrist": {"resize": [32, 48], "quality": 21}}}
BOXES = {"crop_params": {"top": (0, 0, 32, 48), "depth": (0, 0, 8, 8)}, "resize_size": {"top": (16, 24), "depth": None}}


def depth_of(episode, length):
    return (ids(episode, length)[:, None, None] + np.arange(96).reshape(8, 12)).astype(np.uint16)


def record(raw, episodes):
    for episode in episodes:
        add_aloha(raw, *episode, depth=depth_of(*episode))
    return raw


@pytest.fixture
def lab(tmp_path):
    return shutil.copytree(STORED / "format-1-lab", tmp_path / "lab")


def test_an_output_whose_recordings_are_all_gone(raw, out):
    shutil.copytree(STORED / "format-1", out)
    assert verify(out, workers=0).frames == 18
    add_aloha(raw, 3)
    output = convert(raw, settings={"keep_missing": True}, task="Pick.")
    assert (output.holds(FOUR), output.result.converted) == (True, 1)


def test_videos_and_bags_beside_published_recordings_stay_unread_until_force(raw, out):
    shutil.copytree(STORED / "format-1", out)
    add_aloha(raw, 3)
    write_video(raw / "episode_3_side.mp4", ids(3, 6))
    (raw / "log.bag").write_bytes(b"#ROSBAG V2.0\n")
    for _ in range(2):
        output = convert(raw, settings={"keep_missing": True}, task="Pick.")
        assert (output.holds(FOUR), output.result.rejected, "`force` reads them" in output.remarks) == (True, [], True)
    assert "observation.images.side" in convert(raw, force=True, allow_removal=True).features


@pytest.mark.parametrize("builds_first", [False, True])
def test_a_dataset_with_depth_and_its_crop_take_an_append(lab, raw, encodings, builds_first):
    before, old = Output(lab / "arm"), snapshot(lab / ".arm.robodata")
    record(raw, THREE[1:])
    if builds_first:
        files = content(lab / "arm"), content(lab / "arm-crop")
        version = json.loads((lab / "arm/meta/robodata.json").read_text())["version"]
        built, cropped = convert(raw, lab / "arm", ARM), crop(lab / "arm", lab / "arm-crop", **BOXES)
        assert (built.result.status, cropped.result.status, built.result.version) == ("skipped", "skipped", version)
        assert (content(lab / "arm"), content(lab / "arm-crop")) == files
        step = {key: values[0] for key, values in (aloha_arrays(1, 7) | {"depth": depth_of(1, 7)}).items()}
        prepared = robodata.Preprocessor(lab / "arm-crop")(step)["observation.depth"]
        assert np.array_equal(prepared[..., 0], depth_of(1, 7)[0, :, :8])
        assert old.items() <= snapshot(lab / ".arm.robodata").items()

    built = convert(record(raw, FOUR[3:]), lab / "arm", ARM)
    cropped = crop(lab / "arm", lab / "arm-crop", **BOXES)
    assert (built.result.converted, cropped.result.converted, len(encodings)) == (1, 1, 3)
    assert (built.holds(FOUR), cropped.holds(FOUR), built.features) == (True, True, before.features)
    depth = np.concatenate([depth_of(*episode) for episode in FOUR])
    assert np.array_equal(built["observation.depth"], depth)
    assert np.array_equal(cropped["observation.depth"], depth[..., :8])
    assert verify(lab / "arm-crop", lab / "arm", workers=0).episodes == 4
    assert Output(pin(lab / "arm", "run")).holds(THREE[:2])
    assert Output(robodata.pull(lab / "arm", raw.parent / "pinned", "run").path).holds(THREE[:2])


def test_a_buffers_dataset_takes_an_append(lab, raw, encodings):
    buffer(raw / "a.zarr", FOUR)
    assert convert(raw, lab / "buffer", fps=10, task="Push.").holds(FOUR)
    assert len(encodings) == 1


def test_settings_that_the_release_ignored_apply_only_with_force(lab, encodings):
    output = convert(lab / "buffer", lab / "adopted", {"every_nth": 2}, fps=None)
    assert (output.holds(THREE), output.result.status, encodings) == (True, "skipped", [])
    assert "without applying every_nth" in output.remarks
    assert convert(lab / "buffer", lab / "adopted", {"every_nth": 2}, fps=None, force=True).lengths == [3, 4, 3]


def test_misplaced_colours_are_corrected_and_named(lab, raw):
    pictures = np.zeros((2, 90, 160, 3), np.uint8)
    pictures[:, :45], pictures[:, 45:] = (200, 30, 30), (30, 30, 200)
    assert np.abs(Output(lab / "colours")[TOP] - pictures.astype(int)).mean() > 3
    write_hdf5(raw / "a.h5", {"action": vectors(0, 2), "top": pictures})
    output = convert(raw, lab / "colours", task="Look.")
    assert np.abs(np.delete(output[TOP] - pictures.astype(int), range(42, 48), axis=1)).max() < 6
    assert "a.h5: The pictures of 'observation.images.top' were encoded with their colours out of" in output.remarks
    assert "colours" not in convert(raw, lab / "colours", task="Look.").remarks


def test_in_a_bucket_with_a_pin(bucket, raw, out, encodings):
    fs, pinned, current = fsspec.filesystem("s3"), "000001-" + "a" * 12, "000002-" + "b" * 12
    for name, folder in ((pinned, ".arm.robodata/pins/run"), (current, "arm")):
        for path in snapshot(STORED / "format-1-lab" / folder):
            fs.pipe(f"{bucket}/versions/{name}/{path}", (STORED / "format-1-lab" / folder / path).read_bytes())
    fs.pipe(f"{bucket}/current.json", json.dumps({"format": 1, "version": current, "older": [pinned]}).encode())
    fs.pipe(f"{bucket}/pins/run", pinned.encode())
    assert robodata.convert(record(raw, THREE[1:]), bucket, ARM, workers=0).status == "skipped"
    assert robodata.convert(record(raw, FOUR[3:]), bucket, ARM, workers=0).converted == 1
    assert len(encodings) == 2
    assert Output(robodata.pull(bucket, out).path).holds(FOUR)
    assert Output(robodata.pull(bucket, out, "run").path).holds(THREE[:2])


@pytest.mark.slow
def test_a_kill_during_the_migration(raw, tmp_path, encodings):
    home, out = tmp_path / "home", tmp_path / "home/out"
    shutil.copytree(STORED / "format-1", out)
    (aloha(raw) / "dataset.yaml").write_text("task: Pick.")
    files = content(out)
    for _ in with_faults("kill", "exchange", raw, out, home, 2):
        assert content(out) == files
        assert convert(raw, out).result.status == "skipped"
    assert encodings == []


def test_a_flipped_offset_in_a_manifest_without_a_checksum(lab, raw):
    file = lab / "buffer/meta/robodata.json"
    file.write_text(re.sub(r'"start": ?6', '"start": 4', file.read_text(), count=1))
    buffer(raw / "a.zarr", FOUR)
    with pytest.raises(RobodataError, match="damaged"):
        convert(raw, lab / "buffer", fps=10, task="Push.")


def test_a_dataset_keeps_the_features_of_the_older_mapping_until_force(lab, raw, encodings):
    for episode in (0, 1):
        add_aloha(raw, episode, commanded_pose=vectors(episode, 6, seed=7))
    output = convert(raw, lab / "commands", task="Pick.")
    assert (output.result.converted, len(encodings), "observation.commanded_pose" in output.features) == (1, 2, True)
    assert "With `force`, 'observation.commanded_pose' would be 'action.commanded_pose'" in output.remarks
    output = convert(raw, lab / "commands", task="Pick.", force=True)
    assert [name for name in output.features if "commanded" in name] == ["action.commanded_pose"]
    assert convert(raw, lab / "commands", task="Pick.").result.status == "skipped"


def test_zeros_that_the_release_published_are_corrected(lab, raw):
    assert not Output(lab / "zeros")["action"].any()
    path = buffer(raw / "a.zarr", THREE, chunk_key_encoding={"name": "v2", "separator": "/"})
    file = path / "data/action/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"dimension_separator": "."}))
    output = convert(raw, lab / "zeros", {"keep_missing": True}, task="Push.")
    assert (output.holds(THREE), "a.zarr:0, a.zarr:1, a.zarr:2: " in output.remarks) == (True, True)


def test_settings_in_a_subfolder_that_the_release_ignored(lab, raw):
    (aloha(raw / "day", [6, 7]) / "dataset.yaml").write_text("exclude: [0]")
    for _ in range(2):
        output = convert(raw, lab / "subfolder", task="Pick.")
        assert (output.result.status, "published without" in output.remarks) == ("skipped", True)
    assert convert(raw, lab / "subfolder", task="Pick.", force=True).holds([(1, 7)])
