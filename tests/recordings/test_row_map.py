"""No reward, flag, event or label is lost or misplaced when rows are left out."""

import itertools
import json
import math
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import robodata_pipelines as robodata
from robodata_pipelines.recordings.row_map import Follow, follow_of
from tests.support.arms import ArmBag, ticks
from tests.support.reading import Output, convert, merge
from tests.support.recordings import TOP, hesitant, paint, write_hdf5

OUTCOMES = ("next.reward", "next.done", "next.success")
CUTS = [{"every_nth": 2}, {"action_from_next_state": True}, {"trim": {"end": True, "margin_seconds": 0}}]


@pytest.mark.parametrize(
    ("key", "dtype", "follow"),
    [
        ("infos/reward_ctrl", "float32", Follow.SUM),
        ("timeouts", "float32", Follow.FLAG),
        ("is_last", "bool", Follow.FLAG),
        ("discount", "float32", Follow.LEAST),
        ("subtask", "object", Follow.LABEL),
        *(
            (key, "float64", Follow.SAMPLE)
            for key in ("cumulative_reward", "last_reward", "reward_time", "success_rate")
        ),
    ],
)
def test_a_columns_name_says_how_it_follows(key, dtype, follow):
    assert follow_of(f"extra.{key}", key, dtype, ()) is follow


@pytest.mark.parametrize("settings", CUTS)
@pytest.mark.parametrize("source", ["recording", "dataset", "merge", "export"])
def test_the_last_rows_outcome_is_folded_into_the_last_row_that_is_kept(raw, out, source, settings):
    last = np.arange(20) == 19
    write_hdf5(raw / "a.h5", hesitant(0, 3, 10, 7) | {"reward": last * 2.5, "done": last, "success": last})
    origin = raw if source == "recording" else convert(raw, out.with_name("whole")).root
    if source == "export":
        robodata.export(origin, out, settings, workers=0)
        table = pq.read_table(out / "data/chunk-000/episode_000000.parquet")
    else:
        table = (merge([origin], out, settings) if source == "merge" else convert(origin, out, settings)).table
    assert len(table) < 20
    for name, value in zip(OUTCOMES, (2.5, True, True), strict=True):
        assert table[name].to_pylist() == [0] * (len(table) - 1) + [value]
    assert robodata.verify(out, origin, workers=0).warnings == []


@pytest.mark.parametrize("width", [2, 100])
@pytest.mark.parametrize("is_dataset", [False, True])
def test_the_next_observation_is_that_of_the_next_row(raw, out, width, is_dataset):
    states = np.arange(21.0)[:, None] + np.arange(width) / 1000
    arrays = {"actions": -states[:-1, :2], "observations": states[:-1], "next_observations": states[1:]}
    write_hdf5(raw / "a.h5", arrays)
    source = convert(raw, out.with_name("whole")).root if is_dataset else raw
    output = convert(source, out, {"every_nth": 3})
    assert np.array_equal(output["observation.state"], states[:20:3])
    assert np.array_equal(output["next.observations"], states[[3, 6, 9, 12, 15, 18, 20]])


def test_the_next_observation_stays_one_step_ahead_where_the_end_is_trimmed(raw):
    states = np.minimum(np.arange(61.0), 20)[:, None] + np.arange(2)
    later = states[1:] + np.arange(60)[:, None] / 1000
    write_hdf5(raw / "a.h5", {"actions": -states[:-1], "observations": states[:-1], "next_observations": later})
    output = convert(raw, settings={"trim": {"end": True}})
    assert 20 < output.lengths[0] < 50
    assert np.array_equal(output["next.observations"], later[: output.lengths[0]])


@pytest.mark.parametrize("state_rate", [30, 100])
def test_faster_rewards_and_flags_with_a_clock_of_their_own(raw, state_rate):
    fast, slow = ticks(100, 3), ticks(state_rate, 3)
    arrays = {"reward": np.isin(np.arange(300), [41, 152, 299]) * 1.0, "done": np.arange(300) == 299}
    arrays |= {"reward_timestamps": fast, "done_timestamps": fast, "qpos": np.c_[slow, slow], "qpos_timestamps": slow}
    write_hdf5(raw / "a.h5", arrays | {"action": np.ones((90, 2)), "action_timestamps": ticks(30, 3)})
    output = convert(raw)
    assert np.flatnonzero(output["next.reward"]).tolist() == [12, 45, 89]
    assert (output["next.reward"].sum(), np.flatnonzero(output["next.done"]).tolist()) == (3, [89])


