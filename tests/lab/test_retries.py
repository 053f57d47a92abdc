"""When due work starts, given how the last attempts ended."""

import pytest

from robodata_pipelines.lab.retries import Attempt, InputState, Outcome, held_back

SEEN, OTHER, UNREADABLE = InputState("a", "q"), InputState("b", "q"), InputState("error", is_unreadable=True)


def pause(outcomes, seen=SEEN, then=SEEN, **options):
    """The seconds after the last attempt until the next one starts; None if that takes over a day."""
    attempts = [item if isinstance(item, Attempt) else Attempt(Outcome(item), then, 0) for item in outcomes]
    options = {"max_failures": 3, "is_nightly": False} | options
    return next((now for now in range(0, 86400, 15) if not held_back(attempts, seen, now, **options)), None)


def test_a_passing_fault_backs_off_and_never_parks():
    assert [pause(["passing"] * count) for count in (0, 1, 2, 3, 4, 8, 500)] == [0, 0, 15, 30, 60, 600, 600]
    assert pause(["passing"] * 3, OTHER) == 30
    assert pause(["passing", "success", *["passing"] * 9]) == 0


def test_a_store_that_answers_again_is_tried_at_once():
    assert [pause(["passing"] * 9, seen, UNREADABLE) for seen in (UNREADABLE, SEEN)] == [600, 0]


def test_a_fault_of_the_input_parks_until_that_changes():
    assert [pause(["input"] * count) for count in (2, 3)] == [0, None]
    assert pause(["input"] * 3, is_nightly=True) is None
    assert [pause(["input"] * 3, seen) for seen in (OTHER, InputState("a", "settled"))] == [0, 0]
    assert pause(["input", "passing", "passing"]) == 0


@pytest.mark.parametrize(("by_hand", "expected"), [("success", 0), ("input", None)])
def test_only_a_successful_run_by_hand_ends_the_parking(by_hand, expected):
    assert pause([Attempt(Outcome(by_hand), None, 0), *["input"] * 3]) == expected


def test_terminate_holds_until_a_change_or_the_night():
    assert [pause(["terminated"], seen) for seen in (SEEN, InputState("a", "settled"), OTHER)] == [None, None, 0]
    assert pause(["terminated"], is_nightly=True) == 0


def test_episodes_whose_worker_was_lost_are_tried_ever_less_often():
    assert [pause(["success"] * count, is_repeat=True) for count in (1, 2, 3)] == [60, 240, 960]
    assert pause(["success"] * 5, UNREADABLE, UNREADABLE, is_repeat=True) == 600
