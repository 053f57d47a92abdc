"""The page loses no decision and no key, and shows no episode under another's name. One server has all datasets."""

import itertools
import re
import shlex
import shutil
import signal

import numpy as np
import pytest
import yaml
from playwright.sync_api import expect

import robodata_pipelines as robodata
from tests.review.test_decisions import WHOLE
from tests.support.dagster_dev import browser
from tests.support.reading import Output, command, convert, crop
from tests.support.recordings import THREE, add_aloha, age, aloha, buffer, ids
from tests.support.reviewing import reviewing, shown_numbers

pytestmark = pytest.mark.slow
LAB = {"raw": "raw", "output": "data", "settle_seconds": 0, "workers": 0, "defaults": {"fps": 30}}
_names = (f"set{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "robodata.yaml").write_text(yaml.safe_dump(LAB))
    convert(aloha(folder / "raw/first"), folder / "data/lerobot/first")
    with reviewing(folder) as server:
        yield server


@pytest.fixture(scope="module")
def chromium(server):
    expect.set_options(timeout=30_000)
    with browser(server.url) as page:
        yield page.context.browser
    expect.set_options(timeout=None)


class Tab:
    """A page that reaches only its server."""

    def __init__(self, chromium, url, has_plots):
        self.context, self.faults = chromium.new_context(viewport={"width": 1366, "height": 768}), []
        self.context.route(re.compile(f"^(?!{re.escape(url.partition('/?')[0])})"), lambda route: route.abort())
        if not has_plots:
            # The real script takes a second to load.
            stub = "window.Plotly = {react: async () => {}}"
            self.context.route("**/plotly.js", lambda route: route.fulfill(body=stub, content_type="text/javascript"))
        self.open(url)

    def open(self, url):
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.goto(url)
        self.page.locator("#rows tr").first.wait_for()

    def __getitem__(self, selector):
        return expect(self.page.locator(selector))

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def type(self, text):
        self.page.keyboard.type(text)

    def choose(self, source):
        self.page.locator("#rows tr", has_text=source).click()
        self["#source"].to_have_text(source)

    def shows(self, episode, frame=0, cameras=2):
        self["#position"].to_contain_text(f"frame {frame} of")
        self["#playback"].to_be_visible()
        number = 1000 * episode + frame
        assert self.page.locator("#joints .line-0").first.inner_text() == f"action {number}"
        assert shown_numbers(self.page) == [number, number + 500][:cameras]

    def shows_nothing(self):
        assert not any(shown_numbers(self.page))
        self["#joints > div"].to_have_count(0)
        self["#figure"].to_be_hidden()

    def stop_polling(self):
        """As in a tab that is in the background."""
        self.page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")

    def paste(self, cwd):
        """Runs the banner's commands, and returns them."""
        lines = self.page.locator("#pending code").inner_text().splitlines()
        for line in lines:
            done = command(*shlex.split(line)[1:], cwd=cwd)
            assert done.returncode == 0, done.stdout + done.stderr
        return lines


class Arm:
    """A dataset of the lab."""

    def __init__(self, server, tabs):
        self.name, self.server, self.tabs = next(_names), server, tabs
        self.raw, self.out = (server.folder / root / self.name for root in ("raw", "data/lerobot"))

    def build(self, **settings):
        return convert(self.raw, self.out, settings)

    def open(self, has_plots=False, **settings):
        if not self.out.exists():
            self.raw.exists() or aloha(self.raw)
            self.build(**settings)
        return self.tabs(f"{self.server.url}/?dataset=lerobot/{self.name}&sort=source", has_plots)

    def saved(self):
        file = self.raw / "review.yaml"
        entries = (yaml.safe_load(file.read_text()) or []) if file.exists() else []
        fields = ("decision", "reason", "task")
        return {entry["source"]: tuple(entry[key] for key in fields if key in entry) for entry in entries}


@pytest.fixture
def tabs(chromium):
    opened = []
    yield lambda url, has_plots=False: opened.append(Tab(chromium, url, has_plots)) or opened[-1]
    for tab in opened:
        tab.context.close()
        assert not tab.faults


@pytest.fixture
def arm(server, tabs):
    return Arm(server, tabs)


def test_a_stopped_server_costs_no_decision_and_the_page_recovers(arm, server):
    tab, other = arm.open(), arm.open()
    tab.shows(0)
    other.shows(0)
    server.stop()
    try:
        tab.press("d", "x", "Enter", "k")
        other.press("ArrowDown")
        tab["#unsaved"].to_contain_text("The drop of episode_0.hdf5 was not saved. The server does not answer")
        tab.page.locator("#unsaved li", has_text="episode_1").get_by_text("Dismiss").click()
        tab["#status"].to_be_empty()
        other["#absent"].to_contain_text("does not answer")
        other.shows_nothing()
        url = tab.page.url
        tab.page.close()
    finally:
        server.start()
    other["#source"].to_have_text("episode_1.hdf5")
    other.shows(1)
    other["#error"].to_be_hidden()
    tab.open(url)
    tab["#status"].to_have_text("Dropped episode_0.hdf5.")
    assert arm.saved() == {"episode_0.hdf5": ("drop", "x")}


def test_a_hung_server_is_named_and_keys_go_on(arm, server):
    tab = arm.open()
    tab.shows(0)
    server.process.send_signal(signal.SIGSTOP)
    try:
        tab.press("d", "Enter", "k")
        tab["#unsaved"].to_contain_text("The drop of episode_0.hdf5 was not saved yet")
        tab["#source"].to_have_text("episode_2.hdf5")
        tab.shows_nothing()
    finally:
        server.process.send_signal(signal.SIGCONT)
    tab["#unsaved"].to_be_hidden()
    tab.shows(2)
    assert arm.saved() == {"episode_0.hdf5": ("drop",), "episode_1.hdf5": ("keep",)}


def test_a_typo_in_the_file_delays_a_decision(arm):
    tab = arm.open()
    (arm.raw / "review.yaml").write_text("- {source: [")
    tab.press("d", "Enter")
    tab["#unsaved"].to_contain_text(re.compile(r"The drop of episode_0.hdf5 was not saved.*review.yaml, line 1"))
    tab["#rows tr >> nth=0"].to_contain_text("Not saved")
    (arm.raw / "review.yaml").write_text("")
    tab["#unsaved"].to_be_hidden()
    assert arm.saved() == {"episode_0.hdf5": ("drop",)}


def test_a_decision_whose_answer_is_lost_counts_once_and_can_be_undone(arm):
    tab = arm.open()
    tab.page.route("**/api/decide?*", lambda route: (route.fetch(), route.abort()), times=1)
    tab.press("Shift+D", "Enter")
    tab["#status"].to_have_text("Dropped 3 episodes.")
    tab.press("u")
    tab["#status"].to_contain_text("Undone")
    assert arm.saved() == {}


def test_a_folder_that_is_renamed_or_unmounted_gets_no_decision(arm):
    tab, away = arm.open(), arm.raw.with_name(".away")
    tab.stop_polling()
    arm.raw.rename(away)
    tab.press("d", "Enter")
    tab["#unsaved"].to_contain_text(f"The drop of episode_0.hdf5 was not saved. Its source, {arm.raw}, is not there")
    assert not arm.raw.exists()
    arm.raw.mkdir()
    tab.press("k")
    tab["#unsaved li >> nth=1"].to_contain_text("is empty")
    arm.raw.rmdir()
    away.rename(arm.raw)
    tab["#unsaved"].to_be_hidden()
    assert arm.saved() == {"episode_0.hdf5": ("drop",), "episode_1.hdf5": ("keep",)}


def test_a_dropped_episode_shows_its_own_recording_or_nothing(arm):
    shutil.copy(aloha(arm.raw, (6, 17, 5)) / "episode_2.hdf5", arm.raw / "twin.hdf5")
    tab = arm.open()
    tab.press("ArrowDown", "d", "Enter", "d", "Enter")
    tab["#pending"].to_contain_text("2 decisions")
    arm.build()
    tab["#pending"].to_be_hidden()
    tab.choose("episode_0.hdf5")
    tab.shows(0)
    # These keys come before the episode does.
    tab.press("ArrowDown", "Shift+ArrowRight", "ArrowRight")
    tab.shows(1, 11)
    add_aloha(arm.raw, 8, name="episode_1.hdf5")
    (arm.raw / "episode_2.hdf5").unlink()
    for source in ("episode_2.hdf5", "episode_1.hdf5"):
        tab.choose(source)
        tab["#absent"].to_contain_text("There is nothing to show")
        tab["#playback"].to_be_hidden()
        tab.shows_nothing()


def test_no_key_is_lost_while_the_server_takes_its_time(arm):
    buffer(arm.raw / "all.zarr", [(number, 2) for number in range(52)], rows=200)
    tab = arm.open(cameras={"top": {"storage": "image"}})
    delay = "(...given) => new Promise(wake => setTimeout(wake, 250)).then(() => quick(...given))"
    tab.page.evaluate(f"() => {{ const quick = fetch; window.fetch = {delay} }}")
    tab.press("k", "t")
    tab.type("Do not push the T\n")
    # The next episode is on the table's second page.
    tab.page.locator("#rows tr").last.click()
    tab.press("k", "d")
    tab.type("kicked 🤖 cut\nt")
    tab.type("Stack it\n")
    tab["#status"].to_have_text("Changed the task of all.zarr:51.")
    expected = {
        0: ("keep",),
        1: ("Do not push the T",),
        49: ("keep",),
        50: ("drop", "kicked 🤖 cut"),
        51: ("Stack it",),
    }
    assert arm.saved() == {f"all.zarr:{number}": entry for number, entry in expected.items()}
    assert "kicked 🤖 cut" in (arm.raw / "review.yaml").read_text()

    tab.page.route("**/api/episodes?*", lambda route: route.abort())
    tab.press("ArrowUp", "ArrowUp", "d")
    tab.type("late\n")
    tab["#unsaved"].to_contain_text("The drop of an episode (“late”) was not saved")
    assert len(arm.saved()) == len(expected)


def test_a_decision_from_another_tab_is_not_replaced_unseen(arm):
    first, second = arm.open(), arm.open()
    first.stop_polling()
    second.press("d")
    second.type("It fell\n")
    second["#status"].to_have_text("Dropped episode_0.hdf5.")
    first.press("k")
    first["#unsaved"].to_contain_text("was not saved. Another tab or an editor has dropped it: “It fell”")
    first.press("Shift+K", "Enter")
    first["#unsaved"].to_contain_text("keep 3 episodes was not saved")
    assert arm.saved() == {"episode_0.hdf5": ("drop", "It fell")}
    first.page.get_by_text("Save anyway").click()
    first["#status"].to_have_text("Kept episode_0.hdf5.")
    assert arm.saved() == {"episode_0.hdf5": ("keep",)}


def test_double_clicks_and_closed_lists_take_no_keys(arm):
    tab = arm.open()
    tab.page.locator("[data-one=keep]").dblclick()
    tab["#source"].to_have_text("episode_1.hdf5")
    tab.page.locator("[data-one=task]").dblclick()
    tab.type("Wave\n")
    for name, key, source in (("show", "ArrowDown", "episode_2.hdf5"), ("speed", "ArrowUp", "episode_1.hdf5")):
        tab.page.locator(f"#{name}").click()
        tab.press("Escape", key)
        tab["#source"].to_have_text(source)
    tab.page.locator("#kind").click()
    tab.press("Escape", "d", "Enter")
    tab["#status"].to_have_text("Dropped episode_1.hdf5.")
    assert arm.saved() == {"episode_0.hdf5": ("keep",), "episode_1.hdf5": ("drop", "Wave")}
    tab.press("ArrowUp", "c")
    tab["#status"].to_have_text("Cleared the decision on episode_1.hdf5. Its corrected task stays.")
    assert arm.saved()["episode_1.hdf5"] == ("Wave",)


def test_files_that_are_written_while_serving_are_shown(arm):
    aloha(arm.raw / "monday")
    tab = arm.open(exclude=["episode_2"])
    entries = [{"source": source, "decision": "drop"} for source in ("episode_1", "epsiode_0.hdf5", "episode_2")]
    (arm.raw / "monday/review.yaml").write_text(yaml.safe_dump(entries, default_flow_style=None))
    tab["#rows tr.dropped .source"].to_have_text("monday/episode_1.hdf5")
    tab["#unmatched"].to_have_text(
        f"{arm.raw}/monday/review.yaml, line 2: 'epsiode_0.hdf5' names no single episode of this dataset. "
        "Did you mean 'episode_0.hdf5'?"
    )


def test_undo_skips_an_episode_that_was_recorded_again(arm):
    tab = arm.open()
    tab.press("k", "k")
    tab["#status"].to_have_text("Kept episode_1.hdf5.")
    add_aloha(arm.raw, 7, name="episode_1.hdf5")
    arm.build()
    tab.press("u")
    tab["#status"].to_have_text("Skipped episode_1.hdf5: recorded again, or gone. Undone: Kept episode_0.hdf5.")
    tab["#undo"].to_be_disabled()
    assert "episode_0.hdf5" not in arm.saved()


def test_long_texts_and_close_values_can_be_read_and_a_reload_keeps_the_search(arm):
    name, task = f"{'left_arm_' * 14}.hdf5", "Put the cube on the plate. " * 12
    action = np.c_[ids(3, 20), 100 + np.arange(20) / 1e4, np.ones((20, 2))].astype("f4")
    add_aloha(aloha(arm.raw), 3, 20, name, action=action, **{"observations/qpos": action})
    tab = arm.open(has_plots=True, task=task)
    tab.page.locator("#show").select_option("undecided")
    tab.press("/")
    tab.type("left\n")
    tab["#rows tr"].to_have_count(1)
    tab.page.wait_for_url("**/*search=left&*")
    tab.page.reload()
    tab.shows(3)
    assert [tab.page.locator(field).input_value() for field in ("#search", "#show")] == ["left", "undecided"]
    assert tab.page.locator("#heading > *").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")
    tab["#figure"].to_be_visible()
    for axis in ("ytick", "y2tick"):
        labels = tab.page.locator(f"#figure .{axis} text")
        assert len({*labels.all_text_contents()}) == labels.count() > 1
        assert labels.evaluate_all("all => all.every(label => label.getBoundingClientRect().right <= innerWidth)")


def test_the_banner_of_a_lab_builds_the_merges_too(arm, server):
    merges = {"both": {"from": [arm.name, "first"]}, "by_path": {"from": [f"raw/{arm.name}"], "fps": 30}}
    settings = {"settle_seconds": 600, "merges": merges | {"other": {"from": ["first"]}}}
    (server.folder / "robodata.yaml").write_text(yaml.safe_dump(LAB | settings))
    aloha(arm.raw)
    age(server.folder / "raw")
    assert command("build", *merges, cwd=server.folder).returncode == 0
    tab = arm.open()
    tab.press("d", "Enter")
    assert tab.paste(server.folder) == [f"robodata build {arm.name} both by_path"]
    # Its members hold the same episodes, so the drop keeps out both copies.
    assert Output(server.folder / "data/merged/both").holds(THREE[1:])
    assert Output(server.folder / "data/merged/by_path").holds(THREE[1:])
    tab["#pending"].to_be_hidden()


def test_the_banner_of_a_chain_keeps_the_flags_and_warns_of_the_only_copy(tabs, raw, out, tmp_path):
    convert(aloha(raw), settings={"keep_missing": True}, fps=25, task="Wave.")
    small, both, old = crop(out, **WHOLE).root, tmp_path / "my set_val", tmp_path / "old"
    robodata.merge([small], both, {"keep_missing": True}, workers=0)
    robodata.export(both, old, workers=0)
    with reviewing(tmp_path, old) as server:
        tab = tabs(f"{server.url}/?sort=source")
        tab.press("d", "Enter")
        chain = [f"convert {raw} {out}", f"crop {out} {small}", f"merge {small} '{both}'", f"export '{both}' {old}"]
        assert tab.paste(tmp_path) == [f"robodata {line}" for line in chain]
        for output in (Output(out), Output(both)):
            assert (output.holds(THREE[1:]), output.info["fps"], set(output.tasks)) == (True, 25, {"Wave."})
        tab["#pending"].to_be_hidden()
        tab.choose("cropped/episode_0.hdf5")
        tab.shows(0)
        (raw / "episode_1.hdf5").unlink()
        tab.press("ArrowDown", "d", "Enter")
        tab["#pending"].to_contain_text("This deletes the only copy of cropped/episode_1.hdf5")
        assert tab.paste(tmp_path)[0] == f"robodata {chain[0]} --allow-removal"
        assert Output(both).holds(THREE[2:])
