"""`subtasks`, `marks` and `rating` in review.yaml, and `subtasks_as`."""

import json
import shutil
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.operations.test_merge import built
from tests.review.test_cuts import FIRST, KEEP, convert, entries_of, frames, merge, review, told
from tests.review.test_decisions import WHOLE
from tests.support.columns import add_column, add_labels
from tests.support.lerobots import NEW, OLD
from tests.support.reading import Output, content, crop, foretold
from tests.support.recordings import add_aloha, aloha, paint, vectors, write_hdf5

STEPS = [{"at": 0.1, "text": "r"}, {"at": 0.3, "text": "g"}, {"at": 0.5, "text": ""}]
SECOND = "episode_1.hdf5"


def subtasks(output):
    """A letter for each frame, or a dot. It is looked up by position, as lerobot does."""
    texts = pq.read_table(output.root / "meta/subtasks.parquet").drop_columns("subtask_index")[0].to_pylist()
    return "".join(texts[number] or "." for number in output["subtask_index"])


def spoken(output):
    rows = zip(output.table["language_persistent"].to_pylist(), output["timestamp"], strict=True)
    own = (([note for note in notes if note["style"] == "subtask"], time) for notes, time in rows)
    begun = ([note["content"] for note in notes if note["timestamp"] <= time] for notes, time in own)
    return "".join((texts and texts[-1]) or "." for texts in begun)


def marked(output, name="slip"):
    return output["action"][output[f"extra.{name}"].astype(bool), 0].tolist()


def spans(dataset, folder):
    robodata.export(dataset, folder, workers=0)
    lines = map(json.loads, (folder / "meta/episodes.jsonl").read_text().splitlines())
    return [[(span["start"], span["end"], span["text"]) for span in line["sub_tasks"]] for line in lines]


def test_the_first_labels_need_no_force_encode_nothing_and_can_be_taken_back(raw, out, encodings, lerobot):
    before = content(convert(aloha(raw, (6, 3))).root)
    encodings.clear()
    result = foretold(robodata.convert, review(raw, subtasks=STEPS, marks={"slip": [[0.2, 0.4]]}, rating=4), out)
    output, read = Output(out), lerobot.read(out)
    assert (subtasks(output), marked(output), result.warnings) == (".rrgg....", [2, 3], [])
    assert any(text.startswith(f"{SECOND}: It has no subtasks") for text in result.notices)
    assert (told(result)[0][2], robodata.diff(out).changes) == ("A review's labels have changed.", result.changes)
    assert read["extra.slip"].nonzero()[0].tolist() == [2, 3]
    assert lerobot.release == NEW or "".join(text or "." for text in read["subtask"]) == ".rrgg...."
    stages = [
        [each[f"sparse_subtask_{key}"] for key in ("names", "start_frames", "end_frames")] for each in output.episodes
    ]
    assert stages == [[["r", "g"], [1, 3], [2, 4]], [None] * 3]
    assert json.loads((out / "meta/temporal_proportions_sparse.json").read_text()) == {"r": 0.5, "g": 0.5}
    assert (robodata.verify(out, raw, workers=0).warnings, convert(raw).result.status) == ([], "skipped")
    output = convert(review(raw, subtasks=[{"at": 0, "text": "p"}], marks={"slip": [[0, 0.1]]}))
    assert (subtasks(output), marked(output), len(output.result.changes)) == ("pppppp...", [0], 1)
    assert (content(convert(review(raw)).root), encodings) == (before, [])


def test_another_pyarrow_makes_no_new_version(raw, monkeypatch):
    version = convert(review(aloha(raw, (6, 3)), subtasks=STEPS)).result.version
    monkeypatch.setattr(pq, "write_table", partial(pq.write_table, write_statistics=False))
    result = convert(raw).result
    assert (result.status, result.version) == ("skipped", version)
    assert subtasks(convert(review(raw, subtasks=[{"at": 0, "text": "p"}]))) == "pppppp..."


def test_a_merge_counts_an_episode_under_all_its_subtasks(raw, out):
    review(aloha(raw, (6, 3)), subtasks=STEPS)
    result = robodata.merge([raw], out, {"fps": 10, "subtasks_as": "task", "task": "."}, workers=0)
    assert [(row.task, row.episodes, row.frames) for row in result.members] == [(".", 1, 3), (". / r / g", 1, 6)]