def test_a_bags_reward_that_is_sent_only_when_there_is_one(raw):
    bag = ArmBag().add_state("/joint_states").add_values("/score", [(1.001, 1.0), (1.002, 2.0), (3.01, 4.0), (5, 8.0)])
    bag.write(raw)
    rewards = convert(raw, settings={"rename": {"score/data": "next.reward"}}, fps=10)["next.reward"]
    assert (len(rewards), {row: rewards[row] for row in np.flatnonzero(rewards)}) == (40, {10: 1, 11: 2, 31: 4, 39: 8})


@pytest.mark.parametrize(("times", "rewards"), [([3], [1, 0]), (ticks(10, 4), [40])])
def test_a_bag_without_such_a_reward_has_none_but_one_without_a_steady_reward_is_set_aside(raw, times, rewards):
    ArmBag().add_state("/joint_states").add_values("/score", [(time, 1.0) for time in times]).write(raw, "a")
    ArmBag().add_state("/joint_states", seed=1).write(raw, "b")
    output = convert(raw, settings={"rename": {"score/data": "next.reward"}}, fps=10)
    assert [rows.sum() for rows in by_episode(output, output["next.reward"])] == rewards


def test_a_sum_that_its_type_cannot_hold_asks_for_another(raw):
    write_hdf5(raw / "a.h5", hesitant(0, 0, 8) | {"reward": np.full(8, 200, np.uint8)})
    with pytest.raises(robodata.RobodataError, match="holds 400, which uint8 cannot"):
        convert(raw, settings={"every_nth": 2})
    output = convert(raw, settings={"every_nth": 2, "features": {"next.reward": {"dtype": "int32"}}})
    assert output["next.reward"].tolist() == [400] * 4


NOTE = [("role", pa.string()), ("content", pa.string()), ("style", pa.string()), ("camera", pa.string())]
CALLS = ("tool_calls", pa.list_(pa.json_()))


def annotate(root, subtasks, events):
    """Gives a dataset of one episode lerobot's language columns and SARM's lists. Both are by frame."""
    dataset = Output(root)
    length, fps = len(dataset.table), dataset.info["fps"]
    notes = [("assistant", text, "subtask", None, frame / fps) for frame, text in subtasks.items()]
    rows = [[("user", events[frame], "vqa", TOP)] if frame in events else [] for frame in range(length)]
    table = dataset.table
    for name, fields, cells in (
        ("language_persistent", [*NOTE, ("timestamp", pa.float32())], [notes] * length),
        ("language_events", NOTE, rows),
    ):
        plain = pa.array(cells, pa.list_(pa.struct(fields)))
        calls = pa.nulls(len(plain.values), CALLS[1])
        whole = pa.StructArray.from_arrays(
            [*plain.values.flatten(), calls], fields=[pa.field(*field) for field in (*fields, CALLS)]
        )
        table = table.append_column(name, pa.ListArray.from_arrays(plain.offsets, whole))
        dataset.features[name] = {"dtype": "language", "shape": [1], "names": None}
    pq.write_table(table, root / "data/chunk-000/file-000.parquet")
    episodes = pq.read_table(file := root / "meta/episodes/chunk-000/file-000.parquet")
    lists = {"names": [*subtasks.values()], "start_frames": [*subtasks], "end_frames": [*[*subtasks][1:], length]}
    for name, values in lists.items():
        episodes = episodes.append_column(f"sparse_subtask_{name}", pa.array([values]))
    pq.write_table(episodes, file)
    (root / "meta/info.json").write_text(json.dumps(dataset.info))
    (root / "meta/robodata.json").unlink()
    return root


def subtasks_in(output):
    """Of each frame, by lerobot's rule: the latest that has begun."""
    rows = zip(output.table["language_persistent"].to_pylist(), output.table["timestamp"].to_pylist(), strict=True)
    begun = [
        sorted((note["timestamp"], note["content"]) for note in notes if note["timestamp"] <= time)
        for notes, time in rows
    ]
    assert all(len(notes) == len({time for time, _ in notes}) for notes in begun)
    return [notes[-1][1] for notes in begun]


def at(texts, step):
    return texts[max(start for start in texts if start <= step)]


