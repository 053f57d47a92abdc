"""What particular recorders call things that the general rules know under other names."""

import posixpath
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import yaml

from robodata_pipelines.recordings.model import NO_CONVENTION, Convention

_RH20T = re.compile(r"transformed/(?P<file>\w+)/(?P<serial>[^/]+)(?P<key>/.*)?")
_LIMBS = ("left_arm", "right_arm", "left_ee", "right_ee", "body")
_ARMS = ("arms/left", "arms/right")
_CONVENTIONS = {
    ("control", "joint_positions"): Convention("GELLO", state=("joint_positions",), action=("control",)),
    ("idx", "states/left_arm/qpos"): Convention(
        "Unitree",
        state=tuple(f"states/{limb}/qpos" for limb in _LIMBS),
        action=tuple(f"actions/{limb}/qpos" for limb in _LIMBS),
    ),
    ("obs/arms/left/state/qpos", "obs/lifter/elevation"): Convention(
        "OpenArm", state=(*(f"obs/{arm}/state/qpos" for arm in _ARMS), "obs/lifter/elevation")
    ),
    ("tcp_base/tcp", "gripper/gripper_info"): Convention("RH20T", state=("tcp_base/tcp", "gripper/gripper_info")),
}
"""By the keys that show the recorder."""


def convention_for(keys: Collection[str]) -> Convention:
    return next((usual for shown, usual in _CONVENTIONS.items() if all(key in keys for key in shown)), NO_CONVENTION)


def keys_for(keys: Collection[str]) -> dict[str, str]:
    """The new name of each key that gets one. It is empty for a key that only repeats another."""
    new = {key: key.replace("colors", "images", 1) for key in keys if key.startswith("colors/")}  # Unitree
    # BridgeData's policy_out.pkl has the command in two more forms, which no policy may see.
    new |= {key: f"action/{key}" for key in ("new_robot_transform", "delta_robot_transform") if key in keys}
    # RH20T repeats the robot's values at the times of each camera.
    copies = [match for key in keys if (match := _RH20T.fullmatch(key))]
    if serial := min((match["serial"] for match in copies if match["file"] == "tcp_base"), default=""):
        for match in copies:
            is_kept = match["serial"] == serial and match["file"] != "high_freq_data"
            new[match[0]] = match["file"] + (match["key"] or "") if is_kept else ""
    return new


def notes_from(notes: Mapping[str, Any]) -> dict[str, Any]:
    """The rate and the task."""
    found = {"fps": _at(notes, "info", "image", "fps"), "task": _at(notes, "text", "goal") or notes.get("texts")}
    return {key: value for key, value in found.items() if value}


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


@lru_cache(4)
def _parsed(content: bytes) -> Any:
    try:
        return yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise ValueError from error


def yaml_note(content: bytes, recording: str) -> dict[str, Any]:
    """Its single values. OpenArm's metadata.yaml also lists the episodes, each with its result and its task."""
    document = parsed if isinstance(parsed := _parsed(content), dict) else {}
    episodes, tasks = (value if isinstance(value := document.get(key), list) else [] for key in ("episodes", "tasks"))
    name = posixpath.basename(recording)
    own: dict[str, Any] = next(
        (each for each in episodes if isinstance(each, dict) and str(each.get("id")) == name), {}
    )
    prompt = next((_at(task, "prompt") for number, task in enumerate(tasks) if number == own.get("task_index")), None)
    values = ({"prompt": prompt} | document | own).items()
    return {str(key): value for key, value in values if isinstance(value, str | int | float)}