def test_texts_cannot_be_named_as_the_subtasks_index(raw):
    add_aloha(raw, 0, 3, stage=np.array([b"r", b"g", b"g"]))
    with pytest.raises(RobodataError, match=r"expects numbers in 'subtask_index'.*task: \{from: stage\}"):
        convert(raw, settings={"rename": {"stage": "subtask_index"}})


def test_a_short_mark_survives_every_nth_and_goes_with_a_cut(raw, out, tmp_path):
    review(aloha(raw, (20,)), marks={"slip": [[0.4, 0.5], [0.7, 0.8], [1.9, 2]]})
    assert marked(convert(raw, tmp_path / "thin", {"every_nth": 3})) == [3, 6, 18]
    assert marked(convert(convert(raw).root, tmp_path / "later", {"every_nth": 3})) == [3, 6, 18]
    review(raw, marks={"slip": [[0.4, 0.5], [0.7, 0.8], [1.9, 2]]}, ranges=[[0.4, 0.7], [0.8, 2]])
    assert (marked(convert(raw)), marked(convert(raw, tmp_path / "thin"))) == ([4, 19], [6, 18])


def test_a_mark_replaces_a_recorded_flag_of_its_episode_alone(raw):
    for number in range(2):
        add_aloha(raw, number, 4, slip=np.float32([1, 1, 0, 0]), force=np.ones((4, 3)))
    (raw / "dataset.yaml").write_text("rename: {slip: extra.slip, force: extra.force}")
    assert marked(convert(review(raw, marks={"slip": [0.3, 0.4]}))) == [3, 1000, 1001]
    with pytest.raises(RobodataError, match=r"'extra\.force', which is a recorded feature"):
        convert(review(raw, marks={"force": [0.3, 0.4]}))


def test_every_form_follows_a_cut_and_reaches_an_export(raw, out, tmp_path, lerobots):
    review(aloha(raw, (6, 2)), subtasks=STEPS, ranges=[[0, 0.2], [0.2, 0.6]])
    output = convert(raw, settings={"subtasks_as": ["index", "Language", "task"], "task": "."})
    assert (subtasks(output), spoken(output), "".join(output.tasks)) == (".rrgg...",) * 3
    assert lerobots(NEW).read(out, keys=["action"])["task"] == list(".rrgg...")
    for form in ("index", "language", "task"):
        one = convert(raw, tmp_path / form, {"subtasks_as": form})
        assert ("subtask_index" in one.features, "language_persistent" in one.features) == (
            form == "index",
            form == "language",
        )
        assert spans(one.root, tmp_path / f"{form}_old") == [[(1, 2, "r")], [(0, 1, "r"), (1, 3, "g")], []]
    assert crop(out, **WHOLE, task="Go.").tasks == ["Go."] * 8


def test_a_sources_own_subtasks_stay_unless_the_review_replaces_them(tmp_path, out, lerobots):
    source = add_labels(built(tmp_path / "a", [0, 1, 2]), "aabbcccbbaaaaab", "abc")
    review(
        source,
        {"source": "episode 1", "subtasks": [{"at": 0, "text": "b"}, {"at": 0.1, "text": "n"}]},
        {"source": "episode 2", "subtasks": []},
    )
    output = convert(source, out, fps=None)
    assert "".join(text or "." for text in lerobots(OLD).read(out)["subtask"]) == "aabbcbbbnn....."
    assert output.episodes[0]["sparse_subtask_names"] == list("abc")
    output = convert(source, tmp_path / "forms", {"subtasks_as": ["language", "task"], "task": "."}, fps=None)
    assert (subtasks(output), spoken(output), "".join(output.tasks)) == ("aabbcbbbnn.....",) * 3
    assert spans(source, tmp_path / "old")[:2] == [[(0, 2, "a"), (2, 4, "b"), (4, 5, "c")], [(0, 3, "b"), (3, 5, "n")]]


