"""Members grow, shrink and change, and settings come and go. Every merge must hold just what its members do."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from robodata_pipelines import merge
from tests.support.reading import Output, convert, foretold
from tests.support.recordings import hesitant, write_hdf5

MOVING, MARGIN = 5, 6
CAPS = {"video_files_size_in_mb": 0.008, "data_files_size_in_mb": 0.012}


class Merges(RuleBasedStateMachine):
    """The member `raw` is read as recordings, and `built` through a dataset whose video is copied."""

    def __init__(self):
        super().__init__()
        self.folder, self.takes, self.count = Path(tempfile.mkdtemp()), {}, 0
        self.sides, self.orders = {}, [[], []]
        for member, place in ((member, place) for member in ("raw", "built") for place in range(8, 11)):
            self.record(member, place, 9)

    def teardown(self):
        shutil.rmtree(self.folder)

    @rule(member=st.sampled_from(["raw", "built"]), place=st.integers(0, 4), idle=st.integers(0, 14))
    def record(self, member, place, idle):
        self.count += 1
        self.takes[member, place] = self.count, idle
        write_hdf5(self.folder / member / f"{place}.h5", hesitant(self.count, idle, MOVING))

    @rule(member=st.sampled_from(["raw", "built"]), place=st.integers(0, 4))
    def delete(self, member, place):
        if self.takes.pop((member, place), None):
            (self.folder / member / f"{place}.h5").unlink()

    @rule(trim=st.booleans(), trim_before=st.booleans(), backwards=st.booleans())
    def rebuild(self, trim, trim_before, backwards):
        convert(self.folder / "built", self.folder / "dataset", CAPS | {"trim": trim_before}, allow_removal=True)
        members = [self.folder / "raw", self.folder / "dataset"][:: -1 if backwards else 1]
        given = CAPS | {"fps": 30, "trim": trim}
        foretold(merge, members, self.folder / "out", given, holdout=0.4, allow_removal=True)
        expected = {
            number: range(max(0, idle - MARGIN) if trim or (trim_before and member == "built") else 0, idle + MOVING)
            for (member, _), (number, idle) in self.takes.items()
        }
        for side, name in enumerate(("out", "out_val")):
            output = Output(self.folder / name)
            order = list(dict.fromkeys(number // 1000 for number in output.numbers()))
            frames = [1000 * number + frame for number in order for frame in expected.pop(number)]
            assert output.numbers() == output["observation.number"].tolist() == frames
            assert all(self.sides.setdefault(number, side) == side for number in order)
            assert [take for take in order if take in self.orders[side]] == [
                take for take in self.orders[side] if take in order
            ]
            self.orders[side] = order
        assert not expected


TestMerges = pytest.mark.slow(Merges.TestCase)
TestMerges.settings = settings(max_examples=5, stateful_step_count=14, deadline=None, derandomize=True, database=None)
