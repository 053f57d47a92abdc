"""What a key's name says of its meaning, and the feature name that follows from it."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal

from robodata_pipelines.recordings.ordering import natural

Role = Literal["action", "observation", "outcome", "next", "extra"]


def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


METADATA_GROUP = _regex(r"meta|metadata|additional_info|config|settings|attrs")
STATIC = _regex(r"intrinsic|extrinsic|calib|distortion|(^|_)names$|^initial_state/|^compress_len$")
RESERVED = ("timestamp", "frame_index", "episode_index", "index", "task_index", "task")
_OBSERVATIONS = _regex(r"(obs|observations?)([/.]|$)")
_ACTION = _regex(r"(actions?|acts?|master|leader)([/._]|$)|[^/]*_actions?$|.*/actions?$")
_CLOCK = _regex(r"(^|[/._])(time|times|timestamps?|stamp|t|mask|valid|is_pad)(_n?s|_ms)?$")
_NOT_A_COMMAND = _regex(r"(prev|previous|last|past)_|joint_action/")
_NEXT = _regex(r"next[_./]((obs|observations?)[/.](?=.))?")
_EXTRA = _regex(
    r"(env_states?|sim_states?|simulator_states?|mujoco_states?|initial_state|infos?|\w+_infos?|privileged\w*|debug)(/|$)"
    r"|(time|times|timestamps?|time_?stamps?|t|steps?|index|frame_index|task_index|is_first|is_last|first|seed|stage"
    r"|discounts?|returns?|rtg|interventions|episode|episode_\w+|(ep|traj|demo)_(index|idx|id)|\w*demo_end_pose)$"
)
_OUTCOMES = {
    "next.reward": _regex(r"(next[._/])?(rewards?|rews?)"),
    "next.done": _regex(r"(next[._/])?(is_)?(dones?|terminals?|terminated|terminations?)"),
    "next.truncated": _regex(r"(next[._/])?(is_)?(truncated|truncations?|timeouts?)"),
    "next.success": _regex(r"(next[._/])?(is_)?(success|successes)"),
}
_PICTURE_GROUP = _regex(r"(rgb_|depth_|color_)?(images?|imgs?)(_depth)?|sensor_data|vision|cameras?|videos|depths?|rgb")
_PICTURE_LEAF = _regex(r"rgb|colou?rs?|images?|img|depths?|frames|data")

_COUNTER = _regex(
    r"(^|[/._])(index|indices|idx|ids?|count|counter|seq|sequence|steps?|frames?|ticks?|n?secs?|nanosecs?)$"
)
_STEP_COUNTER = _regex(
    r"(^|[/._])((frame|step|sample|row|msg|message)_?(index|idx|id|count|counter|num|number|no)|(time_?)?steps?|frame|seq)$"
    r"|(^|/)(index|idx|counter)$"
)
_PAST = _regex(r"\b(prev|previous|last|past)\b")
_MEASURED = _regex(r"\b(actual|measured|feedback)\b")
_ROBOT = r"(joints?|q|dq|qpos|qvel|ee|eef|tcp|gripper|cartesian|arm|pose|vel|velocity|velocities|torques?|state)"
_TRUE_ROLES: dict[Role, re.Pattern[str]] = {
    "extra": _regex(
        r"\b(success(es|ful)?|succeeded|fail(ed|ures?)?|outcomes?|rewards?|returns?|rtg|dones?|terminals?|terminated"
        r"|terminations?|truncated|truncations?|timeouts?|is last|privileged|datagen info)\b"
    ),
    "next": _regex(r"\b(next|future)\b"),
    "action": _regex(
        r"\b(actions?|acts?|cmds?|commands?|commanded|ctrl|controller info|set ?points?|lead|leader|master|teleop\w*"
        r"|operator|gello|space ?mouse|joystick|joy|gamepad|vr|oculus|goal (joints?|qpos|gripper))\b"
        r"|\bcontrols?$|\bcmd|\bq(target|des|cmd)|\b(joints?|gripper) goal\b|\bdesired pos"
        rf"|^(?!.*\b(obj|object|cube|goal)\b)(?=.*\b(targets?|desired|des|ref|reference)\b).*\b{_ROBOT}\b"
    ),
}
"""By role: the words in a key that say that the robot did not know its values at that step."""
EPISODE_WORD = _regex(r".*(demo|demonstration|traj|trajectory|episode|rollout|trial)|ep|run|take|seq|sequence|try")
_GENERIC_WORD = _regex(
    r"compressed\w*|image_\w+|image|images|raw|data|h26[45]|ffmpeg|video|foxglove|jpe?g|png|colou?r|rgb"
)
_ALOHA_JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")

STATE_RULES: tuple[tuple[str, ...], ...] = (
    ("state",),
    ("qpos",),
    ("agent/qpos",),
    ("joint_action/vector",),
    ("puppet/joint_position",),
    ("puppet/joint_position_*",),
    ("ee_states", "gripper_states"),
    ("robot?_eef_pos", "robot?_eef_quat", "robot?_gripper_qpos"),
    ("robot?_eef_pos", "robot?_eef_rot_axis_angle", "robot?_gripper_width"),
    ("robot_state/joint_positions", "robot_state/gripper_position"),
    *(
        (name,)
        for name in (
            *("states", "agent_pos", "proprio", "robot_state", "joint_pos", "joint_positions", "joint_position"),
            *("joint_states", "joint_state", "joint_angles", "joints", "robot_eef_pose", "observation", ""),
            *("state_*", "state/*", "left_state right_state", "*/joint_pos", "*/qpos"),
        )
    ),
)
"""The first rule whose patterns all match forms `observation.state`. Patterns apply below the observation group."""
ACTION_RULES: tuple[tuple[str, ...], ...] = (
    ("action",),
    ("actions",),
    ("act acts",),
    ("master/joint_position",),
    ("master/joint_position_*",),
    ("action/joint_position", "action/gripper_position"),
    ("action/* actions/*",),
    ("action_* actions_* action.*",),
    ("*_action *_actions",),
    ("*/action */actions",),
)
_RULES = {"action": ACTION_RULES, "observation": STATE_RULES}


@lru_cache(4096)
def outcome(key: str) -> str | None:
    return next((name for name, pattern in _OUTCOMES.items() if pattern.fullmatch(key)), None)


@lru_cache(4096)
def role(key: str, simulated: bool = False) -> Role:
    """`simulated` says that a key `states` is the simulator's, as it is where observations have a group."""
    if outcome(key):
        return "outcome"
    if _NEXT.match(key):
        return "next"
    if _OBSERVATIONS.match(key):
        return "observation"
    if _EXTRA.match(key) or (simulated and key.split("/")[0] == "states"):
        return "extra"
    return "action" if _ACTION.match(key) and not _NOT_A_COMMAND.match(key) else "observation"


