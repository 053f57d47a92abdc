"""What an episode's action and state say of it: its identity, whatever its file is called, and when it moves."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import arms, roles
from robodata_pipelines.recordings.kinds import apparent_kind
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.streams import StreamReader

WIDEST = 1024
"""A feature with more values in a row is no signal."""
_CORE = ("action", "actions"), ("observation.state", "state")
"""With the names that datasets for openpi have."""
_BAG_SUFFIX = "-bag"
_SHARE = 0.02
"""A joint has left its rest when it is this share of its range away, and clear of its noise."""
_NOISE_WIDTH = 6
"""In standard deviations: how far noise alone takes a joint from its rest."""
_WINDOW_SECONDS, _RUN_UP_SECONDS = 0.5, 1
_FEW_LEVELS = 3


def signals_among(keys: Mapping[str, str]) -> list[str]:
    """Of the small numeric features, each with its source key. Keys count too, so that `rename` changes no identity."""
    core: list[str] = []
    for names in _CORE:
        by_key = (name for wanted in names for name, key in keys.items() if key == wanted)
        core += [names[0]] if names[0] in keys else [*by_key][:1]
    return core or sorted(name for name, key in keys.items() if roles.is_signal(key)) or list(keys)


def identity_of(signals: list[Array]) -> str:
    """Two words: of the first signal that changes, and of all. Sorted rows make the order of the joints no matter."""
    with np.errstate(over="ignore"):
        rows = [np.sort(np.nan_to_num(signal.astype("<f4")) + np.float32(0), axis=1) for signal in signals]
    words = [Hasher(values.tobytes()).hexdigest()[:16] for values in rows]
    first = next((word for word, values in zip(words, rows, strict=True) if (values != values[0]).any()), words[0])
    return f"{first}-{fingerprint(words)[:16]}"


def recorded_signals(streams: Sequence[Stream], simulated: bool) -> list[list[Stream]]:
    """The streams of a recording's action, and of its state. No setting has a say.

    Never let it choose others for the same recording: stored decisions would lapse, and held-out episodes would leak.
    """
    small = {stream.key: stream for stream in streams if stream.rows and is_small(stream)}
    counted = [key for key, stream in small.items() if not roles.is_clock_or_counter(key, stream.dtype)]
    if topics := [stream for stream in small.values() if stream.role]:
        groups = [[arm.key for arm in arms.arm_topics(names[0], topics)] for names in _CORE]
        counted = [key for key in counted if small[key].role.startswith("joint")] or counted
    else:
        simulated = simulated or roles.has_observation_group([stream.key for stream in streams])
        observed = [key for key in counted if roles.role(key, simulated) == "observation" and not roles.true_role(key)]
        actions = [key for key in counted if roles.role(key, simulated) == "action"]
        groups = [roles.pick("action", actions), roles.pick("observation", observed)]
    groups = [*filter(None, groups)] or [[key] for key in sorted(counted or small)]
    return [[small[key] for key in keys] for keys in groups]


def is_small(stream: Stream) -> bool:
    return stream.form == "array" and math.prod(stream.shape) <= WIDEST and apparent_kind(stream) == "numeric"


def read_identity(signals: Sequence[Sequence[Stream]], reader: StreamReader) -> str:
    """Of every row that they store, but for a state's row after the last action. Empty without signals."""
    arrays = []
    for streams in signals:
        counts = [stream.rows - (stream.rows == signals[0][0].rows + 1) for stream in streams]
        parts = [
            reader.values(stream, range(rows)).reshape(rows, -1) for stream, rows in zip(streams, counts, strict=True)
        ]
        if len(set(counts)) > 1:
            parts = [np.concatenate([np.sort(part, axis=1).ravel() for part in parts])[:, None]]
        arrays.append(np.hstack(parts))
    return identity_of(arrays) + _BAG_SUFFIX * bool(signals[0][0].role) if arrays else ""


def is_of_a_bag(identity: str) -> bool:
    """Whether it is of a bag's messages. Formats 1 and 2 took the paired rows instead."""
    return identity.endswith(_BAG_SUFFIX)


def take_of(identity: str) -> str:
    """Its first word, which decides the side of a holdout."""
    return identity.partition("-")[0]


