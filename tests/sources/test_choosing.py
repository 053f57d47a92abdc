"""Smoothness, `best` and ranges. Take n shakes n times as much as take 1, so the low numbers are the smooth ones."""

import json

import numpy as np
import pytest
from scipy.signal import butter, sosfiltfilt

import robodata_pipelines as robodata
from robodata_pipelines.analysis.smoothness import smoothness
from robodata_pipelines.sources import smoothness as measuring
from robodata_pipelines.sources.choosing import lowest_kept
from tests.support.reading import Output, command, convert, crop, foretold, merge
from tests.support.recordings import ids, paint, write_hdf5
from tests.support.reviewing import Reviewer

HALF = {"best": {"share": 0.5, "by": "smoothness"}}


def motion(seconds, shake=0.0, fps=30):
    time = np.arange(round(seconds * fps))[:, None] / fps
    return np.sin(np.pi * time + [0, 1, 2]) + shake * np.sin(12 * np.pi * time)


def record(folder, takes, **attributes):
    for take in takes:
        state = np.float32(motion(1, take / 200))
        arrays = {"action": np.float32(ids(take, 30)[:, None] * [1, 1, 1]), "state": state, "top": paint(ids(take, 30))}
        own = {name: values[take] for name, values in attributes.items() if take in values}
        write_hdf5(folder / f"{take}.h5", arrays, {"/": {"fps": 30, "task": "Pick."} | own})
    return folder


