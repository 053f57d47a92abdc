"""`ranges` in review.yaml. Every picture shows its row's number, and recordings run at 10 fps unless they say."""

import shutil

import numpy as np
import pytest
import yaml

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.storage.places import locate
from tests.review.test_decisions import WHOLE
from tests.support import reading
from tests.support.reading import Output, content, crop, foretold
from tests.support.recordings import TOP, add_aloha, aloha, buffer, hesitant, ids, write_hdf5
from tests.support.shifts import SETTINGS, Shift, spans_in
from tests.support.v2 import write_v2

FIRST, TWO, KEEP = "episode_0.hdf5", [[0.2, 0.6], [1.0, 1.5]], {"keep_missing": True}
PIECES = [[2, 3, 4, 5], [10, 11, 12, 13, 14]]


def convert(source, destination=None, settings=None, **options):
    return reading.convert(source, destination, settings, **{"fps": 10} | options)


def merge(sources, destination, settings=None, **options):
    return reading.merge(sources, destination, {"fps": 10} | (settings or {}), **options)


def review(folder, *entries, **first):
    (folder / "review.yaml").write_text(yaml.safe_dump([*([{"source": FIRST} | first] if first else []), *entries]))
    return folder


def entries_of(dataset):
    return Snapshot.require(locate(dataset)).entries


def split(output, values):
    return [part.tolist() for part in np.split(np.asarray(values), np.cumsum(output.lengths)[:-1])]


def frames(output, camera=TOP, key="action"):
    """Each episode's numbers, once its pictures are seen to show the same."""
    numbers = output[key].reshape(sum(output.lengths), -1)[:, 0].astype(int)
    assert output.numbers(camera) == numbers.tolist()
    steps = np.concatenate([np.arange(length) for length in output.lengths])
    assert np.array_equal(output["frame_index"], steps)
    assert np.allclose(output["timestamp"], steps / output.info["fps"])
    return split(output, numbers)


def told(result):
    return [(change.change, change.source, change.reason) for change in result.changes]


def test_a_cut_encodes_only_its_pieces_and_can_be_taken_back(raw, out, encodings):
    before, other = convert(aloha(raw, (20, 6))).table, ids(1, 6).tolist()
    encodings.clear()
    result = foretold(robodata.convert, review(raw, ranges=TWO), out)
    assert (frames(Output(out)), len(encodings)) == ([PIECES[0], other, PIECES[1]], 4)
    assert told(result) == [
        ("replace", f"{FIRST} (piece 1)", "A review's cut has changed."),
        ("add", f"{FIRST} (piece 2)", "It is new."),
    ]
    assert (robodata.diff(out).changes, robodata.verify(out, raw, workers=0).warnings) == (result.changes, [])
    assert [each.frames for each in robodata.inspect(raw, fps=10, workers=0).episodes] == [4, 5, 6]
    assert [(each.timeline.start, each.timeline.seconds) for each in entries_of(out)] == [(0.2, 2), (0, 0.6), (1, 2)]
    assert convert(raw).result.status == "skipped"
    assert frames(convert(review(raw, ranges=[[i / 10, i / 10 + 0.1] for i in range(8)])))[3:] == [
        [i] for i in range(2, 8)
    ]
    result = foretold(robodata.convert, review(raw), out)
    assert ({change.reason for change in result.changes}, result.warnings) == ({"A review's cut has changed."}, [])
    assert (robodata.diff(out).changes, Output(out).table) == (result.changes, before)
    assert frames(Output(out)) == [list(range(20)), other]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"every_nth": 3}, [[3], [12]]),
        ({"action_from_next_state": True, "drop": ["action"]}, PIECES),
        ({"fps": 30, "relabel_fps": True}, PIECES),
        ({"trim": {"margin_seconds": 0}}, [[4, 5], PIECES[1]]),
    ],
)
def test_a_cut_outlasts_settings_and_a_rename(raw, out, settings, expected):
    write_hdf5(raw / FIRST, hesitant(0, 4, 16), {"/": {"fps": 10}})
    convert(raw)
    review(raw, ranges=TWO, content=entries_of(out)[0].identity)
    (raw / FIRST).rename(raw / "renamed.hdf5")
    output = convert(raw, out.with_name("other"), settings, fps=settings.get("fps"))
    assert frames(output, key=next(name for name in output.features if "number" in name)) == expected


