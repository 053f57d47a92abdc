"""Recordings and settings change at random. Each build must be as its dry run said, and equal a fresh build."""

import math
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import robodata_pipelines as robodata
from tests.support.mixing import has_stats_of
from tests.support.reading import Output, convert, foretold
from tests.support.recordings import TOP, buffer_arrays, ids, write_hdf5, write_zarr

CAPS = {"video_files_size_in_mb": 0.005, "data_files_size_in_mb": 0.008}
WEIGHTS, RATES = st.sampled_from([2, 0.5, 1, 2.5]), st.sampled_from([20, 20, 45, 30])


def shaking(episodes):
    steps = [np.arange(length) + number / 20 * (np.arange(length) % 2) for number, length in episodes]
    return buffer_arrays(episodes) | {"state": np.float32(np.concatenate(steps)[:, None] * [1, 2, 3, 4])}


def steps_at(rate, length):
    return np.arange(math.ceil(length * rate / 30)) * 30 // rate


class Lab(RuleBasedStateMachine):
    """A fresh build differs only in its order."""

    @initialize(layout=st.sampled_from(["files", "files", "groups", "buffer"]))
    def start(self, layout):
        self.folder = Path(tempfile.mkdtemp())
        self.raw, self.layout, self.next, self.order, self.written = self.folder / "raw", layout, 10, [], {}
        self.episodes, self.best = {place: (place, 3 if place == 5 else 12) for place in range(5, 9)}, {}
        self.times = {}

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    @rule(place=st.integers(0, 9), length=st.sampled_from([2, 3, 4, 12, 12]))
    def add_or_change(self, place, length):
        self.next += 1
        self.episodes[place] = self.next, length

    @precondition(lambda self: len(self.episodes) > 1)
    @rule(choice=st.integers(0, 9))
    def delete(self, choice):
        del self.episodes[sorted(self.episodes)[choice % len(self.episodes)]]

    @rule(choice=st.integers(0, 9), place=st.integers(10, 14))
    def rename(self, choice, place):
        self.episodes[place] = self.episodes.pop(sorted(self.episodes)[choice % len(self.episodes)])

    @rule(share=st.sampled_from([0.5, 0.75, None]))
    def keep_the_best(self, share):
        self.best = {"best": {"share": share, "by": "smoothness"}} if share else {}

    def wanted(self):
        """The short ones have no smoothness, and so stay. The others shake the more, the higher their numbers are."""
        ranked = sorted(episode for episode in self.episodes.values() if episode[1] > 10)
        worst = ranked[math.ceil(self.best["best"]["share"] * len(ranked)) :] if self.best else []
        return sorted(episode for episode in self.episodes.values() if episode not in worst)

    @rule()
    def lose_the_cache(self):
        shutil.rmtree(self.folder / ".out.robodata/cache", ignore_errors=True)

    def record(self):
        """Files that have not changed are left alone, so that the build can take them from its cache."""
        arrays = {place: shaking([episode]) for place, episode in self.episodes.items()}
        if self.layout == "files":
            for place in self.written.keys() - arrays:
                (self.raw / f"episode_{place}.hdf5").unlink()
            for place in (place for place in arrays if self.written.get(place) != self.episodes[place]):
                write_hdf5(self.raw / f"episode_{place}.hdf5", arrays[place])
        elif self.layout == "groups":
            groups = {f"demo_{place}/{key}": rows for place in arrays for key, rows in arrays[place].items()}
            write_hdf5(self.raw / "a.h5", groups)
        else:
            shutil.rmtree(self.raw, ignore_errors=True)
            ordered = [self.episodes[place] for place in sorted(self.episodes)]
            write_zarr(self.raw / "a.zarr", shaking(ordered), np.cumsum([length for _, length in ordered]))
        self.written = dict(self.episodes)

    @rule(
        task=st.sampled_from(["a", "a", "b"]), relative=st.sampled_from([False, False, 2]), weight=WEIGHTS, rate=RATES
    )
    def rebuild(self, task, relative, weight, rate):
        self.record()
        out, given = self.folder / "out", {"fps": 30, "task": task, "stats": {"relative_actions": relative}}
        given |= self.best
        result = foretold(robodata.convert, self.raw, out, given | CAPS, allow_removal=True)
        built, fresh = Output(out), convert(self.raw, Path(tempfile.mkdtemp(dir=self.folder)), given)
        order = [(int(episode["stats/action/min"][0]) // 1000, episode["length"]) for episode in built.episodes]
        assert built.holds(order)
        assert sorted(order) == self.wanted()
        assert [episode for episode in order if episode in self.order] == [e for e in self.order if e in order]
        assert result.converted == len(set(order) - set(self.order))
        counts = {kind: sum(change.change == kind for change in result.changes) for kind in ("add", "remove")}
        assert counts["add"] - counts["remove"] == len(order) - len(self.order)
        assert (built.tasks, built.features) == (fresh.tasks, fresh.features)
        assert np.array_equal(*(output[TOP][np.argsort(output["action"][:, 0])] for output in (built, fresh)))
        for name in ("action", "observation.state", "index", "frame_index", TOP):
            for key, values in fresh.stats[name].items():
                assert np.allclose(built.stats[name][key], values)
        self.order = order
        self.follow(out)
        self.mix(out, weight, rate, built.stats[TOP])

    def mix(self, out, weight, rate, camera_stats):
        """With a partner that has a force, and no camera."""
        mixed, partner = self.folder / "mixed", self.folder / "partner"
        arrays = buffer_arrays([(1, 3)]) | {"top": None, "force": np.float32([4, 5, 9])}
        if not partner.exists():
            write_hdf5(partner / "a.h5", arrays)
        given = CAPS | {"fps": 30, "resample": rate, "fill": True, "stats": {"relative_actions": False}}
        given |= {"features": {"observation.state": {"unit": "rad"}}}
        foretold(robodata.merge, [{"path": out, "weight": weight}, partner], mixed, given, allow_removal=True)
        output = Output(mixed)
        numbers, is_own = output["action"][:, 0], output[f"mask.{TOP}"]
        assert is_own.tolist() == (numbers >= 2000).tolist()
        assert output.numbers() == (numbers * is_own).tolist()
        lengths, times = dict(self.order) | {1: 3}, Counter()
        for rows in np.split(numbers, np.cumsum(output.lengths)[:-1]):
            number = int(rows[0]) // 1000
            assert rows.tolist() == (1000 * number + steps_at(rate, lengths[number])).tolist()
            times[number] += 1
        for number, _ in self.order:
            assert math.floor(weight) <= times[number] <= math.ceil(weight)
            assert self.times.setdefault((number, weight), times[number]) == times[number]
        assert times.keys() <= {1, *(number for number, _ in self.order)}
        (force,) = (name for name in output.stats if name.endswith("force"))
        assert has_stats_of(output.stats[force], arrays["force"][steps_at(rate, 3)])
        assert has_stats_of(output.stats["action"], output["action"])
        if weight % 1 == 0 and rate == 30:
            assert np.allclose(output.stats[TOP]["mean"], camera_stats["mean"])
        assert robodata.verify(mixed, out, workers=0).warnings == []

    def follow(self, out):
        crop, merged, exported = (self.folder / name for name in ("crop", "merged", "exported"))
        foretold(robodata.crop, out, crop, crop_params={TOP: (0, 0, 32, 48)}, resize_size=(16, 16))
        foretold(robodata.merge, [out], merged, allow_removal=True)
        foretold(robodata.export, out, exported)
        assert Output(crop).holds(self.order)
        assert sorted(Output(merged).takes) == sorted((number, 0) for number, _ in self.order)
        tables = [pq.read_table(file)["action"].to_pylist() for file in sorted(exported.glob("data/*/*"))]
        assert [[row[0] for row in rows] for rows in tables] == [ids(*episode).tolist() for episode in self.order]
        for output in (out, crop, merged, exported):
            assert robodata.verify(output, self.raw if output == out else out, workers=0).warnings == []


TestLab = pytest.mark.slow(Lab.TestCase)
TestLab.settings = settings(max_examples=7, stateful_step_count=16, deadline=None, derandomize=True, database=None)
