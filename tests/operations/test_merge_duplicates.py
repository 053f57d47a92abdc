"""An episode that several members hold is published once."""

import itertools
import shutil

import av
import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines.sources import duplicates, likeness
from tests.operations.test_merge import built, day, fives
from tests.support.reading import Output, convert, crop, foretold, merge
from tests.support.recordings import TOP, buffer_arrays, hesitant, ids, paint, write_hdf5

KEEP = {"keep_missing": True}


def foreign(root):
    (root / "meta/robodata.json").unlink()
    return root


@pytest.fixture(params=["datasets", "recordings and a dataset", "another writer's"])
def monday_and_week(request, tmp_path):
    monday = (built if request.param == "datasets" else day)(tmp_path / "monday", [1, 2])
    week = built(tmp_path / "week", [1, 2, 3], {"codec": "av1"} if request.param == "another writer's" else None)
    return [monday, foreign(week) if request.param == "another writer's" else week]


def test_each_once_whatever_the_order_and_none_is_lost_with_its_member(monday_and_week, out, monkeypatch):
    result = foretold(robodata.merge, monday_and_week, out, {"fps": 30})
    assert Output(out).holds(fives(1, 2, 3))
    assert ("(as monday/episode_1.hdf5)" in " ".join(result.notices), result.warnings) == (True, [])
    assert robodata.verify(out, monday_and_week, workers=0).warnings == []
    with monkeypatch.context() as patch:
        patch.delattr(likeness.LikenessTask, "run")
        assert merge(monday_and_week[::-1], out).result.changes == []
    output = merge(monday_and_week[1:], out)
    assert (output.holds(fives(1, 2, 3)), output.result.moved) == (True, [])
    assert merge(monday_and_week, out).result.changes == []


def test_appends_archives_and_a_copy_that_comes_late(tmp_path, out):
    monday, tuesday = day(tmp_path / "monday", [1, 2]), day(tmp_path / "tuesday", [3])
    merge([monday, tuesday], out, KEEP)
    shutil.rmtree(monday)
    merge([tuesday], out, KEEP)
    week = built(tmp_path / "week", [0, 1, 3])
    assert merge([week, tuesday], out, KEEP).holds(fives(1, 2, 3, 0))
    built(week, [4])
    day(tuesday, [4, 5])
    (tuesday / "episode_3.hdf5").unlink()
    assert merge([week, tuesday], out, KEEP).holds(fives(1, 2, 3, 0, 4, 5))
    assert merge([week, tuesday], out, KEEP).result.status == "skipped"


@pytest.mark.parametrize("member", ["monday", "week"])
@pytest.mark.parametrize("is_built_again", [False, True])
def test_a_drop_of_either_copy_keeps_the_episode_out(tmp_path, out, member, is_built_again):
    members = [day(tmp_path / "monday", [1, 2]), built(tmp_path / "week", [1, 2, 3])]
    merge(members, out)
    folder = tmp_path / member.replace("week", "raw_week")
    (folder / "review.yaml").write_text("- {source: episode_1.hdf5, decision: drop}")
    if is_built_again:
        built(members[1], [])
    output = merge(members, out)
    assert (output.holds(fives(2, 3)), "left out too" in output.remarks) == (True, True)


@pytest.mark.parametrize("member", ["monday", "week"])
def test_excluding_one_copy_keeps_the_other(tmp_path, out, member):
    members = [day(tmp_path / "monday", [1, 2]), built(tmp_path / "week", [1, 2, 3])]
    merge(members, out)
    assert merge(members, out, {"exclude": [f"{member}/episode_1.hdf5"]}).holds(fives(1, 2, 3))


def test_a_replay_stays_when_its_original_is_dropped_and_built_again(tmp_path, out):
    replay = write_hdf5(tmp_path / "replay/episode_1.hdf5", buffer_arrays([(1, 5)]) | {"top": paint(ids(9, 5))}).parent
    members = [built(tmp_path / "real", [1, 2]), replay, day(tmp_path / "copy", [1])]
    merge(members, out)
    (tmp_path / "raw_real/review.yaml").write_text("- {source: episode_1.hdf5, decision: drop}")
    built(members[0], [])
    assert [merge(members, out).numbers()[::5] for _ in range(2)] == [[2000, 9000]] * 2


def test_a_member_that_drops_out_takes_nothing_along_and_a_corrected_task_counts(tmp_path, out):
    members = [day(tmp_path / "monday", [1, 2], operator="a"), built(tmp_path / "week", [1, 2, 3], operator="b")]
    merge(members, out, {"task": "Old."})
    (tmp_path / "raw_week/review.yaml").write_text("- {source: episode_2.hdf5, task: New.}")
    assert merge(members, out, {"task": "Old."}).tasks[::5] == ["Old.", "New.", "Old."]
    for settings in ({"exclude": ["monday"]}, {"where": {"operator": "b"}}):
        assert merge(members, out, settings).holds(fives(1, 2, 3))


