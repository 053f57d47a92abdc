"""The order of names that hold numbers."""

import re

from robodata_pipelines.deferred import natsort

_DIGITS = re.compile(r"(\d+)")


def natural(name: str) -> tuple[str, str]:
    """Sorts episode_2 before episode_10, as natsort does in each folder. Its keys are slow to make and to compare."""
    if name.isascii():
        pieces = _DIGITS.split(name.lower())
        pieces[1::2] = map(_sortable, pieces[1::2])
        return "".join(pieces).replace("/", "\0"), name
    key = natsort.natsort_keygen(alg=natsort.ns.IGNORECASE)
    parts = (piece for part in name.split("/") for piece in (*key(part), "/"))
    text = "".join(_sortable(str(piece)) if isinstance(piece, int) else piece for piece in parts)
    return text[:-1].replace("/", "\0"), name


def _sortable(digits: str) -> str:
    """A number sorts after a slash and before any text, and first by its length."""
    digits = digits.lstrip("0")
    return f"\1{chr(ord('0') + len(digits))}{digits}"