@pytest.mark.parametrize("settings", [{"trim": True}, {"trim": True, "every_nth": 3}, {"episode_length": 70}])
def test_language_moves_with_its_rows(raw, out, settings):
    write_hdf5(raw / "a.h5", hesitant(0, 66, 120))
    subtasks, events = {0: "wait", 31: "reach", 120: "place"}, {5: "early", 100: "what", 101: "where", 185: "last"}
    source = annotate(convert(raw, out.with_name("source")).root, subtasks, events)
    output = convert(source, out, settings | {"rename": {TOP: "front"}})
    steps = output["observation.number"].astype(int).tolist()
    assert subtasks_in(output) == [at(subtasks, step) for step in steps]
    found = {
        note["content"]: (step, note["camera"])
        for step, notes in zip(steps, output.table["language_events"].to_pylist(), strict=True)
        for note in notes
    }
    places = {text: max((step for step in steps if step <= frame), default=steps[0]) for frame, text in events.items()}
    assert found == {text: (step, "observation.images.front") for text, step in places.items()}
    keys = [f"sparse_subtask_{name}" for name in ("names", "start_frames", "end_frames")]
    spans = (span for episode in output.episodes for span in zip(*map(episode.get, keys), strict=True))
    assert [text for text, start, end in spans for _ in range(start, end)] == subtasks_in(output)
    assert convert(source, out).result.status == "skipped"


def random_cuts(rng):
    trim = {"start": bool(rng.integers(2)), "end": bool(rng.integers(2)), "margin_seconds": rng.choice([0, 0.1]).item()}
    settings = {"every_nth": int(rng.integers(1, 5)), "action_from_next_state": rng.random() < 0.3}
    return settings | ({"trim": trim} if rng.random() < 0.6 else {})


