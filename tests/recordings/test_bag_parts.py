"""A bag that its recorder has split into files is one episode."""

import os
import shutil

import numpy as np
import pytest
import yaml

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError, verify
from robodata_pipelines.recordings import joining
from tests.support.reading import convert, merge
from tests.support.recordings import age
from tests.support.timed import Bag, Rig, takes

RIG = Rig.of()
DATED = [f"take_2025-01-01-10-00-0{number}_{number}.bag" for number in range(3)]
UNDATED = [f"take_{number}.bag" for number in range(3)]
ROS2 = [f"{number}_take1_2025_12_17-10_00_0{number}.mcap" for number in range(3)]


def split(folder, names, pause=0):
    """The rig's messages in turn, with this many seconds between the files."""
    kind = "ros1" if names[0].endswith(".bag") else "mcap"
    messages, bag = Bag(kind).add_rig(RIG).messages, Bag(kind)
    for number, (name, rows) in enumerate(zip(names, np.array_split(range(len(messages)), len(names)), strict=True)):
        bag.messages = [(messages[row][0] + int(number * pause * 1e9), *messages[row][1:]) for row in rows]
        bag.write(folder, name.rpartition(".")[0])


def close(folder, names):
    (folder / "metadata.yaml").write_text(
        yaml.safe_dump({"rosbag2_bagfile_information": {"relative_file_paths": names}})
    )


def sources(result):
    return [(change.change, change.source) for change in result.changes]


@pytest.mark.parametrize("folder", ["take1", "take1_2025_12_17-10_00_00", "renamed"])
def test_a_rosbag2_with_dated_parts_waits_until_it_is_closed(raw, folder):
    takes(raw, [0])
    split(raw / folder, ROS2)
    assert convert(raw).result.waiting == [folder]
    close(raw / folder, ROS2)
    output = convert(raw)
    assert (len(output.lengths), RIG.check(output, 1)) == (2, True)


def test_parts_that_were_episodes_give_way_when_their_metadata_lands(raw):
    split(raw / "monday", names := ["take_0.mcap", "take_1.mcap"])
    assert len(convert(raw, settings={"keep_missing": True}).lengths) == 2
    close(raw / "monday", names)
    (raw / "review.yaml").write_text("- {source: monday/take_1.mcap, decision: drop}")
    with pytest.raises(RobodataError, match="only a part of the episode monday"):
        convert(raw)
    (raw / "review.yaml").unlink()
    output = convert(raw)
    assert (len(output.lengths), RIG.check(output)) == (1, True)


def test_the_list_in_metadata_yaml_decides(raw):
    split(raw / "take1", ROS2)
    close(raw / "take1", ROS2)
    shutil.copy(raw / "take1" / ROS2[0], raw / "take1/recovered.mcap")
    output = convert(raw)
    assert (len(output.lengths), RIG.check(output), "recovered.mcap" in output.remarks) == (1, True, True)


def test_first_parts_that_were_gathered_from_several_bags_stay_apart(raw):
    for second in range(2):
        Bag("mcap").add_rig(Rig.of(second)).write(raw, f"0_take1_2025_12_17-10_00_0{second}")
    assert len(convert(raw).lengths) == 2


@pytest.mark.parametrize("names", [DATED, UNDATED, [name.removeprefix("take_") for name in DATED]])
def test_ros1_parts_without_a_pause_are_one_episode(raw, out, names):
    split(raw, names)
    output = convert(raw)
    assert (sources(output.result), RIG.check(output)) == ([("add", names[0])], True)
    assert (verify(out, raw, workers=0).warnings, convert(raw).result.status) == ([], "skipped")
    (raw / names[2]).unlink()
    assert convert(raw).lengths[0] < output.lengths[0] * 0.7


def test_numbered_bags_with_a_pause_stay_apart_and_are_looked_at_once(raw, monkeypatch):
    split(raw, UNDATED, pause=1)
    assert len(convert(raw).lengths) == 3
    looked, read = [], joining.extent_of
    monkeypatch.setattr(joining, "extent_of", lambda file: looked.append(file.name) or read(file))
    Bag("ros1").add_rig(RIG).write(raw, "take_3")
    assert (sources(convert(raw).result), looked) == ([("add", "take_3.bag")], ["take_3.bag"])


