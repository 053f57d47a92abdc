"""Findings are of the files as they are, whatever the manifest says of them."""

import numpy as np
import pytest

from robodata_pipelines import inspect
from robodata_pipelines.analysis.findings import find_in_output
from robodata_pipelines.review.session import ReviewSession, ReviewTarget
from robodata_pipelines.storage.places import locate
from tests.support.reading import convert
from tests.support.recordings import add_aloha, aloha, vectors
from tests.support.spoiling import DATA, cell


def test_a_nan_that_is_written_into_a_published_table_is_found(raw, out):
    convert(aloha(raw))
    before = ReviewSession(ReviewTarget(locate(out)), None)
    cell(DATA, "action", 8, [1002, np.nan, 0, 0])(out)
    found = [finding for finding in inspect(out, workers=0).findings if finding.kind == "not_finite"]
    assert [(finding.source, finding.feature) for finding in found] == [("episode_1.hdf5", "action")]
    assert "not_finite" in {remark.kind for remark in find_in_output(locate(out))}
    rows = ReviewSession(ReviewTarget(locate(out)), None).rows.values()
    assert ["not_finite" in row.kinds for row in rows] == [False, True, False]
    assert [row.identity for row in rows] == [row.identity for row in before.rows.values()]


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_nan_that_is_taken_out_is_no_longer_reported(raw, out, is_mended):
    action = vectors(0, 6)
    action[2, 1] = np.nan
    add_aloha(raw, 0, action=action)
    convert(raw)
    if is_mended:
        cell(DATA, "action", 2, [2, 0, 0, 0])(out)
    assert ("not_finite" in {finding.kind for finding in inspect(out, workers=0).findings}) != is_mended