def test_no_reward_or_flag_is_lost_or_doubled(raw, out, tmp_path):
    reward, steps = np.arange(20, dtype=np.float32), np.arange(20)
    add_aloha(raw, 0, 20, reward=reward, done=steps == 19, intervention=(steps == 7) | (steps == 11))
    write_hdf5(raw / FIRST, {}, {"/": {"success": True}}, "a")
    write_hdf5(raw / FIRST, {"next_obs/qpos": np.float32(np.c_[steps, steps] + 1)}, mode="a")
    whole = convert(raw).root
    review(raw, ranges=TWO)
    for output in (convert(whole, tmp_path / "later"), convert(raw)):
        assert split(output, output["next.reward"]) == [
            [3, 3, 4, reward[5:10].sum()],
            [10, 11, 12, 13, reward[14:].sum()],
        ]
        assert [np.flatnonzero(output[name]).tolist() for name in ("next.done", "next.success")] == [[8], [8]]
        assert np.flatnonzero(output["observation.intervention"]).tolist() == [5]
        assert np.array_equal(output["next.qpos"][:, 0], output["action"][:, 0] + 1)
    assert convert(out, tmp_path / "good", {"only_successful": True}).lengths == [4, 5]


def test_replay_buffers_and_pieces_of_a_fixed_length(raw, tmp_path):
    buffer(raw / "b.zarr", [(0, 6), (1, 20)])
    assert frames(convert(review(raw, {"source": "b.zarr:1", "ranges": [1.8, 2]})))[1] == [1018, 1019]
    with pytest.raises(RobodataError, match=r"line 1: 'b\.zarr' has times, but is cut into 2 episodes"):
        convert(review(raw, {"source": "b.zarr", "ranges": [0, 0.2]}))
    long = review(aloha(tmp_path / "long", (20,)), {"source": f"{FIRST}:1", "ranges": [0.2, 0.4]})
    assert frames(convert(long, tmp_path / "tens", {"episode_length": 10})) == [list(range(10)), [12, 13]]


def test_a_take_of_a_shift_counts_from_its_pedal_at_any_rate(raw, out):
    name = Shift().add_pedal().add_words().write(raw).name
    review(raw, {"source": f"{name}:1", "ranges": [[0.4, 1.2], [1.6, 2.5]], "marks": {"help": [2, 2.2]}})
    for fps in (25, 50):
        output = convert(raw, out.with_name(str(fps)), SETTINGS, fps=fps)
        times = output["observation.state"][:, 0]
        assert np.abs(np.array(output.numbers()) / 100 - times).max() < 0.041
        assert np.allclose(
            [[each[0], each[-1]] for each in split(output, times)[1:3]], [[4.9, 5.7], [6.1, 7]], atol=0.045
        )
        assert np.allclose(times[output["extra.help"]][[0, -1]], [6.5, 6.7], atol=0.045)


def test_a_camera_that_starts_late_moves_no_time(raw, out):
    shift = Shift([(0, 4)], seconds=4, camera=False)
    late = Shift([(0.5, 4)], seconds=4)
    shift.messages += [message for message in late.messages if "image" in str(message[:2])]
    review(raw, {"source": shift.write(raw).name, "ranges": [1, 2]})
    for number, settings in enumerate(({}, {"drop": ["top"]})):
        assert spans_in(convert(raw, out.with_name(str(number)), settings, fps=25)) == [(1, 2)]


def test_a_dataset_of_lerobots_own_is_cut_without_encoding(written, out, lerobot, encodings):
    output = convert(review(written, {"source": "episode 2", "ranges": [[0.1, 0.3], [0.7, 1.0]]}), fps=None)
    expected = [ids(0, 20), ids(1, 20), 2000 + np.arange(3, 9), 2000 + np.arange(21, 30)]
    assert (frames(output, "observation.images.side"), encodings) == ([each.tolist() for each in expected], [])
    assert np.isclose(output["next.reward"].sum(), Output(written)["next.reward"].sum())
    read = lerobot.read(out, [40, 46, 54], keys=["action", "observation.images.side"])
    assert [reading.number_in(each) for each in read["observation.images.side"]] == [2003, 2021, 2029]
    assert (read["action"][:, 0].tolist(), robodata.verify(out, written, workers=0).warnings) == (
        [2003, 2021, 2029],
        [],
    )
    assert convert(review(written), fps=None).lengths == [20, 20, 40]


