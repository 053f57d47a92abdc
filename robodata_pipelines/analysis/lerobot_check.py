"""Asks lerobot itself whether a dataset loads. lerobot runs in another process, offline."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.errors import missing_extra
from robodata_pipelines.storage.location import LocalLocation, scratch_folder

_WHOLE_TABLE_BYTES = 2 << 30
_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Verdict:
    """Whether lerobot could load a dataset, and a sentence that says what it found."""

    installed: bool
    passed: bool
    message: str


def load_in_lerobot(dataset: Dataset) -> Verdict:
    """lerobot copies all tables into a cache. So of a large dataset, or one in a bucket, it gets the first episode."""
    table_bytes = sum(entry.size for path, entry in dataset.files.items() if path.startswith("data/"))
    whole = isinstance(dataset.root, LocalLocation) and table_bytes <= _WHOLE_TABLE_BYTES
    with scratch_folder() as folder:
        root = dataset.root
        if not whole:
            root, first = LocalLocation(folder / "dataset"), dataset.episodes[0]
            meta = [path for path in dataset.files if path.startswith("meta/")]
            for path in (*meta, first.data_file, *(span.file for span in first.videos.values())):
                (dataset.root / path).share_with(root / path)
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        python = os.environ.get("ROBODATA_LEROBOT_PYTHON", sys.executable)
        # -P keeps the script's folder, with its `inspect.py`, off the import path.
        command = [
            python,
            "-P",
            str(Path(__file__).with_name("lerobot_probe.py")),
            str(root),
            "whole" if whole else "first",
        ]
        try:
            environment = os.environ | offline | {"HF_DATASETS_CACHE": f"{folder}/cache"}
            run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
        except (subprocess.TimeoutExpired, FileNotFoundError) as error:
            return Verdict(True, False, f"lerobot gave no answer: {error}.")
    if run.returncode:
        return Verdict(True, False, "lerobot cannot load it: " + "\n".join(run.stderr.strip().splitlines()[-8:]))
    found = json.loads(run.stdout.splitlines()[-1])
    if not found:
        return Verdict(
            False, False, f"lerobot is not installed, so this was not checked. {missing_extra('lerobot', 'The check')}"
        )
    episodes = dataset.episodes if whole else dataset.episodes[:1]
    expected = {"episodes": len(episodes), "frames": sum(episode.length for episode in episodes)}
    summary = f"lerobot {found['version']} opened {found['episodes']} episodes and {found['frames']} frames"
    if any(found[key] != count for key, count in expected.items()):
        return Verdict(True, False, f"{summary}, but there are {expected['episodes']} and {expected['frames']}.")
    return Verdict(
        True, True, f"{summary}{'' if whole else ' (the first episode only)'}, and read {found['read']} of the frames."
    )
