"""A merge whose members' values or rates do not go together is refused before any work."""

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.sources import joint_ranges
from tests.support.reading import convert, merge
from tests.support.recordings import write_hdf5
from tests.support.v2 import write_v2

HOME = np.array([0, -1, 1.2, 0, -0.4, 0, 0.5])
DEGREES = 180 / np.pi


def motion(seed, reach=0.6, home=HOME):
    phases = np.random.default_rng(seed).uniform(0, 6, len(home))
    return (home + reach * np.sin(np.linspace(0, 6, 40)[:, None] + phases)).astype(np.float32)


def member(folder, *episodes, **notes):
    for number, rows in enumerate(episodes):
        write_hdf5(folder / f"{number}.h5", {"action": np.float32(rows)}, {"/": notes})
    return folder


def test_degrees_with_radians_are_refused_until_a_scale_or_a_unit_settles_it(tmp_path, out, monkeypatch):
    radians = member(tmp_path / "a", motion(0), motion(1))
    degrees = convert(member(tmp_path / "raw", motion(2) * DEGREES), tmp_path / "b").root
    for options in ({}, {"dry_run": True}):
        with pytest.raises(RobodataError, match=r"(?s)'action' reaches .* in b, but .* in a\..*0\.0174533.*unit: UNIT"):
            merge([radians, degrees], out, **options)
    assert not out.exists()
    scaled = {"path": degrees, "features": {"action": {"scale": 0.0174533}}}
    assert np.allclose(merge([radians, scaled], out)["action"][80:], motion(2), atol=1e-5)
    stated = merge([radians, degrees], tmp_path / "stated", {"features": {"action": {"unit": "rad"}}})
    assert (stated.features["action"]["unit"], "units" in stated.remarks) == ("rad", False)
    monkeypatch.delattr(joint_ranges._RangeTask, "run")
    assert merge([radians, scaled], out).result.status == "skipped"


@pytest.mark.parametrize(
    ("first", "second", "is_refused"),
    [
        (motion(0), motion(1) * ([DEGREES] * 6 + [1]), True),
        (motion(0), motion(1) * [1000, 1000, 1000, 1, 1, 1, 1], True),
        (motion(0), motion(1) * [1, 1, 1, 1, 1, 1, 100], True),
        (motion(0) * [1000, 1000, 1000, 1, 1, 1, 1], motion(1) * ([1000] * 3 + [DEGREES] * 3 + [1]), True),
        (motion(0), motion(1, 0.01), False),
        (motion(0, home=HOME * [0, 1, 1, 0, 0, 0, 0]), motion(1, 0.01, HOME * [0, 1, 1, 0, 0, 0, 0]), False),
        (motion(0), np.where(HOME == 0, np.random.default_rng(0).normal(0, 0.003, (40, 7)), motion(1)), False),
        (motion(0), motion(1) * [1, 1, 1, 0.02, 1, 1, 1], False),
        (motion(0), motion(1) * 0, False),
        (motion(0), np.column_stack([9000 + np.arange(40), motion(1)[:, 1:]]), False),
    ],
    ids=[
        "arm",
        "mm",
        "gripper",
        "angles",
        "small",
        "small at zero",
        "joints rest",
        "one barely moves",
        "still",
        "counter",
    ],
)
def test_single_joints_count_where_that_is_clear(tmp_path, out, first, second, is_refused):
    members = [member(tmp_path / "a", first), member(tmp_path / "b", second)]
    if is_refused:
        with pytest.raises(RobodataError, match="different units"):
            robodata.merge(members, out, {"fps": 30}, workers=0, dry_run=True)
    else:
        assert robodata.merge(members, out, {"fps": 30}, workers=0, dry_run=True).episodes == 2


def test_a_scale_that_spoils_a_v2_member_and_units_unlike_an_archived_members(tmp_path, out):
    old = [write_v2(tmp_path / name, {0: (number, 5)}) for number, name in enumerate("xy")]
    with pytest.raises(RobodataError, match=r"'observation\.state' reaches"):
        merge([old[0], {"path": old[1], "features": {"observation.state": {"scale": 57.3}}}], tmp_path / "old")
    merge([member(tmp_path / "a", motion(0))], out, {"keep_missing": True})
    with pytest.raises(RobodataError, match=r"in b, but .* in a"):
        merge([member(tmp_path / "b", motion(1) * DEGREES)], out, {"keep_missing": True})


def test_unnamed_joints_in_another_order_are_refused_with_their_names(tmp_path, out):
    home, order = np.array([0, -1.5, 1.5, 3]), [2, 1, 0, 3]
    named = member(tmp_path / "a", motion(0, 0.3, home), action_names=list("wxyz"))
    unnamed = member(tmp_path / "b", motion(1, 0.3, home)[:, order])
    with pytest.raises(RobodataError, match=r"another order.*names: \[y, x, w, z\]"):
        merge([named, unnamed], out)
    output = merge([named, {"path": unnamed, "features": {"action": {"names": list("yxwz")}}}], out)
    assert np.array_equal(output["action"][40:], motion(1, 0.3, home))
    elsewhere = member(tmp_path / "c", motion(2, 0.3, home + np.array([0.8, 0.7, 0, 0])))
    assert "has no names" in merge([named, elsewhere], tmp_path / "other").remarks


def test_another_fps_for_a_member_is_refused_unless_it_is_meant(tmp_path, out):
    usual, fast = member(tmp_path / "a", motion(0), fps=30), member(tmp_path / "b", motion(1), fps=50)
    double = convert(member(tmp_path / "raw", motion(2), fps=60), tmp_path / "c", fps=None).root
    for place, remedy in ((fast, "`resample: 30`"), (double, "`resample: 30`")):
        with pytest.raises(RobodataError, match=rf"slow motion.*{remedy}.*relabel_fps: true"):
            merge([usual, {"path": place, "fps": 30}], out, dry_run=True)
    near = {"path": member(tmp_path / "d", motion(3), fps=29.97), "fps": 30}
    assert merge([usual, near, {"path": fast, "fps": 30, "relabel_fps": True}], out).lengths == [40] * 3
    (fast / "dataset.yaml").write_text("fps: 30")
    assert merge([usual, fast], tmp_path / "other").lengths == [40] * 2


def test_nor_does_fps_slow_a_dataset_down_in_a_copy_or_an_export(tmp_path, out):
    source = convert(member(tmp_path / "raw", motion(0), fps=60), tmp_path / "source", fps=None).root
    for build in (robodata.convert, robodata.export):
        with pytest.raises(RobodataError, match=r"slow motion.*resample: .*relabel_fps: true"):
            build(source, out, {"fps": 30}, workers=0)
    output = convert(source, out, {"relabel_fps": True}, fps=30)
    assert (output.info["fps"], output.lengths, output.result.warnings) == (30, [40], [])
    assert convert(source, out, {}, fps=30).lengths == [40]


def test_no_robot_is_stored_as_another(tmp_path, out):
    members = [{"path": member(tmp_path / name, motion(seed)), "robot_type": name} for seed, name in enumerate("ba")]
    assert merge(members, out).info["robot_type"] == "a+b"