def test_other_pictures_or_other_numbers_make_another_episode(tmp_path, out):
    arrays, patched = buffer_arrays([(1, 5)]) | {"reward": np.zeros(5)}, paint(ids(1, 5))
    patched[3:, :4, :4] = 128
    changes = {"a": {}, "b": {"top": patched}, "c": {"top": arrays["top"] + 10}, "d": {"reward": np.ones(5)}, "e": {}}
    members = [write_hdf5(tmp_path / name / "1.h5", arrays | own).parent for name, own in changes.items()]
    assert [change.source for change in merge(members, out).result.changes] == [f"{name}/1.h5" for name in "abcd"]
    (members[1] / "review.yaml").write_text("- {source: 1.h5, decision: drop}")
    assert len(merge(members, out, {"exclude": ["c/1.h5"]}).lengths) == 2
    source = built(tmp_path / "source", [1])
    boxes = {"left": (0, 0, 32, 32), "right": (0, 16, 32, 32), "again": (0, 0, 32, 32)}
    crops = [crop(source, tmp_path / name, crop_params={TOP: box}).root for name, box in boxes.items()]
    assert len(merge(crops, tmp_path / "crops").lengths) == 2
    still = [
        write_hdf5(tmp_path / f"{task}.h5", {"action": np.zeros((5, 2))}, {"/": {"task": task}})
        for task in ("Wait here", "Hold it")
    ]
    assert len(merge(still, tmp_path / "still").lengths) == 2


def test_a_trimmed_copy_and_the_sides_of_a_holdout(raw, tmp_path, out):
    for number in range(6):
        write_hdf5(raw / f"{number}.h5", hesitant(number, 12, 6))
    trimmed = convert(raw, tmp_path / "trimmed", {"trim": True}).root
    merge([raw], out, holdout=0.5)
    before = [Output(root).numbers() for root in (out, f"{out}_val")]
    merge([trimmed, raw], out)
    assert [Output(root).numbers() for root in (out, f"{out}_val")] == before
    merge([trimmed], out)
    assert [Output(root).numbers() for root in (out, f"{out}_val")] == [
        [n for n in side if n % 1000 >= 6] for side in before
    ]


def test_a_copy_that_is_declared_as_held_out_stays_so(tmp_path, out):
    members = [day(tmp_path / "all", [1, 2]), day(tmp_path / "test", [2], split="test")]
    assert (merge(members, out).holds(fives(1)), Output(f"{out}_val").holds(fives(2))) == (True, True)


@pytest.mark.parametrize("settings", [{}, KEEP])
def test_a_merge_that_holds_both_copies_is_corrected(tmp_path, out, monkeypatch, settings):
    members = [day(tmp_path / "monday", range(5)), built(tmp_path / "week", range(6))]
    with monkeypatch.context() as patch:
        patch.setattr(duplicates.Duplicates, "removed_from", lambda _, merged: merged)
        assert len(merge(members, out, settings).lengths) == 11
    assert robodata.verify(out, members, workers=0).episodes == 11
    (members[0] / "episode_0.hdf5").unlink()
    output = merge(members, out, settings)
    assert output.holds(fives(1, 2, 3, 4, 0, 5))
    assert [change.source for change in output.result.changes if "published once" in change.reason] == [
        "monday/episode_0.hdf5",
        *(f"week/episode_{number}.hdf5" for number in range(1, 5)),
    ]


@pytest.mark.parametrize("kind", ["footage", "noise"])
def test_a_codecs_loss_is_no_difference_but_other_pictures_are(samples, tmp_path, out, kind):
    with av.open(str(samples / "footage/wrist.mp4")) as video:
        pictures = np.stack(
            [frame.to_ndarray(format="rgb24") for frame in itertools.islice(video.decode(video=0), 0, 200, 20)]
        )
    if kind == "noise":
        pictures = np.random.default_rng(0).integers(0, 256, (10, 64, 64, 3), np.uint8)
    first, replay = (
        write_hdf5(tmp_path / name / "1.h5", buffer_arrays([(1, 5)]) | {"top": shown}).parent
        for name, shown in (("a", pictures[:5]), ("b", pictures[5:]))
    )
    copies = [convert(first, tmp_path / codec, codec=codec).root for codec in ("av1", "h264")]
    assert [change.source for change in merge([first, *copies, replay], out).result.changes] == ["a/1.h5", "b/1.h5"]