def test_a_v2_dataset_is_cut(raw, out):
    review(write_v2(raw, {0: (0, 30), 1: (1, 6)}), {"source": "episode 0", "ranges": [[0.1, 0.2], [0.7, 0.8]]})
    assert frames(convert(raw, fps=None)) == [[3, 4, 5], [21, 22, 23], ids(1, 6).tolist()]
    assert robodata.verify(out, raw, workers=0).warnings == []


def test_a_cut_reaches_what_is_built_from_a_dataset_before_and_after_that_is_rebuilt(raw, out, tmp_path):
    def downstream():
        small = crop(out, **WHOLE)
        merged = merge([small.root], tmp_path / "merged")
        robodata.export(merged.root, tmp_path / "old", workers=0)
        back = convert(tmp_path / "old", tmp_path / "back", fps=None, force=True)
        assert robodata.verify(merged.root, small.root, workers=0).warnings == []
        return [sorted(frames(each)) for each in (small, merged, back)], small.remarks

    convert(aloha(raw, (20, 3)), settings={"every_nth": 2})
    downstream()
    review(raw, ranges=TWO)
    expected = [[[2, 4], [10, 12, 14], [1000, 1002]]] * 3
    assert (downstream()[0], convert(raw).lengths, downstream()[0]) == (expected, [2, 2, 3], expected)
    review(raw, ranges=[1.1, 2])
    found, remarks = downstream()
    assert (found, "First build that again" in remarks) == ([[[12, 14], [1000, 1002]]] * 3, True)
    review(raw, ranges=TWO, decision="drop")
    assert downstream()[0] == [[[1000, 1002]]] * 3
    assert {change.reason for change in convert(raw).result.changes} == {"A review drops it."}
    convert(review(raw))
    assert downstream()[0] == [[list(range(0, 20, 2)), [1000, 1002]]] * 3


def test_a_typed_number_means_the_same_episode_in_later_builds(raw, out, tmp_path):
    write_v2(raw, {0: (0, 9), 1: (1, 9), 2: (5, 3), 3: (2, 3)})
    entries = [
        {"source": "episode 0", "ranges": [[0, 0.1], [0.2, 0.3]]},
        {"source": "episode 1", "marks": {"a": [0, 0.1]}},
    ]
    entries.append({"source": "episode 2", "decision": "drop"})
    small = crop(convert(review(raw, *entries), fps=None).root, **WHOLE).root
    review(raw, *entries, {"source": "episode 3", "ranges": [0, 0.05]})
    merged = reading.merge([small], tmp_path / "merged")
    for output in (merged, convert(merged.root, tmp_path / "last", fps=None)):
        assert frames(output) == [[0, 1, 2], [6, 7, 8], ids(1, 9).tolist(), [2000, 2001]]
        assert (np.flatnonzero(output["extra.a"]).tolist(), output.result.warnings) == ([6, 7, 8], [])


def test_a_merge_takes_the_cut_copy_of_an_episode(raw, out, tmp_path):
    copy = shutil.copytree(aloha(raw, (20,)), tmp_path / "second")
    assert frames(merge([raw, copy], out)) == [list(range(20))]
    review(copy, ranges=TWO)
    assert frames(merge([raw, copy], out)) == PIECES


