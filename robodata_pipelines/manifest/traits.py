"""What is worked out once from an episode's rows, and stored with them. Findings and reviews need nothing more."""

import base64
import binascii
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robodata_pipelines.pixels import Array

PROFILE = ("low", "high", "mean", "std", "gap", "gap_frame")
"""Of each joint of the action. `gap` is the furthest that the state stays from it, and `gap_frame` is when."""


@dataclass(frozen=True, slots=True)
class Anomaly:
    """Something that may be wrong in one feature of an episode."""

    kind: str
    feature: str
    detail: str = ""
    frame: int | None = None
    dimension: int | None = None


@dataclass(frozen=True, slots=True)
class EpisodeSummary:
    """`identity` is as a lineage has it, but of these very rows. `digest` is of all their numbers."""

    identity: str
    digest: str
    oddities: tuple[Anomaly, ...] = ()
    packed: str = ""

    @property
    def profile(self) -> Array:
        """(entry of PROFILE, joint)."""
        return np.asarray(unpack([self.packed])[0])


def pack(profile: Array) -> str:
    return base64.b64encode(profile.astype("<f4").tobytes()).decode()


def unpack(packed: Sequence[str]) -> Array:
    """The profiles of several episodes, as (episode, entry of PROFILE, joint)."""
    values = np.frombuffer(b"".join(map(binascii.a2b_base64, packed)), "<f4")
    return values.reshape(len(packed), len(PROFILE), -1).astype(np.float64)
