"""review.yaml: how it is read and written, and how every build follows it."""

import shutil

import pytest
import yaml

from robodata_pipelines import RobodataError, export, verify
from robodata_pipelines.review.session import ReviewSession, ReviewTarget
from robodata_pipelines.settings.decisions import parse_decisions
from robodata_pipelines.storage.places import locate
from tests.support.reading import Output, convert, crop, merge
from tests.support.recordings import THREE, TOP, add_aloha, aloha, buffer_arrays, vectors, write_hdf5
from tests.support.v2 import write_v2

WHOLE = {"crop_params": {TOP: (0, 0, 32, 48)}, "resize_size": (16, 16)}


def session_of(dataset, source=None):
    session = ReviewSession(ReviewTarget(locate(dataset), source and locate(source)), None)
    session.refresh()
    return session


def decide(dataset, *sources, **change):
    session = session_of(dataset)
    session.decide({row.id: change for row in session.rows.values() if row.source in sources})


def pending(dataset):
    return [row.source for row in session_of(dataset).rows.values() if row.is_pending]


def test_drops_reach_the_crop_the_merge_and_the_export_and_encode_nothing(raw, out, tmp_path, encodings):
    def build():
        small = crop(convert(raw).root, **WHOLE).root
        merged = merge([small], tmp_path / "merged")
        return merged, export(merged.root, tmp_path / "old", workers=0).episodes

    aloha(raw, (6,) * 7)
    merged, _ = build()
    names = [f"cropped/episode_{number}.hdf5" for number in (0, 1, 2, 4, 5)]
    decide(merged.root, *names, decision="drop", reason="Bad.")
    decide(merged.root, "cropped/episode_3.hdf5", task="Wave.")
    assert (len(pending(merged.root)), len(pending(out))) == (6, 6)
    encodings.clear()
    merged, exported = build()
    assert (merged.holds([(3, 6), (6, 6)]), merged.tasks[::6], exported, encodings) == (True, ["Wave.", "raw"], 2, [])
    assert (pending(merged.root), len(session_of(merged.root).rows), verify(out, raw, workers=0).warnings) == (
        [],
        7,
        [],
    )
    decide(tmp_path / "old", names[0], decision="keep")
    decide(out, "episode_3.hdf5", task="")
    assert pending(merged.root) == [names[0], "cropped/episode_3.hdf5"]
    merged, _ = build()
    assert (merged.holds([(3, 6), (6, 6), (0, 6)]), set(merged.tasks), pending(merged.root)) == (True, {"raw"}, [])


