"""Fingerprints and checksums. Manifests store them, so the algorithm is part of the format."""

import json
from typing import IO

import xxhash

Hasher = xxhash.xxh3_128
_as_json = json.JSONEncoder(sort_keys=True, default=str).encode


def fingerprint(*values: object) -> str:
    """A digest of plain values: text, numbers, and lists and dicts of them."""
    return xxhash.xxh3_128_hexdigest(_as_json(values).encode())


def checksum(file: IO[bytes]) -> str:
    hasher = Hasher()
    while block := file.read(4 << 20):
        hasher.update(block)
    return hasher.hexdigest()


def text_digest(text: str) -> str:
    """Several times quicker than `fingerprint`, for what is done for every episode."""
    return xxhash.xxh3_64_hexdigest(text.encode())