def takes(output):
    output = output if isinstance(output, Output) else Output(output)
    return sorted(set((output["action"][:, 0] // 1000).astype(int).tolist()))


def test_jerkier_motion_ranks_lower_whatever_its_length():
    shakes = (0, 0.02, 0.05, 0.1, 0.3)
    values = np.array([[smoothness([motion(seconds, shake)], 30) for seconds in (2, 6, 60)] for shake in shakes])
    assert (values.min(axis=1)[:-1] > values.max(axis=1)[1:]).all()
    assert np.ptp(values, axis=1).max() < 0.02
    # A moving average of 8 steps leaves this much of a sine's square.
    assert values[0, 2] == pytest.approx((np.sin(8 * np.pi / 60) / (8 * np.sin(np.pi / 60))) ** 2, abs=1e-3)


def test_random_motion_is_not_ranked_by_its_length():
    random = np.random.default_rng(0)
    walk = sosfiltfilt(butter(2, 2, fs=30, output="sos"), random.normal(size=(60_000, 6)), axis=0)
    lengths = random.integers(90, 1800, 300)
    values = [
        smoothness([walk[start : start + length]], 30)
        for start, length in zip(range(0, 57_000, 190), lengths, strict=True)
    ]
    assert abs(np.corrcoef(lengths, values)[0, 1]) < 0.15


def test_a_member_does_not_rank_by_its_rate(tmp_path, out):
    for take, (fps, shake) in enumerate([(50, 0), (10, 0), (30, 0.01), (30, 0.02)]):
        action = np.float32(ids(take, 2 * fps)[:, None] * [1, 1, 1])
        arrays = {"action": action, "state": np.float32(motion(2, shake, fps))}
        write_hdf5(tmp_path / f"at{fps}/{take}.h5", arrays, {"/": {"fps": fps, "task": "Pick."}})
    assert takes(merge([tmp_path / "at*"], out, HALF | {"resample": 30, "features": {"action": {"delta": False}}})) == [
        0,
        1,
    ]


def test_units_rest_and_grippers_do_not_count():
    joints = motion(6, 0.05)
    value, random = smoothness([joints], 30), np.random.default_rng(0)
    assert smoothness([joints * [57.3, -1e-3, 4096] + [180, 0, 2048]], 30) == value
    others = np.c_[np.arange(180) // 20 % 2, np.full(180, 3), 1e-4 * random.normal(size=180), np.full(180, np.nan)]
    assert smoothness([np.c_[joints, others]], 30) == pytest.approx(value, abs=0.01)
    assert smoothness([np.pad(joints, ((300, 300), (0, 0)), "edge")], 30) == pytest.approx(value, abs=0.01)
    assert smoothness([(0.3 * joints + 2 * np.pi) % (2 * np.pi) - np.pi], 30) == pytest.approx(value, abs=0.02)
    assert smoothness([np.zeros((50, 2)), joints], 30) == value
    assert [smoothness([rows], 30) for rows in (np.zeros((50, 2)), joints[:9], joints[:1])] == [None] * 3


@pytest.mark.parametrize(("count", "share", "kept"), [(100, 0.07, 7), (10, 0.7, 7), (3, 0.5, 2), (1, 0.01, 1)])
def test_the_count_is_rounded_up(count, share, kept):
    assert lowest_kept(range(count), share) == count - kept


def test_inspect_and_the_page_agree_with_the_recordings(raw, out):
    record(raw, (3, 1, 2))
    convert(raw, out)
    expected = [smoothness([np.float32(motion(1, take / 200))], 30) for take in (1, 2, 3)]
    for place in (raw, out):
        assert [
            each["smoothness"] for each in json.loads(command("inspect", place, "--json").stdout)["episodes"]
        ] == expected
    assert f"{expected[2]:.4f}" in command("inspect", out).stdout
    page = Reviewer(raw.parent, [out])
    page.start()
    try:
        assert [row["smoothness"] for row in page.rows(sort="source").values()] == expected
        assert list(page.rows(sort="smoothness")) == ["3.h5", "2.h5", "1.h5"]
    finally:
        page.stop()


def test_best_keeps_a_share_of_each_task_and_names_the_rest(raw, out, monkeypatch):
    record(raw, range(1, 11), task=dict.fromkeys((8, 9, 10), "Push."))
    assert len(convert(raw, out).lengths) == 10
    result = foretold(robodata.convert, raw, out, HALF)
    assert (takes(out), result.converted) == ([1, 2, 3, 4, 8, 9], 0)
    assert [change.source for change in result.changes] == ["5.h5", "6.h5", "7.h5", "10.h5"]
    assert any("`best` leaves out 4 of 10" in text and "5.h5" in text for text in result.notices)
    record(raw, [0])
    assert ["0.h5" in text for text in robodata.verify(out, raw, workers=0).warnings] == [True]
    read = []
    monkeypatch.setattr(measuring, "smoothness", lambda *given: read.append(1) or smoothness(*given))
    assert (takes(convert(raw, out)), len(read)) == ([0, 1, 2, 3, 8, 9], 1)
    assert takes(crop(out)) == [0, 1, 2, 3, 8, 9]


def test_a_build_that_does_not_ask_measures_nothing(raw, monkeypatch):
    monkeypatch.setattr(measuring, "smoothness", None)
    assert takes(convert(record(raw, (1, 2)))) == [1, 2]


def test_ties_and_episodes_without_a_value_stay(raw):
    record(raw, range(1, 7), Score={1: 2, 2: "4,5", 3: 4.5, 4: 9, 5: "good"})
    output = convert(raw, settings={"best": {"share": "50 %", "by": "score"}})
    assert takes(output) == [2, 3, 4, 5, 6]
    assert any("cannot rank" in text and "5.h5" in text and "6.h5" in text for text in output.result.warnings)
    with pytest.raises(robodata.RobodataError, match=r"'scor', for which no episode has a number.*score"):
        convert(raw, settings={"best": {"share": 0.5, "by": "scor"}})


def test_ratings_and_ranges(raw, out, tmp_path):
    record(raw, range(1, 6), force={1: 0.5, 2: np.float32(0.1), 3: 7, 4: "high"})
    (raw / "review.yaml").write_text("".join(f"- {{source: {n}.h5, rating: {n}}}\n" for n in range(1, 5)))
    middle = smoothness([np.float32(motion(1, 3 / 200))], 30)
    convert(raw, out)
    for settings, expected in [
        ({"where": {"rating": {"min": 3}}}, [3, 4]),
        ({"where": {"Rating": {"min": 2, "max": "3"}}}, [2, 3]),
        ({"where": {"force": {"max": "0,1"}}}, [2]),
        ({"where": {"smoothness": {"min": middle}}}, [1, 2, 3]),
        ({"where": {"smoothness": {"max": middle}}} | HALF, [3, 4]),
        ({"best": {"share": 0.25, "by": "rating"}}, [4, 5]),
    ]:
        assert takes(convert(raw, tmp_path / "direct", settings)) == expected
        assert takes(convert(out, tmp_path / "copy", settings)) == expected
        assert takes(merge([out], tmp_path / "merged", settings)) == expected
        for name, source in (("direct", raw), ("copy", out), ("merged", out)):
            assert robodata.verify(tmp_path / name, source, workers=0).warnings == []


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"where": {"rating": {"min": 4, "max": 2}}}, "where.rating: `min` is 4, which is above `max`"),
        ({"where": {"rating": {}}}, "needs `min`, `max` or both"),
        ({"where": {"rating": {"mni": 4}}}, "where.rating.mni: unknown key.*min"),
        ({"where": {"rating": {"min": "1,000"}}}, "where.rating.min: .*number"),
        ({"best": {"share": 70}}, "best.share: .*less than or equal to 1"),
        ({"best": {"by": "rating"}}, "best.share: a number is missing"),
    ],
)
def test_mistakes(raw, settings, text):
    with pytest.raises(robodata.RobodataError, match=text):
        convert(record(raw, [1]), settings=settings)


