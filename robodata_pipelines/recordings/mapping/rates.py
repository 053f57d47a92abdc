"""Settles a dataset's frame rate, from the settings and from what the recordings store."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from robodata_pipelines.recordings.mapping.candidates import Candidate
from robodata_pipelines.remarks import Remark, set_aside, warning

_UNITS = (1, 1e3, 1e6, 1e9)
"""A recorded clock may count seconds, ms, µs or ns."""


def at_one_rate(
    candidates: list[Candidate], published: str | None
) -> tuple[list[Candidate], Fraction | None, list[Remark]]:
    """The episodes that have the usual rate; that rate, after `every_nth`; and remarks."""
    rates = [_rate(candidate) for candidate in candidates]
    certain = [
        rate for rate, one in zip(rates, candidates, strict=True) if one.raw.facts.fps or one.settings.given("fps")
    ]
    usual = next((rate for rate, _ in Counter(certain or rates).most_common(1)), None)
    usual = next((rate for rate in certain if str(rate) == published), usual)
    fitting, remarks = [], []
    for candidate, rate in zip(candidates, rates, strict=True):
        raw, settings = candidate.raw, candidate.settings
        if usual and rate != usual:
            own = f"it runs at {float(rate):g} fps" if rate else "it stores no frame rate"
            reason = f"{own}, and the others at {float(usual):g}. Move it to a dataset of its own, or set `fps` for all"
            remarks.append(set_aside("other_rate", raw.source, reason))
            continue
        fitting.append(candidate)
        if rate and raw.facts.fps and (stored := Fraction(raw.facts.fps)) != rate * settings.every_nth:
            text = f"The recordings store {float(stored):g} fps, but the {settings.fps} given is used."
            remarks.append(warning("rate_overridden", text))
        if rate and raw.facts.clock:
            remarks += _against_clock(raw.source, *raw.facts.clock, float(rate * settings.every_nth))
    return fitting, usual, remarks


def _rate(candidate: Candidate) -> Fraction | None:
    settings, stored = candidate.settings, candidate.raw.facts.fps
    rate = Fraction(stored) if stored and not (settings.fps and settings.given("fps")) else settings.fps
    return rate and rate / settings.every_nth


def _against_clock(source: str, key: str, step: float, rate: float) -> Iterator[Remark]:
    ticked = min((unit / step for unit in _UNITS), key=lambda found: abs(math.log(found / rate)))
    # A step of exactly 1 is more likely a counter.
    if step != 1 and not 0.9 < ticked / rate < 1.1:
        text = f"The clock '{key}' ticks at another rate than the {rate:g} fps that is used. Check `fps`."
        yield replace(warning("clock_rate", text, [source]), detail=f"{ticked:.4g} Hz")