def words_in(name: str) -> str:
    """With a space between them: `arm_2/isDone` is `arm is Done`."""
    return re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip()


@lru_cache(4096)
def true_role(key: str) -> Role | None:
    """For a key that lies among the observations: its true role, if it is a command, an outcome or of a later step."""
    words = words_in(_inner(key))
    if _NOT_A_COMMAND.match(key) or _MEASURED.search(words) or _PAST.search(words.replace("is last", "")):
        return None
    return next((kind for kind, pattern in _TRUE_ROLES.items() if pattern.search(words)), None)


def is_clock(key: str) -> bool:
    return bool(_regex(r"(^|[/._])(time|times|time_?stamps?|stamp|t)(_[num]?s|_secs?)?$").search(key))


@lru_cache(4096)
def clock_owner(key: str) -> str | None:
    """For a clock: the key or the group that its name says it times, which may be empty. None for any other key."""
    if match := re.fullmatch(r"(.*/)?time_?stamps?/(.+)", key, re.IGNORECASE):
        return (match[1] or "") + match[2]
    if match := re.fullmatch(r"(.*/)?time_?stamps?_(?!(?:[num]?s|n?secs?|seconds)$)([a-z].*)", key, re.IGNORECASE):
        return (match[1] or "") + match[2]
    words = r"(?:time_?stamps?|times?|stamps?|ts|t)(?:_(?:[num]?s|secs?))?"
    match = re.fullmatch(rf"(?:(.*?)[/._])?{words}(_\d+)?", key, re.IGNORECASE)
    return match and (match[1] or "") + (match[2] or "" if match[1] else "")


def is_clock_or_counter(key: str, dtype: str) -> bool:
    """Whether an array is a clock or a counter. One of floats that is called `index` is a finger."""
    return is_clock(key) or (bool(_COUNTER.search(key)) and not dtype.startswith("float"))


def is_bookkeeping(key: str, dtype: str) -> bool:
    """Whether a single number is plainly a clock or counts the rows. A policy that saw it would learn by the clock."""
    counts = _STEP_COUNTER.search(key) and not (dtype.startswith("float") and key.lower().endswith("index"))
    return dtype != "bool" and (is_clock(key) or clock_owner(key) is not None or bool(counts))


def joint_names(key: str, widths: Mapping[str, int]) -> tuple[str, ...]:
    """The names of an array's values, where its recorder fixes them. `widths` are those of the episode's vectors."""
    is_aloha = widths.get("observations/qpos") == widths.get("action") == 14
    if is_aloha and key in ("action", "observations/qpos", "observations/qvel", "observations/effort"):
        return tuple(f"{side}_{joint}" for side in ("left", "right") for joint in _ALOHA_JOINTS)
    if key == "joint_action/vector":  # RoboTwin
        arms = {side: range(widths.get(f"joint_action/{side}_arm", 0)) for side in ("left", "right")}
        by_side = ((*(f"{side}_joint_{n}" for n in arm), f"{side}_gripper") for side, arm in arms.items())
        return tuple(name for names in by_side for name in names)
    if key == "actions" and "obs/ee_states" in widths:  # LIBERO
        return ("x", "y", "z", "rotation_x", "rotation_y", "rotation_z", "gripper")
    return ()


@lru_cache(4096)
def is_signal(key: str) -> bool:
    """Whether a key's name fits the action or the state, or a piece of one."""
    rules = _RULES.get(role(key), ())
    return not is_clock(key) and any(_fits(_inner(key), pattern) for rule in rules for pattern in rule)