@pytest.mark.parametrize("size", [0, 5000, None])
def test_an_episode_waits_for_its_active_part(raw, size):
    takes(raw, [9])
    split(raw, DATED)
    content, active = (raw / DATED[2]).read_bytes(), raw / f"{DATED[2]}.active"
    (raw / DATED[2]).unlink()
    active.write_bytes(content[:size])
    result = convert(raw).result
    assert (result.waiting, result.episodes) == ([DATED[0]], 1)
    age(raw)
    assert "rosbag reindex" in convert(raw).result.rejected[0].reason
    active.write_bytes(content)
    active.rename(raw / DATED[2])
    assert RIG.check(convert(raw), 1)


def apart(raw, names):
    """The first and the last part. Returns what makes the bag whole."""
    split(raw, names)
    os.rename(raw / names[1], raw.parent / "late")
    return lambda: os.rename(raw.parent / "late", raw / names[1])


@pytest.mark.parametrize("settings", [{}, {"keep_missing": True}])
def test_a_part_that_lands_late_replaces_the_pieces_in_a_dataset_and_its_merge(raw, out, tmp_path, settings):
    land = apart(raw, DATED)
    assert len(convert(raw, out, settings).lengths) == len(merge([out], tmp_path / "all", settings).lengths) == 2
    land()
    for output in (convert(raw, out, settings), merge([out], tmp_path / "all", settings)):
        assert (len(output.lengths), RIG.check(output)) == (1, True)


def test_with_keep_missing_a_name_without_a_date_may_be_another_take(raw):
    land = apart(raw, UNDATED)
    convert(raw, settings={"keep_missing": True})
    land()
    with pytest.raises(RobodataError, match=r"take_0\.bag, take_2\.bag would give way"):
        convert(raw)
    output = convert(raw, allow_removal=True)
    assert (len(output.lengths), RIG.check(output)) == (1, True)


@pytest.mark.parametrize("names", [DATED, UNDATED])
def test_a_bag_that_is_half_archived_is_refused(raw, names):
    takes(raw, [9])
    split(raw, names)
    before = convert(raw, settings={"keep_missing": True}).lengths
    (raw / names[0]).unlink()
    with pytest.raises(RobodataError, match="Archive all parts"):
        convert(raw)
    for name in names[1:]:
        (raw / name).unlink()
    assert convert(raw).lengths == before


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("review.yaml", "- {source: take_2.bag, decision: drop}", "only a part of the episode take_0.bag"),
        ("dataset.yaml", "exclude: [take_2]", "only a part of the episode take_0.bag"),
        ("review.yaml", "- {source: take_0.bag, decision: drop}", "now includes the published take_2.bag"),
    ],
)
def test_a_part_that_was_left_out_neither_comes_back_nor_takes_others_along(raw, file, text, cause):
    takes(raw, [9])
    land = apart(raw, UNDATED)
    (raw / file).write_text(text)
    assert len(convert(raw).lengths) == 2
    land()
    with pytest.raises(RobodataError, match=cause):
        convert(raw)


def test_a_joined_episode_is_left_out_by_its_name(raw):
    takes(raw, [9])
    split(raw, UNDATED)
    assert len(convert(raw).lengths) == 2
    assert sources(convert(raw, settings={"exclude": ["take_0"]}).result) == [("remove", "take_0.bag")]


def test_parts_do_not_change_sides_unasked(raw, out):
    takes(raw, range(4, 9))
    land = apart(raw, DATED)
    robodata.merge([raw], out, {"fps": 30}, holdout=0.5, workers=0)
    land()
    with pytest.raises(RobodataError, match="parts of a split bag are now one episode"):
        robodata.merge([raw], out, workers=0)
    result = robodata.merge([raw], out, workers=0, allow_removal=True)
    assert result.episodes + result.holdout.episodes == 6
