"""A shift that its recorder has split into MCAP files is cut as one recording."""

import copy

import pytest

from robodata_pipelines import RobodataError
from tests.recordings.test_shifts import per_episode
from tests.support.reading import convert, merge
from tests.support.shifts import SETTINGS, TAKES, TASKS, Shift, spans_in


def write_parts(shift, raw, bounds):
    first = min(time for time, *_ in shift.messages)
    for number, (start, stop) in bounds.items():
        part = copy.copy(shift)
        part.messages = sorted(each for each in shift.messages if start <= (each[0] - first) / 1e9 < stop)
        part.write(raw, f"shift_{number:02}")


def test_a_shift_is_read_across_mcap_files_that_land_in_any_order(raw):
    shift, settings = Shift().add_pedal().add_words(), SETTINGS | {"keep_missing": True}
    write_parts(shift, raw, {0: (0, 5), 2: (7.2, 11)})
    assert spans_in(convert(raw, settings=settings, fps=25)) == TAKES[::2]
    write_parts(shift, raw, {1: (5, 7.2)})
    output = convert(raw, settings=settings, fps=25)
    assert (spans_in(output), output.result.rejected) == ([TAKES[0], TAKES[2], TAKES[1]], [])
    assert [set(tasks) for tasks in per_episode(output, output.tasks)] == [{TASKS[n]} for n in (0, 2, 1)]


@pytest.mark.parametrize("archived", [0, 1])
def test_a_shift_that_is_half_archived_adds_no_piece_of_a_published_take(raw, archived):
    shift = Shift([(0, 6)], 6, camera=False).add_values("/take", [(n / 10, str(n // 20)) for n in range(60)], "String")
    for side in ("left", "right"):
        shift.add_values(f"/{side}/gripper_command", [(3, 0.08), (4.2, 0.08)])
    write_parts(shift, raw, {0: (0, 3), 1: (3, 6)})
    settings = {"episodes": {"on_change": "take"}, "keep_missing": True}
    assert convert(raw, settings=settings, fps=25).lengths == [50, 50, 50]
    (raw / f"shift_0{archived}.mcap").unlink()
    with pytest.raises(RobodataError, match="Archive all parts"):
        convert(raw, settings=settings, fps=25)


def test_what_is_left_of_a_held_out_take_does_not_enter_training(raw, out):
    shift = Shift([(0, 6)], 6, camera=False).add_values("/take", [(n / 10, str(n // 20)) for n in range(60)], "String")
    write_parts(
        shift.add_values("/task", [(0, "pick"), (1.9, "pour"), (3.5, "fold")], "String"), raw, {0: (0, 3), 1: (3, 6)}
    )
    settings = {"episodes": {"on_change": "take"}, "task": {"from": "task"}, "keep_missing": True, "fps": 25}
    settings |= {"holdout": {"where": {"task": "fold"}}}
    assert spans_in(merge([raw], out, settings)) == [(0, 2)]
    (raw / "shift_01.mcap").unlink()
    with pytest.raises(RobodataError, match="Archive all parts"):
        merge([raw], out, settings)


@pytest.mark.parametrize("entry", ["shift_02.mcap", "shift_02.mcap:0", "shift_00.mcap"])
def test_a_part_that_lands_later_does_not_change_what_is_excluded(raw, entry):
    shift, settings = Shift(camera=False).add_pedal(), {"episodes": SETTINGS["episodes"], "exclude": [entry]}
    write_parts(shift, raw, {0: (0, 4), 2: (7.5, 11)})
    Shift([(1, 2)], 3, camera=False).add_pedal().write(raw)
    assert len(convert(raw, settings=settings, fps=25).lengths) == 2
    write_parts(shift, raw, {1: (4, 7.5)})
    with pytest.raises(RobodataError, match=r"leaves out shift_0"):
        convert(raw, settings=settings, fps=25)


def test_mcap_files_are_episodes_until_events_cut_them_and_are_then_not_archived(raw):
    write_parts(
        Shift([(0, 4)], 4, camera=False).add_values("/on", [(1, True), (3, False)], "Bool"), raw, {0: (0, 2), 1: (2, 4)}
    )
    settings = {"keep_missing": True}
    assert convert(raw, settings=settings, fps=25).lengths == [50, 50]
    settings |= {"episodes": {"while": "on"}}
    with pytest.raises(RobodataError, match="joins the parts"):
        convert(raw, settings=settings, fps=25)
    assert convert(raw, settings=settings, fps=25, allow_removal=True).lengths == [50]
