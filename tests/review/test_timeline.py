"""Cuts, subtasks, marks, ratings and proposals in Chromium, and what builds make of them."""

import io
import json
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect

import robodata_pipelines as robodata
from tests.recordings.test_shifts import as_arrays
from tests.support.columns import add_labels, labels_in
from tests.support.dagster_dev import browser
from tests.support.lerobots import NEW, OLD
from tests.support.reading import convert, crop, merge
from tests.support.recordings import TOP, aloha, hesitant, ids, number_in, paint, write_hdf5
from tests.support.reviewing import reaching, reviewing, shown_numbers, warped
from tests.support.servers import wait_for
from tests.support.shifts import SETTINGS, Shift, spans_in

pytestmark = pytest.mark.slow
HOSTILE = '<img src=x onerror="document.title=1">, #1: {a} & "null"'


class Editor:
    def __init__(self, page, file):
        self.page, self.file = page, file

    def shows(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text, timeout=60_000)

    def press(self, *keys, at=None):
        """After going to that frame."""
        if at is not None:
            self.page.locator("#scrubber").fill(str(at))
            self.shows("#position", f"frame {at} of")
        for key in keys:
            self.page.keyboard.press(key)

    def answer(self, text):
        self.page.keyboard.type(text)
        self.press("Enter")

    def drag(self, lane, start, stop):
        """From one share of the timeline to another."""
        box = self.page.locator(f".lane.{lane}").bounding_box()
        self.page.mouse.move(box["x"] + box["width"] * start, box["y"] + 10)
        self.page.mouse.down()
        self.page.mouse.move(box["x"] + box["width"] * stop, box["y"] + 10, steps=3)
        self.page.mouse.up()

    def saved(self, field):
        return {
            entry["source"]: entry[field] for entry in yaml.safe_load(self.file.read_text()) or () if field in entry
        }

    def has_saved(self, source, **fields):
        def now():
            return {field: self.saved(field).get(source) for field in fields}

        wait_for(lambda: self.file.exists() and now() == fields, f"{fields} in review.yaml", 60)


@contextmanager
def editing(tmp_path, raw, out):
    with reviewing(tmp_path, out) as server, browser(server.url) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(f"{server.url}/?sort=source")
        editor = Editor(page, raw / "review.yaml")
        editor.shows("#position", "frame 0 of")
        yield editor
        assert (faults, page.title()) == ([], f"Review of {out.name}")


