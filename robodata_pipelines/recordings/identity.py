"""Tells episodes apart by their action and state, whatever their files are called."""

from collections.abc import Mapping

import numpy as np

from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings import roles

WIDEST = 1024
"""A feature with more values in a row is no signal."""
_CORE = ("action", "actions"), ("observation.state", "state")
"""With the names that datasets for openpi have."""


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


def take_of(identity: str) -> str:
    """Its first word, which decides the side of a holdout."""
    return identity.partition("-")[0]
