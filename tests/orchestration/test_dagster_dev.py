"""The pipeline under a real Dagster, as `robodata up` starts it."""

import re

import filelock
import pytest

from robodata_pipelines.lab.config import LabConfig
from tests.support.dagster_dev import DagsterDev, browser
from tests.support.reading import Output
from tests.support.recordings import TOP, add_aloha, aloha
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow
QUICK = {"ROBODATA_LEROBOT_PYTHON": "no-such-python"}
"""Where the test is not about `loads_in_lerobot`, this spares importing torch twice a run."""


@pytest.fixture
def dev(tmp_path, request):
    server = DagsterDev(tmp_path / "lab", *getattr(request, "param", ()))
    yield server
    server.stop()


def test_a_landing_episode_a_reboot_a_terminate_and_a_backfill(dev):
    dev.configure(settle_seconds=2, workers=0, defaults={"fps": 30})
    aloha(dev.raw / "arm")
    dev.start(**QUICK)

    def reached(count):
        assets = ("lerobot_dataset", "dataset_stats", "cropped_dataset")
        return dev.finished(1) and all(dev.metadata(asset, "arm")["episodes"] == count for asset in assets)

    wait_for(lambda: reached(3), "the first build")
    add_aloha(dev.raw / "arm", 3)
    wait_for(lambda: reached(4), "the new episode")
    assert [dev.metadata(asset, "arm")["episodes_encoded"] for asset in ("lerobot_dataset", "cropped_dataset")] == [
        1,
        1,
    ]
    assert Output(dev.folder / "data/lerobot/arm").stats["action"]["max"][0] == 3005
    add_aloha(dev.raw / "arm", 4)
    count = len(dev.runs())
    wait_for(lambda: any(run["stepStats"] for run in dev.runs()[count:]), "a run to start")
    dev.stop()
    away = dev.raw.rename(dev.folder / "data/raw.away")
    dev.start(**QUICK)
    wait_for(lambda: [run["status"] for run in dev.runs()[count:]].count("FAILURE") > 1, "the missing folder to show")
    assert not dev.raw.exists()
    away.rename(dev.raw)
    wait_for(lambda: reached(5), "the build after the reboot")
    statuses = [run["status"] for run in dev.runs()]
    assert (statuses[: count + 2], statuses[-1]) == (["SUCCESS"] * count + ["FAILURE"] * 2, "SUCCESS")
    count = len(statuses) - 2
    assert Output(dev.folder / "data/cropped/arm")["action"][-1, 0] == 4005

    # Terminate, while the build waits for a lock. Only the backfill of the next step builds that episode.
    with filelock.FileLock(dev.folder / "data/lerobot/.arm.robodata/lock"):
        add_aloha(dev.raw / "arm", 5)
        wait_for(lambda: any(len(run["stepStats"]) > 1 for run in dev.runs()[count + 2 :]), "the conversion to start")
        dev.change("terminateRun", "runId", "String!", dev.runs()[-1]["id"])
        assert dev.finished(count + 3)[-1]["status"] == "CANCELED"
    dev.wait_for_ticks(2)
    assert len(dev.runs()) == count + 3

    # A backfill beside the sensor, of a dataset that has just changed and of one that is archived.
    dev.add_partition("archived")
    dev.backfill("arm", "archived")
    add_aloha(dev.raw / "arm", 6)
    dev.finished(count + 5)
    dev.wait_for_ticks(2)
    runs = dev.runs()[count + 3 :]
    assert [(run["status"], "dagster/backfill" in run["tags"]) for run in runs] == [("SUCCESS", True)] * 2
    assert reached(7)


def test_a_backfill_with_one_failure_and_its_reexecution_then_a_scheduled_tick(dev):
    dev.configure(workers=0, defaults={"fps": 30}, datasets={"b": {"crop": {"crop_params": {TOP: [0, 0, 99, 99]}}}})
    dev.start(**QUICK).stop_sensor()
    for key in "bc":
        aloha(dev.raw / key)
        dev.add_partition(key)
    dev.backfill("b", "c")
    runs = {run["tags"]["dagster/partition"]: run for run in dev.finished(2)}
    assert {key: run["status"] for key, run in runs.items()} == {"b": "FAILURE", "c": "SUCCESS"}

    dev.configure(workers=0, defaults={"fps": 30})
    dev.change(
        "launchRunReexecution",
        "reexecutionParams",
        "ReexecutionParams",
        {"parentRunId": runs["b"]["id"], "strategy": "FROM_FAILURE"},
    )
    rerun = dev.finished(2, "b")[-1]
    assert rerun["status"] == "SUCCESS"
    assert {step["stepKey"] for step in rerun["stepStats"]} == {"cropped_dataset", "cropped_dataset_loads_in_lerobot"}

    # The same schedule, due every minute instead of every night.
    dev.stop()
    add_aloha(dev.raw / "c", 3)
    (dev.folder / "soon.py").write_text(
        "from robodata_pipelines.definitions import defs, nightly_backfill\n"
        "nightly_backfill._cron_schedule = '* * * * *'\n"
    )
    workspace = dev.folder / "workspace.yaml"
    workspace.write_text(workspace.read_text().replace("robodata_pipelines.definitions", "soon\n      attribute: defs"))
    dev.start(**QUICK, PYTHONPATH=str(dev.folder))
    (scheduled,) = dev.finished(1, **{"dagster/schedule_name": "nightly_backfill"})
    assert (scheduled["status"], scheduled["tags"]["dagster/partition"]) == ("SUCCESS", "c")
    assert Output(dev.folder / "data/lerobot/c").lengths == [6, 7, 5, 6]


