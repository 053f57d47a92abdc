"""A decision reaches all that is made from its episode, whatever is named as the source and whatever the settings."""

import shutil

import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.review.test_decisions import WHOLE, decide, pending
from tests.support.layouts import as_groups
from tests.support.reading import Output, convert, crop, merge
from tests.support.recordings import THREE, add_aloha, aloha, buffer_arrays, write_hdf5
from tests.support.timed import takes, takes_in
from tests.support.v2 import write_v2

DROP = "- {{source: {}, decision: drop}}"


@pytest.fixture
def week(raw):
    aloha(raw / "monday")
    for number in range(3):
        add_aloha(raw / "tuesday", number + 5, name=f"episode_{number}.hdf5")
    return raw


@pytest.mark.parametrize("name", ["monday/episode_2.hdf5", "monday/episode_2"])
@pytest.mark.parametrize(("file", "text"), [("review.yaml", DROP), ("dataset.yaml", "exclude: [{}]")])
def test_what_a_folder_leaves_out_stays_out_of_its_subfolders(week, out, tmp_path, file, text, name):
    (week / file).write_text(text.format(name))
    assert convert(week / "monday", out).holds(THREE[:2])
    assert len(merge([week / "monday", week / "tuesday"], tmp_path / "merged").lengths) == 5
    assert len(convert(week, tmp_path / "all").lengths) == 5
    with pytest.raises(RobodataError, match=r"drops every episode|leave out 1 episode"):
        convert(week / "monday/episode_2.hdf5", tmp_path / "one")
    (tmp_path / "link").symlink_to(week / "monday")
    assert convert(tmp_path / "link", tmp_path / "linked").holds(THREE[:2])


def test_the_page_shows_and_changes_a_decision_from_above(week, out, tmp_path):
    decide(convert(week, tmp_path / "all").root, "monday/episode_2.hdf5", "tuesday/episode_0.hdf5", decision="drop")
    assert (convert(week / "monday", out).holds(THREE[:2]), pending(out)) == (True, [])
    decide(out, "episode_2.hdf5", decision="keep")
    assert (convert(week / "monday", out).holds(THREE), len(convert(week, tmp_path / "all").lengths)) == (True, 5)


def test_a_path_from_above_names_no_namesake_further_down(week, out):
    add_aloha(week / "monday/late", 9, name="episode_2.hdf5")
    (week / "dataset.yaml").write_text("exclude: [monday/episode_2.hdf5, monday, tuesday/episode_0.hdf5]")
    assert convert(week / "monday", out).holds([*THREE[:2], (9, 6)])


def test_other_programs_files_above_are_ignored_but_a_broken_review_is_not(week, out):
    (week / "review.yaml").write_text("reviewers: [ann]")
    (week / "dataset.yaml").write_text("names: {0: cube}\ntrain: images/")
    assert convert(week / "monday", out).holds(THREE)
    (week / "review.yaml").write_text("- {source: monday/episode_2.hdf5, decision: drop")
    with pytest.raises(RobodataError, match="not valid YAML"):
        convert(week / "monday", out)


def test_a_folders_decisions_reach_one_of_its_files(raw, out):
    as_groups(raw, THREE)
    decide(convert(raw).root, "all.hdf5:demo_0", decision="drop")
    (raw / "dataset.yaml").write_text("exclude: [demo_2]")
    assert convert(raw / "all.hdf5", out.with_name("one")).holds(THREE[1:2])


def test_a_folders_decisions_reach_the_dataset_in_it_and_no_neighbour(raw, out, tmp_path):
    dataset = write_v2(raw / "inner", dict(enumerate(THREE)))
    (raw / "review.yaml").write_text(DROP.format("episode 1"))
    assert convert(dataset, out).holds(THREE[::2])
    add_aloha(raw, 1)
    assert convert(dataset, tmp_path / "other").holds(THREE)


