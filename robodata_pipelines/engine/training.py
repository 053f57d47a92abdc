"""The command that trains ACT on a dataset, or what stands in its way."""

import json
import shlex
from collections.abc import Mapping

from robodata_pipelines.dataset.features import ACTION, STATE, Feature
from robodata_pipelines.remarks import Remark, about, warning


def _cameras(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """None, unless the dataset also has the action and the state that ACT needs."""
    pictures = {
        name: feature for name, feature in features.items() if feature.is_picture and {ACTION, STATE} <= {*features}
    }
    return {
        name: feature for name, feature in pictures.items() if not feature.is_depth and name.startswith("observation.")
    }


def obstacles(features: Mapping[str, Feature]) -> list[Remark]:
    """lerobot normalises in a feature's own type, and drops the axis of one that is a single value."""
    remarks = []
    for name in (ACTION, STATE) if _cameras(features) else ():
        shape, dtype = features[name].shape, features[name].dtype
        if not dtype.startswith("float"):
            fault, setting = f"is {dtype}, which lerobot normalises wrongly", "{dtype: float32}"
        elif len(shape) != 1 or shape[0] < 2:
            fault, setting = (
                f"has the shape {list(shape)}, and ACT needs a vector of two or more values",
                "{from: [KEY, KEY]}",
            )
        else:
            continue
        text = f"{fault}. So there is no training command until you set `features: {{{name}: {setting}}}`."
        remarks.append(about(name, warning("untrainable", text, features=[name])))
    return remarks


def train_command(features: Mapping[str, Feature], repo: str, root: str) -> str | None:
    """lerobot takes every observation as an input, and fails on depth, flags and arrays. Then the inputs are listed."""
    if not (cameras := _cameras(features)):
        return None
    words = ["lerobot-train", f"--dataset.repo_id={repo}", f"--dataset.root={root}"]
    words += ["--policy.type=act", "--policy.push_to_hub=false"]
    others = (
        feature
        for name, feature in features.items()
        if name not in cameras and (feature.is_picture or name.startswith("observation."))
    )
    if not all(feature.dtype.startswith("float") and len(feature.shape) == 1 for feature in others):
        inputs = {STATE: {"type": "STATE", "shape": features[STATE].shape}}
        for name, camera in cameras.items():
            shape = camera.shape if camera.shape[0] == 3 != camera.shape[2] else (3, *camera.shape[:2])
            inputs[name] = {"type": "VISUAL", "shape": shape}
        words.append(f"--policy.input_features={json.dumps(inputs)}")
    return shlex.join(words)
