"""What RLDS does not store of well-known datasets: their rates, and the keys that their trainers use.

| Of | The source |
|---|---|
| DROID | lerobot's `examples/port_datasets/port_droid.py`, openpi's `droid_rlds_dataset.py` |
| The other keys | OpenVLA's `oxe/configs.py` and `oxe/transforms.py`, openpi's `convert_libero_data_to_lerobot.py` |
| The other rates | any4lerobot's `oxe_utils/configs.py` |
| Turns | Bridge's own description of its action; `output_max` in robosuite's `osc_pose.json` |
| Colours | rlds_dataset_mod's `prepare_open_x.sh`, any4lerobot's `oxe_utils/transforms.py` |
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from robodata_pipelines.recordings.formats.rlds.description import Feature
from robodata_pipelines.recordings.model import Convention

_MOVE = "action/world_vector", "action/rotation_delta"
_RT1_ACTION = *_MOVE, "action/gripper_closedness_action"
_STATE, _BOTH_CAMERAS = ("observation/state",), ("observation/image", "observation/wrist_image")
_INSTRUCTIONS = (
    *("language_instruction", "language_instruction_2", "language_instruction_3"),
    "observation/natural_language_instruction",
)
_EMBEDDING = re.compile(r"(language|instruction)\w*_embedding", re.IGNORECASE)

CONVENTIONS = (
    (
        r"droid.*|r2d2.*",
        Convention(
            "DROID",
            fps=15,
            state=("observation/joint_position", "observation/gripper_position"),
            action=("action_dict/joint_position", "action_dict/gripper_position"),
            success=("file_path", "/success/"),
        ),
    ),
    (r"bridge.*", Convention("Bridge", 5, _STATE, ("action",), turn=("euler_xyz", 1))),
    (r"bridge.*", Convention("Bridge in Open X", 5, _STATE, (*_MOVE, "action/open_gripper"))),
    (
        r"fractal20220817_data",
        Convention("RT-1", 3, ("observation/base_pose_tool_reached", "observation/gripper_closed"), _RT1_ACTION),
    ),
    # The shards of libero_10_no_noops are named liber_o10.
    (r"liber_?o.*", Convention("LIBERO", 20, _STATE, ("action",), turn=("rotvec", 0.5))),
    (r"berkeley_autolab_ur5", Convention("Berkeley UR5", 5, action=_RT1_ACTION, bgr=("observation/hand_image",))),
    (r"stanford_hydra.*", Convention("Stanford HYDRA", 10, bgr=_BOTH_CAMERAS)),
    (r"utaustin_mutex", Convention("MUTEX", 20, bgr=_BOTH_CAMERAS)),
    (r"berkeley_fanuc_manipulation", Convention("Berkeley Fanuc", 10, bgr=_BOTH_CAMERAS)),
)
"""The first applies whose pattern fits the name in dataset_info.json, and whose state and action are there."""


def convention_for(dataset: str, features: Sequence[Feature]) -> Convention:
    """One without a name, if the dataset is not known."""
    steps = {feature.key: feature for feature in features if feature.is_per_step}
    named = (each for pattern, each in CONVENTIONS if re.fullmatch(pattern, dataset))
    known = next((each for each in named if {*each.state, *each.action} <= steps.keys()), Convention())
    return replace(
        known,
        bgr=tuple(key for key in known.bgr if key in steps and not _is_corrected(steps[key])),
        tasks=tuple(key for key in _INSTRUCTIONS if key in steps),
        embeddings=tuple(filter(_EMBEDDING.search, steps)),
    )


def _is_corrected(camera: Feature) -> bool:
    """`prepare_open_x.sh` keeps a dataset's name, corrects its colours, and shrinks larger pictures to these."""
    return camera.shape == (256, 256, 3) and camera.encoding == "jpeg"