def holds_signal(key: str, dtype: str) -> bool:
    """The same, but no counter, as `action/index` may be."""
    return is_signal(key) and not is_clock_or_counter(key, dtype)


def has_observation_group(keys: Sequence[str]) -> bool:
    return any(_OBSERVATIONS.match(key) for key in keys)


def names_content(group: str) -> bool:
    """Whether a group's name says what is in it, so that it is neither an episode nor a mere wrapper."""
    names = r"obs|observations?|next_obs\w*|actions?|states?|env_states|infos?|puppet|master|joint_action|mask"
    return bool(re.fullmatch(names, group, re.IGNORECASE) or _PICTURE_GROUP.fullmatch(group))


@lru_cache(4096)
def is_core(key: str) -> bool:
    """Whether a key must have a row for each step, so that other lengths are damage."""
    if role(key) == "observation":
        return any(_fits(_inner(key), rule[0]) for rule in STATE_RULES if len(rule) == 1 and "*" not in rule[0])
    return key.lower() in ("action", "actions") or outcome(key) in ("next.reward", "next.done")


def is_core_signal(key: str) -> bool:
    """The same, but only a state or an action, and no reward or `done`."""
    return is_core(key) and not outcome(key)


def step_count(rows: Mapping[str, int]) -> int:
    """The number of steps: that of the actions or rewards, or else the most common number of rows."""
    actions = [count for key, count in rows.items() if is_core(key) and role(key) == "action"]
    results = [count for key, count in rows.items() if role(key) == "action" or outcome(key) == "next.reward"]
    core = [count for key, count in rows.items() if is_core(key)]
    counts = Counter(actions or results or core or [n for n in rows.values() if n > 1] or rows.values())
    return max(counts, key=lambda count: (counts[count], count))


def pick(kind: Role, keys: Sequence[str]) -> list[str]:
    """The keys of the first rule that applies. With several robots, each one's arrays stay together."""
    keys = [key for key in keys if not _CLOCK.search(key)]
    for rule in _RULES[kind]:
        matches = [sorted((key for key in keys if _fits(_inner(key), pattern)), key=natural) for pattern in rule]
        if all(matches) and len({len(fitting) for fitting in matches}) == 1:
            return [key for group in zip(*matches, strict=True) for key in group]
    return []


def _fits(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key.lower(), pattern) for pattern in patterns.split(" "))


def _inner(key: str) -> str:
    return _OBSERVATIONS.sub("", key, count=1) if _OBSERVATIONS.match(key) else key


def _dotted(key: str) -> str:
    return re.sub(r"[\\\x00-\x1f{}]", "_", key).replace("/", ".").strip(".")


def without_image(name: str) -> str:
    """lerobot demands picture-shaped statistics of any feature with this word in its name."""
    return re.sub("images?", "pixels", name)


def number_name(key: str, kind: Role) -> str:
    if kind == "outcome":
        return outcome(key) or key
    if kind == "next":
        key = _NEXT.sub("", _inner(key), count=1)
    elif kind == "action":
        key = re.sub(r"^actions?[/._](?=.)", "", _inner(key))
    elif kind == "observation":
        key = _inner(key) or key
    return without_image(f"{kind}.{_dotted(key)}")


def full_name(key: str, kind: Role) -> str:
    """A name from the whole key, for when the short one is taken."""
    return without_image(f"{'next' if kind == 'outcome' else kind}.{_dotted(key)}")


def camera_name(key: str) -> str:
    """`observations/images/top` and `obs/sensor_data/top/rgb` are both `top`."""
    *groups, leaf = re.split("[/.]", _inner(key) or key)
    groups = [group for group in groups if not _PICTURE_GROUP.fullmatch(group)]
    return _dotted("_".join(groups if groups and _PICTURE_LEAF.fullmatch(leaf) else [*groups, leaf]))


def depth_name(key: str) -> str:
    camera = re.sub(r"_?depths?(_?(image|map|img)s?)?", "", camera_name(key), flags=re.IGNORECASE).strip("_")
    return without_image(f"observation.depth.{camera}".rstrip("."))


def without_number(name: str) -> str | None:
    """None if the name does not end in a number."""
    numbered = re.fullmatch(r"(.*?)[\s_-]*\d+", name)
    return numbered[1] if numbered else None


def is_episode_name(name: str) -> bool:
    starts_so = EPISODE_WORD.fullmatch(name.split("_")[0]) and re.search(r"\d", name)
    return bool(EPISODE_WORD.fullmatch(without_number(name) or "") or starts_so)


def specificity(pattern: str) -> tuple[bool, int]:
    """Sorts the entries of a setting that apply to one thing, so that the last is the one that wins."""
    return "*" not in pattern, len(pattern)


def short_key(key: str) -> str:
    """`wrist/color/image_raw/compressed` is `wrist`, and its depth `wrist/depth`."""
    words = [word for word in key.split("/") if not _GENERIC_WORD.fullmatch(word)] or ["camera"]
    return "/".join("depth" if "depth" in word.lower() and place else word for place, word in enumerate(words))
