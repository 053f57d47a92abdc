"""Cuts, subtasks, marks, ratings and proposals in Chromium, and what builds make of them."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from playwright.sync_api import expect

import robodata_pipelines as robodata
from tests.support.dagster_dev import browser
from tests.support.lerobots import NEW, OLD
from tests.support.reading import convert
from tests.support.recordings import TOP, aloha, ids, number_in, paint, write_hdf5
from tests.support.reviewing import reaching, reviewing, shown_numbers, warped
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow
HOSTILE = '<img src=x onerror="document.title=1">, #1: {a} & "null"'


class Editor:
    def __init__(self, page, file):
        self.page, self.file = page, file

    def shows(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text, timeout=20_000)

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
        return {entry["source"]: entry[field] for entry in yaml.safe_load(self.file.read_text()) or () if field in entry}

    def has_saved(self, source, **fields):
        def now():
            return {field: self.saved(field).get(source) for field in fields}

        wait_for(lambda: self.file.exists() and now() == fields, f"{fields} in review.yaml", 20)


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
        assert ["# Monday", "# shaky"] == (raw / "review.yaml").read_text().splitlines()[:2]
        editor.shows("#pending", "2 decisions")

        built = convert(raw)
        frames = [*range(7, 20), *range(31, 53), *range(1000, 1015)]
        texts = [None if frame >= 1000 else HOSTILE if 12 <= frame < 40 else "reach" for frame in frames]
        flags = [17 <= frame <= 34 for frame in frames]
        assert built.lengths == [13, 22, 15]
        table = pq.read_table(out / "meta/subtasks.parquet").to_pandas()
        for release in (OLD, NEW):
            read = lerobots(release).read(out, backend="pyav")
            assert read["action"][:, 0].tolist() == [*map(number_in, read[TOP])] == frames
            assert read["extra.intervention"].ravel().tolist() == flags
            assert table.index[read["subtask_index"].ravel()[:35]].tolist() == texts[:35]
            assert release == NEW or read["subtask"][:35] == texts[:35]
        robodata.export(out, export := tmp_path / "export", {"where": {"rating": {"min": 4}}}, workers=0)
        rows = pq.read_table(sorted(export.glob("data/*/*.parquet"))).to_pydict()
        assert ([row[0] for row in rows["action"]], np.ravel(rows["extra.intervention"]).tolist()) == (frames[:35], flags[:35])
        lines = map(json.loads, (export / "meta/episodes.jsonl").read_text().splitlines())
        assert [[(span["start"], span["end"], span["text"]) for span in line["sub_tasks"]] for line in lines] == [
            [(0, 5, "reach"), (5, 13, HOSTILE)],
            [(0, 9, HOSTILE), (9, 22, "reach")],
        ]

        # The pieces are one row, and what the dataset lacks comes from the recording.
        expect(page.locator("#pending")).to_be_hidden(timeout=20_000)
        expect(page.locator("#rows .stars")).to_have_text(["★★★★", "★★"])
        page.locator("#rated").select_option("4-5")
        expect(page.locator("#rows .source")).to_have_text([first])
        editor.shows("#position", "frame 0 of 60")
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
        expect(page.locator(".proposal .block")).to_have_text(["reach", "grasp", "lift"], timeout=20_000)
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
