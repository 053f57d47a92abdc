"""`where`, `trim` and changes of values, on recordings and on datasets alike."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from robodata_pipelines import RobodataError, verify
from tests.support.reading import command, convert
from tests.support.recordings import buffer_arrays, hesitant, ids, vectors, write_hdf5

both = pytest.mark.parametrize("is_dataset", [False, True])


def source(raw, is_dataset):
    return convert(raw, raw.parent / "dataset").root if is_dataset else raw


@both
def test_where(raw, is_dataset):
    for number, notes in enumerate([{"operator": "Ann", "shift": 1}, {"operator": "bo", "shift": 2.0}, {"shift": 1}]):
        write_hdf5(raw / f"{number}.h5", buffer_arrays([(number, 3)]), {"/": notes | {"success": number != 1}})
    place = source(raw, is_dataset)
    for where, kept in (({"Operator": ["ann", "bo"]}, [0, 1]), ({"shift": "2"}, [1]), ({"success": "yes"}, [0, 2])):
        assert convert(place, raw.parent / str(kept), {"where": where}).holds([(number, 3) for number in kept])
    output = convert(place, settings={"where": {"operator": ["ann", "an"], "shift": 1}})
    assert output.holds([(0, 3)])
    assert ("has no attribute 'operator'" in output.remarks, "No episode has an as" in output.remarks) == (True, True)
    with pytest.raises(RobodataError, match=r"'opertor', an attribute that no episode has.*operator, shift, success"):
        convert(place, settings={"where": {"opertor": "ann"}})


def test_where_keeps_a_published_episode_that_cannot_be_read(raw):
    for number in range(2):
        write_hdf5(raw / f"{number}.h5", buffer_arrays([(number, 3)]), {"/": {"operator": "ann"}})
    convert(raw, settings={"where": {"operator": "ann"}})
    (raw / "0.h5").write_bytes(b"broken")
    assert convert(raw, settings={"where": {"operator": "ann"}}).holds([(0, 3), (1, 3)])


@both
@pytest.mark.parametrize(
    ("settings", "frames"),
    [
        ({"trim": True}, [range(15, 51), range(20)]),
        ({"trim": {"end": True, "margin_seconds": 0.1}}, [range(18, 35), range(14)]),
        ({"trim": {"start": False, "end": True, "margin_seconds": 0}}, [range(32), range(11)]),
        ({"trim": {"margin_seconds": 0}, "every_nth": 2}, [range(20, 51, 2), range(0, 20, 2)]),
        ({"trim": True, "cameras": {"top": {"resize": [16, 16]}}}, [range(15, 51), range(20)]),
    ],
)
def test_trim_cuts_rows_and_pictures_alike(raw, out, is_dataset, encodings, settings, frames):
    for number, spans in enumerate([(21, 10, 20), (0, 10, 10), (12, 0)]):
        write_hdf5(raw / f"{number}.h5", hesitant(number, *spans))
    place = source(raw, is_dataset)
    convert(place, out)
    encodings.clear()
    output = convert(place, out, settings)
    expected = [1000 * number + frame for number, kept in enumerate(frames) for frame in kept]
    assert output["observation.number"].tolist() == output.numbers() == expected
    assert output["frame_index"].tolist() == [row for kept in frames for row in range(len(kept))]
    assert ("never moves" in output.result.rejected[0].reason, output.result.warnings) == (True, [])
    assert "`trim` cut" in output.remarks
    assert not encodings or not is_dataset or settings.keys() != {"trim"}
    assert (verify(out, place, workers=0).warnings, convert(place, out, settings).result.status) == ([], "skipped")


def test_a_pause_in_the_middle_stays_and_so_do_the_tasks_of_the_rows(raw):
    first, second = hesitant(0, 12, 5, 30), hesitant(0, 0, 8)
    arrays = {key: np.concatenate([first[key], second[key] + (key != "top")]) for key in ("action", "top")}
    write_hdf5(raw / "a.h5", arrays | {"task": np.array([b"Wait."] * 4 + [b"Reach."] * 16 + [b"Lift."] * 35)})
    assert convert(raw, settings={"trim": True}).tasks == ["Reach."] * 14 + ["Lift."] * 35


@both
def test_scale_offset_and_joints_by_name(raw, is_dataset):
    joints, names = np.arange(12, dtype=np.int16).reshape(3, 4), ["waist", "shoulder", "elbow", "grip"]
    write_hdf5(raw / "a.h5", {"action": vectors(0, 3), "observations/qpos": joints}, {"/": {"joint_names": names}})
    key, place = "observation.state" if is_dataset else "observations/qpos", source(raw, is_dataset)
    features = {
        "observation.arm": {"from": f"{key}[elbow, waist]", "scale": [2, 0.5], "offset": 1},
        "action": {"scale": 0.0174533},
    }
    output = convert(place, settings={"features": features})
    assert output["observation.arm"].tolist() == (joints[:, [2, 0]] * [2, 0.5] + 1).tolist()
    assert output.features["observation.arm"] == {"dtype": "float32", "shape": [2], "names": ["elbow", "waist"]}
    assert np.allclose(output["action"], vectors(0, 3) * 0.0174533)
    for wrong, message in (
        ({"from": f"{key}[elbo]"}, "Did you mean 'elbow'"),
        ({"from": key, "scale": [1, 2]}, "2 numbers for 4"),
    ):
        with pytest.raises(RobodataError, match=message):
            convert(place, raw.parent / "wrong", {"features": {"observation.arm": wrong}})


TURNS = Rotation.random(5, np.random.default_rng(0))
MATRICES = TURNS.as_matrix()
FORMS = {
    "quat_xyzw": TURNS.as_quat(),
    "quat_wxyz": np.roll(TURNS.as_quat(), 1, axis=1),
    "rotvec": TURNS.as_rotvec(),
    "euler_xyz": TURNS.as_euler("xyz"),
    "euler_ZYX": TURNS.as_euler("ZYX"),
    "matrix": MATRICES.reshape(5, 9),
    "rot6d": np.hstack([MATRICES[:, :, 0], MATRICES[:, :, 1]]),
    "rot6d_rows": MATRICES[:, :2].reshape(5, 6),
}


def test_every_rotation_to_every_other(raw):
    write_hdf5(
        raw / "a.h5", {"action": vectors(0, 5)} | {f"in_{n}": rotation for n, rotation in enumerate(FORMS.values())}
    )
    features = {
        f"observation.{n}_{m}": {"from": f"in_{n}", "rotation": {"from": source, "to": to}}
        for n, source in enumerate(FORMS)
        for m, to in enumerate(FORMS)
    }
    output = convert(raw, settings={"features": features})
    for name, feature in features.items():
        turned, wanted = output[name], FORMS[feature["rotation"]["to"]]
        sign = np.sign((turned * wanted).sum(axis=1, keepdims=True)) if wanted.shape[1] == 4 else 1
        assert np.allclose(turned * sign, wanted), feature


def test_a_rotation_inside_a_pose_and_one_that_is_none(raw):
    write_hdf5(raw / "a.h5", {"action": np.hstack([vectors(0, 5, 3), FORMS["quat_xyzw"], np.ones((5, 1))])})

    def turned(**rotation):
        return convert(
            raw, settings={"features": {"action": {"rotation": {"from": "quat_xyzw", "to": "rot6d"} | rotation}}}
        )

    assert np.allclose(turned(at=3)["action"], np.hstack([vectors(0, 5, 3), FORMS["rot6d"], np.ones((5, 1))]))
    assert np.allclose(turned(at=3, to="Euler", axes="xyz")["action"][:, 3:6], FORMS["euler_xyz"])
    for wrong, message in (({}, "has 4 values"), ({"at": 0}, "no rotation as"), ({"to": "euler"}, "need their axes")):
        with pytest.raises(RobodataError, match=message):
            turned(**wrong)


@both
def test_a_function_sees_whole_episodes_and_an_edit_rebuilds_only_tables(raw, out, tmp_path, encodings, is_dataset):
    for number in range(2):
        write_hdf5(raw / f"{number}.h5", buffer_arrays([(number, 4)]))
    place, module, config = source(raw, is_dataset), tmp_path / f"filters_{is_dataset}.py", tmp_path / "mine.yaml"
    config.write_text(f'features: {{observation.sum: {{from: "action[0:2]", function: "{module.stem}:summed"}}}}')
    for factor in (1, 2):
        module.write_text(f"def summed(rows):\n    return {factor} * rows[:, 0].cumsum()\n")
        encodings.clear()
        output = convert(place, out, config=config)
        assert output["observation.sum"].tolist() == [*factor * ids(0, 4).cumsum(), *factor * ids(1, 4).cumsum()]
    assert (encodings, verify(out, place, config=config, workers=0).warnings) == ([], [])
    if not is_dataset:
        (raw / "0.h5").rename(tmp_path / "0.h5")
        module.write_text("def summed(rows):\n    return 9 * rows[:, 0]\n")
        with pytest.raises(RobodataError, match="It does not fit the features or settings"):
            convert(place, out, {"keep_missing": True}, config=config)
        (tmp_path / "0.h5").rename(raw / "0.h5")
    module.write_text("open(__file__ + '.ran', 'w').close()\ndef summed(rows):\n    return rows[1:]\n")
    assert "never runs code" in verify(out, place, workers=0).warnings[0]
    (place / "dataset.yaml").write_text(config.read_text())
    with pytest.raises(RobodataError, match=r"line 1: `function` runs code.*robodata\.yaml or in --config"):
        convert(place, out)
    assert not list(tmp_path.glob("*.ran"))
    (place / "dataset.yaml").unlink()
    with pytest.raises(RobodataError, match="one row for each"):
        convert(place, out, config=config)


@pytest.mark.slow
def test_workers_find_a_function_beside_the_settings_file(raw, out, tmp_path):
    write_hdf5(raw / "a.h5", buffer_arrays([(1, 4)]))
    (tmp_path / "my_lab").mkdir()
    (tmp_path / "my_lab/filters.py").write_text("def doubled(rows):\n    return 2 * rows\n")
    (tmp_path / "mine.yaml").write_text('{fps: 30, features: {action: {function: "my_lab.filters:doubled"}}}')
    done = command("convert", raw, out, "--config", tmp_path / "mine.yaml", cwd=raw, fresh=True)
    assert done.returncode == 0, done.stderr
    assert '"max": [\n            2006.0' in (out / "meta/stats.json").read_text()
