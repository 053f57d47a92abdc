"""One training set from several members."""

import json

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from robodata_pipelines import RobodataError, inspect, stats, verify
from tests.support.reading import Output, command, convert, crop, merge, snapshot
from tests.support.recordings import TOP, age, buffer_arrays, ids, number_in, paint, vectors, write_hdf5
from tests.support.v2 import table_of, write_v2


def day(folder, numbers, length=5, **notes):
    for number in numbers:
        write_hdf5(folder / f"episode_{number}.hdf5", buffer_arrays([(number, length)]), {"/": notes})
    return folder


def built(folder, numbers, settings=None, **notes):
    return convert(day(folder.with_name(f"raw_{folder.name}"), numbers, **notes), folder, settings).root


@pytest.fixture
def members(tmp_path):
    """Recordings, one of our datasets, and a v2.1 dataset."""
    old = write_v2(tmp_path / "old", {0: (20, 5), 1: (21, 5)}, ("Pick.", "Place."))
    return [day(tmp_path / "monday", [0, 1], task="Place."), built(tmp_path / "ours", [10, 11], task="Push."), old]


def fives(*numbers):
    return [(number, 5) for number in numbers]


def test_only_recordings_are_encoded_and_every_append_goes_to_the_end(members, out, tmp_path, encodings):
    encodings.clear()
    output = merge(members, out)
    assert (output.holds(fives(0, 1, 10, 11, 20, 21)), len(encodings)) == (True, 2)
    assert output.tasks[::5] == ["Place.", "Place.", "Push.", "Push.", "Pick.", "Place."]
    assert (output.info["total_tasks"], merge(members, out).result.status) == (3, "skipped")
    write_v2(members[2], {0: (20, 5), 1: (21, 5), 2: (22, 5)}, ("Pick.", "Place."))
    assert merge(members, out).result.converted == 1
    built(members[1], [12], task="Push.")
    day(members[0], [2], task="Place.")
    encodings.clear()
    output = merge(members[::-1], out)
    assert output.holds(fives(0, 1, 10, 11, 20, 21, 22, 12, 2))
    assert (output.result.converted, output.result.moved, len(encodings)) == (2, [], 1)
    assert len(list(out.rglob("*.mp4"))) == 3
    assert np.allclose(output.stats["action"]["q50"], np.median(output["action"], axis=0))
    assert np.allclose(np.ravel(output.stats[TOP]["mean"]), output[TOP].mean() / 255, atol=0.01)
    assert verify(out, members, workers=0).warnings == verify(out, tmp_path, workers=0).warnings == []
    listed = inspect(out, workers=0).episodes
    assert [(episode.member, episode.source) for episode in listed[1:5:1]] == [
        ("monday", "monday/episode_1.hdf5"),
        ("ours", "ours/episode_10.hdf5"),
        ("ours", "ours/episode_11.hdf5"),
        ("old", "old/episode 0"),
    ]
    assert listed[5].attributes == {"operator": "b"}
    assert "| old | 3 | 15 |" in (out / "README.md").read_text().splitlines()
    day(members[0], [1], length=4)
    with pytest.raises(RobodataError, match=r"differs from monday/episode_1\.hdf5"):
        verify(out, members[0], workers=0)


