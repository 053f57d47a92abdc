"""An episode's side depends on its own content alone."""

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError, verify
from robodata_pipelines.storage.disk_store import DiskStore
from tests.support.faults import with_faults
from tests.support.reading import Output, convert, crop, merge
from tests.support.recordings import TOP, age, aloha, hesitant, write_hdf5
from tests.support.timed import takes, takes_in


def record(folder, numbers, name="{}.h5"):
    for number in numbers:
        write_hdf5(folder / name.format(number), hesitant(number, 9 + number % 3, 6))
    return folder


def numbers_in(output):
    assert output.numbers() == output["observation.number"].tolist()
    return sorted({number // 1000 for number in output.numbers()})


def sides(sources, out, settings=None):
    return numbers_in(merge(sources, out, settings, holdout=0.4)), numbers_in(Output(f"{out}_val"))


def test_nothing_moves_an_episode_across(raw, out, tmp_path):
    training, held = split = sides([record(raw, range(10))], out)
    assert (sorted(training + held), min(len(training), len(held)) > 1) == (list(range(10)), True)
    assert np.allclose(Output(out).stats["action"]["mean"], Output(out)["action"].mean(axis=0))
    assert verify(f"{out}_val", raw, workers=0).warnings == verify(out, raw, workers=0).warnings == []
    assert sides([raw], out, {"trim": True}) == split
    plain = convert(raw, tmp_path / "plain").root
    changed = convert(
        raw, tmp_path / "changed", {"trim": True, "every_nth": 2, "features": {"action": {"scale": 3}}}
    ).root
    small = crop(changed, crop_params={TOP: (0, 0, 32, 48)}, resize_size=(16, 16)).root
    renamed = [
        record(tmp_path / "odd", range(9, 0, -2), "x{}.hdf5"),
        record(tmp_path / "even", range(0, 10, 2), "y{}.h5"),
    ]
    for number, sources in enumerate(([plain], [changed], [small], renamed, [raw, plain])):
        assert sides(sources, tmp_path / f"again_{number}") == split
    assert (
        sides([plain], tmp_path / "trimmed", {"trim": True, "rename": {"observation.state": "observation.q"}}) == split
    )
    assert verify(tmp_path / "trimmed_val", plain, workers=0).warnings == []
    more = sides([record(raw, range(10, 14))], out, {"trim": True})
    assert [[number for number in side if number < 10] for side in more] == list(split)


def test_a_member_without_held_out_episodes_is_named(raw, out, tmp_path):
    training, held = sides([record(raw, range(10))], out)
    members = [record(tmp_path / "small", training[:1]), record(tmp_path / "large", [*training[1:], *held])]
    notices = merge(members, tmp_path / "both", holdout=0.4).result.notices
    assert [text.partition(":")[0] for text in notices if "takes none of its episodes" in text] == ["small"]


def test_another_fraction_and_an_empty_side(raw, out):
    held = sides([record(raw, range(10))], out)[1]
    merge([raw], out, holdout=0.8)
    assert {*held} < {*numbers_in(Output(f"{out}_val"))}
    output = merge([raw], out, holdout=1e-9)
    assert ("is withdrawn" in output.remarks, out.with_name("out_val").exists()) == (True, False)
    assert (len(output.lengths), output.result.holdout) == (10, None)
    assert "no episode is held out" in merge([raw], out.with_name("other"), holdout=1e-9).remarks
    with pytest.raises(RobodataError, match="training set would be empty"):
        merge([raw], out, holdout=1 - 1e-9)


@pytest.mark.slow
def test_a_killed_merge_leaves_each_side_whole(tmp_path):
    home, first = tmp_path / "home", record(tmp_path / "a", range(3))
    second, out = convert(record(tmp_path / "raw_b", range(3, 5)), tmp_path / "b").root, home / "out"

    def state():
        return [numbers_in(Output(root)) for root in (out, f"{out}_val")]

    merge([first, second], out, holdout=0.5)
    old = state()
    convert(record(tmp_path / "raw_b", range(5, 7)), second)
    record(first, [7, 8])
    merge([first, second], tmp_path / "fresh", holdout=0.5)
    new = [numbers_in(Output(tmp_path / name)) for name in ("fresh", "fresh_val")]
    assert all(before != after for before, after in zip(old, new, strict=True))
    for _ in with_faults("kill", "exchange", f"{first}+{second}", out, home, 7):
        assert state() in (old, [old[0], new[1]], new)
        merge([first, second], out, holdout=0.5)
        assert state() == new


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.1, 0.8])
def test_a_killed_change_of_the_share_leaves_no_episode_on_both_sides(raw, tmp_path, share):
    first, second = record(tmp_path / "a", range(4)), record(tmp_path / "b", range(4, 7))
    out = tmp_path / "home/out"

    def state():
        return [numbers_in(Output(root)) if root.exists() else [] for root in (out, out.with_name("out_val"))]

    merge([first, second], out, holdout=share)
    old, seen = state(), []
    for _ in with_faults("kill", "exchange", f"{first}+{second}", out, out.parent, 11):
        seen.append(training_and_held := state())
        assert not set.intersection(*map(set, training_and_held))
        merge([first, second], out, holdout=0.5)
        assert sorted(state()[0] + state()[1]) == list(range(7))
    assert (seen[0], seen[-1]) == (old, state())
    assert any(len(training + held) < 7 for training, held in seen)