def test_cut_split_label_mark_and_rate_and_read_it_all_back(raw, out, tmp_path, lerobots):
    first, second = "episode_0.hdf5", "episode_1.hdf5"
    convert(aloha(raw, (60, 30)))
    (raw / "review.yaml").write_text(f"# Monday\n- source: {first}  # shaky\n  task: Lift it.\n")
    with editing(tmp_path, raw, out) as editor:
        page, press = editor.page, editor.press
        press("i", at=7)
        press("o", at=52)
        press("b", at=20)
        press("b", at=31)
        press("x", at=25)
        editor.has_saved(first, ranges=[[0.233, 0.666], [1.033, 1.766]], task="Lift it.")
        expect(page.locator("#cameras")).to_have_class("away")
        press("s", at=0)
        editor.answer("reach")
        press("s", at=12)
        editor.answer(HOSTILE)
        press("s", at=44)
        page.keyboard.type("EA")
        expect(page.locator("#suggestions button")).to_have_text(["reach"])
        press("Tab", "Enter")
        expect(page.locator(".subtasks .block")).to_have_text(["reach", HOSTILE, "reach"])
        editor.drag("subtasks", 44 / 60, 40 / 60)
        press("m", at=17)
        press("m", "Enter", "4", at=34)
        subtasks = [{"at": 0, "text": "reach"}, {"at": 0.4, "text": HOSTILE}, {"at": 1.333, "text": "reach"}]
        labels = {"subtasks": subtasks, "marks": {"intervention": [[0.566, 1.166]]}, "rating": 4}
        editor.has_saved(first, **labels)

        # Edges are chosen, moved and deleted by keys, and each step is undone.
        press("l", at=33)
        press("ArrowRight", "h")
        editor.has_saved(first, marks={"intervention": [[0.566, 1.2]]})
        press("Delete", "l", "Delete", "0")
        editor.has_saved(first, subtasks=subtasks[:2], marks=None, rating=None)
        press(*"uuuu")
        editor.has_saved(first, **labels)

        page.locator("#rows tr").last.click()
        editor.shows("#position", "of 30")
        editor.drag("ranges", 1, 0.5)
        page.locator("#rating button").nth(1).click()
        editor.has_saved(second, ranges=[[0, 0.5]], rating=2)
        assert (raw / "review.yaml").read_text().splitlines()[:2] == ["# Monday", "# shaky"]
        editor.shows("#pending", "2 decisions")

        built = convert(raw)
        frames = [*range(7, 20), *range(1000, 1015), *range(31, 53)]
        texts = ["" if frame >= 1000 else HOSTILE if 12 <= frame < 40 else "reach" for frame in frames]
        flags = [17 <= frame <= 34 for frame in frames]
        assert built.lengths == [13, 15, 22]
        table = pq.read_table(out / "meta/subtasks.parquet").to_pandas()
        for release in (OLD, NEW):
            read = lerobots(release).read(out, backend="pyav")
            assert read["action"][:, 0].tolist() == [*map(number_in, read[TOP])] == frames
            assert read["extra.intervention"].ravel().tolist() == flags
            assert table.index[read["subtask_index"].ravel()].tolist() == texts
            assert release == NEW or read["subtask"] == texts
        robodata.export(out, export := tmp_path / "export", {"where": {"rating": [4]}}, workers=0)
        rows = pq.read_table(sorted(export.glob("data/*/*.parquet"))).to_pydict()
        assert ([row[0] for row in rows["action"]], np.ravel(rows["extra.intervention"]).tolist()) == (
            frames[:13] + frames[28:],
            flags[:13] + flags[28:],
        )
        lines = map(json.loads, (export / "meta/episodes.jsonl").read_text().splitlines())
        assert [[(span["start"], span["end"], span["text"]) for span in line["sub_tasks"]] for line in lines] == [
            [(0, 5, "reach"), (5, 13, HOSTILE)],
            [(0, 9, HOSTILE), (9, 22, "reach")],
        ]

        # The pieces are one row, and what the dataset lacks comes from the recording.
        expect(page.locator("#pending")).to_be_hidden(timeout=60_000)
        expect(page.locator("#rows .stars")).to_have_text(["★★★★", "★★"])
        page.locator("#rated").select_option("4-5")
        expect(page.locator("#rows .source")).to_have_text([first])
        editor.shows("#position", "of 60")
        press(at=25)
        assert (shown_numbers(page), page.locator("#joints .line-0").first.inner_text()) == ([25, 525], "action 25")
        page.locator("#toggle", has_text="Bring back").click()
        editor.has_saved(first, ranges=[[0.233, 1.766]])
        assert sorted(convert(raw).numbers()) == [*range(7, 53), *range(1000, 1015)]


def test_proposals_are_saved_only_when_accepted(raw, out, tmp_path):
    copies = [warped(reaching(0), seed) for seed in range(3)]
    for number, motion in enumerate([reaching(0), *(copy for copy, _ in copies), reaching(1)]):
        arrays = {"action": motion.astype("f4"), "top": paint(ids(number, len(motion)))}
        write_hdf5(raw / f"episode_{number}.hdf5", arrays)
    convert(raw, settings={"task": "lift", "reword": {"lift": ["Lift it.", "Raise it.", "Pick it up."]}})
    with editing(tmp_path, raw, out) as editor:
        page, press = editor.page, editor.press
        press("p")
        editor.shows("#status", "Label one first")
        for frame, text in ((0, "reach"), (100, "grasp"), (200, "lift")):
            press("s", at=frame)
            editor.answer(text)
        press("ArrowDown", "p")
        expect(page.locator(".proposal .block")).to_have_text(["reach", "grasp", "lift"], timeout=60_000)
        editor.shows("#proposal", "proposed from episode_0.hdf5")
        press("Escape", "a")
        editor.shows("#status", "Nothing is proposed")
        assert [*editor.saved("subtasks")] == ["episode_0.hdf5"]
        press("p", "a", "ArrowDown", "ArrowDown", "ArrowDown", "p")
        editor.shows("#status", "The motion of episode_4.hdf5 does not match")
        expect(page.locator("#proposal")).to_be_hidden()
        press("Shift+A")
        editor.shows("dialog", "Accept the proposed subtasks for 2 episodes?")
        editor.shows("dialog", "Nothing is proposed for 1 episode")
        assert len(editor.saved("subtasks")) == 2
        press("Enter")
        editor.shows("#status", "Accepted the subtasks of 2 episodes")
        saved = editor.saved("subtasks")
        assert len(saved) == 4
        for number, (_, places) in enumerate(copies, 1):
            times = [subtask["at"] for subtask in saved[f"episode_{number}.hdf5"]]
            assert np.allclose(times, places[[0, 100, 200]] / 30, atol=0.3)
        press("u")
        editor.shows("#status", "Undone")
        assert editor.saved("subtasks") == {name: saved[name] for name in ("episode_0.hdf5", "episode_1.hdf5")}