def test_every_difference_is_listed_before_any_work_and_the_settings_settle_them(tmp_path, out, encodings):
    first = day(tmp_path / "a", [0], fps=30, action_names=list("abcd"))
    arrays = {"action": vectors(1, 10).astype(np.float64), "state": vectors(1, 10, 6), "qvel": vectors(1, 10)}
    write_hdf5(tmp_path / "b/0.h5", arrays | {"cam": paint(ids(1, 10), (64, 64))}, {"/": {"fps": 60}})
    with pytest.raises(RobodataError) as refusal:
        merge([first, tmp_path / "b"], out)
    for text in ("`resample: 30`", "dtype: float32", "[4] in a; [6] in b", "`drop: [observation.qvel]`"):
        assert text in str(refusal.value)
    assert f"`rename: {{observation.images.cam: {TOP}}}`" in str(refusal.value)
    own = {
        "path": tmp_path / "b",
        "every_nth": 2,
        "drop": ["observation.qvel", "state"],
        "rename": {"observation.images.cam": TOP},
    }
    own["features"] = {
        "action": {"dtype": "float32", "names": list("wxyz")},
        "observation.state": {"from": "state[0:4]"},
    }
    with pytest.raises(RobodataError, match=rf"(?s)the joints.*`cameras: {{{TOP}: {{resize: \[32, 48\]}}}}`"):
        merge([first, own], out)
    assert (encodings, out.exists()) == ([], False)
    own["features"]["action"]["names"], own["cameras"] = list("abcd"), {TOP: {"resize": [32, 48]}}
    output = merge([first, own], out)
    assert output.numbers() == output["action"][:, 0].tolist() == [*range(5), *range(1000, 1010, 2)]


def test_joints_are_reordered_by_name_and_keep_their_published_order(tmp_path, out):
    first, order = day(tmp_path / "a", [0], action_names=list("abcd")), [2, 0, 3, 1]
    arrays = buffer_arrays([(1, 5)]) | {"action": vectors(1, 5)[:, order]}
    second = convert(write_hdf5(tmp_path / "b.h5", arrays, {"/": {"action_names": list("cadb")}}), tmp_path / "b").root
    for places in ([first, second], [second, first]):
        output = merge(places, out)
        assert output["action"].tolist() == [*vectors(0, 5).tolist(), *vectors(1, 5).tolist()]
        assert (output.features["action"]["names"], "reordered" in output.remarks) == (list("abcd"), True)
    assert output.result.status == "skipped"


def test_numbers_of_tasks_in_annotations_keep_their_meaning(tmp_path, out):
    first = write_v2(tmp_path / "a", {0: (0, 3), 1: (1, 3)}, ("Pick.", "Place."), annotated=True)
    second = write_v2(tmp_path / "b", {0: (2, 3), 1: (3, 3)}, ("Push.", "Pick."), annotated=True)
    for root in (first, second):
        (root / "meta/modality.json").write_text('{"state": {}}')
    output = merge([first, second], out, {"exclude": ["a/episode 0"]})
    assert (output.tasks[::3], (out / "meta/modality.json").exists()) == (["Place.", "Push.", "Pick."], True)
    assert output["annotation.task"].tolist() == output["task_index"].tolist()


def test_guards(members, out, tmp_path):
    built(members[1], range(12, 18), task="Push.")
    merge(members, out)
    before = snapshot(out)
    with pytest.raises(RobodataError, match=r"built from .*old, and the merge of monday, ours lacks"):
        merge(members[:2], out)
    with pytest.raises(RobodataError, match=r"In the member old: .* does not exist"):
        merge([*members[:2], tmp_path / "gone/old"], out)
    with pytest.raises(RobodataError, match="inside the source"):
        merge(members, members[0] / "merged")
    with pytest.raises(RobodataError, match="was made by convert"):
        merge(members[::2], members[1])
    for number in range(12, 16):
        (tmp_path / f"raw_ours/episode_{number}.hdf5").rename(tmp_path / f"episode_{number}.hdf5")
    convert(tmp_path / "raw_ours", members[1], allow_removal=True)
    with pytest.raises(RobodataError, match="4 of the 12 published episodes have vanished"):
        merge(members, out)
    assert snapshot(out) == before
    # What a member leaves out on purpose needs no consent.
    built(members[1], range(12, 16), task="Push.")
    built(members[1], [], {"exclude": ["episode_1[2-5].hdf5"]}, task="Push.")
    table_of(members[2], 0).write_bytes(b"broken")
    output = merge(members, out)
    assert output.holds(fives(0, 1, 10, 11, 16, 17, 20, 21))
    assert [rejection.source for rejection in output.result.rejected] == ["old/episode 0"]
    assert merge(members[:2], out, {"keep_missing": True}).holds(fives(0, 1, 10, 11, 16, 17, 20, 21))
    assert merge(members[:2], out, allow_removal=True).holds(fives(0, 1, 10, 11, 16, 17))


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"exclude": ["ours/episode_10.hdf5", "mon*/episode_1", "old"]}, [0, 11]),
        ({"where": {"operator": "a"}}, [20]),
        ({"only_successful": True}, [0, 1, 10, 11, 20, 21]),
        ({"exclude": [1]}, "with its member in front: MEMBER/1"),
        ({"where": {"opertor": "a"}}, "Did you mean 'operator'"),
        ({"features": {"acton": {"scale": 2}}}, "'acton', which no member has"),
        ({"holdout": 1}, "less than 1"),
        ({"from": [{"rename": {}}]}, "needs a `path`"),
        ({"from": [{"path": "x", "keep_missing": True}]}, "holds for a whole merge"),
    ],
)
def test_settings_for_all_members(members, out, settings, outcome):
    if isinstance(outcome, str):
        with pytest.raises(RobodataError, match=outcome):
            merge(members, out, settings)
    else:
        assert merge(members, out, settings).holds(fives(*outcome))


