"""A loop over tensorflow-datasets into lerobot's default writer, with the features that robodata writes.

It is timed after the imports. TensorFlow comes from the `packages` of another environment.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np


def frame_of(step: dict, has_succeeded: bool) -> dict:
    seen, sent = step.pop("observation"), step.pop("action_dict")
    frame = {f"observation.{'images.' * ('image' in key)}{key}": value for key, value in seen.items()}
    frame |= {f"action.{key}": value for key, value in sent.items()}
    frame |= {f"extra.{key}": value for key, value in step.items()}
    for name, group in (("observation.state", seen), ("action", sent)):
        frame[name] = np.concatenate([group["joint_position"], group["gripper_position"]])
    frame["next.success"] = has_succeeded & step["is_last"]
    for name, value in frame.items():
        is_text = isinstance(value, bytes)
        frame[name] = value.decode() if is_text else np.atleast_1d(np.float32(value) if value.dtype == float else value)
    return frame


def feature_of(name: str, value: str | np.ndarray) -> dict:
    if "images" in name:
        return {"dtype": "video", "shape": value.shape, "names": ["height", "width", "channels"]}
    dtype, shape = ("string", (1,)) if isinstance(value, str) else (value.dtype.name, value.shape)
    return {"dtype": dtype, "shape": shape, "names": None}


def main(packages: str, source: str, root: str, report: str) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    sys.path.append(packages)
    import tensorflow  # noqa: F401  tensorflow-datasets would load it only once the clock runs.
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    started, dataset = time.perf_counter(), None
    for episode in tfds.builder_from_directory(source).as_dataset(split="train"):
        has_succeeded = b"/success/" in episode["episode_metadata"]["file_path"].numpy()
        for step in episode["steps"].as_numpy_iterator():
            frame = frame_of(step, has_succeeded)
            if dataset is None:
                features = {name: feature_of(name, value) for name, value in frame.items()}
                dataset = LeRobotDataset.create("local/peer", 15, features, root, image_writer_threads=4)
            dataset.add_frame(frame | {"task": frame["extra.language_instruction"]})
        dataset.save_episode()
    dataset.finalize()
    Path(report).write_text(json.dumps(time.perf_counter() - started))


if __name__ == "__main__":
    main(*sys.argv[1:])
