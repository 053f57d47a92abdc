"""The review page in Chromium, and its server."""

import io
import re
import urllib.request

import numpy as np
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect

import robodata_pipelines as robodata
from tests.support.dagster_dev import browser
from tests.support.lab import shown
from tests.support.reading import command, convert
from tests.support.recordings import TOP, WRIST, add_aloha, aloha, ids, number_in, paint, vectors
from tests.support.reviewing import reviewing, shown_numbers

pytestmark = pytest.mark.slow
HOSTILE = '<img src=x onerror="document.title=1"> **a** &lt;'


def test_watch_an_episode_to_the_frame_and_drop_it(raw, out, tmp_path):
    lengths = (23, 31, 17, 45, 26)
    aloha(raw, lengths)
    action = vectors(3, 45)
    action[33, 1] = np.nan
    add_aloha(raw, 3, 45, action=action)
    settings = {
        "task": HOSTILE,
        "cameras": {"wrist": {"storage": "image"}},
        "crop": {"crop_params": {"top": (8, 12, 16, 24)}},
    }
    convert(raw, settings=settings)
    assert len(list(out.rglob("*.mp4"))) == 1
    with reviewing(tmp_path, out) as server, browser(server.url) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)

        def arrives_at(frame, episode=3):
            expect(page.locator("#position")).to_contain_text(f"frame {frame} of {lengths[episode]}", timeout=60_000)
            plotted = page.locator("#joints .line-0").first.inner_text()
            number = 1000 * episode + frame
            assert (plotted, shown_numbers(page)) == (f"action {number}", [number, number + 500])

        expect(page.locator("#source")).to_have_text("episode_3.hdf5", timeout=60_000)
        arrives_at(0)
        expect(page.locator("#task")).to_have_text(HOSTILE)
        page.locator("#figure .js-line").first.wait_for(state="attached")
        # The first joint rises by one a frame, so its line's ends are the first and the last row.
        line = page.locator("#figure .js-line").first.evaluate("line => line.getBoundingClientRect().toJSON()")
        page.mouse.click(line["x"] + line["width"] * 29 / 44, line["y"] + 10)
        arrives_at(29)
        page.keyboard.press("ArrowRight")
        arrives_at(30)
        page.keyboard.press("Shift+ArrowLeft")
        arrives_at(20)
        page.keyboard.press("f")
        arrives_at(33)
        expect(page.locator("#joints .marked .joint")).to_have_text("joint 1")
        page.keyboard.press("Space")
        arrives_at(44)
        expect(page.locator("#play")).to_have_text("Play")
        box, canvas = (page.locator(f"#cameras {name}").first.bounding_box() for name in (".box", "canvas"))
        assert np.allclose([box["x"] - canvas["x"], box["width"]], np.array([0.25, 0.5]) * canvas["width"], atol=1)

        page.keyboard.press("d")
        page.locator("dialog input").fill(HOSTILE)
        page.keyboard.press("Enter")
        expect(page.locator("#pending")).to_contain_text(f"robodata convert {raw} {out}")
        arrives_at(0, 0)
        page.locator("#search").fill("episode_1")
        expect(page.locator("#rows tr")).to_have_count(1)
        page.locator("[data-all=drop]").click()
        page.locator("dialog .main").click()
        expect(page.locator("#pending")).to_contain_text("2 decisions")
        page.keyboard.press("u")
        expect(page.locator("#pending")).to_contain_text("1 decision ")
        assert [(entry["source"], entry["reason"]) for entry in yaml.safe_load((raw / "review.yaml").read_text())] == [
            ("episode_3.hdf5", HOSTILE)
        ]
        assert convert(raw, settings=settings).holds([(number, lengths[number]) for number in (0, 1, 2, 4)])
        expect(page.locator("#pending")).to_be_hidden(timeout=60_000)
        page.goto(f"{server.url}/?source=episode_4.hdf5")
        arrives_at(0, 4)
        page.locator("#rows tr.dropped").click()
        arrives_at(0)
        expect(page.locator("#facts")).to_contain_text("Keep it and build again")
        page.locator("[data-one=keep]").click()
        expect(page.locator("#rows")).to_contain_text("Not back yet")
        (raw / "review.yaml").write_text("- {source: [")
        expect(page.locator("#error")).to_contain_text("review.yaml, line 1", timeout=60_000)
        assert (faults, page.title()) == ([], "Review of out")


