"""Copies as LeRobot v2.1, judged by the lerobot release that still reads them."""

import json
import os

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from robodata_pipelines import RobodataError, export, verify
from tests.support.lerobots import V2
from tests.support.reading import Output, command, convert, flip_byte, merge, snapshot
from tests.support.recordings import THREE, TOP, WRIST, add_aloha, aloha, ids, number_in, vectors, write_hdf5
from tests.support.v2 import video_of, write_v2
from tests.support.written import STILL, smooth


def exported(source, destination, settings=None, **options):
    return export(source, destination, settings, workers=0, **options)


def numbers_in(video):
    with av.open(str(video)) as container:
        frames = list(container.decode(video=0))
    assert np.allclose([frame.time for frame in frames], np.arange(len(frames)) / 30, atol=1e-4)
    return [number_in(frame.to_ndarray(format="rgb24")) for frame in frames]


def meta(root, name):
    return json.loads((root / "meta" / name).read_text())


def test_an_export_is_incremental_and_converts_back_to_the_same(raw, out, tmp_path, encodings):
    source, old = convert(aloha(raw), settings={"tasks": {"1": "Second."}}), tmp_path / "old"
    encodings.clear()
    assert (exported(out, old).converted, exported(out, old).status, encodings) == (3, "skipped", [])
    assert [numbers_in(video_of(old, index)) for index in range(3)] == [ids(*episode).tolist() for episode in THREE]
    assert np.allclose(meta(old, "stats.json")["action"]["q99"], np.quantile(source["action"], 0.99, axis=0))
    line = json.loads((old / "meta/episodes_stats.jsonl").read_text().splitlines()[1])["stats"]["action"]
    assert (line["count"], np.allclose(line["std"], vectors(1, 7).std(axis=0))) == ([7], True)
    add_aloha(raw, 3)
    source = convert(raw, settings={"tasks": {"1": "Second."}, "exclude": ["episode_0"]})
    assert (exported(out, old).converted, verify(old, out, workers=0).warnings) == (1, [])
    back = convert(old, tmp_path / "back")
    assert (back.holds([*THREE[1:], (3, 6)]), back.tasks) == (True, source.tasks)
    assert all(np.array_equal(back[name], source[name]) for name in source.features)
    flip_byte(video_of(old, 1))
    with pytest.raises(match=r"episode_000001\.mp4"):
        verify(old, workers=0)


@pytest.mark.parametrize("video", [{}, {"bf": "2"}, {"bf": "2", "g": "250"}])
def test_a_cut_between_key_frames_is_right_to_the_frame(raw, out, tmp_path, video):
    convert(write_v2(raw, {0: (1, 14), 1: (2, 9)}, **video), settings={"episode_length": 6})
    result = exported(out, tmp_path / "old")
    pieces = [ids(1, 14)[:6], ids(1, 14)[6:12], ids(1, 14)[12:], ids(2, 9)[:6], ids(2, 9)[6:]]
    assert [numbers_in(video_of(tmp_path / "old", index)) for index in range(5)] == [piece.tolist() for piece in pieces]
    assert "encoded again" in " ".join(result.notices)


def test_what_groot_writes_harms_no_version_and_blocks_no_export(raw, out, tmp_path):
    old = tmp_path / "old"
    exported(convert(aloha(raw)).root, old)
    source = snapshot(out)
    assert {os.stat(file).st_nlink for file in (old / "meta").glob("*.json*")} == {1}
    (old / "meta/stats.json").write_text(json.dumps({"action": {"mean": [0]}, "__fingerprints__": {}}))
    (old / "meta/relative_stats.json").write_text("{}")
    assert (exported(out, old).converted, snapshot(out)) == (0, source)
    add_aloha(raw, 3)
    result = exported(convert(raw).root, old)
    assert (result.converted, meta(old, "stats.json")["action"]["max"][0]) == (1, 3005)
    assert not (old / "meta/relative_stats.json").exists()


