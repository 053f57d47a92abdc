"""Unpacks RVL, the run-length code for depth in Andrew Wilson's "Fast Lossless Depth Image Compression"."""

import struct

import numpy as np

from robodata_pipelines.pixels import Array, check_size

_SIZE = struct.Struct("<II")
_MOST_NIBBLES = 10


def decode(content: bytes) -> Array:
    """After the size come runs: how many zeros, how many other pixels, and each of those as a step from the last."""
    width, height = _SIZE.unpack_from(content)
    check_size(height, width)
    numbers, remaining = _numbers(content[_SIZE.size :]), height * width
    listed, starts, at = numbers.data, [], 0
    while remaining > 0 and at + 1 < len(listed):
        starts.append(at)
        remaining -= listed[at] + listed[at + 1]
        at += 2 + listed[at + 1]
    if remaining or not starts or at > len(numbers):
        raise ValueError(f"its RVL does not hold {height}×{width} pixels")
    counts = (np.array(starts)[:, None] + (0, 1)).ravel()
    steps = np.delete(numbers[:at], counts)
    depth = np.zeros(height * width, np.uint16)
    is_measured = np.repeat(np.tile((False, True), len(starts)), numbers[counts])
    # The lowest bit of a step is its sign.
    depth[is_measured] = np.cumsum((steps >> 1) ^ -(steps & 1), dtype=np.uint16)
    return depth.reshape(height, width, 1)


def _numbers(content: bytes) -> Array:
    """Each nibble has three bits of a number, the lowest first, and a fourth that says whether more follow."""
    pairs = np.frombuffer(content, "<u4", len(content) // 4).astype(">u4").view(np.uint8)
    nibbles = np.stack([pairs >> 4, pairs & 15], axis=1).ravel()
    ends = np.flatnonzero(nibbles < 8)
    lengths = np.diff(ends, prepend=-1)
    if lengths.max(initial=0) > _MOST_NIBBLES:
        raise ValueError("its RVL is damaged")
    numbers, longer = nibbles[ends].astype(np.int32), np.flatnonzero(lengths > 1)
    for back in range(1, lengths.max(initial=0)):
        numbers[longer] = numbers[longer] << 3 | nibbles[ends[longer] - back] & 7
        longer = longer[lengths[longer] > back + 1]
    return numbers
