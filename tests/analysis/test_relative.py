"""Statistics of relative actions, against numpy and lerobot."""

import json
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from robodata_pipelines import RobodataError, stats, verify
from tests.support.arms import motion, ticks
from tests.support.columns import add_column
from tests.support.lerobots import NEW
from tests.support.reading import Output, command, convert, crop, merge, snapshot
from tests.support.recordings import ids, paint, write_hdf5

NAMES = ["waist", "elbow", "Gripper"]
NAMED = {"features": {name: {"names": NAMES} for name in ("action", "observation.state")}}
LENGTHS = {0: 9, 1: 3, 2: 12}


def arrays(number, length):
    rng = np.random.default_rng(number)
    state = (rng.normal(size=(length, 3)).cumsum(axis=0) + 5 * number).astype(np.float32)
    return {"action": state + rng.random((length, 3), np.float32), "state": state}


def record(folder, lengths):
    for number, length in lengths.items():
        write_hdf5(folder / f"{number}.h5", arrays(number, length) | {"top": paint(ids(number, length))})
    return folder


def chunks(lengths, size=4, mask=(1, 1, 0)):
    episodes = (arrays(*pair) for pair in lengths.items())
    return np.array(
        [
            episode["action"][start : start + size] - episode["state"][start] * np.array(mask, np.float32)
            for episode in episodes
            for start in range(len(episode["action"]) - size + 1)
        ]
    )


def has(root, expected):
    stored, rows = json.loads((root / "meta/stats.json").read_text())["action"], expected.reshape(-1, 3)
    wanted = {key: getattr(rows.astype(float), key)(axis=0) for key in ("min", "max", "mean", "std")}
    wanted |= {f"q{share:02d}": np.quantile(rows, share / 100, axis=0) for share in (1, 10, 50, 90, 99)}
    return stored["count"] == [len(rows)] and all(np.allclose(stored[key], wanted[key], atol=1e-5) for key in wanted)


def test_the_choice_outlasts_appends_crops_and_merges(raw, out, tmp_path):
    convert(record(raw, LENGTHS), settings=NAMED)
    assert command("stats", out, "--relative-actions", 4, "--workers", 0).returncode == 0
    assert has(out, chunks(LENGTHS))
    grown = LENGTHS | {3: 7}
    assert convert(record(raw, {3: 7}), settings=NAMED).result.train_command is None
    merged = merge([crop(out).root], tmp_path / "merged").root
    for root in (out, tmp_path / "cropped", merged):
        assert (has(root, chunks(grown)), verify(root, workers=0).warnings) == (True, [])
    stats(out, relative_actions=0, workers=0)
    assert has(crop(out).root, np.concatenate([arrays(*pair)["action"] for pair in grown.items()]))


def test_settings_choose_the_absolute_joints_and_members_have_to_agree(raw, out, tmp_path):
    def relative(choice):
        return {"stats": {"relative_actions": choice}}

    convert(record(raw, LENGTHS), settings=NAMED | relative({"chunk_size": 5, "absolute": "waist"}))
    assert has(out, chunks(LENGTHS, 5, (0, 1, 1)))
    other = convert(record(tmp_path / "more", {3: 7}), tmp_path / "other", NAMED).root
    with pytest.raises(RobodataError, match=r"chunks of 5 .* in out; absolute in other"):
        merge([out, other], tmp_path / "merged")
    assert has(merge([out, other], tmp_path / "merged", relative(4)).root, chunks(LENGTHS | {3: 7}))
    with pytest.raises(RobodataError, match="the longest has 12"):
        stats(out, relative_actions=13, workers=0)


def test_joints_that_cannot_be_paired_are_refused_with_both_lists(raw, out):
    swapped = {"action": {"names": NAMES}, "observation.state": {"names": ["elbow", "waist", "Gripper"]}}
    convert(record(raw, LENGTHS), settings={"features": swapped})
    with pytest.raises(RobodataError, match=r"\['waist', 'elbow', 'Gripper'\].*\['elbow', 'waist', 'Gripper'\]"):
        stats(out, relative_actions=4, workers=0)