def test_a_drop_reaches_what_is_made_from_a_dataset_that_is_not_built_again(raw, out, tmp_path):
    def build():
        exported = robodata.export(tmp_path / "merged", tmp_path / "old", workers=0).episodes
        return merge([pinned], tmp_path / "merged"), crop(out, **WHOLE), exported

    pinned = robodata.pin(convert(aloha(raw)).root, "run")
    merge([pinned], tmp_path / "merged")
    build()
    decide(out, "episode_1.hdf5", decision="drop")
    decide(out, "episode_2.hdf5", task="Wave.")
    merged, cropped, exported = build()
    assert (merged.holds(THREE[::2]), cropped.holds(THREE[::2]), exported, Output(out).holds(THREE)) == (
        True,
        True,
        2,
        True,
    )
    assert (merged.tasks[-1], cropped.tasks[-1]) == ("Wave.", "Wave.")
    convert(raw)
    decide(out, "episode_1.hdf5", decision="keep")
    assert f"{out} does not have it yet. First build that again" in crop(out).remarks


def test_a_drop_reaches_a_merge_from_the_dataset_of_another_writer(foreign, tmp_path):
    out = tmp_path / "copy"
    small = crop(convert(foreign, out, {"exclude": [0]}).root, **WHOLE).root
    (foreign / "review.yaml").write_text(DROP.format("episode 1"))
    assert merge([out], tmp_path / "merged").holds(THREE[2:])
    decide(foreign, "episode 1", decision="drop")
    assert merge([small], tmp_path / "further").holds(THREE[2:])


@pytest.mark.parametrize(
    "settings",
    [
        {"fps": 15},
        {"align": {"offsets": {"top": 0.01}}},
        {"features": {"action": {"from": "leader/joint_states/position[0:2]"}}},
    ],
)
def test_decisions_on_bags_outlast_every_setting(raw, out, tmp_path, settings):
    decide(convert(takes(raw, range(3))).root, "take_0.mcap", decision="drop")
    decide(out, "take_1.mcap", task="Sit.")
    (raw / "take_0.mcap").rename(raw / "renamed.mcap")
    for destination in (out, tmp_path / "other"):
        output = convert(raw, destination, settings, fps=settings.get("fps", 30))
        assert (takes_in(destination), output.tasks[0]) == ([1, 2], "Sit.")
    shutil.copy(takes(tmp_path / "again", [7]) / "take_7.mcap", raw / "take_0.mcap")
    assert takes_in(convert(raw, tmp_path / "new").root) == [7, 1, 2]


@pytest.mark.parametrize("settings", [{"features": {"action": {"from": "observations/qvel"}}}, {"drop": ["action"]}])
def test_decisions_on_arrays_outlast_every_setting(raw, out, settings):
    decide(convert(aloha(raw)).root, "episode_1.hdf5", decision="drop")
    assert convert(raw, settings=settings).lengths == [6, 5]


def test_other_cuts_bring_no_dropped_frames_back(raw, out):
    write_hdf5(raw / "long.h5", buffer_arrays([(0, 12)]))
    decide(convert(raw, settings={"episode_length": 4}).root, "long.h5:1", decision="drop")
    with pytest.raises(RobodataError, match=r"drops 'long\.h5:1', but .* cuts its recording otherwise"):
        convert(raw, settings={"episode_length": 6})
    with pytest.raises(RobodataError, match="cuts its recording otherwise"):
        merge([raw], out.with_name("uncut"))


@pytest.mark.parametrize(
    ("file", "text"),
    [("review.yaml", DROP), ("dataset.yaml", "exclude: [{}]"), ("dataset.yaml", "tasks: {{{}: Wave.}}")],
)
def test_a_mistyped_name_is_refused_unless_it_named_an_episode_once(raw, out, tmp_path, file, text):
    (aloha(raw) / file).write_text(text.format("epsiode_1.hdf5"))
    for build in (lambda: convert(raw), lambda: merge([raw], tmp_path / "merged")):
        with pytest.raises(RobodataError, match=r"'epsiode_1\.hdf5'\. Did you mean 'episode_1\.hdf5'\?"):
            build()
    assert (out.exists(), "Did you mean" in " ".join(robodata.inspect(raw, fps=30).warnings)) == (False, True)
    (raw / file).write_text(text.format("episode_1.hdf5"))
    convert(raw)
    (raw / "episode_1.hdf5").unlink()
    for force in (False, False, True):
        assert convert(raw, force=force).holds(THREE[::2])


