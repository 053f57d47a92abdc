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


def _step_rate(candidate: Candidate) -> Fraction | None:
    """That of its steps. Streams with times of their own are paired at the new rate at once."""
    settings, facts = candidate.settings, candidate.raw.facts
    if settings.resample and facts.paired_span:
        return settings.resample
    return settings.rate_for(facts.fps)


def stride_of(candidate: Candidate) -> Fraction:
    """How many steps lie between two of its frames."""
    rate, settings = _step_rate(candidate), candidate.settings
    return rate / settings.resample if rate and settings.resample else Fraction(settings.every_nth)


def at_one_rate(candidates: list[Candidate], published: str | None, remarks: list[Remark]) -> Fraction | None:
    """The usual rate, after `resample` or `every_nth`. Episodes at any other are set aside in `remarks`."""
    kinds = [(id(each.settings), each.raw.facts.fps, not each.raw.facts.paired_span) for each in candidates]
    examples = dict(zip(kinds, candidates, strict=True))
    rates = {}
    for kind, example in examples.items():
        rate = _step_rate(example)
        rates[kind] = rate and rate / stride_of(example)
    certain = {kind for kind, example in examples.items() if example.raw.facts.fps or example.settings.given("fps")}
    certain |= {kind for kind, example in examples.items() if example.settings.resample and rates[kind]}
    votes = Counter(rates[kind] for kind in kinds if kind in certain or not certain)
    usual = next((rate for rate, _ in votes.most_common(1)), None)
    usual = next((rate for rate in votes if certain and str(rate) == published), usual)
    for kind, example in examples.items():
        rate, stored, settings = rates[kind], example.raw.facts.fps, example.settings
        is_overridden = stored and Fraction(stored) != _step_rate(example)
        if (
            rate
            and rate == (usual or rate)
            and is_overridden
            and not (settings.resample and example.raw.facts.paired_span)
        ):
            text = f"The recordings store {float(Fraction(stored)):g} fps, but the {settings.fps} given is used."
            remedy = "So they play at another speed. To resample them, set `resample` in place of `fps`."
            remarks += [] if settings.relabel_fps else [warning("rate_overridden", f"{text} {remedy}")]
    for kind, candidate in zip(kinds, candidates, strict=True):
        raw, rate = candidate.raw, rates[kind]
        if usual and rate != usual:
            odd = f"it runs at {float(rate):g} fps" if rate else "it stores no frame rate"
            remedy = f"Set `resample: {float(usual):g}`" if rate else "Set `fps` for all"
            reason = f"{odd}, and the others at {float(usual):g}. {remedy}, or move it to a dataset of its own"
            remarks.append(set_aside("other_rate", raw.source, reason))
        elif raw.facts.clock and rate:
            remarks += _check_clock(candidate, float(rate * stride_of(candidate)))
        elif raw.facts.convention.fps and rate:
            remarks += _check_known_rate(candidate, float(rate * stride_of(candidate)), str(rate) == published)
    return usual


def refuse_relabelling(stored: float, given: float) -> None:
    if abs(given / stored - 1) <= _TOLERANCE:
        return
    remedy = f"To give it that rate, set `resample: {given:g}` in place of `fps`."
    raise RobodataError(
        f"The source stores {stored:g} fps, so `fps: {given:g}` would make it play "
        f"{'in slow motion' if given < stored else 'too fast'}. Nothing was changed. {remedy} If the stored "
        "rate is wrong, set `relabel_fps: true`."
    )


def _check_known_rate(candidate: Candidate, used: float, is_published: bool) -> Iterator[Remark]:
    """An `fps` for all of a merge or a lab was most likely meant for the user's own robot. What is published stays."""
    known, settings = candidate.raw.facts.convention, candidate.settings
    if abs(used / known.fps - 1) <= _TOLERANCE or settings.relabel_fps:
        return
    text = f"{known.name} is recorded at {known.fps} fps, so at {used:g} fps it plays at another speed"
    remedy = f"Give it its own `fps: {known.fps}`. `resample` changes the rate"
    if settings.given("fps") or is_published:
        yield warning("rate_overridden", f"{text}. {remedy}.")
    else:
        yield set_aside("other_rate", candidate.raw.source, f"{text}. {remedy}")


def _check_clock(candidate: Candidate, used: float) -> Iterator[Remark]:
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
        remedy = f"Set `fps: {ticked:.3g}`, with `resample: {used:g}` to keep that rate; or `align: true` to go by time"
        overruling = "If the clock is wrong, set `relabel_fps: true`"
        yield set_aside("clock_rate", raw.source, f"{cause}. {remedy}. {overruling}")
