"""An output of each released format opens whole, and takes an append although its recordings are gone."""

import shutil
from pathlib import Path

import pytest

from robodata_pipelines import verify
from tests.support.reading import convert
from tests.support.recordings import add_aloha


@pytest.mark.parametrize("stored", sorted((Path(__file__).parents[1] / "stored").iterdir()), ids=lambda path: path.name)
def test_a_stored_output(stored, raw, out):
    """Each was converted from `aloha(raw)` with `fps=30` and the task 'Pick.'."""
    shutil.copytree(stored, out)
    assert verify(out, workers=0).frames == 18
    add_aloha(raw, 3)
    output = convert(raw, settings={"keep_missing": True}, task="Pick.")
    assert output.holds([(0, 6), (1, 7), (2, 5), (3, 6)])
    assert output.result.converted == 1
