"""Looks for data that loads but would spoil training. Each finder is a function in the table below."""

from robodata_pipelines.analysis.findings.episodes import dead_cameras, outlying_lengths
from robodata_pipelines.analysis.findings.evidence import Evidence
from robodata_pipelines.analysis.findings.numbers import constant_dimensions, in_rows
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.published.manifest import read_manifest
from robodata_pipelines.remarks import Remark

FINDERS = (in_rows, constant_dimensions, dead_cameras, outlying_lengths)


def find_oddities(dataset: Dataset) -> list[Remark]:
    evidence = Evidence(dataset, read_manifest(dataset.root))
    return [finding for finder in FINDERS for finding in finder(evidence)]