def test_a_members_own_file_still_holds_and_a_growing_file_waits(members, out):
    (members[0] / "dataset.yaml").write_text("exclude: [episode_0]")
    for member in members:
        age(member)
    day(members[0], [2])
    output = merge(members, out, {"exclude": ["monday/episode_1"], "task": "All."}, settle_seconds=600)
    assert (output.holds(fives(10, 11, 20, 21)), output.result.waiting) == (True, ["monday/episode_2.hdf5"])
    assert set(output.tasks) == {"All."}


def test_members_with_one_name_a_crop_and_a_merge_of_merges(tmp_path, out):
    places = [built(tmp_path / name / "data", [number]) for number, name in enumerate("ab")]
    inner = merge(places, tmp_path / "inner")
    small = crop(inner.root, crop_params={TOP: (0, 0, 32, 48)}, resize_size=None).root
    assert merge([small, day(tmp_path / "c", [2])], out).holds(fives(0, 1, 2))
    assert inspect(out, workers=0).episodes[1].source == "cropped/b_data/episode_1.hdf5"


def test_the_command_with_a_file(members, out, tmp_path):
    (tmp_path / "set.yaml").write_text("fps: 30\nfrom:\n  - o*d\n  - {path: ours, exclude: [episode_10]}\n")
    done = command(
        "merge", members[0], out, "--config", tmp_path / "set.yaml", "--holdout", "0,2", "--json", "--workers", 0
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["episodes"] + result["holdout"]["episodes"] == 5
    assert "_remarks" not in result["holdout"]
    (tmp_path / "set.yaml").write_text("from:\n  - old\n  - path: ours\n    dorp: [x]\n")
    assert "set.yaml, line 4: dorp" in command("merge", out, "--config", tmp_path / "set.yaml").stderr


def test_from_and_to_a_bucket(members, bucket, s3_server, tmp_path):
    from robodata_pipelines import merge as merged
    from robodata_pipelines import pull

    s3_server.fs.put(str(members[2]), f"{bucket}/old", recursive=True)
    convert_to = merged(members[1:2], f"{bucket}/ours", workers=0).path
    for status in ("written", "skipped"):
        result = merged([members[0], convert_to, f"{bucket}/old"], f"{bucket}/all", {"fps": 30}, holdout=0.2, workers=0)
        assert result.status == status
    sides = [Output(pull(side.path, tmp_path / str(n)).path) for n, side in enumerate((result, result.holdout))]
    assert sorted(number for side in sides for number, _ in side.takes) == [0, 1, 10, 11, 20, 21]


def test_recordings_lerobots_own_and_the_v21_sample_train_together(samples, lerobot, tmp_path, out, encodings):
    sample, size = samples / "lerobot-v21", (480, 640)
    features = json.loads((sample / "meta/info.json").read_text())["features"]
    features = {
        name: {key: features[name][key] for key in ("dtype", "names")} | {"shape": tuple(features[name]["shape"])}
        for name in ("action", "observation.state", TOP)
    }

    def arrays(number):
        return vectors(number, 6, 7), vectors(number, 6, 6), paint(ids(number, 6), size)

    episodes = [dict(zip(features, arrays(number), strict=True)) | {"task": ["Theirs."] * 6} for number in (1, 2)]
    lerobot.write(tmp_path / "theirs", features, episodes, fps=10)
    write_hdf5(tmp_path / "ours/0.h5", dict(zip(("action", "state", "top"), arrays(0), strict=True)))
    members = [tmp_path / "ours", tmp_path / "theirs", {"path": sample, "exclude": [0, 1, 4]}]
    output = merge(members, out, {"fps": 10, "stats": {"video_frames_per_episode": 2}})
    assert (output.lengths, len(encodings), "av1 and h264" in output.remarks) == ([6, 6, 6, 76, 83], 1, True)
    found = lerobot.read(out, range(18))
    assert (
        [number_in(picture) for picture in found[TOP]]
        == found["action"][:, 0].tolist()
        == [*ids(0, 6), *ids(1, 6), *ids(2, 6)]
    )
    for first, index in ((18, 2), (94, 3)):
        actions = pq.read_table(table_of(sample, index))["action"].to_pylist()
        found = lerobot.read(out, range(first, first + len(actions)), backend="pyav", keys=["action", TOP])
        with av.open(str(sample / f"videos/chunk-000/{TOP}/episode_{index:06d}.mp4")) as video:
            for frame, picture in zip(video.decode(video=0), found[TOP], strict=True):
                assert np.array_equal(frame.to_ndarray(format="rgb24"), picture)
        assert (found["action"].tolist(), found["task"][0]) == (actions, "grasp_cube")
    assert "End of training" in lerobot.train(output.result.train_command, tmp_path / "run")


def test_one_list_for_two_orders_of_joints_is_refused(tmp_path, out):
    both = [
        built(tmp_path / name, [number], {"features": {"action": {"names": list(name)}}})
        for number, name in enumerate(("wxyz", "wzyx"))
    ]
    for setting in ({"scale": [1, 1, 1, 0.01]}, {"names": list("abcd")}):
        with pytest.raises(RobodataError, match="depends on the order"):
            merge(both, out, {"features": {"action": setting}})
    output = merge(both, out, {"features": {"action": {"from": "action[w,x,y,z]", "scale": [1, 1, 1, 0.5]}}})
    assert np.allclose(output["action"][5:, 3], vectors(1, 5)[:, 1] / 2)


def test_a_declared_unit_outlasts_a_change_of_type_and_a_mistyped_value_is_named(tmp_path, out):
    both = [write_v2(tmp_path / unit, {0: (number, 5)}) for number, unit in enumerate(("m", "ft"))]
    for root in both:
        info = json.loads((root / "meta/info.json").read_text())
        info["features"]["action"]["unit"] = root.name
        (root / "meta/info.json").write_text(json.dumps(info))
    with pytest.raises(RobodataError, match="has the unit"):
        merge(both, out, {"features": {"action": {"dtype": "float64"}}})
    feet = {"path": both[1], "features": {"action": {"scale": 0.3048}}}
    assert "No episode has bob" in merge([both[0], feet], out, {"where": {"operator": ["a", "bob"]}}).remarks


def test_later_commands_use_its_settings_and_those_of_a_lab_are_named(members, out):
    settings = {"crop": {"resize_size": [16, 16]}, "stats": {"video_frames_per_episode": 2}, "export": "v2.1"}
    merged = merge(members, out, settings)
    assert [text for text in merged.result.warnings if "export" in text and "only works in a lab" in text]
    assert stats(out, write=False, workers=0).features[TOP]["count"] == merged.stats[TOP]["count"]
    assert crop(out).info["features"][TOP]["shape"] == [16, 16, 3]
