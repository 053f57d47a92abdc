"""An episode's side depends on its own content alone."""

import numpy as np
import pytest

from robodata_pipelines import RobodataError, verify
from tests.support.faults import with_faults
from tests.support.reading import Output, convert, crop, merge
from tests.support.recordings import TOP, age, aloha, hesitant, write_hdf5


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


def test_another_fraction_and_an_empty_side(raw, out):
    held = sides([record(raw, range(10))], out)[1]
    merge([raw], out, holdout=0.8)
    assert {*held} < {*numbers_in(Output(f"{out}_val"))}
    output = merge([raw], out, holdout=1e-9)
    assert ("takes none" in output.remarks, "Do not evaluate" in output.remarks) == (True, True)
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
    assert ("stays as it was" in output.remarks, "Do not evaluate" in output.remarks) == (True, False)


def test_openpis_names_and_an_action_from_the_next_state_move_nothing(raw, out, tmp_path):
    split = sides([record(raw, range(10))], out)
    openpi = convert(raw, tmp_path / "openpi", {"rename": {"action": "actions"}}).root
    for number, settings in enumerate(({}, {"rename": {"actions": "action"}})):
        assert sides([openpi], tmp_path / f"named_{number}", settings) == split
    assert sides([raw], tmp_path / "next", {"action_from_next_state": True}) == split
    output = merge([raw], out, {"features": {"action": {"from": "action[0:2]"}}}, holdout=0.4)
    assert (numbers_in(output) != split[0], "changed sides" in output.remarks) == (True, True)


def test_a_forgotten_holdout_moves_no_episode_into_training(raw, out):
    training = merge([aloha(raw, [5] * 10)], out, holdout=0.4).takes
    with pytest.raises(RobodataError, match=r"out was merged with a holdout.*--holdout"):
        merge([raw], out)
    assert Output(out).takes == training
    assert len(merge([raw], out, holdout=0).takes) == 10
    assert merge([raw], out).result.status == "skipped"
