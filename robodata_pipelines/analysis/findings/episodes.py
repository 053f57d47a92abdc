"""Findings that need no row to be read: black or frozen cameras, and outlying lengths."""

from collections.abc import Iterator

import numpy as np

from robodata_pipelines.analysis.findings.evidence import Evidence
from robodata_pipelines.analysis.measuring import summaries_in
from robodata_pipelines.remarks import Remark


def dead_cameras(evidence: Evidence) -> Iterator[Remark]:
    labels = evidence.manifest.labels if evidence.manifest else ()
    for (camera, index), summary in summaries_in(evidence.records).items():
        if camera not in labels and max(summary.black, summary.frozen) >= 0.25:
            share, state = (summary.black, "black") if summary.black >= 0.25 else (summary.frozen, "frozen")
            detail = f"{share:.0%} of the sampled frames"
            yield evidence.finding(f"{state}_camera", f"Camera '{camera}' is {state}.", index, camera, detail)


def outlying_lengths(evidence: Evidence) -> Iterator[Remark]:
    lengths = [episode.length for episode in evidence.dataset.episodes]
    usual = float(np.median(lengths))
    spread = float(np.median(np.abs(np.subtract(lengths, usual))))
    for index, length in enumerate(lengths if len(lengths) > 3 else ()):
        if not usual / 2.5 <= length <= usual * 2.5 and abs(length - usual) > 4 * spread:
            text = f"An outlying length, where {usual:g} frames is usual."
            yield evidence.finding("outlying_length", text, index, detail=f"{length} frames")
