"""Settles the dataset's rate, and checks it against what each episode stores and what its clock shows."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.recordings.mapping.feature_set import Candidate
from robodata_pipelines.remarks import Remark, set_aside, warning

_FEWEST_TICKS = 20
_OTHER_RATE = 1.3
"""A recorder's loop that cannot keep up is slower than it is meant to be, but by less than this factor."""
_TOLERANCE = 0.02
_UNITS = (1, 1e3, 1e6, 1e9)
"""A recorded clock may count seconds, ms, µs or ns."""


def at_one_rate(candidates: list[Candidate], published: str | None, remarks: list[Remark]) -> Fraction | None:
    """The usual rate, after `every_nth`. Episodes at any other are set aside in `remarks`."""
    kinds = [(id(candidate.settings), candidate.raw.facts.fps) for candidate in candidates]
    examples = dict(zip(kinds, candidates, strict=True))
    rates = {}
    for kind, example in examples.items():
        settings, stored = example.settings, example.raw.facts.fps
        rate = Fraction(stored) if stored and not (settings.fps and settings.given("fps")) else settings.fps
        rates[kind] = rate and rate / settings.every_nth
    certain = {kind for kind, example in examples.items() if example.raw.facts.fps or example.settings.given("fps")}
    votes = Counter(rates[kind] for kind in kinds if kind in certain or not certain)
    usual = next((rate for rate, _ in votes.most_common(1)), None)
    usual = next((rate for rate in votes if certain and str(rate) == published), usual)
    for kind, example in examples.items():
        rate, stored, settings = rates[kind], example.raw.facts.fps, example.settings
        if rate and (not usual or rate == usual) and stored and Fraction(stored) != rate * settings.every_nth:
            text = f"The recordings store {float(Fraction(stored)):g} fps, but the {settings.fps} given is used."
            remedy = "So they play at another speed. To resample them, remove `fps` and set `every_nth`."
            remarks += [] if settings.relabel_fps else [warning("rate_overridden", f"{text} {remedy}")]
    for kind, candidate in zip(kinds, candidates, strict=True):
        raw, rate = candidate.raw, rates[kind]
        if usual and rate != usual:
            odd = f"it runs at {float(rate):g} fps" if rate else "it stores no frame rate"
            reason = f"{odd}, and the others at {float(usual):g}. Move it to a dataset of its own, or set `fps` for all"
            remarks.append(set_aside("other_rate", raw.source, reason))
        elif raw.facts.clock and rate:
            remarks += _against_the_clock(candidate, float(rate * candidate.settings.every_nth))
    return usual


def refuse_relabelling(stored: float, given: float) -> None:
    if abs(given / stored - 1) <= _TOLERANCE:
        return
    step = max(1, round(stored / given))
    remedy = "`every_nth` resamples, but only to a half, a third and so on of the stored rate. Remove `fps`."
    if abs(given * step / stored - 1) <= _TOLERANCE:
        rate = "no `fps`" if stored == given * step else f"`fps: {given * step:g}`"
        remedy = f"To resample it, give it `every_nth: {step}` and {rate}."
    raise RobodataError(
        f"The source stores {stored:g} fps, so `fps: {given:g}` would make it play "
        f"{'in slow motion' if given < stored else 'too fast'}. Nothing was changed. {remedy} If the stored "
        "rate is wrong, set `relabel_fps: true`."
    )


def _against_the_clock(candidate: Candidate, used: float) -> Iterator[Remark]:
    raw, settings = candidate.raw, candidate.settings
    assert raw.facts.clock
    key, step = raw.facts.clock
    factor, ticked = min((abs(math.log(unit / step / used)), unit / step) for unit in _UNITS)
    # A step of exactly 1 is more likely a counter.
    if step == 1 or 0.9 < ticked / used < 1.1 or settings.relabel_fps:
        return
    # A simulator need not run in real time, and its clock may count steps of the physics.
    is_doubtful = raw.facts.simulated or (step.is_integer() and step < 10) or candidate.aligned.steps < _FEWEST_TICKS
    if is_doubtful or not math.log(_OTHER_RATE) < factor < math.log(20):
        text = f"The clock '{key}' ticks at another rate than the {used:g} fps that is used."
        remedy = "Check `fps`, or set `align: true` to take rows by time."
        yield replace(warning("clock_rate", f"{text} {remedy}", [raw.source]), detail=f"{ticked:.4g} Hz")
    else:
        cause = f"its clock '{key}' ticks at {ticked:.4g} Hz, so at {used:g} fps it would play at another speed"
        remedy = f"Set `fps: {ticked:.3g}`, or `align: true` to take rows by time"
        overruling = "If the clock is wrong, set `relabel_fps: true`"
        yield set_aside("clock_rate", raw.source, f"{cause}. {remedy}. {overruling}")