def random_steps(rng, count):
    """Two takes end to end, each of which rests, moves and rests."""
    moving = np.concatenate([np.arange(count // 2) > 8] * 2) & np.concatenate(
        [np.arange(count // 2) < count // 2 - 6] * 2
    )
    joints = np.cumsum(moving)[:, None] * [0.1, -0.2]
    starts = sorted({0, *rng.integers(0, count, 3).tolist()})
    arrays = {"action": joints, "qpos": joints + 1, "number": np.arange(count), "top": paint(range(count))}
    arrays |= {"reward": rng.normal(size=count) * (rng.random(count) < 0.2), "success": rng.random(count) < 0.05}
    arrays |= {"done": np.arange(count) % (count // 2) == count // 2 - 1, "info/event": rng.random(count) < 0.05}
    return arrays, {start: f"part {number}" for number, start in enumerate(starts)}


def by_episode(output, values):
    ends = list(itertools.accumulate(output.lengths, initial=0))
    return [values[start:stop] for start, stop in itertools.pairwise(ends)]


@pytest.mark.parametrize("seed", range(28))
def test_random_cuts_of_rows_against_a_plain_reference(raw, out, seed):
    rng = np.random.default_rng(seed)
    count, settings = 2 * int(rng.integers(30, 50)), random_cuts(rng)
    (arrays, subtasks), fps, is_dataset = random_steps(rng, count), int(rng.choice([10, 30, 50])), seed % 2
    if seed >= 18:
        settings |= {"every_nth": 1, "resample": fps * [0.3, 0.6, 0.8, 1.5, 2][seed % 5]}
    stride = fps / Fraction(settings["resample"]) if seed >= 18 else settings["every_nth"]
    write_hdf5(raw / "a.h5", arrays | {"instruction": np.array([at(subtasks, step) for step in range(count)], "S")})
    source, whole = raw, {"split_on": "none"}
    if is_dataset:
        source = annotate(convert(raw, out.with_name("source"), whole, fps=fps).root, subtasks, {})
    split = [whole, {"episode_length": count // 2}, {"split_on": "next.done" if is_dataset else "done"}][seed % 3]
    output = convert(source, out, settings | split, fps=fps)
    bounds = [0, count] if split is whole else [0, count // 2, count]
    steps = output["observation.number"]
    assert output.info["fps"] == pytest.approx(float(fps / stride))
    assert output.numbers() == steps.tolist()
    assert np.array_equal(output["observation.state"], arrays["qpos"][steps])
    assert output.tasks == [at(subtasks, step) for step in steps]
    assert not is_dataset or subtasks_in(output) == output.tasks
    covered, later = [], []
    for kept, (start, stop) in zip(by_episode(output, steps.tolist()), itertools.pairwise(bounds), strict=True):
        grids = ([start + (first + row) * stride for row in range(len(kept))] for first in range(4 * count))
        grid = next(grid for grid in grids if list(map(math.floor, grid)) == kept)
        assert "trim" in settings or (grid[0], grid[-1] + 2 * max(stride, 1) >= stop) == (start, True)
        later += [math.floor(place + max(stride, 1)) for place in grid]
        # Of the rows that show the same step, the last has what came of it.
        covered += [
            slice(*pair)
            for pair in itertools.pairwise([start, *(step if step > kept[0] else start for step in kept[1:]), stop])
        ]
    ahead = settings["action_from_next_state"]
    assert np.array_equal(output["action"], arrays["qpos"][later] if ahead else arrays["action"][steps])
    assert output["next.reward"] == pytest.approx([arrays["reward"][rows].sum() for rows in covered])
    assert output["next.reward"].sum() == pytest.approx(arrays["reward"].sum())
    for name, key in (("next.done", "done"), ("next.success", "success"), ("extra.info.event", "info/event")):
        wanted = np.array([arrays[key][rows].any() for rows in covered])
        assert {*steps[output[name]]} == {*steps[wanted]}
        assert (stride < 1 and key != "done") or np.array_equal(output[name], wanted)


@pytest.mark.parametrize("seed", range(24))
def test_random_clocks_against_a_plain_reference(raw, seed):
    rng = np.random.default_rng(seed)
    fps, settings = int(rng.choice([10, 25, 30])), random_cuts(rng)

    def steady(rate):
        return rng.uniform(0, 0.1) + ticks(rate, 4) + rng.uniform(0, 0.3 / rate, 4 * rate)

    times = {key: steady(int(rng.choice([15, 30, 50, 100]))) for key in ("qpos", "action", "info/now", "top")}
    times |= {"reward": steady(100) if seed % 2 else np.sort(rng.uniform(-0.2, 4.4, 6))}
    times |= {key: np.sort(rng.uniform(-0.2, 4.4, 4)) for key in ("success", "subtask")}
    arrays = {key: np.clip(times[key], 1, 3)[:, None] * [1, -2] for key in ("qpos", "action")}
    arrays |= {"info/now": times["info/now"], "top": paint(range(len(times["top"])))}
    arrays |= {"reward": rng.normal(size=len(times["reward"])), "success": np.ones(4, bool)}
    arrays |= {"subtask": np.array([f"part {number}" for number in range(4)], "S")}
    write_hdf5(raw / "a.h5", arrays | {f"{key}_timestamps": 1.7e9 + values for key, values in times.items()})
    align = {"method": {"info/now": "linear"}}
    settings |= {"every_nth": 1, "resample": fps} if seed % 3 == 0 else {"fps": fps}
    output = convert(raw, settings=settings | {"align": align, "action_from_next_state": False}, fps=None)
    now, period = output["extra.info.now"], settings["every_nth"] / fps
    assert np.diff(now) == pytest.approx(period, abs=1e-5)

    def latest(key):
        return np.searchsorted(times[key], now + 1e-6, "right") - 1

    assert output.numbers() == latest("top").tolist()
    assert np.array_equal(output["observation.state"], arrays["qpos"][latest("qpos")])
    assert np.array_equal(output["action"], arrays["action"][latest("action")])
    texts = [f"part {number}" if number >= 0 else "" for number in latest("subtask")]
    assert [text for text, wanted in zip(output["extra.subtask"], texts, strict=True) if wanted] == [
        *filter(None, texts)
    ]
    assert output["next.reward"].sum() == pytest.approx(arrays["reward"].sum())
    # Whatever happened by a row's time is in that row or an earlier one, and nothing comes more than a row early.
    sums, totals = np.cumsum(output["next.reward"])[:-1], np.cumsum([0, *arrays["reward"]])
    for total, low, high in zip(sums, latest("reward")[:-1] + 1, latest("reward")[1:] + 2, strict=True):
        assert np.isclose(totals[low:high], total).any()
    flagged = now[output["next.success"]]
    assert all(np.abs(flagged - np.clip(time, now[0], now[-1])).min() <= period + 1e-5 for time in times["success"])
    assert 0 < len(flagged) <= 4
