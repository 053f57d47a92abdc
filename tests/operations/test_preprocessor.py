"""What the robot's observations become must equal what the recordings became."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from robodata_pipelines import Preprocessor, RobodataError, export
from tests.support.reading import convert, crop, merge
from tests.support.recordings import TOP, add_aloha, aloha_arrays, write_hdf5
from tests.support.servers import PROJECT

STEPS = 3


def recording(rng, form="bytes"):
    pictures = rng.integers(0, 256, (STEPS, 30, 44, 3), np.uint8)
    quaternions = Rotation.random(STEPS, rng).as_quat(canonical=True)
    return {
        "obs/cam": {"bytes": pictures, "floats": pictures / np.float32(255), "first": np.moveaxis(pictures, 3, 1)}[
            form
        ],
        "obs/depth": rng.integers(300, 2000, (STEPS, 30, 44), np.uint16),
        "obs/joints": rng.normal(size=(STEPS, 4)),
        "obs/grip": rng.integers(0, 255, STEPS, np.uint8),
        "cmd/pose": np.c_[rng.normal(size=(STEPS, 3)), quaternions].astype(np.float32),
        "cmd/grip": rng.integers(0, 255, STEPS, np.uint8),
    }


def settings_of(rng):
    def any_of(*choices):
        return choices[rng.integers(len(choices))]

    camera = {"flip": any_of("none", "vertical", "horizontal", "both"), "color_order": any_of("rgb", "bgr")}
    turn = any_of(
        None, *({"from": "quat_xyzw", "to": to, "at": 3} for to in ("rot6d", "euler_xyz", "matrix", "rotvec"))
    )
    return {
        "rename": {"obs/cam": "top"},
        "cameras": {"obs/cam": camera | {"storage": "image", "resize": any_of(None, (20, 26), (45, 50))}},
        "depth_unit": "mm",
        "features": {
            "observation.state": {
                "from": any_of(["obs/joints", "obs/grip"], ["obs/grip", "obs/joints[1:3]"]),
                "scale": any_of((), 57.3),
                "offset": any_of((), -2),
            },
            "action": {
                "from": ["cmd/pose", "cmd/grip"],
                "scale": any_of((), [9] * 3 + [1] * 4 + [0.01]),
                "rotation": turn,
            },
        },
    }


def agrees(prepare, recorded, output, first=0):
    names = [name for name in output.features if name.startswith("observation.")]
    for step in range(STEPS):
        made = prepare({key: values[step] for key, values in recorded.items() if key.startswith("obs/")})
        assert sorted(made) == sorted(names)
        for name in names:
            stored = output[name][first + step]
            stored = stored.astype(np.float32) if stored.dtype == np.float64 else stored  # as lerobot loads it
            assert np.array_equal(made[name].squeeze(), stored), name
            assert made[name].dtype == stored.dtype
    restored = prepare.restore_action(output["action"][first : first + STEPS])
    assert sorted(restored) == ["cmd/grip", "cmd/pose"]
    restored["cmd/pose"][:, 3:] *= np.sign(restored["cmd/pose"][:, 6:])
    return all(
        np.allclose(values, recorded[key], atol=1e-5) and values.dtype == recorded[key].dtype
        for key, values in restored.items()
    )


@pytest.mark.parametrize("seed", range(12))
def test_it_equals_a_dataset_of_images_through_convert_crop_and_merge(raw, out, tmp_path, seed):
    rng = np.random.default_rng(seed)
    recorded = recording(rng, ("bytes", "floats", "first")[seed % 3])
    write_hdf5(raw / "a.h5", recorded)
    assert agrees(
        *(lambda output: (Preprocessor(output.root), recorded, output))(convert(raw, settings=settings_of(rng)))
    )
    boxes = {"crop_params": {TOP: (1, 2, 15, 18)}} if seed % 2 else {}
    small = crop(out, resize_size=(12, 14), **boxes)
    merged = merge([small.root], tmp_path / "merged", {"features": {"observation.state": {"scale": 0.5}}})
    assert all(agrees(Preprocessor(output.root), recorded, output) for output in (small, merged))


def test_members_that_differ_have_to_be_named_and_the_file_travels_alone(tmp_path, out):
    rng, members = np.random.default_rng(0), []
    recorded = {name: recording(rng) for name in ("left", "right")}
    for name, keys in (("left", ["cmd/pose", "cmd/grip"]), ("right", ["cmd/grip", "cmd/pose"])):
        write_hdf5(tmp_path / name / "a.h5", recorded[name])
        camera = {"storage": "image", "flip": "vertical" if name == "left" else "none"}
        own = {"cameras": {"obs/cam": camera}, "features": {"action": {"from": keys}}, "depth_unit": "mm"}
        members.append({"path": tmp_path / name} | own)
    merged = merge(members, out)
    with pytest.raises(RobodataError, match=r"`member`.*: 'left', 'right'"):
        Preprocessor(out)
    export(out, tmp_path / "old", workers=0)
    (tmp_path / "checkpoint").mkdir()
    file = shutil.copy(tmp_path / "old/meta/robodata_preprocessor.json", tmp_path / "checkpoint")
    assert agrees(Preprocessor(file, "left"), recorded["left"], merged)
    assert agrees(Preprocessor(tmp_path / "checkpoint", "right"), recorded["right"], merged, STEPS)
    script = f"import sys, robodata_pipelines as r; r.Preprocessor({file!r}, 'left'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"dagster", "torch"} & {*loaded}


def test_wrong_input_and_what_cannot_be_done_get_a_clear_error(raw, out, tmp_path):
    recorded = recording(np.random.default_rng(0))
    write_hdf5(raw / "a.h5", recorded)
    (tmp_path / "robot_filters.py").write_text("def doubled(rows):\n    return 2 * rows\n")
    (tmp_path / "mine.yaml").write_text(
        "features: {observation.state: {from: obs/joints, function: 'robot_filters:doubled'}, "
        "action: {from: 'cmd/pose[0:3]'}}"
    )
    convert(raw, config=tmp_path / "mine.yaml")
    observation = {key: values[0] for key, values in recorded.items()}
    with pytest.raises(RobodataError, match="never runs code"):
        Preprocessor(out)(observation)
    prepare = Preprocessor(out, functions={"robot_filters:doubled": lambda rows: 2 * rows})
    assert np.allclose(prepare(observation)["observation.state"], 2 * recorded["obs/joints"][0])
    for change, text in (
        ({"obs/cam": observation["obs/cam"][:20]}, r"recorded as uint8 \[30, 44, 3\]"),
        ({"obs/cam": observation["obs/cam"] / 255}, "is float64"),
        ({"obs/joints": "up"}, "obs/joints"),
    ):
        with pytest.raises(RobodataError, match=text):
            prepare(observation | change)
    with pytest.raises(RobodataError, match="lacks 'obs/"):
        prepare({"cam": observation["obs/cam"]})
    with pytest.raises(RobodataError, match="'cmd/pose' cannot be restored"):
        prepare.restore_action([0, 0, 0])
    with pytest.raises(RobodataError, match=r"shape \[3\]"):
        prepare.restore_action([0, 0])


def test_what_is_made_from_a_dataset_without_the_file_is_refused(tmp_path):
    old = shutil.copytree(PROJECT / "tests/stored/format-1", tmp_path / "old")
    with pytest.raises(RobodataError, match="Build 'old' again"):
        Preprocessor(crop(old).root)


def test_a_datasets_own_settings_are_the_default_beside_a_subfolders(raw, out, tmp_path):
    for number, folder in enumerate(("week1", "week2")):
        add_aloha(raw / folder, number)
    (raw / "week1/dataset.yaml").write_text("rename: {observations/images/top: wrist, observations/images/wrist: top}")
    row = {key: values[0] for key, values in aloha_arrays(5, 1).items()}
    for root, swapped in ((convert(raw).root, "week1"), (merge([out], tmp_path / "merged").root, "out/week1")):
        assert np.array_equal(Preprocessor(root)(row)[TOP], row["observations/images/top"])
        assert np.array_equal(Preprocessor(root, swapped)(row)[TOP], row["observations/images/wrist"])
        with pytest.raises(RobodataError, match="Leave `member` out") as refusal:
            Preprocessor(root, "week2")
        assert ("Did you mean" in str(refusal.value), "''" in str(refusal.value)) == (False, False)