def test_a_bucket_with_depth_and_what_the_server_refuses(raw, tmp_path, bucket, s3_server):
    for number in range(2):
        add_aloha(raw, number, 12, depth=paint(ids(number, 12))[..., 0].astype(np.uint16) * 9)
    s3_server.fs.put(str(raw), f"{bucket}/raw", recursive=True)
    robodata.convert(f"{bucket}/raw", f"{bucket}/out", fps=30, workers=0)
    with reviewing(tmp_path, f"{bucket}/out") as server:
        for camera, offset in ((TOP, 0), (WRIST, 500), ("observation.depth", 0)):
            strip = np.asarray(
                Image.open(io.BytesIO(server.of_episode("strip", "episode_1.hdf5", camera=camera, number=1)))
            )
            # Far is red.
            frames = np.split(np.where(strip[..., :1] > 90, 255, 0), 2)
            assert [number_in(frame) for frame in frames] == [1010 + offset, 1011 + offset]
        row, version = server.rows()["episode_0.hdf5"], server.ask("episodes")["version"]
        order = {"changes": {row["id"]: {"decision": "drop"}}}
        for headers in ({"Host": "rebound.invalid"}, {"Origin": "http://other.invalid"}, {"Origin": "null"}):
            assert (
                server.send("/api/decide?dataset=out", order, headers)[0] == server.send("/", None, headers)[0] == 403
            )
        assert server.send("/api/decide?dataset=out", order, {"Content-Type": "text/plain"})[0] == 409
        with urllib.request.urlopen(server.url) as response:
            assert response.headers["X-Content-Type-Options"] == "nosniff"
        assert [server.send(path)[0] for path in ("/../app.py", "/%2e%2e/app.py", "/api/episodes?dataset=../raw")] == [
            404,
            404,
            409,
        ]
        assert b"no such camera" in server.of_episode("strip", "episode_0.hdf5", camera="../../raw", number=0)
        assert b"no such camera" in server.of_episode("strip", "episode_0.hdf5", camera=TOP, number=2)
        assert "now shows 2" in server.ask("decide", {"query": {}, "change": {"decision": "drop"}, "count": 1})["error"]
        assert not s3_server.fs.exists(f"{bucket}/raw/review.yaml")
        server.ask("decide", order)
        assert (
            server.ask("decide", {"changes": {row["id"]: {"decision": ""}}, "only_if": {"decision": "keep"}})["left"]
            == 1
        )
        assert robodata.convert(f"{bucket}/raw", f"{bucket}/out", fps=30, workers=0).episodes == 1
        assert b"built again" in server.ask("thumbnail", id=server.rows()["episode_1.hdf5"]["id"], version=version)
        assert server.rows(show="dropped")["episode_0.hdf5"]["index"] is None


def test_the_sensor_carries_a_drop_through_a_lab_and_dagster_links_to_the_episode(lab, monkeypatch):
    monkeypatch.setenv("ROBODATA_REVIEW_URL", "http://127.0.0.1:1")
    aloha(lab.raw / "arm")
    add_aloha(lab.raw / "arm", 1, 7, action=np.full((7, 4), np.nan, np.float32))
    lab.configure(defaults={"fps": 30}, merges={"all": {"from": ["arm"], "cropped": True, "export": "v2.1"}})
    metadata = shown(lab.catch_up()["arm"], "lerobot_dataset")
    assert "/?dataset=lerobot%2Farm&source=episode_1.hdf5)" in metadata["findings"]
    lab.catch_up()
    with reviewing(lab.folder) as server:
        assert server.ask("datasets") == ["lerobot/arm", "merged/all", "cropped/arm"]
        assert server.of_episode("episode", "episode_1.hdf5")["cameras"][0]["box"] == [0, 8, 32, 32]
        server.dataset = "merged/all"
        server.decide("arm/episode_1.hdf5", decision="drop")
        assert server.ask("episodes")["how_to_build"]["command"] == "robodata build arm all"
        assert shown(lab.catch_up()["arm"], "cropped_dataset")["episodes_encoded"] == 0
        assert shown(lab.catch_up()["all"], "exported_dataset")["episodes"] == 2
        assert (server.ask("episodes")["counts"]["pending"], lab.wanted()) == (0, {})


def test_what_is_no_dataset_ends_the_command(raw, tmp_path):
    assert re.search("no meta/info.json.*robodata convert", command("review", aloha(raw), cwd=tmp_path).stderr)
    assert "Give a dataset" in command("review", cwd=tmp_path).stderr
