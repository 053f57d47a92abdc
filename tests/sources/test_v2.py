"""LeRobot v2.0 and v2.1 datasets as input, as loose as real ones are."""

import json
import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from robodata_pipelines import RobodataError, inspect, stats, verify
from tests.support.reading import convert
from tests.support.recordings import THREE, TOP, ids
from tests.support.v2 import table_of, video_of, write_v2, write_video

EPISODES = dict(enumerate(THREE))


@pytest.mark.parametrize("video", [{}, {"bf": "2", "g": "250"}, {"codec": "mpeg4", "qmax": "3"}])
def test_its_videos_are_joined_without_encoding_and_an_append_moves_nothing(raw, out, encodings, video):
    write_v2(raw, EPISODES, ("Pick.", "Place."), **video)
    assert convert(raw).holds(THREE)
    output = convert(write_v2(raw, EPISODES | {3: (3, 9)}, ("Pick.", "Place."), **video))
    assert (output.holds([*THREE, (3, 9)]), output.result.converted, encodings) == (True, 1, [])
    assert (output.tasks[5:7], len(list(out.rglob("*.mp4")))) == (["Pick.", "Place."], 1)
    assert output.features[TOP]["names"] == ["height", "width", "channels"]
    assert (verify(out, raw, workers=0).warnings, convert(raw).result.status) == ([], "skipped")


@pytest.mark.parametrize("video", [{}, {"bf": "2", "g": "250"}, {"codec": "mpeg4", "qmax": "3"}])
def test_an_episode_leaves_or_is_replaced_in_a_joined_video(raw, out, encodings, video):
    episodes = {0: (0, 6), 1: (1, 7), 2: (2, 5), 3: (3, 9)}
    convert(write_v2(raw, episodes, **video))
    assert convert(raw, settings={"exclude": ["1"]}).holds([(0, 6), (2, 5), (3, 9)])
    assert convert(raw, reset=True).holds([*episodes.values()])
    episodes[2] = (7, 8)
    table_of(raw, 2).unlink()
    output = convert(write_v2(raw, episodes, **video))
    assert (output.holds([*episodes.values()]), encodings) == (True, [])
    assert [(change.change, change.episode) for change in output.result.changes] == [("replace", 2)]
    assert verify(out, raw, workers=0).warnings == []


def test_a_bad_episode_is_set_aside_and_the_others_are_right(raw):
    write_v2(raw, {index: (index, 6) for index in (0, 1, 2, 3, 4, 5, 6, 8)})
    video_of(raw, 0).write_bytes(b"broken")
    write_video(video_of(raw, 2), ids(2, 4))
    table_of(raw, 3).unlink()
    write_video(video_of(raw, 4), ids(4, 6), fps=25)
    pq.write_table(pq.read_table(table_of(raw, 5)).take([0, 1, 3, 4]), table_of(raw, 5))
    write_video(video_of(raw, 6), ids(6, 9))
    output = convert(raw)
    assert output.holds([(1, 6), (6, 6), (8, 6)])
    reasons = {rejection.source: rejection.reason for rejection in output.result.rejected}
    expected = {0: "episode_000000.mp4", 2: "4 frames for 6 rows", 3: "table is missing", 4: "steady 30", 5: "gaps"}
    assert [text in reasons[f"episode {index}"] for index, text in expected.items()] == [True] * len(reasons)
    assert convert(raw, settings={"exclude": ["8", "episode_000001"]}).holds([(6, 6)])


