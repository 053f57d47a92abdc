"""The script that `lerobot_check` runs. It is the only code that imports lerobot, and it imports nothing of ours."""

import importlib.metadata
import importlib.util
import json
import sys


def probe(root: str, whole: bool) -> dict[str, object]:
    if importlib.util.find_spec("lerobot") is None:
        return {}
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    try:
        import torchcodec.decoders  # noqa: F401 (fails without the system's FFmpeg)

        backend = "torchcodec"
    except (ImportError, RuntimeError, OSError):
        backend = "pyav"
    dataset = LeRobotDataset("local/check", root=root, episodes=None if whole else [0], video_backend=backend)
    last = len(dataset) - 1
    indices = sorted({last * step // 8 for step in range(9)})
    for index in indices:
        item = dataset[index]
        absent = [name for name in dataset.features if item.get(name) is None and not name.startswith("language_")]
        if absent or int(item["index"]) != index or not isinstance(item["task"], str):
            raise ValueError(
                f"Frame {index} came back with index {item['index']}, task {item['task']!r}, lacking {absent}"
            )
    version = importlib.metadata.version("lerobot")
    return {
        "version": version,
        "episodes": dataset.num_episodes,
        "frames": len(dataset.hf_dataset),
        "read": len(indices),
    }


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1], sys.argv[2] == "whole")))
