"""`holdout` takes whole groups, or the episodes that match a condition."""

import pyarrow.parquet as pq
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.support.mixing import record
from tests.support.reading import Output, command, convert, crop, foretold
from tests.support.v2 import table_of, write_v2

OPERATORS = ["ann", "bo", "cy", "di", "ed", "flo"]


def add(folder, number, **attributes):
    record(folder, number, ["n", "a"], 2, {"fps": 30} | attributes)


def sides(raw, out, holdout, **settings):
    result = foretold(robodata.merge, [raw], out, {"holdout": holdout} | settings)
    paths = (out, result.holdout and result.holdout.path)
    return result, *({number for number, _ in Output(path).takes} if path else set() for path in paths)


@pytest.mark.parametrize("share", [0.001, 0.5])
def test_groups_stay_whole_and_on_their_side(share, raw, out):
    rule = {"share": share, "by": "Operator"}
    for number in range(3):
        add(raw, number, operator=OPERATORS[number])
    _, trained, held = sides(raw, out, rule)
    assert trained
    assert held
    for number in range(3, 12):
        add(raw, number, operator=OPERATORS[number % 6].upper())
    add(raw, 20)
    result, now_trained, now_held = sides(raw, out, rule)
    assert (trained < now_trained, held < now_held, result.warnings) == (True, True, [])
    assert {number % 6 for number in now_trained - {20}}.isdisjoint(number % 6 for number in now_held)
    assert 20 in now_trained
    assert "no attribute 'Operator'" in " ".join(result.notices)
    assert robodata.merge([raw], out, workers=0).status == "skipped"


@pytest.mark.parametrize("share", [0.001, 0.999])
def test_episodes_without_a_group_do_not_stand_in_for_one(share, raw, out):
    rule = {"share": share, "by": "operator"}
    add(raw, 0)
    add(raw, 1, operator="ann")
    result, *numbers = sides(raw, out, rule)
    assert (numbers, "no episode is held out" in result.warnings[-1]) == ([{0, 1}, set()], True)
    add(raw, 2, operator="bo")
    assert sides(raw, out, rule)[1:] == ({0, 1}, {2})


def test_a_range(raw, out):
    for number, day in enumerate([9, "20", 100]):
        add(raw, number, day=day)
    assert sides(raw, out, {"where": {"day": {"min": 20}}})[1:] == ({0}, {1, 2})


def test_no_frame_of_a_held_out_task_is_trained_on(raw, out):
    add(raw, 0, task="Pick.")
    add(raw, 1, task="Pick.")
    (raw / "review.yaml").write_text("- {source: 1.h5, task: Pour.}")
    write_v2(partner := raw.with_name("partner"), {0: (10, 2), 1: (11, 2)}, tasks=("Pick.", "Pour."))
    for index, numbers in enumerate([[0, 1], [0, 0]]):
        table = pq.read_table(file := table_of(partner, index))
        pq.write_table(table.drop_columns("task_index").append_column("task_index", [numbers]), file)
    for source in (raw, partner):
        _, trained, held = sides(source, out.with_name(f"of_{source.name}"), {"where": {"task": "Pour."}})
        assert (trained, held) == (({0}, {1}) if source == raw else ({11}, {10}))


def test_a_condition_and_no_silent_change_of_sides(raw, out):
    for number, scene in enumerate(["kitchen", "lab", "Kitchen", "lab"]):
        add(raw, number, scene=scene)
    kitchen = {"where": {"scene": "kitchen"}}
    assert sides(raw, out, kitchen)[1:] == ({1, 3}, {0, 2})
    add(raw, 0, scene="lab")
    add(raw, 1, scene="kitchen")
    result, *numbers = sides(raw, out, kitchen)
    assert numbers == [{0, 3}, {1, 2}]
    assert [text for text in result.warnings if "changed sides" in text and "0.h5" in text and "1.h5" in text]
    with pytest.raises(RobodataError, match="held-out episodes would enter training"):
        robodata.merge([raw], out, {"task": "Other."}, workers=0)


def test_an_archived_episode_cannot_join_its_group(raw, out):
    for number, scene in enumerate(["kitchen", "lab", "kitchen"]):
        add(raw, number, scene=scene)
    sides(raw, out, 0, keep_missing=True)
    (raw / "0.h5").unlink()
    result, *numbers = sides(raw, out, {"where": {"scene": "kitchen"}}, keep_missing=True)
    assert numbers == [{0, 1}, {2}]
    assert [text for text in result.warnings if "0.h5" in text and "stays in the training set" in text]


