"""The check that loads a dataset, or its last shard, in each real lerobot."""

import pytest

from robodata_pipelines.analysis import lerobot_check
from robodata_pipelines.analysis.lerobot_check import load_in_lerobot
from robodata_pipelines.storage.places import locate
from tests.support.reading import convert
from tests.support.recordings import TOP, aloha
from tests.support.shards import episode_files


@pytest.fixture
def root(lerobot, raw, out, monkeypatch):
    """Three shards of two episodes."""
    monkeypatch.setenv("ROBODATA_LEROBOT_PYTHON", str(lerobot.python))
    monkeypatch.setattr("robodata_pipelines.dataset.metadata.EPISODES_PER_FILE", 2)
    assert len(episode_files(convert(aloha(raw, (6, 7, 5, 4, 8, 3))).root)) == 3
    return locate(out)


def test_only_the_last_shard_is_read_unless_the_whole_is_asked_for(root, out):
    assert "opened 6 episodes and 33 frames, and read 9" in load_in_lerobot(root, whole=True).message
    for folder in ("data", "meta/episodes"):
        (out / folder / "chunk-000/file-000.parquet").write_bytes(b"never opened")
    loaded = load_in_lerobot(root)
    assert (loaded.passed, "2 episodes and 11 frames (only episodes 4 to 5)" in loaded.message) == (True, True)
    (out / f"videos/{TOP}/chunk-000/file-000.mp4").write_bytes(b"broken")
    assert not load_in_lerobot(root).passed


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_large_or_remote_dataset_gives_its_last_episode(root, out, is_remote, monkeypatch):
    if is_remote:
        root = locate(f"memory://{out}")
        for path in locate(out).walk():
            (locate(out) / path).copy_to(root / path)
    else:
        monkeypatch.setattr(lerobot_check, "_MOST_COPIED_BYTES", 0)
    assert "1 episodes and 3 frames (only episode 5), and read 3" in load_in_lerobot(root, whole=True).message
