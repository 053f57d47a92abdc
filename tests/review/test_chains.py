"""The way back from a dataset to its sources: for a dropped episode's pictures, and for the commands that rebuild."""

import io
import shlex

import numpy as np
import pytest
import yaml
from PIL import Image

import robodata_pipelines as robodata
from robodata_pipelines.review import episode_view, recorded
from robodata_pipelines.review.session import open_sessions
from robodata_pipelines.workers.tasks import Workers
from tests.review.test_decisions import decide, pending, session_of
from tests.support.reading import Output, command, convert, merge
from tests.support.recordings import THREE, TOP, add_aloha, aloha, buffer, ids, number_in, paint
from tests.support.timed import takes
from tests.support.v2 import write_v2


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(recorded, "open_workers", lambda *_: Workers())


def shown(dataset, source):
    session = session_of(dataset)
    row = next(row for row in session.rows.values() if row.source == source)
    with episode_view.open_episode(session, row) as episode:
        strips = {camera: episode_view.strip(episode, camera, 0) for camera in episode.cameras}
        pictures = {camera: np.asarray(Image.open(io.BytesIO(strip))) for camera, strip in strips.items()}
        return row.index, episode_view.description(episode), episode_view.numbers(episode), pictures


def paste(dataset, cwd=None):
    lines = session_of(dataset).summary()["how_to_build"]["command"].splitlines()
    for line in lines:
        done = command(*shlex.split(line)[1:], "--workers", 0, cwd=cwd)
        assert done.returncode == 0, done.stderr
    return lines


def with_depth(raw):
    for number, length in THREE:
        add_aloha(raw, number, length, depth=paint(ids(number, length))[..., 0].astype(np.uint16) * 9)
    return raw


@pytest.mark.parametrize("is_merge", [False, True])
@pytest.mark.parametrize(
    ("record", "source", "settings"),
    [
        (with_depth, "episode_1.hdf5", {"every_nth": 2, "cameras": {"wrist": {"storage": "image"}}}),
        (lambda raw: buffer(raw / "all.zarr", THREE) and raw, "all.zarr:1", {}),
        (lambda raw: takes(raw, range(2)), "take_1.mcap", {}),
        (lambda raw: write_v2(raw, dict(enumerate(THREE))), "episode 1", {}),
    ],
)
def test_a_dropped_episode_looks_as_it_did_in_the_dataset(raw, out, record, source, settings, is_merge):
    def build():
        return merge([raw], out, settings) if is_merge else convert(raw, out, settings)

    record(raw)
    build()
    source = f"raw/{source}" if is_merge else source
    _, description, numbers, pictures = shown(out, source)
    decide(out, source, decision="drop")
    build()
    after = shown(out, source)
    assert after[:3] == (None, description, numbers)
    for camera, strip in pictures.items():
        frames = (np.split(each, min(description["length"], 10)) for each in (strip, after[3][camera]))
        assert all(number_in(stored) == number_in(recorded) for stored, recorded in zip(*frames, strict=True))
    assert TOP in pictures


def test_a_dropped_episode_is_followed_through_a_rename(raw, out):
    decide(convert(aloha(raw)).root, "episode_1.hdf5", decision="drop")
    convert(raw)
    (raw / "episode_1.hdf5").rename(raw / "moved.hdf5")
    assert np.frombuffer(shown(out, "episode_1.hdf5")[2])[:7].tolist() == ids(1, 7).tolist()


def test_no_function_runs_on_a_manifests_word_and_the_command_names_its_file(raw, out, tmp_path):
    ran, config = tmp_path / "ran", tmp_path / "settings.yaml"
    (tmp_path / "page_units.py").write_text(
        f"def half(values):\n    open({str(ran)!r}, 'w').close()\n    return values / 2"
    )
    config.write_text("features: {action: {from: action, function: 'page_units:half'}}")
    decide(convert(aloha(raw), config=config).root, "episode_1.hdf5", decision="drop")
    assert paste(out) == [f"robodata convert {raw} {out} --config {config}"]
    ran.unlink()
    assert (np.frombuffer(shown(out, "episode_1.hdf5")[2])[0], ran.exists()) == (1000, False)


def test_only_the_members_with_new_decisions_are_built_and_never_a_pin(raw, out, tmp_path):
    for number, day in enumerate(("monday", "tuesday", "friday")):
        for take in range(4):
            add_aloha(raw / day, 4 * number + take, name=f"episode_{take}.hdf5")
        convert(raw / day, tmp_path / day)
    members = [tmp_path / "monday", tmp_path / "tuesday", robodata.pin(tmp_path / "friday", "run")]
    held = merge(members, out, holdout=0.5).root.with_name("out_val")
    sources = [row.source for row in session_of(held).rows.values() if not row.source.startswith("tuesday")]
    decide(held, *sources[:1], *sources[-1:], decision="drop")
    before = len(Output(held).lengths)
    merging = shlex.join(["robodata", "merge", *map(str, members), str(out)])
    assert paste(held) == [f"robodata convert {raw}/monday {tmp_path}/monday", merging]
    assert (len(Output(held).lengths), pending(held)) == (before - 2, [])


def test_a_labs_export_gets_the_labs_command_from_any_folder(tmp_path):
    lab = {"raw": "raw", "output": "data", "settle_seconds": 0, "workers": 0}
    lab |= {"defaults": {"fps": 30, "keep_missing": True}, "merges": {"all": {"from": ["arm"], "export": "v2.1"}}}
    (tmp_path / "robodata.yaml").write_text(yaml.safe_dump(lab))
    aloha(tmp_path / "raw/arm")
    assert command("build", cwd=tmp_path).returncode == 0
    (tmp_path / "raw/arm/episode_1.hdf5").unlink()
    decide(tmp_path / "data/exported/all", "arm/episode_1.hdf5", decision="drop")
    with open_sessions(str(tmp_path / "data/exported/all"), None, None, None).open("all") as session:
        assert session.summary()["how_to_build"] == {
            "text": f"To apply your decisions, run this in {tmp_path}:",
            "command": "robodata build arm all --allow-removal",
            "warning": "This deletes the only copy of arm/episode_1.hdf5: the recording is archived.",
        }