def test_a_sources_language_follows_a_cut_and_keeps_its_other_notes(tmp_path, out):
    notes = [("a", "subtask", 0), ("b", "subtask", 0.1), ("P", "plan", 0)]
    notes = [{"content": text, "style": style, "timestamp": float(at), "camera": None} for text, style, at in notes]
    source = add_column(built(tmp_path / "a", [0, 1]), "language_persistent", pa.array([notes] * 10), "language")
    cut = {"source": "episode 0", "ranges": [[0, 0.03], [0.06, 0.16]]}
    output = convert(review(source, cut, {"source": "episode 1", "subtasks": [{"at": 0, "text": "n"}]}), out, fps=None)
    assert (subtasks(output), spoken(output)) == ("aabbnnnnn",) * 2
    assert all("P" in [note["content"] for note in row] for row in output.table["language_persistent"].to_pylist())
    assert robodata.verify(out, source, workers=0).warnings == []


def test_members_with_and_without_labels_merge(raw, out, tmp_path, encodings):
    ours = convert(review(aloha(raw, (6,)), subtasks=STEPS, marks={"slip": [0, 0.1]}), tmp_path / "ours").root
    add_aloha(tmp_path / "plain", 1, 3)
    add_aloha(tmp_path / "talks", 2, 2)
    review(tmp_path / "talks", {"source": "episode_2.hdf5", "subtasks": [{"at": 0.1, "text": "t"}]})
    talks = convert(tmp_path / "talks", tmp_path / "spoken", {"subtasks_as": "language"}).root
    copy = shutil.copytree(ours, tmp_path / "copy", ignore=shutil.ignore_patterns("robodata.json", "robodata"))
    for number, first in enumerate((ours, copy)):
        output = merge([first, tmp_path / "plain", talks], place := tmp_path / f"merged{number}")
        assert (subtasks(output), spoken(output), marked(output)) == (".rrgg.....t", ".rrgg.....t", [0])
        assert list(json.loads((place / "meta/temporal_proportions_sparse.json").read_text())) == ["r", "t", "g"]
        assert (robodata.verify(place, tmp_path, workers=0).warnings, len(frames(output))) == ([], 3)


def test_labels_reach_a_crop_and_a_merge_before_and_after_their_dataset_is_rebuilt(raw, out, tmp_path, encodings):
    def downstream():
        small = crop(out, **WHOLE)
        merged = merge([small.root], tmp_path / "merged")
        return [(subtasks(each), marked(each), each.result.warnings) for each in (small, merged)]

    merge([crop(convert(aloha(raw, (6, 3))).root, **WHOLE).root], tmp_path / "merged")
    encodings.clear()
    review(raw, subtasks=STEPS, marks={"slip": [0, 0.1]})
    assert downstream() == [(".rrgg....", [0], [])] * 2
    convert(raw)
    assert downstream() == [(".rrgg....", [0], [])] * 2
    review(raw, {"source": SECOND, "subtasks": [{"at": 0, "text": "n"}]}, subtasks=STEPS, marks={"slip": [0.1, 0.2]})
    assert (downstream(), encodings) == ([(".rrgg.nnn", [1], [])] * 2, [])
    convert(review(raw))
    assert "subtask_index" not in merge([crop(out, **WHOLE).root], tmp_path / "merged").features


@pytest.mark.parametrize("is_merge", [False, True])
def test_archived_episodes_get_the_columns_and_their_labels(raw, out, encodings, is_merge):
    def build(**options):
        return merge([raw], out, KEEP, **options) if is_merge else convert(raw, out, KEEP, **options)

    aloha(raw, (6, 3, 2))
    before = frames(build())
    (raw / FIRST).unlink()
    (raw / SECOND).unlink()
    build()
    encodings.clear()
    review(raw, {"source": "episode_2.hdf5", "marks": {"slip": [0, 0.1]}})
    assert (marked(output := build()), frames(output)) == ([2000], before)
    review(raw, subtasks=STEPS, marks={"slip": [0.5, 0.6]}, rating=2)
    planned, output = build(dry_run=True).result.changes, build()
    assert (subtasks(output), marked(output), frames(output)) == (".rrgg......", [5], before)
    assert (output.episodes[0]["sparse_subtask_names"], entries_of(out)[0].attributes["rating"]) == (["r", "g"], 2)
    assert (planned, build().result.status, encodings) == (output.result.changes, "skipped", [])
    (raw / "review.yaml").unlink()
    assert (subtasks(build()), robodata.verify(out, workers=0).warnings) == (".rrgg......", [])