def test_archiving_puts_no_episode_on_both_sides_and_loses_none(raw, out, tmp_path):
    keep = {"keep_missing": True}
    merge([record(raw, range(8))], out, keep)
    age(raw)
    training, held = sides([raw], out, keep)
    assert (sorted(training + held), bool(held)) == (list(range(8)), True)
    raw.rename(tmp_path / "archive")
    new = sides([record(tmp_path / "more", range(8, 14))], tmp_path / "other")[0][0]
    output = merge([record(raw, [new])], out, keep, holdout=0.4)
    assert (numbers_in(output), numbers_in(Output(f"{out}_val"))) == ([*training, new], held)
    assert (numbers_in(merge([raw], out, keep, holdout=0)), numbers_in(Output(f"{out}_val"))) == (
        [*training, new],
        held,
    )


def test_openpis_names_and_an_action_from_the_next_state_move_nothing(raw, out, tmp_path):
    split = sides([record(raw, range(10))], out)
    openpi = convert(raw, tmp_path / "openpi", {"rename": {"action": "actions"}}).root
    for number, settings in enumerate(({}, {"rename": {"actions": "action"}})):
        assert sides([openpi], tmp_path / f"named_{number}", settings) == split
    assert sides([raw], tmp_path / "next", {"action_from_next_state": True}) == split
    for settings in ({"features": {"action": {"from": "action[0:2]"}}}, {"drop": ["action"]}):
        assert sides([raw], out, settings) == sides([raw], tmp_path / next(iter(settings)), settings) == split


def test_a_forgotten_holdout_is_remembered(raw, out):
    training = merge([aloha(raw, [5] * 10)], out, holdout=0.4).takes
    assert (merge([raw], out).takes, len(training) < 10) == (training, True)
    assert (len(merge([raw], out, reset=True).takes), out.with_name("out_val").exists()) == (10, False)
    assert merge([raw], out).result.status == "skipped"


def test_bags_keep_their_sides_at_any_rate_and_in_any_destination(raw, tmp_path):
    takes(raw, range(6))
    (raw / "dataset.yaml").write_text("fps: 30")
    others = {"action_from_next_state": True}, {"align": {"offsets": {"leader": 0.01}}}, {"fps": 15}
    split = sides_of_bags(raw, tmp_path / "out")
    assert min(map(len, split)) > 0
    for number, settings in enumerate(others):
        assert sides_of_bags({"path": raw} | settings, tmp_path / "out") == split
        assert (
            sides_of_bags(convert(raw, tmp_path / f"d{number}", settings, fps=None).root, tmp_path / f"m{number}")
            == split
        )


def sides_of_bags(source, out):
    robodata.merge([source], out, holdout=0.5, workers=0)
    return [sorted(takes_in(root)) for root in (out, f"{out}_val")]


def test_other_cuts_are_refused_since_frames_would_change_sides(raw, out):
    split = sides([record(raw, range(10))], out)
    with pytest.raises(RobodataError, match=r"would change sides.*--allow-removal"):
        merge([raw], out, {"episode_length": 5})
    assert sides([raw], out) == split


def test_episodes_that_cross_both_ways_are_never_on_both_sides(raw, out, tmp_path, monkeypatch):
    drawn = [
        numbers_in(Output(merge([record(raw, range(12))], tmp_path / "probe", holdout=share).result.holdout.path))
        for share in (0.3, 0.7)
    ]
    keep, late = {"keep_missing": True}, drawn[0][0]
    merge([raw], out, keep)
    (raw / f"{late}.h5").unlink()
    merge([raw], out, keep, holdout=0.7)
    record(raw, [late])
    overlaps, publish = [], DiskStore.publish

    def watched(*given):
        remarks = publish(*given)
        overlaps.append({*numbers_in(Output(out))} & {*numbers_in(Output(f"{out}_val"))})
        return remarks

    monkeypatch.setattr(DiskStore, "publish", watched)
    training = numbers_in(merge([raw], out, keep, holdout=0.3))
    assert (overlaps, numbers_in(Output(f"{out}_val"))) == ([set()] * 3, drawn[0])
    assert sorted(training + drawn[0]) == list(range(12))


@pytest.mark.parametrize("keeps", [False, True])
def test_other_cuts_in_a_member_are_refused_too(raw, out, tmp_path, keeps):
    def frames():
        return [Output(root).numbers() for root in (out, f"{out}_val")]

    dataset, settings = convert(record(raw, range(8)), tmp_path / "dataset").root, {"keep_missing": keeps}
    everything = sorted(Output(dataset).numbers())
    sides([dataset], out, settings)
    for length in (5, 4):
        convert(raw, dataset, {"episode_length": length})
        with pytest.raises(RobodataError, match="would change sides"):
            merge([dataset], out, settings)
        merge([dataset], out, settings, allow_removal=True)
        assert sorted(frames()[0] + frames()[1]) == everything


def test_a_held_out_side_without_its_manifest_is_not_passed_over(raw, out):
    training, _ = sides([record(raw, range(10))], out)
    out.with_name("out_val").joinpath("meta/robodata.json").write_text("{")
    with pytest.raises(RobodataError, match="damaged"):
        merge([raw], out, holdout=0)
    assert numbers_in(Output(out)) == training
