"""Compares a value that a recording holds with one that somebody has typed."""

from contextlib import suppress

_TRUTHS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}


def comparable(value: object) -> object:
    """So that 3, 3.0 and "3" are equal, and so are true, "Yes" and 1. A float32 is not exact beyond seven digits."""
    text = str(value).strip().casefold()
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return number if (number := float(text)).is_integer() else float(f"{number:.7g}")
    return _TRUTHS.get(text, text)