def test_an_episode_that_gets_another_name_and_a_column_at_once_is_not_archived(raw, out, tmp_path):
    convert(convert(aloha(raw, (2, 3, 4))).root, tmp_path / "kept", KEEP)
    (raw / "episode_2.hdf5").rename(raw / "renamed.hdf5")
    convert(review(raw, {"source": SECOND, "marks": {"slip": [0, 0.1]}}, decision="drop"))
    assert convert(out, tmp_path / "kept").holds([(1, 3), (2, 4)])


@pytest.mark.parametrize("is_merge", [False, True])
def test_a_label_hides_no_episode_without_video_that_is_renamed_or_returns(raw, out, is_merge):
    def build():
        return (merge([raw], out, KEEP) if is_merge else convert(raw, out, KEEP))["action"][:, 0].tolist()

    for number in range(3):
        write_hdf5(raw / f"episode_{number}.hdf5", {"action": vectors(number, 3)})
    before = build()
    (raw / FIRST).rename(away := out.with_name("away"))
    (raw / SECOND).rename(raw / "renamed.hdf5")
    review(raw, marks={"slip": [0, 0.1]})
    assert build() == before
    review(raw, marks={"slip": [0, 0.1]}, subtasks=[{"at": 0, "text": "r"}])
    assert build() == before
    shutil.copy(away, raw / "back.hdf5")
    assert build() == before


def test_a_labelled_episode_is_not_taken_for_another_with_the_same_pictures(raw):
    def record(number):
        write_hdf5(raw / f"episode_{number}.hdf5", {"action": vectors(number, 3), "top": paint([0] * 3)})

    record(0)
    convert(review(raw, marks={"slip": [0, 0.1]}), settings=KEEP)
    (raw / FIRST).unlink()
    record(1)
    assert convert(raw)["action"][::3, 0].tolist() == [0, 1000]


def test_an_archived_episode_keeps_its_subtasks_as_tasks(raw):
    settings = KEEP | {"task": ".", "subtasks_as": "task"}
    convert(review(aloha(raw, (6, 2)), subtasks=STEPS), settings=settings)
    (raw / FIRST).unlink()
    assert ["".join(convert(raw).tasks) for _ in range(2)] == [".rrgg..."] * 2
    assert "".join(convert(review(raw, subtasks=[{"at": 0.4, "text": "p"}])).tasks) == "....pp.."


def test_where_sees_a_rating(raw, out, tmp_path, encodings):
    convert(aloha(raw))
    encodings.clear()
    review(raw, {"source": SECOND, "rating": 2}, rating=5)
    best = {"where": {"rating": [4, 5]}}
    assert merge([out], tmp_path / "merged", best).lengths == [6]
    assert (convert(raw).result.changes, encodings) == ([], [])
    assert [each.attributes.get("rating") for each in robodata.inspect(out, workers=0).episodes] == [5, 2, None]
    output = convert(raw, settings=best)
    assert (output.lengths, "no attribute 'rating'" in output.remarks) == ([6], True)
    assert convert(review(raw, {"source": SECOND, "rating": 4}, rating=1)).lengths == [7]


def test_the_sensor_hands_a_rating_and_a_cut_on_to_a_merge(lab):
    def settled():
        for _ in range(4):
            assert all(run.success for run in lab.catch_up().values())
        assert not lab.tick()
        return Output(lab.folder / "data/merged/best").lengths

    folder = review(aloha(lab.raw / "arm"), {"source": SECOND, "rating": 5}, rating=5)
    lab.configure(defaults={"fps": 10, "crop": False}, merges={"best": {"from": "arm", "where": {"rating": 5}}})
    assert settled() == [6, 7]
    review(folder, {"source": SECOND, "rating": 1}, rating=5)
    assert settled() == [6]
    review(folder, rating=5, ranges=[[0, 0.1], [0.2, 0.6]])
    assert settled() == [1, 4]