def test_loose_metadata_is_read_by_what_the_files_hold(raw, out):
    write_v2(raw, EPISODES)
    info = json.loads((raw / "meta/info.json").read_text())
    info |= {"codebase_version": "v3.0", "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"}
    info["features"]["observation.images.ghost"] = info["features"][TOP]
    (raw / "meta/info.json").write_text(json.dumps(info))
    lines = (raw / "meta/episodes.jsonl").read_text().replace('"length": 7', '"length": 70').splitlines()
    (raw / "meta/episodes.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(reversed(lines))).encode())
    shutil.copy(table_of(raw, 0), table_of(raw, 9))
    output = convert(raw)
    assert (output.holds(THREE), "ghost" in output.remarks, "70 rows" in output.remarks) == (True, True, True)
    assert [episode.attributes["operator"] for episode in inspect(out, workers=0).episodes] == list("aba")
    assert convert(raw, settings={"where": {"operator": "b"}}).holds(THREE[1:2])
    (raw / "meta/episodes.jsonl").write_text("{]")
    with pytest.raises(RobodataError, match=r"line 1 of meta/episodes\.jsonl"):
        convert(raw)


def test_other_commands_say_to_convert_it_first(raw):
    with pytest.raises(RobodataError, match="robodata convert"):
        stats(write_v2(raw, EPISODES))


def test_openpis_names_get_the_rename_that_mends_them(raw):
    write_v2(raw, EPISODES)
    (raw / "meta/info.json").write_text((raw / "meta/info.json").read_text().replace('"action"', '"actions"'))
    for index in EPISODES:
        table = pq.read_table(table_of(raw, index))
        pq.write_table(table.rename_columns({"action": "actions"}), table_of(raw, index))
    assert "`rename: {actions: action}`" in convert(raw).remarks
    assert convert(raw, settings={"rename": {"actions": "action"}}).holds(THREE)


def test_the_groot_sample_by_row_in_lerobot(samples, lerobot, out):
    source, camera = samples / "lerobot-v20-groot", "observation.images.ego_view"
    output = convert(source, out, {"exclude": [0], "stats": {"video_frames_per_episode": 2}}, fps=None)
    assert output.lengths == [470, 470, 412, 328]
    assert (out / "meta/modality.json").read_bytes() == (source / "meta/modality.json").read_bytes()
    rows = [0, 1, 2, 3, 469]
    found = lerobot.read(out, [470 + row for row in rows])
    with av.open(str(source / f"videos/chunk-000/{camera}/episode_000002.mp4")) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(np.int16)
    assert [int(np.abs(frames - frame).mean(axis=(1, 2, 3)).argmin()) for frame in found[camera]] == rows
    actions = np.array(pq.read_table(table_of(source, 2))["action"].to_pylist())
    assert np.allclose(found["action"], actions[rows])
    assert found["annotation.human.action.task_description"].tolist() == found["task_index"].tolist()
    assert found["task"][0] == "pick the meat from the counter and place it in the plate"


def test_rows_that_were_cut_from_a_table_keep_their_frames_and_no_stray_file_stands_in(raw, out):
    write_v2(raw, {index: (index, 12) for index in range(4)})
    pq.write_table(pq.read_table(table_of(raw, 0)).slice(5, 6), table_of(raw, 0))
    paused = pq.read_table(table_of(raw, 1)).take([0, 1, 2, 8, 9])
    pq.write_table(paused.drop_columns("frame_index").append_column("frame_index", [range(5)]), table_of(raw, 1))
    video_of(raw, 2).unlink()
    write_video(raw / "backup" / TOP / video_of(raw, 2).name, ids(9, 12))
    output = convert(raw)
    assert output.numbers() == output["action"][:, 0].tolist() == [*range(5, 11), *ids(3, 12)]
    assert ["do not say" in output.result.rejected[0].reason, "missing" in output.result.rejected[1].reason] == [1, 1]
    assert ("start at frame 5" in output.remarks, verify(out, workers=0).warnings) == (True, [])


def test_success_may_be_a_number(raw):
    lines = write_v2(raw, EPISODES) / "meta/episodes.jsonl"
    lines.write_text(
        lines.read_text().replace('"operator": "a"', '"success": 1').replace('"operator": "b"', '"success": 0')
    )
    assert convert(raw, settings={"only_successful": True}).holds(THREE[::2])


def test_an_archived_episode_keeps_its_writers_own_columns(raw):
    convert(write_v2(raw, {0: (0, 6), 1: (1, 7)}), settings={"keep_missing": True})
    for file in (table_of(raw, 1), video_of(raw, 1)):
        file.unlink()
    output = convert(write_v2(raw, {0: (0, 6), 2: (2, 5)}), settings={"keep_missing": True})
    assert [episode["operator"] for episode in output.episodes] == ["a", "b", "a"]