def test_an_archived_episode_cannot_follow_its_group_into_training(raw, out):
    for number, operator in enumerate(["ann", "ann", "bo", "bo"]):
        add(raw, number, operator=operator, day=number % 2)
    sides(raw, out, {"where": {"day": 1}}, keep_missing=True)
    for number in (1, 3):
        (raw / f"{number}.h5").unlink()
    result, (trained,), held = sides(raw, out, {"share": 0.001, "by": "operator"}, keep_missing=True)
    (text,) = (text for text in result.warnings if "stays held out" in text)
    assert (held, text.partition(":")[0]) == ({0, 1, 2, 3} - {trained}, f"{raw.name}/{trained + 1}.h5")


def test_a_copy_without_the_attribute_is_held_out_with_its_group(raw, out):
    for number, scene in enumerate(["kitchen", "lab"]):
        add(raw, number, scene=scene)
        add(bare := raw.with_name("bare"), number)
    result = robodata.merge([bare, raw], out, {"holdout": {"where": {"scene": "kitchen"}}}, workers=0)
    assert (Output(out).takes, Output(result.holdout.path).takes) == ([(1, 0)], [(0, 0)])


def test_the_command_shows_each_side(tmp_path):
    for number, (member, task) in enumerate([("a", "Pick."), ("a", "Pick."), ("a", "Pour."), ("b", "Pour.")]):
        add(tmp_path / member, number, task=task)
    (tmp_path / "mix.yaml").write_text("from: [{path: a, weight: 2}, b]\nholdout: {where: {task: Pour.}}")
    for flags in (["--dry-run"], []):
        lines = command(
            "merge", "out", "--config", "mix.yaml", "--workers", 0, *flags, cwd=tmp_path
        ).stdout.splitlines()
        rows = [" ".join(line.split()) for line in lines if line.startswith(("training ", "held out "))]
        assert rows == ["training a 4 2 8 Pick.", "held out a 1 0 2 Pour.", "held out b 1 0 2 Pour."]


@pytest.mark.parametrize(
    ("holdout", "text"),
    [
        ({"share": 0.1, "by": "scen"}, "scene"),
        ({"by": "scene"}, "needs a `share`"),
        ({"share": 2}, "share"),
        ({"where": {"scene": "lab"}}, "training set would be empty"),
    ],
)
def test_mistakes(holdout, text, raw, out):
    add(raw, 0, scene="lab")
    with pytest.raises(RobodataError, match=text):
        robodata.merge([raw], out, {"holdout": holdout}, workers=0)


TASKS = ["pick", "pour", "fold"]
WORDINGS = {task: [f"{task} {word}" for word in ("it", "this", "that")] for task in TASKS}
BY_TASK = {"share": 0.5, "by": "task"}


@pytest.fixture
def tasks(raw):
    """Episode n has task n % 3."""
    for number in range(9):
        add(raw, number, task=TASKS[number % 3])
    return raw


@pytest.mark.parametrize("is_built", [False, True])
def test_the_wordings_of_a_task_share_its_side(tasks, out, is_built):
    source, settings = tasks, {"reword": WORDINGS}
    if is_built:
        built = convert(tasks, out.with_name("arm"), settings).root
        source, settings = crop(built, crop_params={"top": (0, 0, 32, 48)}, resize_size=(16, 24)).root, {}
    result, trained, held = sides(source, out, BY_TASK, **settings)
    assert len({*Output(out).tasks, *Output(result.holdout.path).tasks}) > 3
    assert (bool(trained and held), {n % 3 for n in trained} & {n % 3 for n in held}) == (True, set())
    for text in ("pour", "pour it"):
        result, _, held = sides(source, out.with_name(text), {"where": {"task": text}}, **settings)
        assert (held, result.warnings) == ({1, 4, 7}, [])


@pytest.mark.parametrize("share", [0.001, 0.5])
def test_rewording_moves_no_published_task(tasks, out, share):
    for number in range(9):
        add(tasks, number, task=f"{TASKS[number % 3]}.")
    before = sides(tasks, out, rule := BY_TASK | {"share": share})[1:]
    for reword in (WORDINGS, {task: [f"now {task}", f"do {task}"] for task in TASKS}, {}):
        result, *numbers = sides(tasks, out, rule, reword=reword)
        assert (tuple(numbers), "sides" in " ".join(result.warnings)) == (before, False)


def test_texts_that_are_published_on_both_sides_stay_there(tasks, out):
    before = sides(tasks, out, BY_TASK)[1:]
    result, *numbers = sides(tasks, out, BY_TASK, reword={"any": TASKS})
    assert (tuple(numbers), "other wordings of its task are trained on" in " ".join(result.warnings)) == (before, True)