@pytest.mark.parametrize("settings", [{}, {"every_nth": 2}, {"rename": {"action": "observation.command"}}])
def test_a_rename_keeps_a_decision_and_a_retake_starts_afresh(raw, out, settings):
    def numbers():
        output = convert(raw, settings=settings)
        return sorted({number // 1000 for number in output.numbers()}), output.remarks

    convert(aloha(raw), settings=settings)
    decide(out, "episode_0.hdf5", "episode_1.hdf5", decision="drop")
    (raw / "episode_0.hdf5").rename(raw / "moved.hdf5")
    add_aloha(raw, 7, name="episode_1.hdf5")
    kept, remarks = numbers()
    assert (kept, "episode_1.hdf5: Its actions have changed" in remarks) == ([2, 7], True)


def test_dropping_a_duplicate_keeps_its_twin_also_when_the_duplicate_is_deleted(raw, out):
    shutil.copy(aloha(raw) / "episode_1.hdf5", raw / "twin.hdf5")
    convert(raw)
    decide(out, "twin.hdf5", decision="drop")
    assert convert(raw).holds(THREE)
    (raw / "twin.hdf5").unlink()
    assert convert(raw).holds(THREE)


def test_an_archived_episode_can_be_dropped_and_corrected(raw, out):
    convert(aloha(raw))
    for number in (0, 1):
        (raw / f"episode_{number}.hdf5").unlink()
    convert(raw, settings={"keep_missing": True})
    decide(out, "episode_0.hdf5", decision="drop")
    decide(out, "episode_1.hdf5", task="Wave.")
    with pytest.raises(RobodataError, match=r"only copy of episode_0\.hdf5.*A review drops it.*--allow-removal"):
        convert(raw)
    output = convert(raw, allow_removal=True)
    assert (output.holds(THREE[1:]), output.tasks[0], pending(out)) == (True, "Wave.", [])
    assert (convert(raw, settings={"keep_missing": True}).result.status, len(session_of(out).rows)) == ("skipped", 3)


def test_a_lone_recording_and_a_subfolder_have_files_of_their_own(raw, out, tmp_path):
    arrays = buffer_arrays(THREE) | {"episode_ends": [6, 13, 18]}
    lone = write_hdf5(raw / "day/all.h5", arrays)
    convert(lone, out)
    decide(out, "all.h5:1", decision="drop")
    assert ((raw / "day/all.h5.review.yaml").exists(), convert(lone, out).holds(THREE[::2])) == (True, True)
    decide(convert(raw / "day", tmp_path / "day").root, "all.h5:0", decision="drop")
    assert convert(raw, tmp_path / "whole").holds(THREE[2:])
    decide(tmp_path / "whole", "day/all.h5:0", "day/all.h5:1", decision="", reason="")
    assert convert(raw, tmp_path / "whole").holds([THREE[2], *THREE[:2]])


@pytest.mark.parametrize("is_v2", [False, True])
def test_another_writers_dataset_keeps_its_decisions_and_its_copies_follow_them(foreign, tmp_path, is_v2):
    dataset = write_v2(tmp_path / "v2", dict(enumerate(THREE))) if is_v2 else foreign
    decide(dataset, "episode 1", decision="drop")
    decide(dataset, "episode 2", task="Wave.")
    assert "robodata convert" in session_of(dataset).summary()["how_to_build"]["command"]
    copy = convert(dataset, tmp_path / "copy")
    assert (copy.holds(THREE[::2]), copy.tasks[-1], (copy.root / "review.yaml").exists()) == (True, "Wave.", False)
    assert pending(copy.root) == []


def test_without_its_source_nothing_is_written_until_that_is_given(raw, out, tmp_path):
    convert(aloha(raw))
    raw.rename(tmp_path / "moved")
    assert "--source" in session_of(out).summary()["obstacles"][0]
    with pytest.raises(RobodataError, match="Nothing was saved"):
        decide(out, "episode_0.hdf5", decision="drop")
    assert (session_of(out, tmp_path / "moved").summary()["obstacles"], raw.exists()) == ([], False)


@pytest.mark.parametrize(
    "text",
    [
        "# Monday\n- source: episode_0.hdf5  # shaky\n  decision: drop\n  # ask Bo\n"
        "- {source: episode_1, decision: DROP}",
        "# Monday\r\n  - {Source: Episode_0.HDF5, decision: drop}  # shaky\r\n\r\n# ask Bo\r\n"
        "  - source: episode_1.hdf5\r\n    decision: drop\r\n    reason: |\r\n      two\r\n      # lines\r\n",
        "# Monday\n[{source: episode_0, decision: drop}, {source: episode_1, decision: drop}]  # shaky\n# ask Bo\n",
        "---\n# Monday\n-\n  source: episode_0  # shaky\n  decision: drop\n"
        "- {source: episode_1, decision: drop}\n...\n# ask Bo",
    ],
)
def test_what_people_wrote_is_followed_and_outlasts_the_page(raw, out, text):
    (aloha(raw) / "review.yaml").write_bytes(text.encode())
    assert convert(raw).holds(THREE[2:])
    hostile = "no: {a, b} # '\"\\ <b>&amp; *x ! 日本"
    decide(out, "episode_0.hdf5", reason=hostile)
    decide(out, "episode_2.hdf5", task="null")
    written = (raw / "review.yaml").read_text()
    entries = [{key.lower(): value for key, value in entry.items()} for entry in yaml.safe_load(written)]
    assert [entry.get("decision", "").lower() for entry in entries] == ["drop", "drop", ""]
    assert (entries[0]["reason"], entries[2]["task"]) == (hostile, "null")
    assert [written.count(comment) for comment in ("# Monday", "# shaky", "# ask Bo")] == [1, 1, 1]
    assert Output(convert(raw).root).tasks[0] == "null"


def test_two_sessions_and_an_editor_lose_nothing(raw, out):
    first, second = session_of(convert(aloha(raw)).root), session_of(out)
    keys = list(first.rows)
    undo = first.decide({keys[0]: {"decision": "drop", "reason": "Bad."}})
    with (raw / "review.yaml").open("a") as file:
        file.write("- {source: episode_1.hdf5, decision: drop}\n")
    second.decide({keys[0]: {"task": "Wave."}})
    first.decide(undo)
    output = convert(raw)
    assert (output.holds(THREE[::2]), output.tasks[0]) == (True, "Wave.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode_0: drop", "line 1: expected a list"),
        ("- episode_0", "line 1: expected a list"),
        ("\n- {source: a, decision: delete}", "line 2: the decision is 'delete'"),
        ("- {source: a, descision: drop}", "unknown key 'descision'"),
        ("- {source: a, decision: drop, reason: late, shaky}", "holds a comma in quotes"),
        ("- {decision: drop}", "has no `source`"),
        ("- {source: a, reason: bad}", "no `decision`"),
        ("- source: a\n  decision: drop\n  source: b", "'source' is given twice"),
        ("- {source: a", "not valid YAML"),
        ("[" * 100_000, "review.yaml, line 1"),
    ],
    ids=range(10),
)
def test_a_mistake_names_its_line(text, message):
    with pytest.raises(RobodataError, match=message):
        list(parse_decisions(text, "review.yaml"))