def test_groups_come_from_the_settings_or_the_names_or_the_joined_keys(raw, out, tmp_path):
    write_hdf5(raw / "a.h5", {"action": vectors(0, 5), "pose": vectors(0, 5)[:, :3], "grip": vectors(0, 5)[:, :2]})
    names = ["left_waist", "left_gripper", "right_waist", "right_gripper"]
    convert(raw, settings={"features": {"action": {"names": names}, "observation.state": {"from": ["pose", "grip"]}}})

    def groups(key, **settings):
        result = exported(out, tmp_path / "old", settings)
        assert result.modality == meta(tmp_path / "old", "modality.json")
        return {name: (span["start"], span["end"]) for name, span in result.modality[key].items()}

    assert list(groups("action")) == ["left_arm", "left_gripper", "right_arm", "right_gripper"]
    assert groups("state") == {"pose": (0, 3), "grip": (3, 5)}
    assert groups("action", modality={"action": {"all": [0, 4]}}) == {"all": (0, 4)}
    with pytest.raises(RobodataError, match="which has 4"):
        groups("action", modality={"action": {"all": [0, 5]}})


def test_the_command_says_what_a_trainer_cannot_take_and_how_to_point_it_here(raw, out, tmp_path):
    cloud, pictures = np.ones((6, 9, 3), np.float32), smooth(0, 6, (32, 48))
    add_aloha(raw, 0, **{"observations/point_cloud": cloud, "observations/images/wrist": pictures})
    convert(raw, settings={"cameras": {"wrist": {"storage": "image"}}})
    done = command("export", out, tmp_path / "old", "--workers", 0)
    assert "drop: [observation.point_cloud]" in done.stderr
    assert ("HF_LEROBOT_HOME" in done.stdout, "--dataset-path" in done.stdout, done.returncode) == (True, True, 0)
    (tmp_path / "mend.yaml").write_text(
        f"{{drop: [observation.point_cloud], cameras: {{{WRIST}: {{storage: video}}}}}}"
    )
    done = command("export", out, tmp_path / "old", "--workers", 0, "--config", tmp_path / "mend.yaml")
    assert ("warning" in done.stderr, list(meta(tmp_path / "old", "modality.json")["video"])) == (
        False,
        ["top", "wrist"],
    )
    assert not list((tmp_path / "old").rglob("norm_stats.json"))
    assert "only format" in command("export", out, tmp_path / "other", "--format", "v2.0").stderr
    assert command("export", tmp_path / "old", out, "--workers", 0).returncode == 1


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_lerobot_0_3_3_reads_ours_frame_for_frame(raw, out, tmp_path, lerobots, backend):
    source = convert(aloha(raw), settings={"tasks": {"1": "Second."}})
    found = lerobots(V2).read(exported(out, tmp_path / "old").path, backend=backend)
    expected = np.concatenate([vectors(*episode) for episode in THREE])
    assert ([number_in(picture) for picture in found[TOP]], found["task"]) == (expected[:, 0].tolist(), source.tasks)
    assert np.array_equal(found["action"], expected)


def test_lerobot_0_3_3_reads_what_lerobot_wrote(written, out, lerobot, lerobots, tmp_path):
    expected = lerobot.read(written)
    found = lerobots(V2).read(exported(written, out).path)
    assert found["task"] == expected["task"]
    for name in ("action", "next.reward", "observation.grid", "index", "episode_index", STILL):
        assert np.array_equal(found[name], expected[name]), name
    # Two builds of FFmpeg may round colours otherwise.
    assert np.abs(found[TOP].astype(int) - expected[TOP]).max() <= 3
    assert [number_in(picture) for picture in found["observation.images.side"]] == expected["action"][:, 0].tolist()
    assert np.array_equal(convert(out, tmp_path / "back")[TOP], Output(written)[TOP])
    assert b"List" not in b"".join((pq.read_schema(next(out.rglob("*.parquet"))).metadata or {}).values())


def test_groups_follow_their_feature_and_never_a_rearranged_one(raw, out, tmp_path):
    groups = {"x": [0, 1], "y": [1, 4]}
    convert(aloha(raw), settings={"modality": {"state": groups, "action": groups}})
    found = exported(
        merge([out], tmp_path / "merged").root, tmp_path / "old", {"features": {"action": {"scale": 2}}}
    ).modality
    assert list(found["state"]) == list(found["action"]) == ["x", "y"]
    turned = {"features": {"action": {"from": ["action[3:4]", "action[0:3]"]}}}
    for source in (out, tmp_path / "old"):
        assert "x" not in exported(source, tmp_path / f"from_{source.name}", turned).modality["action"]