@pytest.mark.parametrize("dev", [["--demo"]], indirect=True)
def test_the_demo_in_a_browser(dev, tmp_path):
    from playwright.sync_api import expect

    dev.start(**QUICK)
    for key in ("aloha_pick_place", "block_shift", "move_block"):
        wait_for(lambda key=key: dev.finished(1, key) and (dev.folder / "data/cropped" / key).exists(), "the demo")
    assert dev.finished(1, "pick_all")[-1]["status"] == "SUCCESS"
    assert len(Output(dev.folder / "data/merged/pick_all_val").lengths) > 0
    before = len(dev.finished(4))
    with browser(dev.url) as page:
        printed = (dev.folder / "log").read_text()
        page.goto(printed.split("Dagster is starting at ")[1].split()[0])
        expect(page.get_by_text("Global asset lineage")).to_be_visible(timeout=240_000)
        assert "WARNING - Found" not in printed
        assert "supersede" not in printed.lower()
        address = f"{dev.url}/assets/lerobot_dataset?view=partitions&partition=move_block"
        page.goto(address)
        expect(page.get_by_text("episodes_encoded")).to_be_visible(timeout=240_000)
        page.locator("button", has_text="Materialize").first.click()
        with page.expect_response(lambda response: "op=LaunchPipelineExecution" in response.url):
            page.locator("button", has_text="Launch 1 run").click()
        run = dev.finished(before + 1)[-1]
        assert (run["status"], run["tags"]["dagster/partition"]) == ("SUCCESS", "move_block")
        page.goto(address)
        page.locator("tr", has_text="contact_sheet").get_by_text("Show Markdown").click()
        sheet = page.locator("img[src^='data:image/jpeg']")
        expect(sheet).to_be_visible()
        page.screenshot(path=tmp_path / "contact-sheet.png")
        assert sheet.evaluate("image => image.naturalWidth") > 500
        findings = dev.metadata("lerobot_dataset", "aloha_pick_place")["findings"]
        review = printed.split("The review page is at ")[1].split()[0]
        assert f"]({review}/?dataset=lerobot%2Faloha_pick_place&source=episode_2.hdf5)" in findings
        listed = page.request.get(f"{review}/api/episodes?dataset=lerobot/aloha_pick_place").json()
        assert listed["rows"][0]["source"] == "episode_2.hdf5"
        page.goto(f"{dev.url}/assets/lerobot_dataset?view=checks")
        expect(page.get_by_text("That is for move_block. The check still fails for aloha_pick_place.")).to_be_visible(
            timeout=240_000
        )
        expect(page.locator("body")).not_to_contain_text("No episode was set aside")
        with page.expect_response(lambda response: "op=LaunchPipelineExecution" in response.url):
            page.locator("button", has_text="Execute all").click()
        run = dev.finished(before + 2)[-1]
        assert (run["status"], len(run["stepStats"]), "dagster/partition" in run["tags"]) == ("SUCCESS", 3, False)
        page.reload()
        # The demo's bad episode fails one check.
        shown = re.compile(r"data_quality\s*Failed.*episodes_complete\s*Succeeded", re.DOTALL)
        expect(page.locator("body")).to_contain_text(shown, timeout=240_000)
        assert "Passed for aloha_pick_place, block_shift, move_block." in (dev.folder / "log").read_text()

        dev.launch("cropped_dataset", "move_block", resize_size=[32, 32], task="Move *it*: now")
        page.goto(f"{dev.url}/runs/{dev.finished(before + 3)[-1]['id']}")
        page.locator("tr", has_text="make_permanent").get_by_text("Show Markdown").last.dispatch_event("click")
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.get_by_role("dialog").get_by_role("button", name="Copy").click()
        page.screenshot(path=tmp_path / "make-permanent.png")
        copied = wait_for(lambda: page.evaluate("navigator.clipboard.readText()"), "the clipboard")
        pasted = tmp_path / "robodata.yaml"
        pasted.write_text((dev.folder / "robodata.yaml").read_text() + copied + "  later: {from: [move_block]}\n")
        lab = LabConfig.load(pasted)
        assert (lab.dataset("move_block").settings.crop.task, [*lab.merges]) == (
            "Move *it*: now",
            ["pick_all", "later"],
        )
