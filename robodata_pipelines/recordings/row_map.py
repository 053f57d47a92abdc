"""Which of a stream's stored rows goes with each row of an episode that is paired by time."""

import base64
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from robodata_pipelines.pixels import Array

UNIT_SLACK = 0.01
"""How far a quaternion's length may be from 1."""


@dataclass(frozen=True, slots=True)
class RowMap:
    """Packed, since a survey keeps one for every stream. Without `shares`, rows are taken as they are."""

    steps: str
    shares: str = ""

    @classmethod
    def of(cls, rows: Array, shares: Array | None = None) -> Self:
        """`rows` never fall. A share says how far to go from that row towards the next."""
        steps = _packed(np.diff(rows, prepend=0).astype("<i4"))
        return cls(steps, "" if shares is None else _packed(shares.astype("<f8")))

    @property
    def rows(self) -> Array:
        return np.cumsum(np.frombuffer(_unpacked(self.steps), "<i4"), dtype=np.int64)

    @property
    def weights(self) -> Array:
        return np.frombuffer(_unpacked(self.shares), "<f8")


def _packed(values: Array) -> str:
    return base64.b64encode(zlib.compress(values.tobytes())).decode()


@lru_cache(16)
def _unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def blended(before: Array, after: Array, shares: Array, quaternions: tuple[int, ...]) -> Array:
    """Linear, but for the four values from each of `quaternions` on. Those turn the short way, at a steady speed."""
    first, second = (rows.reshape(len(rows), -1).astype(np.float64) for rows in (before, after))
    share = shares[:, None]
    with np.errstate(invalid="ignore"):
        values = np.where(share == 0, first, first + (second - first) * share)
    for start in quaternions:
        origin, other = first[:, start : start + 4], second[:, start : start + 4]
        norms = np.linalg.norm([origin, other], axis=2, keepdims=True)
        # Nothing lies between a rotation and the zeros or NaN of a tracker that has lost it.
        is_turn = (np.abs(norms - 1) < UNIT_SLACK).all(axis=0)
        product = (origin * other).sum(axis=1, keepdims=True)
        cosine = np.where(is_turn, product, 1) / np.where(is_turn, norms.prod(axis=0), 1)
        # In half turns. sinc stays finite where the two are equal.
        angle = np.arccos(np.minimum(np.abs(cosine), 1)) / np.pi
        weights = [part * np.sinc(part * angle) / np.sinc(angle) for part in (1 - share, share)]
        turned = weights[0] * origin + np.where(cosine < 0, -1, 1) * weights[1] * np.where(is_turn, other, 0)
        values[:, start : start + 4] = np.where(is_turn, turned, origin)
    return values.reshape(before.shape).astype(before.dtype)