def test_times_are_the_recordings_own_after_trim_and_every_nth(raw, out, tmp_path):
    write_hdf5(raw / "episode_0.hdf5", hesitant(0, 60, 60, 45))
    settings = {"trim": True, "every_nth": 2}

    def build():
        convert(raw, settings=settings)
        cropped = crop(out, crop_params={"top": (0, 0, 32, 48)}).root
        return merge([cropped], tmp_path / "merged", {"fps": 15}).numbers()

    before = build()
    assert before[0] > 30
    with editing(tmp_path, raw, tmp_path / "merged") as editor:
        editor.shows("#position", f"{before[0] / 30:.2f} s")
        editor.press("i", at=(90 - before[0]) // 2)
        editor.has_saved("episode_0.hdf5", ranges=[[3, 5.5]])
        assert build() == [frame for frame in before if frame >= 90]
        editor.shows("#position", "frame 45 of 83")
        expect(editor.page.locator("#pending")).to_be_hidden(timeout=60_000)
        editor.press("x", at=5)
        assert shown_numbers(editor.page) == [10]
        editor.has_saved("episode_0.hdf5", ranges=None)
        assert build() == before


def test_an_episode_of_a_shift_is_cut_by_itself(raw, out, tmp_path):
    Shift().add_pedal().add_words().write(raw, "shift")
    before = spans_in(convert(raw, settings=SETTINGS, fps=25))
    with editing(tmp_path, raw, out) as editor:
        editor.page.locator("#rows tr").nth(1).click()
        editor.shows("#source", "shift.mcap:1")
        editor.shows("#position", "frame 0 of")
        editor.press("i", at=25)
        (hundredths,) = shown_numbers(editor.page)
        editor.shows("#pending", "1 decision")
        after = spans_in(convert(raw, settings=SETTINGS, fps=25))
        assert after == [before[0], (round(hundredths / 100, 1), before[1][1]), before[2]]
        expect(editor.page.locator("#pending")).to_be_hidden(timeout=60_000)
        editor.shows("#position", "frame 25 of")
        assert shown_numbers(editor.page) == [hundredths]


def test_a_sources_own_subtasks_are_edited_and_come_back(foreign, tmp_path):
    add_labels(foreign, "aaabbb" + "bbbbbcc" + "ccccc", "abc")
    with editing(tmp_path, foreign, foreign) as editor:
        expect(editor.page.locator(".subtasks .block")).to_have_text(["a", "b"], timeout=60_000)
        editor.drag("subtasks", 3 / 6, 4 / 6)
        editor.has_saved("episode 0", subtasks=[{"at": 0, "text": "a"}, {"at": 0.133, "text": "b"}])
    copy = convert(foreign, tmp_path / "copy").root
    assert labels_in(copy) == "aaaabb" + "bbbbbcc" + "ccccc"
    with reviewing(tmp_path, copy) as server:
        server.decide("episode 0", subtasks=None)
        assert server.of_episode("subtasks", "episode 0") == [{"at": 0, "text": "a"}, {"at": 0.1, "text": "b"}]
        assert server.rows()["episode 0"]["is_pending"]
        foreign.rename(tmp_path / "archive")
        assert server.of_episode("subtasks", "episode 1") == [{"at": 0, "text": "b"}, {"at": 0.166, "text": "c"}]


def test_pieces_without_their_recording_and_what_the_server_refuses(raw, out, tmp_path):
    name = "episode_0.hdf5"
    (aloha(raw, (30, 9)) / "review.yaml").write_text(f"- {{source: {name}, ranges: [[0.1, 0.2], [0.3, 0.5]]}}")
    convert(raw, settings={"keep_missing": True})
    (raw / name).unlink()
    with reviewing(tmp_path, out) as server:
        assert server.of_episode("episode", name)["lacks_cuts"]
        actions = np.frombuffer(server.of_episode("numbers", name))[:12]
        np.testing.assert_equal(actions, [3, 4, 5, *[np.nan] * 3, *range(9, 15)])
        strip = np.asarray(Image.open(io.BytesIO(server.of_episode("strip", name, camera=TOP, number=0))))
        assert [*map(number_in, np.split(strip, 10))] == [3, 4, 5, 0, 0, 0, 9, 10, 11, 12]
        before = (raw / "review.yaml").read_text()
        for change, cause in [
            ({"ranges": [[0, 0.3], [0.2, 0.4]]}, "overlap"),
            ({"marks": {"a/b": [[0, 1]]}}, "cannot name a mark"),
            ({"subtasks": [{"at": -1, "text": "a"}]}, "is no time"),
            ({"rating": 6}, "from 1 to 5"),
        ]:
            answer = server.decide(name, **change)
            assert (cause in answer["error"], answer["is_final"]) == (True, True)
        outdated = {"changes": {server.rows()[name]["id"]: {"ranges": [[0, 0.1]]}}, "seen": {"ranges": []}}
        assert server.ask("decide", outdated)["is_conflict"]
        assert (raw / "review.yaml").read_text() == before


def test_an_example_is_found_when_its_subtasks_have_become_its_tasks(raw, out, tmp_path):
    for number, motion in enumerate([reaching(0), np.r_[reaching(1, 60), reaching(0)]]):
        write_hdf5(raw / f"episode_{number}.hdf5", {"action": motion.astype("f4")})
    (raw / "review.yaml").write_text(
        "- {source: episode_0.hdf5, subtasks: [{at: 0, text: reach}, {at: 5, text: lift}]}\n"
        "- {source: episode_1.hdf5, ranges: [[2, 12]]}"
    )
    convert(raw, settings={"subtasks_as": ["task"]})
    with reviewing(tmp_path, out) as server:
        proposed = server.of_episode("proposal", "episode_1.hdf5")["subtasks"]
        assert proposed == [{"at": 0, "text": "reach"}, {"at": 7, "text": "lift"}]


def test_an_episode_that_its_rating_leaves_out_can_be_rated_again(raw, out, tmp_path):
    first, second, third = (f"episode_{number}.hdf5" for number in range(3))
    (aloha(raw) / "review.yaml").write_text(f"- {{source: {first}, rating: 5}}\n- {{source: {second}, rating: 2}}")
    assert convert(raw, settings={"where": {"rating": [4, 5]}}).lengths == [6]
    with reviewing(tmp_path, out) as server:
        assert [(row["is_unwanted"], row["is_pending"]) for row in server.rows().values()] == [
            (left_out, False) for left_out in (False, True, True)
        ]
        assert np.frombuffer(server.of_episode("numbers", second))[:7].tolist() == ids(1, 7).tolist()
        server.decide(second, rating=4)
        server.decide(third, rating=1)
        assert [*server.rows(show="pending")] == [second, third]
        assert (convert(raw).lengths, server.rows(show="pending"), len(server.rows())) == ([6, 7], {}, 3)


def test_takes_that_are_cut_from_a_built_dataset_are_reviewed_each_by_itself(raw, out, tmp_path):
    def build():
        whole = convert(raw, tmp_path / "whole", {"episodes": False}, fps=25)
        takes = convert(whole.root, out, {"episodes": {"while": "observation.pedal"}}, fps=25)
        assert "decision" not in whole.remarks + takes.remarks
        return spans_in(takes)

    write_hdf5(raw / "a.h5", {key: as_arrays()[key] for key in ("action", "qpos", "top", "pedal")})
    build()
    with reviewing(tmp_path, out) as server:
        server.decide("a.h5 (take 0)", ranges=[[0.4, 1]])
        server.decide("a.h5 (take 1)", decision="drop")
        assert build() == [(1.4, 2), (8, 10)]
        assert (len(server.rows()), server.rows(show="pending")) == (3, {})
        shown = server.of_episode("episode", "a.h5 (take 0)")
        assert (shown["length"], shown["lacks_cuts"]) == (15, True)
