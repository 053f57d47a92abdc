"""The order of names that hold numbers."""

import re

from robodata_pipelines.deferred import natsort

_DIGITS = re.compile(r"\d+")


def natural(name: str) -> tuple[str, str]:
    """Sorts episode_2 before episode_10, as natsort does in each folder. Its keys are slow to make and to compare."""
    if name.isascii():
        return _DIGITS.sub(lambda digits: _sortable(digits[0]), name.lower()).replace("/", "\0"), name
    key = natsort.natsort_keygen(alg=natsort.ns.IGNORECASE)
    pieces = (piece for part in name.split("/") for piece in (*key(part), "/"))
    text = "".join(_sortable(str(piece)) if isinstance(piece, int) else piece for piece in pieces)
    return text[:-1].replace("/", "\0"), name


def _sortable(digits: str) -> str:
    """A number sorts after a slash and before any text, and first by its length."""
    digits = digits.lstrip("0")
    return f"\1{chr(ord('0') + len(digits))}{digits}"
