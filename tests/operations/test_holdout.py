"""An episode's side depends on its own content alone."""

import numpy as np
import pytest

from robodata_pipelines import RobodataError, verify
from tests.support.faults import with_faults
from tests.support.reading import Output, convert, crop, merge
from tests.support.recordings import TOP, hesitant, write_hdf5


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
    assert ("side is empty" in output.remarks, "no longer follows" in output.remarks) == (True, True)
    assert (len(output.lengths), output.result.holdout) == (10, None)
    with pytest.raises(RobodataError, match="training side is empty"):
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