def motion(signals: list[Array], rate: float) -> tuple[int, int] | None:
    """The last row before an episode's motion and the first after it, or None if nothing moves."""
    rows = len(signals[0])
    # Many recorders start with a stale reading, from before the robot was reset.
    fresh = [signal[1:] for signal in signals] if rows > 2 else signals
    if (first := last_still_row(fresh, rate)) is None:
        return None
    first += first > 0
    last = rows - 1 - (last_still_row([signal[::-1] for signal in fresh], rate) or 0)
    return (first, last) if first < last else (0, rows - 1)


def last_still_row(signals: list[Array], rate: float) -> int | None:
    """The row before the first with motion, or None. Signals are (row, joint). For its end, pass them backwards."""
    rows = [_leaves_rest(joint, noise, rate) for signal in signals for joint, noise in _moving(signal, rate)]
    return min((row for row in rows if row is not None), default=None)


def moving_joints(signal: Array, rate: float) -> list[Array]:
    return [joint for joint, _ in _moving(signal, rate)]


def _moving(signal: Array, rate: float) -> list[tuple[Array, float]]:
    """The joints that do more than their own noise would, whatever their units, each with its standard deviation."""
    joints = []
    for joint in signal.T.astype(np.float64):
        if len(known := np.flatnonzero(np.isfinite(joint))) > 1:
            joints.append(joint if len(known) == len(joint) else np.interp(np.arange(len(joint)), known, joint[known]))
    joints = [joint for joint in joints if np.ptp(joint) > 0]
    widest = max((float(np.ptp(joint)) for joint in joints), default=0)
    noises = [(joint, _noise(joint, widest)) for joint in joints]
    beyond_noise = [(joint, noise) for joint, noise in noises if np.ptp(joint) > 2 * _NOISE_WIDTH * noise]
    return [(joint, noise) for joint, noise in beyond_noise if not _only_wanders(joint, widest, rate)]


def _noise(joint: Array, widest: float) -> float:
    """From second differences, in which smooth motion all but cancels. An encoder's flicker counts as noise too."""
    steps = np.diff(joint)
    bends = np.abs(np.diff(steps))
    noise = 1.4826 * float(np.median(bends)) / math.sqrt(6) if len(bends) > 4 else 0
    tick, span = float(np.abs(steps[steps != 0]).min()), float(np.ptp(joint))
    signs = np.sign(steps[steps != 0])
    turns = int((signs[1:] != signs[:-1]).sum())
    if span > (_FEW_LEVELS + 0.5) * tick:
        # One that goes straight has steps, but no flicker.
        return max(noise, tick / 4 * (turns > 1))
    # A gripper that is open or shut has as few values as a joint at rest. But it jumps far, and seldom.
    is_tiny = span < _SHARE / 4 * max(float(np.abs(joint).max()), widest * (turns > 2))
    return span if is_tiny or turns > max(6, len(joint) / 10) else 0


def _only_wanders(joint: Array, widest: float, rate: float) -> bool:
    """Filtered noise is smooth. But it is never still, and it is small beside the joints that do move."""
    size = max(2, min(round(_WINDOW_SECONDS * rate), len(joint) // 8))
    windows = np.ptp(joint[: len(joint) // size * size].reshape(-1, size), axis=1)
    return bool(np.ptp(joint) < _SHARE * widest and np.ptp(joint) < 20 * np.quantile(windows, 0.25))


def _leaves_rest(joint: Array, noise: float, rate: float) -> int | None:
    rest = np.median(joint[:5]) if np.ptp(joint[:5]) <= _NOISE_WIDTH * noise else joint[0]
    away = np.abs(joint - rest)
    beyond = np.flatnonzero(away > max(_NOISE_WIDTH * noise, _SHARE * np.ptp(joint)))
    if not len(beyond):
        return None
    # A gentle start is under way before it is beyond doubt.
    row = int(beyond[0])
    earliest = max(0, row - max(2, round(_RUN_UP_SECONDS * rate)))
    while row > earliest and away[row] > 2 * noise and away[row - 1] <= away[row] + 2 * noise:
        row -= 1
    return row