def test_a_number_is_refused_and_a_file_that_cannot_be_read_can_be_dropped(raw):
    (aloha(raw) / "review.yaml").write_text("- {source: 1, decision: drop}")
    with pytest.raises(RobodataError, match="line 1, names no single episode with '1'"):
        convert(raw)
    (raw / "review.yaml").write_text("- {source: bad.h5, decision: drop}")
    (raw / "bad.h5").write_text("broken")
    output = convert(raw)
    assert (output.holds(THREE), output.result.rejected) == (True, [])


def test_a_drop_leaves_a_merge_that_keeps_missing_episodes(raw, out, tmp_path):
    merge([convert(aloha(raw)).root], tmp_path / "merged", {"keep_missing": True})
    decide(out, "episode_1.hdf5", decision="drop")
    assert merge([convert(raw).root], tmp_path / "merged", {"keep_missing": True}).holds(THREE[::2])


def test_no_drop_passes_to_a_replay_and_none_ends_in_silence(raw, out):
    convert(aloha(raw))
    decide(out, "episode_0.hdf5", "episode_1.hdf5", decision="drop")
    add_aloha(raw, 9, 7, action=vectors(1, 7))
    (raw / "episode_1.hdf5").unlink()
    assert convert(raw).lengths == [5, 7]
    cut = convert(raw, out.with_name("cut"), {"episode_length": 3})
    assert {number // 1000 for number in cut.numbers()} == {2, 9}
    (raw / "review.yaml").unlink()
    assert "episode_0.hdf5: A review had dropped it" in convert(raw).remarks
    decide(out, "episode_0.hdf5", "episode_2.hdf5", "episode_9.hdf5", decision="drop")
    with pytest.raises(RobodataError, match="drops every episode"):
        convert(raw)


def test_the_pieces_of_an_episode_have_rows_of_their_own_and_one_decision(raw, out, tmp_path):
    def cut():
        return convert(convert(raw).root, tmp_path / "cut", {"episode_length": 3})

    aloha(raw, (6, 6))
    assert len(session_of(cut().root).rows) == 4
    decide(tmp_path / "cut", "episode_0.hdf5", decision="drop")
    assert (len(pending(tmp_path / "cut")), cut().numbers()) == (2, list(range(1000, 1006)))
