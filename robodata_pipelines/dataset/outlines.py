"""A camera's picture as a tiny map of its edges, which tells where the camera looks whatever the light."""

import base64
import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robodata_pipelines.deferred import cv2
from robodata_pipelines.pixels import Array

SHAPE, COARSE = (24, 32), (6, 8)
_REACH = 7
_OFFSETS = np.mgrid[-_REACH : _REACH + 1, -_REACH : _REACH + 1]
SHIFTS = np.hypot(_OFFSETS[0] / SHAPE[0], _OFFSETS[1] / SHAPE[1]).ravel()
"""How far each result of `shifted` is moved, as a share of the picture."""
_SWAP_GAIN = 0.25


def outline(picture: Array) -> Array:
    """Values in -1..1, from a colour picture. Strong edges are capped, so that no single object decides."""
    grey = np.atleast_3d(cv2.resize(picture, SHAPE[::-1], interpolation=cv2.INTER_AREA)).mean(axis=2, dtype=np.float32)
    edges = grey - cv2.GaussianBlur(grey, (0, 0), 2)
    return np.asarray(np.tanh(edges / (0.6 * edges.std() + 0.1)))


def coarse(outlines: Array) -> Array:
    """Small enough for the index to hold one of each episode."""
    blocks = COARSE[0], SHAPE[0] // COARSE[0], COARSE[1], SHAPE[1] // COARSE[1]
    return np.asarray(outlines.reshape(*outlines.shape[:-2], *blocks).mean(axis=(-3, -1)))


def pack(outlines: Array) -> str:
    return base64.b64encode(np.rint(outlines * 127).astype(np.int8).tobytes()).decode()


def unpack(packed: str, shape: tuple[int, ...] = SHAPE) -> Array:
    return np.frombuffer(base64.b64decode(packed), np.int8).reshape(-1, *shape) / np.float32(127)


def unit(outlines: Array) -> Array:
    """Each as a vector. The product of two is their **likeness**: 1 if they are equal, and about 0 if unrelated."""
    flat = outlines.reshape(*outlines.shape[:-2], -1)
    flat = flat - flat.mean(axis=-1, keepdims=True)
    return np.asarray(flat / (np.linalg.norm(flat, axis=-1, keepdims=True) + 1e-6))


def known(outlines: Array) -> Array:
    """The vectors of some episodes' outlines, and of their mean, which shows only what they have in common."""
    return unit(np.concatenate([outlines, outlines.mean(axis=0, keepdims=True)]))


def shifted(vector: Array) -> Array:
    """One result of `unit`, moved by each of SHIFTS."""
    return sliding_window_view(np.pad(vector.reshape(SHAPE), _REACH), SHAPE).reshape(len(SHIFTS), -1)


def are_swapped(likeness: Array, first: int, second: int) -> Array:
    """`likeness[a, b, ...]` says how like the picture of camera a is to the known pictures of camera b."""
    gains = likeness[first, second] - likeness[first, first], likeness[second, first] - likeness[second, second]
    return np.asarray((np.minimum(*gains) > 0) & (gains[0] + gains[1] > _SWAP_GAIN))


def _pair_likeness(first: Array, second: Array) -> Array:
    """From two cameras' outlines in the same samples. Its axes are camera, camera, sample and sample."""
    vectors = unit(np.array([first, second]))
    return np.asarray(np.einsum("aip,bjp->abij", vectors, vectors))


def can_tell_apart(first: Array, second: Array) -> bool:
    """Whether a swap of two cameras would show in most samples, given the others. Otherwise a likeness is chance."""
    likeness = _pair_likeness(first, second)
    best = np.where(np.eye(len(first)), -1, likeness).max(axis=3) if len(first) > 1 else likeness
    return bool(are_swapped(best[::-1], 0, 1).mean() >= 0.75)


def swapped_minority(outlines: Array) -> set[int]:
    """Of (camera, sample, ...): the samples with two cameras the other way round than in most samples.

    In a tie the earlier samples count as right.
    """
    votes, swapped = 1 + 0.5 ** np.arange(1, outlines.shape[1] + 1), set()
    for first, second in itertools.combinations(outlines, 2):
        against = are_swapped(_pair_likeness(first, second), 0, 1) @ votes
        swapped.update(np.flatnonzero(against > votes.sum() / 2).tolist())
    return swapped