def test_a_glob_may_name_nothing_yet_and_a_name_for_all_members_has_to_be_in_one(week, out):
    add_aloha(week / "monday", 9)
    members = [week / "monday", week / "tuesday"]
    assert len(merge(members, out, {"exclude": ["*/episode_9", "*_test*"]}).lengths) == 6
    with pytest.raises(RobodataError, match="episode_8"):
        merge(members, out, {"exclude": ["*/episode_8"]})


def test_a_decision_stands_when_its_review_cannot_be_reached(raw, out, tmp_path):
    decide(convert(aloha(raw)).root, "episode_1.hdf5", decision="drop")
    decide(out, "episode_2.hdf5", task="Wave.")
    merge([out], tmp_path / "merged")
    raw.rename(tmp_path / "attic")
    output = merge([out], tmp_path / "merged")
    assert (output.holds(THREE[::2]), output.tasks[-1], "cannot be looked at" in output.remarks) == (
        True,
        "Wave.",
        True,
    )


@pytest.mark.parametrize("is_typed", [False, True])
def test_a_drop_reaches_an_episode_that_only_a_merge_has(raw, out, tmp_path, is_typed):
    merged = merge([convert(aloha(raw)).root], tmp_path / "merged", {"keep_missing": True}).root
    (raw / "episode_0.hdf5").unlink()
    merge([convert(raw).root], merged, {"keep_missing": True})
    decide(merged, "out/episode_0.hdf5", decision="drop")
    if is_typed:
        (raw / "review.yaml").write_text(DROP.format("episode_0.hdf5"))
    assert merge([out], merged, {"keep_missing": True}, allow_removal=True).holds(THREE[1:])


@pytest.mark.parametrize("name", ["episode 1", "episode_1.hdf5"])
def test_a_review_inside_a_built_dataset_reaches_what_is_made_from_its_crop(raw, out, tmp_path, name):
    small = crop(convert(aloha(raw)).root, **WHOLE).root
    (out / "review.yaml").write_text(DROP.format(name))
    assert merge([small], tmp_path / "merged").holds(THREE[::2])
    assert crop(out, **WHOLE).holds(THREE[::2])
    assert merge([small], tmp_path / "merged").result.warnings == []


def test_a_later_exclude_or_typing_mistake_reaches_a_merge_of_the_dataset(raw, out, tmp_path):
    convert(aloha(raw))
    (raw / "dataset.yaml").write_text("exclude: [episode_1]")
    assert merge([out], tmp_path / "merged").holds(THREE[::2])
    convert(raw, settings={"exclude": [2]})
    assert merge([out], tmp_path / "merged").holds(THREE[:2])
    (raw / "review.yaml").write_text(DROP.format("epsiode_0.hdf5"))
    with pytest.raises(RobodataError, match="names no recording with 'epsiode_0"):
        merge([out], tmp_path / "merged")


@pytest.mark.parametrize(("file", "text"), [("review.yaml", DROP), ("dataset.yaml", "exclude: [{}]")])
def test_a_mistyped_path_from_above_is_refused_but_a_neighbours_is_none(week, out, tmp_path, file, text):
    (week / file).write_text(text.format("monday/episode_2.hdf5"))
    assert convert(week / "monday/episode_0.hdf5", tmp_path / "one").holds(THREE[:1])
    (week / file).write_text(text.format("monday/epsiode_2.hdf5"))
    with pytest.raises(RobodataError, match="Did you mean"):
        convert(week / "monday", out)
