"""`weight` repeats or thins a member's episodes."""

import shutil
from collections import Counter

import av
import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.steps.weight import times_taken
from tests.support.mixing import has_stats_of, record
from tests.support.reading import Output, convert, crop, foretold
from tests.support.recordings import TOP
from tests.support.v2 import write_v2

JOINTS = ["n", "a", "b", "c"]


def counts(root):
    return Counter(number for number, _ in Output(root).takes)


def stored_frames(root):
    def count(file):
        with av.open(str(file)) as video:
            return video.streams.video[0].frames

    return sum(map(count, root.glob("videos/*/*/*.mp4")))


def mix(out, settings=None, /, **weights):
    """The members lie beside the output."""
    members = [{"path": out.parent / name, "weight": weight} for name, weight in weights.items()]
    options = {key: (settings or {}).pop(key) for key in ("allow_removal", "force") if key in (settings or {})}
    return foretold(robodata.merge, members, out, {"fps": 30} | (settings or {}), **options)


@pytest.fixture
def own(tmp_path):
    for number in range(3):
        record(tmp_path / "own", number, JOINTS)
    return tmp_path / "own"


def test_the_draw_is_fair_and_never_falls_with_the_weight():
    times = np.array([[times_taken(f"take{n}", weight) for weight in (0.2, 0.5, 1, 2.5)] for n in range(2000)])
    assert np.allclose(times.mean(axis=0), [0.2, 0.5, 1, 2.5], atol=0.04)
    assert (np.diff(times, axis=1) >= 0).all()


def test_repeats_share_their_frames_and_an_append_moves_none(own, out, tmp_path, small_shards):
    write_v2(tmp_path / "partner", {0: (10, 6), 1: (11, 6)})
    result = mix(out, own=3, partner=2)
    assert counts(out) == {0: 3, 1: 3, 2: 3, 10: 2, 11: 2}
    assert (stored_frames(out), result.converted) == (30, 5)
    assert [finding.kind for finding in result.findings if finding.kind == "duplicate"] == []
    assert [(row.member, row.episodes, row.repeats) for row in result.members] == [("own", 9, 6), ("partner", 4, 2)]
    before = Output(out).takes
    record(own, 3, JOINTS)
    result = mix(out, own=3, partner=2)
    assert (Output(out).takes, result.converted, stored_frames(out)) == ([*before, *[(3, 0)] * 3], 1, 36)
    assert has_stats_of(Output(out).stats["action"], Output(out)["action"])
    assert [episode["operator"] for episode in Output(out).episodes if episode["operator"]] == list("abab")
    assert robodata.merge([own, tmp_path / "partner"], out, workers=0).status == "skipped"
    assert robodata.verify(out, own, workers=0).warnings == []
    robodata.stats(out, force=True, workers=0)
    result = mix(out, own=1, partner=3)
    assert (counts(out), result.converted) == ({0: 1, 1: 1, 2: 1, 3: 1, 10: 3, 11: 3}, 0)
    assert robodata.verify(out, own, workers=0).warnings == []


def test_a_repeat_follows_its_episode(own, out):
    mix(out, own=2)
    (own / "review.yaml").write_text(
        "- {source: 0.h5, decision: drop}\n- {source: 1.h5, task: Pour., ranges: [[0.1, 0.2]]}"
    )
    (own / "2.h5").rename(own / "9.h5")
    mix(out, own=2)
    assert Output(out).takes == [(1, 3), (2, 0)] * 2
    assert Output(out).tasks == (["Pour."] * 3 + ["own"] * 6) * 2
    assert stored_frames(out) == 9
    assert robodata.verify(out, own, workers=0).warnings == []


def test_damage_is_repaired_and_force_builds_the_same(own, out, small_shards):
    mix(out, own=3)
    before = Output(out).takes
    for pattern in ("data/*/*", "videos/*/*/*"):
        max(out.glob(pattern)).unlink()
        mix(out, own=3)
        assert Output(out).takes == before
    mix(out, {"force": True}, own=3)
    assert (Output(out).takes, stored_frames(out)) == (before, 18)
    assert robodata.verify(out, own, workers=0).warnings == []