def test_archived_episodes_are_ranked_but_stay(raw, out):
    settings = HALF | {"keep_missing": True}
    assert takes(convert(record(raw, (3, 4, 5, 6)), out, settings)) == [3, 4]
    (raw / "3.h5").unlink()
    (raw / "4.h5").unlink()
    assert takes(convert(raw, out)) == [3, 4]
    assert takes(convert(record(raw, (1, 2)), out)) == [1, 2, 3, 4]
    assert convert(raw, out).result.status == "skipped"
    bounded = settings | {"where": {"smoothness": {"min": smoothness([np.float32(motion(1, 3 / 200))], 30)}}}
    with pytest.raises(robodata.RobodataError, match=r"only copy of 4\.h5"):
        convert(raw, out, bounded)
    assert takes(convert(raw, out, bounded, allow_removal=True)) == [1, 2, 3]


def test_a_merge_ranks_over_all_members_and_moves_no_side(tmp_path, out):
    members = [record(tmp_path / "a", range(1, 7)), convert(record(tmp_path / "b", range(7, 13)), tmp_path / "c").root]
    trained, held = takes(merge(members, out, holdout=0.65)), takes(tmp_path / "out_val")
    foretold(robodata.merge, members, out, {"best": {"share": 0.66}})
    assert [takes(out), takes(tmp_path / "out_val")] == [[n for n in side if n <= 8] for side in (trained, held)]
    foretold(robodata.merge, members, out, {})
    assert [takes(out), takes(tmp_path / "out_val")] == [trained, held]
    own = [members[0], {"path": members[1], "best": {"share": 0.3}}]
    assert takes(merge(own, tmp_path / "own", HALF)) == [1, 2, 3, 7, 8]


def test_what_a_member_leaves_out_has_not_vanished(raw, out, tmp_path):
    record(raw, range(1, 9))
    (raw / "review.yaml").write_text("- {source: 4.h5, ranges: [[0, 0.5], [0.5, 1]]}")
    merge([convert(raw, out).root], tmp_path / "merged")
    kept = takes(convert(raw, out, {"best": {"share": 0.2}}))
    assert takes(merge([out], tmp_path / "merged")) == kept
    assert len(Output(out).lengths) == 2
    assert robodata.verify(out, raw, workers=0).warnings == []


def test_each_piece_is_ranked_by_itself(raw, out):
    state = np.float32(np.r_[motion(2, 0.3), motion(2)])
    write_hdf5(raw / "0.h5", {"action": np.float32(np.arange(120)[:, None]), "state": state})
    (raw / "review.yaml").write_text("- {source: 0.h5, ranges: [[0, 2], [2, 4]]}")
    assert convert(raw, out).lengths == [60, 60]
    assert convert(raw, out, HALF)["action"].ravel().tolist() == list(range(60, 120))
    assert convert(raw, out).result.status == "skipped"


def test_the_wordings_of_a_task_are_ranked_together(raw, out):
    reword = {"reword": {"Pick.": [f"Pick {number}." for number in range(20)]}}
    record(raw, range(1, 5))
    assert takes(convert(raw, out, HALF | reword)) == [1, 2]
    whole = convert(raw, out.with_name("whole"), reword)
    assert (len(set(whole.tasks)) > 2, takes(merge([whole.root], out.with_name("best"), HALF))) == (True, [1, 2])
