"""Fingerprints, checksums and recipes. Manifests store them, so the algorithm is part of the format."""

import io
import json
from dataclasses import fields
from typing import IO, Any

import xxhash

Hasher = xxhash.xxh3_128
_as_json = json.JSONEncoder(sort_keys=True, default=str).encode
_LABELS = "+"
RecipeStep = dict[str, Any]
"""A recipe is what shapes a part of an episode, declared field by field. The part is made again when it changes."""


def fingerprint(*values: object) -> str:
    """A digest of plain values: text, numbers, and lists and dicts of them."""
    return xxhash.xxh3_128_hexdigest(_as_json(values).encode())


def checksum(file: IO[bytes]) -> str:
    # A small block stays in the processor's cache between the read and the hash. From a bucket, each may be a request.
    hasher, size = Hasher(), 1 << 17 if isinstance(getattr(file, "raw", None), io.FileIO) else 4 << 20
    while block := file.read(size):
        hasher.update(block)
    return hasher.hexdigest()


def text_digest(text: str) -> str:
    """Several times quicker than `fingerprint`, for what is done for every episode."""
    return xxhash.xxh3_64_hexdigest(text.encode())


def step(name: str, revision: int, source: Any, *names: str, **values: object) -> RecipeStep:
    """One step of a recipe: the named fields of the dataclass `source`, and further values.

    A field at its default, and a value that is None or false, is left out. So adding one changes no recipe.
    Raise `revision` when the same fields now give another output.
    """
    defaults = {field.name: field.default for field in fields(source)} if source else {}
    declared = {key: getattr(source, key) for key in names if getattr(source, key) != defaults[key]}
    return {"step": f"{name} {revision}"} | declared | {key: value for key, value in values.items() if value}


def recipe(*steps: RecipeStep | str) -> str:
    """The steps as the manifest stores them. A transform passes the recipe that it builds on as the first."""
    if steps and isinstance(steps[0], str) and _LABELS in steps[0]:
        base, _, labels = steps[0].partition(_LABELS)
        return fingerprint(base, *steps[1:]) + _LABELS + labels
    return fingerprint(*steps)


def with_label_step(table: str, labels: RecipeStep) -> str:
    """Labels stay apart in a table's recipe, since it is the same episode with any."""
    base, _, before = table.partition(_LABELS)
    return base + _LABELS + fingerprint(before, labels)


def unlabelled(stored: str) -> str:
    """Parts with the same such recipe have digests that can be compared."""
    return stored.partition(_LABELS)[0]
