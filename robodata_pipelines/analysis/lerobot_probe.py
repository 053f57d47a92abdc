"""The script that `load_in_lerobot` runs. It is the only code that imports lerobot, and it imports nothing of ours."""

import gc
import importlib.metadata
import importlib.util
import json
import os
import sys
from contextlib import suppress


def probe(root: str, first: int, last: int, first_frame: int, videos: int) -> dict[str, object]:
    """Loads the episodes from `first` to `last`, which ends the dataset."""
    if importlib.util.find_spec("lerobot") is None:
        return {}
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    class Checked(LeRobotDataset):  # type: ignore[misc]
        """Given `episodes`, 0.4.4 maps each row's index after this check, slowly. Only `delta_timestamps` needs it."""

        def _check_cached_episodes_sufficient(self) -> object:
            is_sufficient = super()._check_cached_episodes_sufficient()
            self.episodes: list[int] | None = None
            return is_sufficient

    backend = "pyav"
    with suppress(ImportError, RuntimeError, OSError):
        if videos:
            import torchcodec.decoders  # noqa: F401 (fails without the system's FFmpeg)

            backend = "torchcodec"
    gc.freeze()
    gc.enable()
    episodes = list(range(first, last + 1)) if first else None
    dataset = Checked("local/check", root=root, episodes=episodes, video_backend=backend)
    dataset.episodes = episodes
    rows = sorted({(len(dataset) - 1) * step // 8 for step in range(9)})
    for row in rows:
        item, index = dataset[row], first_frame + row
        absent = [name for name in dataset.features if item.get(name) is None and not name.startswith("language_")]
        if absent or int(item["index"]) != index or not isinstance(item["task"], str):
            fault = f"came back with index {item['index']}, task {item['task']!r}, lacking {absent}"
            raise ValueError(f"Frame {index} {fault}")
    version = importlib.metadata.version("lerobot")
    return {"version": version, "episodes": dataset.num_episodes, "frames": len(dataset.hf_dataset), "read": len(rows)}


if __name__ == "__main__":
    # Collecting garbage while torch is imported, and unloading it at the end, are much of this script's time.
    gc.disable()
    # Whatever lerobot prints goes to the log, and only answers go back.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if importlib.util.find_spec("lerobot"):
        importlib.import_module("lerobot.datasets.lerobot_dataset")
    for line in sys.stdin:
        print(json.dumps(probe(*json.loads(line))), file=answers, flush=True)
    os._exit(0)
