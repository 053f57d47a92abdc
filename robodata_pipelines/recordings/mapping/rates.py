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
    kinds = {(id(one.settings), one.raw.facts.fps): one for one in candidates}
    counts = Counter((id(one.settings), one.raw.facts.fps) for one in candidates)
    rates = {kind: _rate(one) for kind, one in kinds.items()}
    certain = [kind for kind, one in kinds.items() if one.raw.facts.fps or one.settings.given("fps")]
    votes = Counter[Fraction | None]()
    for kind in certain or kinds:
        votes[rates[kind]] += counts[kind]
    usual = next((rate for rate, _ in votes.most_common(1)), None)
    usual = next((rates[kind] for kind in certain if str(rates[kind]) == published), usual)
    odd = {kind for kind, rate in rates.items() if usual and rate != usual}
    fitting, remarks = [], []
    for kind, one in kinds.items():
        rate, stored = rates[kind], one.raw.facts.fps
        if kind not in odd and rate and stored and Fraction(stored) != rate * one.settings.every_nth:
            text = f"The recordings store {float(Fraction(stored)):g} fps, but the {one.settings.fps} given is used."
            remarks.append(warning("rate_overridden", text))
    for candidate in candidates:
        raw, settings = candidate.raw, candidate.settings
        rate = rates[kind := (id(settings), raw.facts.fps)]
        if usual is not None and kind in odd:
            own = f"it runs at {float(rate):g} fps" if rate else "it stores no frame rate"
            reason = f"{own}, and the others at {float(usual):g}. Move it to a dataset of its own, or set `fps` for all"
            remarks.append(set_aside("other_rate", raw.source, reason))
            continue
        fitting.append(candidate)
        if raw.facts.clock and rate:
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
        text = (
            f"The clock '{key}' ticks at another rate than the {rate:g} fps that is used. Check `fps`, or set "
            "`align: true` to take rows by time."
        )
        yield replace(warning("clock_rate", text, [source]), detail=f"{ticked:.4g} Hz")
