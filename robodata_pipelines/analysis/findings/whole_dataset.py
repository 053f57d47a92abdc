"""Findings that concern no single episode."""

from collections.abc import Iterator

import numpy as np

from robodata_pipelines.analysis.findings.in_rows import CLOCK
from robodata_pipelines.analysis.findings.inputs import FindingInputs
from robodata_pipelines.errors import some
from robodata_pipelines.remarks import Level, Remark


def constant_dimensions(inputs: FindingInputs) -> Iterator[Remark]:
    """Normalising divides by the std or by q99 - q01, so these blow up at the slightest change."""
    for name, stats in inputs.stats.items():
        feature = inputs.info.features.get(name)
        if (
            not feature
            or not feature.is_number
            or not name.startswith(("action", "observation."))
            or CLOCK.search(name)
        ):
            continue
        # Older writers store no quantiles.
        keys = ("min", "max", *(("q01", "q99") if {"q01", "q99"} <= stats.keys() else ("min", "max")))
        ends = [stats[key] for key in keys if key in stats]
        if len(ends) < len(keys) or len({np.size(end) for end in ends}) > 1:
            continue
        low, high, first, last = (np.ravel(end).astype(np.float64) for end in ends)
        narrow = last - first <= 1e-3 * np.maximum(np.maximum(abs(first), abs(last)), np.median(high - low))
        for kind, chosen in (("constant", low == high), ("nearly constant", narrow & (low != high))):
            if chosen.any():
                places = (f"{feature.dimension(int(place))} at {first[place]:.4g}" for place in np.flatnonzero(chosen))
                text = f"'{name}' is {kind} over all episodes in dimension {some(places, 10)}."
                yield Remark(Level.FINDING, kind.replace(" ", "_"), text, features=(name,))
