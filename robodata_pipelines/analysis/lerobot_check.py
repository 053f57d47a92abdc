"""Has the real lerobot load a dataset, in another process."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any

import pyarrow as pa

from robodata_pipelines.dataset.metadata import EPISODES, write_table
from robodata_pipelines.dataset.reader import Dataset, StoredEpisode
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.errors import missing_extra
from robodata_pipelines.storage.location import LocalLocation, Location, scratch_folder

_MOST_COPIED_BYTES = 2 << 30
_TIMEOUT_SECONDS = 1800
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class LoadResult:
    """Whether lerobot could load a dataset, and a sentence that says what it found."""

    installed: bool
    passed: bool
    message: str


class LerobotProcess(ExitStack):
    """Runs `lerobot_probe`. Importing lerobot takes seconds, so one process starts early and loads several datasets."""

    _process: "subprocess.Popen[str] | None" = None

    def start(self) -> None:
        if self._process and self._process.poll() is None:
            return
        folder, python = self.enter_context(scratch_folder()), os.environ.get("ROBODATA_LEROBOT_PYTHON", sys.executable)
        # -P keeps the script's folder off the import path.
        command = [python, "-P", str(Path(__file__).with_name("lerobot_probe.py"))]
        environment = os.environ | _OFFLINE | {"HF_DATASETS_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        self._log = folder / "log"
        with self._log.open("w") as log:
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, env=environment, text=True)
        self._process = process
        self.callback(process.communicate)
        self.callback(process.kill)

    def ask(self, *arguments: object) -> Any:
        """The probe's answer. Raises OSError with the end of its log if it fails, which ends the process."""
        self.start()
        process = self._process
        assert process
        assert process.stdin
        assert process.stdout
        (timer := threading.Timer(_TIMEOUT_SECONDS, process.kill)).start()
        try:
            with suppress(BrokenPipeError):
                print(json.dumps(arguments), file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return json.loads(answer)
            status = process.wait()
        finally:
            timer.cancel()
        lines = self._log.read_text(errors="replace").strip().splitlines()[-8:]
        raise OSError("\n".join(lines) if status > 0 else f"it crashed, or gave no answer in {_TIMEOUT_SECONDS} s.")


def load_in_lerobot(root: Location, whole: bool = False, process: LerobotProcess | None = None) -> LoadResult:
    """Loads the episodes in the last file of meta/episodes, or the `whole` dataset, in another process and offline.

    lerobot copies tables into a cache, and needs a bucket's files here. Where that is too much, it gets one episode.
    """
    paths = sorted(EPISODES + path for path in (root / EPISODES).walk() if path.endswith(".parquet"))
    dataset = Dataset(root, None if whole or len(paths) < 2 else paths[-1:])
    is_local, episodes = isinstance(root, LocalLocation), dataset.episodes
    copied = [path for path in _files_of(episodes) if path.endswith(".parquet") or not is_local]
    if sum(dataset.files[path].size for path in copied) > _MOST_COPIED_BYTES or not (is_local or dataset.is_partial):
        episodes = episodes[-1:]
    first, last = episodes[0].number, episodes[-1].number
    with scratch_folder() as folder, nullcontext(process) if process else LerobotProcess() as lerobot:
        place = _copy_of(dataset, episodes, folder / "dataset") if first or not is_local else root
        first_frame = dataset.first_frames[episodes[0].index]
        try:
            answer = lerobot.ask(str(place), *map(int, (first, last, first_frame)), len(dataset.info.videos))
        except OSError as error:
            return LoadResult(True, False, f"lerobot cannot load it: {error}")
    if not answer:
        remedy = missing_extra("lerobot", "The check")
        return LoadResult(False, False, f"lerobot is not installed, so this was not checked. {remedy}")
    frames = sum(episode.length for episode in episodes)
    summary = f"lerobot {answer['version']} opened {answer['episodes']} episodes and {answer['frames']} frames"
    if first:
        summary += f" (only episodes {first} to {last})" if first < last else f" (only episode {last})"
    if (answer["episodes"], answer["frames"]) != (len(episodes), frames):
        return LoadResult(True, False, f"{summary}, but there are {len(episodes)} and {frames}.")
    return LoadResult(True, True, f"{summary}, and read {answer['read']} of the frames.")


def _files_of(episodes: Sequence[StoredEpisode]) -> set[str]:
    videos = {span.file for episode in episodes for span in episode.videos.values()}
    return videos | {episode.data_file for episode in episodes}


def _copy_of(dataset: Dataset, episodes: Sequence[StoredEpisode], folder: Path) -> Location:
    """Only what lerobot needs for these episodes. Local files are linked."""
    copy, last = LocalLocation(folder), dataset.episode_files[-1]
    meta = [path for path in dataset.files if path.startswith("meta/") and path.count("/") == 1]
    for path in (*meta, last, *_files_of(episodes)):
        if isinstance(dataset.root, LocalLocation):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).symlink_to((dataset.root / path).resolved())
        else:
            (dataset.root / path).copy_to(copy / path)
    table = read_table(copy / last)
    # lerobot looks episodes up by position, so empty rows stand in for the earlier files'. This name sorts first.
    if earlier := episodes[-1].number + 1 - table.num_rows:
        columns = [pa.nulls(earlier, kind) for kind in table.schema.types]
        write_table(copy / f"{EPISODES}0/earlier.parquet", pa.table(columns, schema=table.schema))
    return copy
