"""Fingerprints and checksums. Manifests store them, so the algorithm is part of the format."""

import json
from typing import IO

import xxhash

Hasher = xxhash.xxh3_128


def fingerprint(*values: object) -> str:
    """A digest of plain values: text, numbers, and lists and dicts of them."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def checksum(file: IO[bytes]) -> str:
    hasher = Hasher()
    while block := file.read(4 << 20):
        hasher.update(block)
    return hasher.hexdigest()