def test_what_is_made_from_a_weighted_merge(own, out, tmp_path):
    write_v2(tmp_path / "partner", {0: (10, 6)}, bf="2")
    mix(out, own=2, partner=2)
    made = [convert(out, tmp_path / "copy"), crop(out, crop_params={TOP: (0, 0, 32, 48)}, resize_size=(16, 16))]
    for output in made:
        assert output.takes == Output(out).takes
        assert "duplicate" not in [finding.kind for finding in output.result.findings]
        assert robodata.verify(output.root, out, workers=0).warnings == []
    assert robodata.export(out, tmp_path / "exported", workers=0).episodes == 8
    assert robodata.verify(tmp_path / "exported", out, workers=0).warnings == []
    mix(again := tmp_path / "again", **{out.name: 1.5})
    assert (counts(again), stored_frames(again)) == (dict.fromkeys((0, 1, 2, 10), 3), 24)
    # Without building the merge again.
    (own / "review.yaml").write_text("- {source: 0.h5, decision: drop}")
    assert counts(convert(out, tmp_path / "copy").root) == {1: 2, 2: 2, 10: 2}
    shutil.copytree(out, plain := tmp_path / "plain", ignore=shutil.ignore_patterns("robodata*"))
    assert convert(plain, tmp_path / "from_plain").takes == Output(out).takes


def test_thinning_and_the_held_out_side(own, out, tmp_path):
    for number in range(3, 16):
        record(own, number, JOINTS, 2)
    mix(out, {"holdout": 0.3}, own=1)
    trained, held = counts(out), counts(val := tmp_path / f"{out.name}_val")
    result = mix(out, {"holdout": 0.3}, own=0.5)
    assert 0 < len(thinned := counts(out)) < len(trained)
    assert (thinned <= trained, counts(val), result.holdout.changes) == (True, held, [])
    assert robodata.verify(out, own, workers=0).warnings == []
    record(own, 16, JOINTS)
    assert mix(out, {"holdout": 0.3}, own=0.5).moved == []
    mix(out, {"holdout": 0.3}, own=2)
    assert (counts(out) >= trained + trained, set(counts(val).values())) == (True, {1})
    mix(out, {"holdout": 0.6}, own=2)
    assert counts(out).keys().isdisjoint(counts(val))
    assert (set(counts(out).values()), set(counts(val).values())) == ({2}, {1})


def test_archived_episodes_follow_the_weight_but_are_never_thinned(own, out, tmp_path):
    record(tmp_path / "other", 5, JOINTS)
    mix(out, {"keep_missing": True}, own=2, other=2)
    (own / "0.h5").unlink()
    shutil.rmtree(tmp_path / "other")
    mix(out, {"keep_missing": True}, own=3)
    assert counts(out) == {0: 3, 1: 3, 2: 3, 5: 2}
    record(tmp_path / "new", 6, JOINTS)
    mix(out, {"keep_missing": True}, own=0.001, new=1)
    assert counts(out) == {0: 1, 5: 2, 6: 1}
    assert robodata.verify(out, workers=0).warnings == []


def test_repeats_do_not_count_as_vanished_episodes(own, out):
    mix(out, own=5)
    before = Output(out).takes
    (own / "1.h5").rename(away := own.parent / "away")
    mix(out, own=5)
    assert counts(out) == {0: 5, 2: 5}
    away.rename(own / "1.h5")
    mix(out, own=5)
    assert Output(out).takes == before


@pytest.mark.parametrize("weight", [0, -1, 1000, "1,000", "much", float("nan")])
def test_bad_weights(weight, own, out):
    with pytest.raises(RobodataError, match="weight"):
        mix(out, own=weight)