def test_pieces_stay_on_their_episodes_side(raw, out):
    def sides():
        merge([raw], out, holdout=0.5)
        return [sorted(each[0] // 1000 for each in frames(Output(root))) for root in (out, out.with_name("out_val"))]

    aloha(raw, (6,) * 6)
    before = sides()
    review(raw, *({"source": f"episode_{n}.hdf5", "ranges": [[0, 0.2], [0.3, 0.6]]} for n in range(6)))
    assert sides() == [sorted(side * 2) for side in before]
    review(raw)
    assert (sides(), all(before)) == (before, True)


def test_an_archived_episode_is_never_cut_and_archived_pieces_stay(raw, out, tmp_path):
    convert(review(aloha(raw, (20, 20, 3)), ranges=TWO), settings=KEEP)
    before = frames(Output(out))
    shutil.move(raw / FIRST, tmp_path)
    (raw / "episode_1.hdf5").unlink()
    output = convert(review(raw, {"source": "episode_1.hdf5", "ranges": [0, 0.2]}))
    assert (frames(output), "the review's cut is not applied" in output.remarks) == (before, True)
    assert [1000, 1001] in frames(merge([out], tmp_path / "merged"))
    # A new take under the old name is cut, and the archived one stays.
    add_aloha(raw, 7, 20, "episode_1.hdf5")
    assert frames(convert(raw)) == [*before, [7000, 7001]]
    shutil.move(tmp_path / FIRST, raw)
    assert sorted(frames(convert(raw))) == sorted([list(range(20)), *before[2:], [7000, 7001]])


def test_pieces_follow_an_exclusion_and_outlast_an_unreadable_recording(raw, out):
    convert(review(aloha(raw, (20, 3)), ranges=[[i / 10, i / 10 + 0.1] for i in range(6)]))
    assert {each.reason for each in convert(raw, settings={"exclude": [0]}).result.changes} == {
        "The settings leave it out."
    }
    before = frames(convert(raw, reset=True))
    (raw / FIRST).write_bytes(b"damaged")
    assert frames(convert(review(raw, {"source": "episode_1.hdf5", "marks": {"slip": [0, 0.1]}}))) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ranges: [[1, 2.2]]", r"the range \[1, 2.2\] lies outside the episode, which lasts 2 s"),
        ("ranges: [[2, 2.1]]", "the range .* lies outside"),
        ("marks: {slip: [[1, 9]]}", "of the mark 'slip' lies outside"),
        ("subtasks: [{at: 9, text: go}]", "the subtask 'go' at 9 s lies outside"),
        ("ranges: [[1, 2], [0, 1.5]]", r"\[0, 1.5\] and \[1, 2\] in `ranges` overlap"),
        ("ranges: [[2, 1]]", "does not end after its start"),
        ("ranges: [[0,5, 1,5]]", "with a decimal point"),
        ("ranges: [[-1, 1]]", "'-1' in `ranges` is no time"),
        ("ranges: [[0, .nan]]", "is no time"),
        ("ranges: []", "`ranges` is empty"),
        ("ranges: [[[[[0]]]]]", "expected a list of entries"),
        ("subtasks: [{at: 0, text: reach, slowly}]", "comma in quotes"),
        ("subtasks: [{at: 1, text: a}, {at: 1.0, text: b}]", "both start at 1 s"),
        ("marks: [[0, 1]]", "write `marks` like"),
        ("marks: {a/b: [0, 1]}", "cannot name a mark"),
        ("marks: {wrong_image: [0, 1]}", "cannot name a mark"),
        ("marks: {Slip: [0, 1], slip: [1, 2]}", "given twice"),
        ("rating: 4.5", "whole number from 1 to 5"),
    ],
)
def test_a_fault_is_told_with_its_line_and_changes_nothing(raw, out, tmp_path, text, message):
    before = content(convert(aloha(raw, (20,))).root)
    (raw / "review.yaml").write_text(f"# Monday\n- {{source: {FIRST}, {text}}}\n- {{source: {FIRST}, rating: 2}}\n")
    for source, destination in ((raw, out), (out, tmp_path / "later")):
        with pytest.raises(RobodataError, match=f"raw/review.yaml, line 2: .*{message}"):
            convert(source, destination)
    assert content(out) == before


def test_times_as_people_type_them(raw):
    text = f"- Source: {FIRST}\n  Ranges:\n    - ['0:01', 1.5 s]\n    - - .2\n      - 0.6004\n  marks:\n  rating: '4'\n"
    (aloha(raw, (20,)) / "review.yaml").write_text(text)
    assert frames(convert(raw)) == PIECES