def test_slices_in_another_order_and_true_are_refused(raw, out):
    joined = {
        "action": {"from": ["action[0:1]", "action[1:2]"]},
        "observation.state": {"from": ["state[1:2]", "state[0:1]"]},
    }
    convert(record(raw, LENGTHS), settings={"features": joined})
    for choice, text in ((4, "cannot be paired"), (True, "chunk size")):
        with pytest.raises(RobodataError, match=text):
            stats(out, relative_actions=choice, workers=0)


def test_verify_finds_absolute_statistics_where_relative_ones_are_noted(raw, out):
    absolute = convert(record(raw, LENGTHS), settings=NAMED).stats["action"]["mean"]
    stats(out, relative_actions=4, workers=0)
    wrong = Output(out).stats
    wrong["action"]["mean"] = absolute
    (out / "meta/stats.json").unlink()
    (out / "meta/stats.json").write_text(json.dumps(wrong))
    with pytest.raises(match=r"stats\.json"):
        verify(out, workers=0)


@pytest.mark.slow
def test_memory_does_not_follow_the_chunk_size(raw, out):
    for number in range(4):
        write_hdf5(raw / f"{number}.h5", {key: np.tile(rows, 8) for key, rows in arrays(number, 1000).items()})
    convert(raw)
    peaks = []
    for size in (100, 400):
        tracemalloc.start()
        stats(out, relative_actions=size, workers=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # All chunks at once would be 92 MB, against 35 MB.
    assert peaks[1] < min(50e6, 1.6 * peaks[0])


def test_lerobot_trains_on_ours_and_its_own_are_recognised(raw, out, tmp_path, lerobots):
    lerobot, expected = lerobots(NEW), chunks(LENGTHS)
    theirs = shutil.copytree(convert(record(raw, LENGTHS), settings=NAMED).root, tmp_path / "theirs")
    stats(out, relative_actions=4, workers=0)
    losses, seen = lerobot.train_relative(out, 4)
    assert np.isfinite(losses).tolist() == [True, True]
    assert np.allclose(seen, (expected - expected.mean(axis=(0, 1))) / expected.std(axis=(0, 1)), atol=1e-4)

    stats(out, relative_actions=0, workers=0)
    lerobot.relative_stats(out, 4)
    assert has(convert(raw, settings=NAMED, force=True).root, expected)
    (theirs / "meta/robodata.json").unlink()
    lerobot.relative_stats(theirs, 4)
    for key in ("min", "max", "mean", "std", "count"):
        assert np.allclose(Output(theirs).stats["action"][key], Output(out).stats["action"][key], atol=1e-4)
    assert has(crop(theirs).root, expected)
    assert "mean" not in " ".join(verify(theirs, workers=0).warnings)
    stats(theirs, force=True, workers=0)
    assert has(theirs, expected)


@pytest.mark.parametrize(
    ("order", "factor", "accepting", "words"),
    [([2, 0, 1, 3], 1, {"from": "action[:]"}, "another order"), ([0, 1, 2, 3], 57.3, {"unit": "deg"}, "in degrees")],
)
def test_values_that_show_other_joints_or_units_are_refused(raw, out, order, factor, accepting, words):
    times = ticks(30, 3)
    write_hdf5(raw / "a.h5", {"action": motion(times), "qpos": motion(times - 0.1)})
    source = convert(raw, out.with_name("foreign")).root
    column = pa.array((motion(times)[:, order] * factor).tolist(), pa.list_(pa.float64(), 4))
    before = snapshot(add_column(source, "action", column, "float64"))
    with pytest.raises(RobodataError, match=words):
        stats(source, relative_actions=4, workers=1)
    with pytest.raises(RobodataError, match=words):
        convert(source, out, {"features": {"action": accepting}, "stats": {"relative_actions": 4}})
    assert snapshot(source) == before
    mended = {"from": f"action[{','.join(map(str, np.argsort(order)))}]", "scale": 1 / factor}
    output = convert(source, out, {"features": {"action": mended}, "stats": {"relative_actions": 1}})
    assert np.allclose(output.stats["action"]["mean"], (motion(times) - motion(times - 0.1)).mean(axis=0))
