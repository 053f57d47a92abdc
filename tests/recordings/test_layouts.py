"""Each layout, on a generated file."""

import json
import shutil

import av
import h5py
import numpy as np
import pytest
import zarr
from imagecodecs.numcodecs import Jpegxl, register_codecs

from robodata_pipelines import RobodataError
from tests.support.reading import convert
from tests.support.recordings import (
    TOP,
    WRIST,
    add_aloha,
    aloha_arrays,
    buffer,
    buffer_arrays,
    encoded,
    ids,
    padded,
    paint,
    vectors,
    write_hdf5,
    write_zarr,
)

BOOKKEEPING = {"timestamp", "frame_index", "episode_index", "index", "task_index"}


def names(output):
    return set(output.features) - BOOKKEEPING


def test_aloha_in_natural_order(raw):
    for episode in (10, 2, 1):
        add_aloha(raw, episode)
    output = convert(raw)
    assert output.holds([(1, 6), (2, 6), (10, 6)])
    assert names(output) == {"action", "observation.state", "observation.qvel", TOP, WRIST}
    assert output.numbers(WRIST)[:2] == [1500, 1501]
    assert output["observation.state"][6:12].tobytes() == vectors(2, 6, seed=1).tobytes()
    assert output.tasks == ["raw"] * 18
    assert "dataset's name" in output.remarks


def test_mobile_aloha_with_padded_jpeg(raw):
    for episode, length in enumerate((2, 5)):
        cameras = {
            f"observations/images/{name}": padded(encoded(paint(ids(episode, length)))) for name in ("top", "wrist")
        }
        extra = {"base_action": vectors(episode, length, 2), "compress_len": np.ones((2, length), np.float32)}
        add_aloha(raw, episode, length, **cameras, **extra)
    output = convert(raw)
    assert output.holds([(0, 2), (1, 5)])
    assert names(output) == {"action", "action.base_action", "observation.state", "observation.qvel", TOP, WRIST}


def test_agilex_depth(raw):
    depth = np.random.default_rng(0).integers(0, 65536, (6, 32, 48), np.uint16)
    add_aloha(raw, 0, **{"observations/images_depth/top": depth})
    output = convert(raw)
    assert np.array_equal(output["observation.depth.top"], depth)
    assert output.features["observation.depth.top"]["info"] == {"is_depth_map": True}


def test_robotwin(raw):
    joints = vectors(0, 5, 14).astype(np.float64)
    arrays = {"joint_action/vector": joints, "joint_action/left_gripper": joints[:, 6], "pointcloud": np.zeros((5, 0))}
    write_hdf5(
        raw / "demo/data/episode0.hdf5", arrays | {"observation/head_camera/rgb": np.array(encoded(paint(ids(0, 5))))}
    )
    (raw / "demo/instructions").mkdir()
    (raw / "demo/instructions/episode0.json").write_text(json.dumps({"seen": ["Lift it.", "Raise it."]}))
    output = convert(raw)
    assert "no action" in output.remarks
    assert "'pointcloud' is left out" in output.remarks
    assert output.tasks == ["Lift it."] * 5
    output = convert(raw, settings={"action_from_next_state": True})
    assert np.array_equal(output["action"], joints[1:])
    assert np.array_equal(output["observation.state"], joints[:-1])
    assert output.numbers("observation.images.head_camera") == [0, 1, 2, 3]


def test_rmbench(raw):
    arrays = {
        f"{group}/{part}": vectors(0, 4, 2, len(group + part))
        for group in ("state", "action")
        for part in ("left", "right")
    }
    facts = {"instructions": json.dumps({"seen": ["Stack."]}), "additional_info/frequency": 15}
    write_hdf5(raw / "episode0.hdf5", arrays | facts | {"vision/head/colors": np.array(encoded(paint(ids(0, 4))))})
    output = convert(raw, fps=None)
    assert (output.info["fps"], output.tasks[0]) == (15, "Stack.")
    assert np.array_equal(output["action"], np.hstack([arrays["action/left"], arrays["action/right"]]))
    assert output.numbers("observation.images.head") == [0, 1, 2, 3]


def test_robomind(raw):
    depth = np.random.default_rng(0).integers(0, 5000, (3, 20, 30), np.uint16)
    for episode, folder in enumerate(("success_episodes/a", "success_episodes/b", "failed_episodes/c")):
        pictures = paint(ids(episode, 3))
        arrays = {
            "master/joint_position": vectors(episode, 3).astype(np.float64),
            "puppet/joint_position": vectors(episode, 3, seed=1).astype(np.float64),
            "observations/rgb_images/top": [*encoded(pictures[:2]), pictures[2].tobytes()],
            "observations/depth_images/top": encoded(depth, "PNG"),
        }
        write_hdf5(raw / f"open_drawer/{folder}/data/trajectory.hdf5", arrays)
    output = convert(raw, settings={"only_successful": True})
    assert output.holds([(0, 3), (1, 3)])
    assert output.tasks[0] == "open drawer"
    assert np.array_equal(output["observation.depth.top"][:3], depth)
    assert np.array_equal(output["observation.state"][:3], vectors(0, 3, seed=1))


def test_home_made_keys_in_nested_folders(raw):
    records = np.zeros(5, [("force", ">f4", (3,)), ("ok", "?")])
    records["force"] = vectors(0, 5, 3)
    arrays = {
        "cam_0/frames": paint(ids(0, 5)),
        "cam_1/frames": paint(ids(1, 5)),
        "cmd/vel": vectors(0, 5),
        "ft": records,
    }
    arrays |= {
        "K": np.eye(3),
        "timestamp": 1.7e9 + np.arange(5) / 10,
        "image_embedding": vectors(0, 5),
        "note": np.array([b"a"] * 5),
    }
    write_hdf5(raw / "день 1/take one.H5", arrays, {"/": {"FPS": np.float32(29.97), "task": "Écrire"}})
    output = convert(raw, fps=None)
    assert names(output) == {
        *("observation.images.cam_0", "observation.images.cam_1", "action.cmd.vel", "observation.ft.force"),
        *("observation.ft.ok", "extra.timestamp", "observation.pixels_embedding", "extra.note"),
    }
    assert (output.info["fps"], output.tasks[0], output.lengths) == (29.97, "Écrire", [5])
    assert np.array_equal(output["extra.timestamp"], arrays["timestamp"])
    assert np.array_equal(output["observation.ft.force"], vectors(0, 5, 3))
    assert "features: {observation.state" in output.remarks
    assert "'K' is left out: it has no row for each step" in output.remarks


def groups(path, prefix, episodes, make, attrs=None):
    arrays = {
        f"{prefix}{number}/{key}": array for number, length in episodes for key, array in make(number, length).items()
    }
    return write_hdf5(path, arrays, attrs)


def test_robomimic_in_several_files_with_gaps(raw):
    def demo(number, length):
        observations = {"top": paint(ids(number, length))}
        observations |= {
            f"robot0_{key}": vectors(number, length, n, n)
            for key, n in (("eef_pos", 3), ("eef_quat", 4), ("gripper_qpos", 2))
        }
        arrays = {f"{group}/{key}": array for group in ("obs", "next_obs") for key, array in observations.items()}
        logs = {"controller_info/log": np.zeros((40, 2)), "dones": np.arange(length) > 2}
        return (
            arrays
            | logs
            | {"actions": vectors(number, length), "states": vectors(number, length, 9), "rewards": np.ones(length)}
        )

    attrs = {"data": {"env_args": json.dumps({"env_kwargs": {"control_freq": 20, "render_fps": 60}})}}
    groups(
        raw / "a.hdf5", "data/demo_", [(10, 5), (2, 6)], demo, attrs | {"data/demo_2": {"ep_meta": '{"lang": "Open."}'}}
    )
    groups(raw / "b.hdf5", "data/demo_", [(1, 7)], demo, attrs)
    write_hdf5(raw / "a.hdf5", {"mask/train": np.array([b"demo_2", b"demo_10"])}, mode="a")
    output = convert(raw, fps=None)
    assert output.holds([(2, 6), (10, 5), (1, 7)])
    assert output.info["fps"] == 20
    assert output.tasks[5:7] == ["Open.", "raw"]
    assert output["observation.state"].shape == (18, 9)
    assert {"extra.states", "next.robot0_eef_pos", "next.done", "next.reward", "observation.robot0_eef_quat"} < names(
        output
    )
    assert [name for name in output.features if "top" in name] == [TOP]
    assert "'next_obs/top' is left out" in output.remarks


def test_libero(raw):
    def demo(number, length):
        return {
            "actions": vectors(number, length),
            "obs/agentview_rgb": paint(ids(number, length))[:, ::-1],
            "obs/ee_states": vectors(number, length, 6),
            "obs/gripper_states": vectors(number, length, 2),
            "dones": (np.arange(length) == length - 1).astype(np.uint8),
        }

    attrs = {"problem_info": json.dumps({"language_instruction": "put it down"}), "macros_image_convention": "opengl"}
    groups(raw / "task_demo.hdf5", "data/demo_", [(0, 4), (1, 5)], demo, {"data": attrs})
    output = convert(raw, settings={"cameras": {"*": {"flip": "vertical"}}})
    assert output.holds([(0, 4), (1, 5)], "observation.images.agentview_rgb")
    assert (output.tasks[0], output["observation.state"].shape) == ("put it down", (9, 8))
    assert "bottom row first" in output.remarks


def test_isaac_lab(raw):
    def demo(number, length):
        arrays = {
            "actions": vectors(number, length),
            "obs/actions": vectors(number, length, seed=3),
            "obs/top": paint(ids(number, length)),
        }
        return arrays | {
            "obs/joint_pos": vectors(number, length),
            "states/robot/q": vectors(number, length),
            "initial_state/robot/q": vectors(0, 1),
        }

    attrs = {"data": {"env_args": json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}}), "total": 999}}
    attrs |= {"data/demo_0": {"success": True}, "data/demo_3": {"success": False}}
    groups(raw / "dataset.hdf5", "data/demo_", [(0, 1), (3, 4)], demo, attrs)
    output = convert(raw, fps=None)
    assert output.holds([(0, 1), (3, 4)])
    assert names(output) == {
        "action",
        "action.actions",
        "observation.state",
        "extra.states.robot.q",
        "next.success",
        TOP,
    }
    assert output["next.success"].tolist() == [True, False, False, False, False]
    assert output.info["fps"] == 20


def test_maniskill(raw):
    labels = np.random.default_rng(0).integers(0, 900, (5, 32, 48, 1)).astype(np.int16)

    def trajectory(number, length):
        camera = {"rgb": paint(ids(number, length + 1)), "depth": labels + 7, "segmentation": labels}
        arrays = {f"obs/sensor_data/top/{key}": array for key, array in camera.items()}
        return arrays | {
            "actions": vectors(number, length),
            "obs/agent/qpos": vectors(number, length + 1),
            "truncated": np.zeros(length, bool),
        }

    groups(raw / "trajectory.h5", "traj_", [(0, 4), (1, 4)], trajectory)
    (raw / "trajectory.json").write_text(
        json.dumps({"episodes": [{"episode_id": n, "success": n == 1} for n in (0, 1)]})
    )
    output = convert(raw, settings={"only_successful": True})
    assert output.holds([(1, 4)])
    assert np.array_equal(output["observation.sensor_data.top.segmentation"], labels[:4])
    assert np.array_equal(output["observation.depth.top"], labels[:4, ..., 0] + 7)
    assert "T+1" in output.remarks


def test_minari(raw):
    def episode(number, length):
        observations = {
            "observations/top": encoded(paint(ids(number, length + 1))),
            "observations/_index_0/x": vectors(number, length + 1),
        }
        return observations | {
            "actions": vectors(number, length),
            "terminations": np.zeros(length, bool),
            "infos/success": np.ones(length + 1, bool),
        }

    groups(raw / "data/main_data.hdf5", "episode_", [(0, 3), (1, 4)], episode)
    output = convert(raw)
    assert output.holds([(0, 3), (1, 4)])
    assert names(output) == {"action", TOP, "observation._index_0.x", "next.done", "extra.infos.success"}


@pytest.mark.parametrize(
    "labels",
    [
        ("0", "1"),
        ("kitchen/run 1", "lab/run 1"),
        ("2024-05-01T10", "2024-05-01T11"),
        ("first", "second"),
        ("grasp_4", "grasp_7"),
    ],
)
def test_groups_under_any_name(raw, labels):
    write_hdf5(
        raw / "all.h5",
        {f"{label}/{key}": array for n, label in enumerate(labels) for key, array in aloha_arrays(n, 4).items()},
    )
    assert convert(raw).holds([(0, 4), (1, 4)])


@pytest.mark.parametrize("parts", [("robot0", "robot1"), ("left", "right"), ("arm_1", "arm_2")])
def test_the_parts_of_a_robot_are_not_episodes(raw, parts):
    write_hdf5(raw / "one.h5", {f"{part}/{key}": vectors(0, 5) for part in parts for key in ("action", "qpos")})
    assert convert(raw).lengths == [5]


def test_a_group_for_each_step_is_refused(raw):
    write_hdf5(raw / "one.h5", {f"step_{n}/action": np.ones(7) for n in range(5)})
    with pytest.raises(RobodataError, match="one group for each step"):
        convert(raw)


def test_flat_under_one_group(raw):
    rng = np.random.default_rng(0)
    image = np.moveaxis(paint(np.arange(100), (48, 48))[..., :1], 3, 1) / 255
    arrays = {key: rng.normal(size=(100, 3)) for key in ("joint_pos", "action", "next_joint_pos")}
    arrays |= {"image": image, "next_image": image, "reward": rng.normal(size=(100, 1))}
    arrays["done"] = np.isin(np.arange(100), (29, 99))[:, None].astype(np.float64)
    write_hdf5(raw / "expert.hdf5", {f"expert_data/{key}": array for key, array in arrays.items()})
    output = convert(raw)
    assert output.lengths == [30, 70]
    assert names(output) == {
        "action",
        "observation.state",
        "observation.images.image",
        "next.joint_pos",
        "next.reward",
        "next.done",
    }
    assert output.numbers("observation.images.image") == list(range(100))
    assert output.features["next.reward"]["shape"] == [1]
    assert np.array_equal(output["next.reward"], arrays["reward"][:, 0])
    assert np.array_equal(output["observation.state"], arrays["joint_pos"])


@pytest.mark.parametrize(
    ("columns", "settings", "lengths"),
    [
        ({"terminals": [0, 1, 1, 0, 0, 0], "timeouts": [0, 0, 0, 0, 1, 0]}, {}, [2, 1, 2, 1]),
        ({"terminals": [0.0] * 6, "episode_terminals": [0.0, 0, 1, 0, 0, 1]}, {}, [3, 3]),
        ({"episode_index": [7, 7, 3, 3, 3, 9]}, {}, [2, 3, 1]),
        ({"is_first": [1, 0, 0, 0, 1, 0]}, {}, [4, 2]),
        ({"done": [0.3, 1, 0.2, 0, 1, 0.9]}, {}, [6]),
        ({"done": [0, 0, 0, 1, 1, 1]}, {}, [6]),
        ({}, {"episode_length": 4}, [4, 2]),
        ({"lap": [1, 1, 2, 2, 2, 2]}, {"split_on": "lap"}, [2, 4]),
        ({"step": [0, 1, 2, 3, 0, 1]}, {"split_on": "step"}, [4, 2]),
        ({"trajectory": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}, {}, [6]),
        ({"done": [0, 1, 0, 1, 0, 0]}, {"split_on": "none"}, [6]),
    ],
)
def test_flat_splits(raw, columns, settings, lengths):
    arrays = {"actions": vectors(0, 6), "observations": vectors(0, 6, seed=1), "version": 2}
    write_hdf5(raw / "flat.h5", arrays | {key: np.array(column) for key, column in columns.items()})
    output = convert(raw, settings=settings)
    assert output.lengths == lengths
    assert np.array_equal(output["observation.state"], arrays["observations"])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("form", ["folder", "zip", "zip with a top folder"])
def test_several_buffers(raw, tmp_path, version, form):
    for name, episodes in (("day_10", [(2, 3)]), ("day_9", [(0, 6), (1, 5)])):
        attrs = {"control_hz": 12.5, "joint_names": list("abcd")}
        path = buffer((raw if form == "folder" else tmp_path) / f"{name}.zarr", episodes, version=version, attrs=attrs)
        if form != "folder":
            shutil.make_archive(raw / path.name, "zip", *((path,) if form == "zip" else (tmp_path, path.name)))
    output = convert(raw, fps=None)
    assert output.holds([(0, 6), (1, 5), (2, 3)])
    assert (output.info["fps"], output.features["action"]["names"]) == (12.5, list("abcd"))


def test_sharded_and_tiled_buffers(raw):
    arrays = buffer_arrays([(0, 6), (1, 5)])
    group = zarr.open_group(buffer(raw / "a.zarr", [(0, 6), (1, 5)], version=3))
    group.create_array("data/top", data=arrays["top"], chunks=(2, 16, 24, 3), shards=(4, 32, 48, 3), overwrite=True)
    group = zarr.open_group(buffer(raw / "b.zarr", [(0, 6), (1, 5)], order="F"))
    group.create_array("data/top", data=arrays["top"], chunks=(3, 16, 24, 1), overwrite=True)
    assert convert(raw).holds([(0, 6), (1, 5)] * 2)


def test_dp3_at_full_size(raw):
    rng = np.random.default_rng(0)
    arrays = {
        "img": paint(np.arange(5), (480, 640)).astype(np.float32) / 255,
        "depth": rng.random((5, 480, 640), np.float32),
        "pointcloud": rng.random((5, 512, 3), np.float32),
        "action": rng.normal(size=(5, 7)).astype(np.float32),
    }
    output = convert(write_zarr(raw / "dp3.zarr", arrays, [2, 5]))
    assert output.numbers("observation.images.img") == [0, 1, 2, 3, 4]
    for key, name in (("depth", "observation.depth"), ("pointcloud", "observation.pointcloud"), ("action", "action")):
        assert np.array_equal(output[name], arrays[key])


def test_dexgraspvla_mask(raw):
    mask = np.random.default_rng(0).integers(0, 2, (5, 32, 48, 1), np.uint8)
    arrays = {
        "action": vectors(0, 5),
        "right_state": vectors(0, 5),
        "rgbm": np.concatenate([paint(ids(0, 5)), mask], 3),
    }
    output = convert(write_zarr(raw / "grasp.zarr", arrays, [5]))
    assert output.holds([(0, 5)], "observation.images.rgbm")
    assert np.array_equal(output["observation.images.rgbm_mask"], mask.repeat(3, 3))
    assert "observation.state" in output.features


def test_umi_with_jpeg_xl_in_a_zip(raw, tmp_path):
    register_codecs(verbose=False)
    arrays = {
        f"robot0_{key}": vectors(0, 5, n)
        for key, n in (("eef_pos", 3), ("eef_rot_axis_angle", 3), ("gripper_width", 1), ("demo_end_pose", 6))
    }
    path = write_zarr(tmp_path / "umi", arrays, [2, 5])
    zarr.open_group(path).create_array(
        "data/camera0_rgb", data=paint(ids(0, 5)), chunks=(1, 32, 48, 3), compressors=Jpegxl(level=99)
    )
    shutil.make_archive(raw / "cup.zarr", "zip", path)
    output = convert(raw)
    assert output.numbers("observation.images.camera0_rgb") == [0, 1, 2, 3, 4]
    assert output["observation.state"].shape == (5, 7)
    assert "extra.robot0_demo_end_pose" in output.features
    assert "no action" in output.remarks


def test_diffusion_policy_side_videos_at_another_rate(raw):
    clock = 1.7e9 + np.r_[np.arange(5), np.arange(4) + 50, np.arange(6) + 90] / 10
    write_zarr(
        raw / "replay_buffer.zarr",
        {"action": vectors(0, 15), "robot_eef_pose": vectors(0, 15), "timestamp": clock},
        [5, 9, 15],
    )
    for episode, frames in enumerate((15, 11, 7)):
        (raw / f"videos/{episode}").mkdir(parents=True)
        with av.open(str(raw / f"videos/{episode}/1.mp4"), "w") as video:
            stream = video.add_stream("libx264", 30, width=48, height=32)
            for picture in paint(ids(episode, frames)):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
            video.mux(stream.encode())
    output = convert(raw, fps=10)
    assert output.numbers("observation.images.camera_1") == [0, 3, 6, 9, 12, 1000, 1003, 1006, 1009]
    assert [rejected.source for rejected in output.result.rejected] == ["replay_buffer.zarr:2"]


@pytest.mark.slow
def test_hdf5_plugin_filter(raw, out):
    import hdf5plugin

    from tests.support.reading import Output, command

    with h5py.File(raw / "episode_0.hdf5", "w") as file:
        for key, values in aloha_arrays(0, 6).items():
            file.create_dataset(key, data=values, **hdf5plugin.Blosc(cname="zstd"))
    # In a new process, where nothing has registered the filter yet.
    assert command("convert", raw, out, "--fps", 30, fresh=True).returncode == 0
    assert Output(out).holds([(0, 6)])


def test_episodes_with_odd_names_and_parallel_groups_are_not_lost(raw):
    arrays = {"mask/train": np.arange(9)}
    for number, name in enumerate(("demo_0", "demo_1 (copy)", "recovery_0")):
        arrays |= {f"data/{name}/action": vectors(number, 4), f"images/{name}/top": paint(ids(number, 4))}
    output = convert(write_hdf5(raw / "a.h5", arrays))
    assert output.holds([(0, 4), (1, 4), (2, 4)])
    assert "mask/train" in output.remarks


def test_a_small_array_beside_the_main_group_changes_nothing(raw):
    arrays = buffer_arrays([(0, 6), (1, 5)]) | {"done": np.arange(11) % 6 == 5}
    write_hdf5(raw / "a.h5", {f"expert/{key}": array for key, array in arrays.items()} | {"limits": np.ones((3, 2))})
    output = convert(raw)
    assert output.holds([(0, 6), (1, 5)])
    assert "limits" in output.remarks


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        (("zed_0/x", "zed_1/x", "ee_pose"), {}),
        (("trajectory_left/x", "trajectory_right/x", "action"), {}),
        (("psm1/action", "psm2/action"), {"split_on": "none"}),
    ],
)
def test_devices_are_not_episodes(raw, keys, settings):
    output = convert(write_hdf5(raw / "a.h5", {key: vectors(0, 5) for key in keys}), settings=settings)
    assert (output.lengths, len(names(output)) >= len(keys)) == ([5], True)


def test_flat_arrays_inside_groups_with_a_preallocated_tail(raw):
    arrays = {}
    for first, group in ((0, "train"), (2, "val")):
        buffer = buffer_arrays([(first, 3), (first + 1, 4)]) | {"done": np.isin(np.arange(7), (2, 6))}
        arrays |= {f"{group}/{key}": np.concatenate([array, np.zeros_like(array)]) for key, array in buffer.items()}
    output = convert(write_hdf5(raw / "a.h5", arrays))
    assert output.holds([(0, 3), (1, 4), (2, 3), (3, 4)])
    assert "7 rows are all zero" in output.remarks


def test_a_buffer_with_a_camera_beside_data_and_facts_by_episode(raw):
    arrays = buffer_arrays([(0, 3), (1, 4)])
    top = arrays.pop("top")
    group = zarr.open_group(write_zarr(raw / "a.zarr", arrays, [3, 7], attrs={"metadata": '{"fps": 15}'}))
    group["images/top"], group["meta/success"] = top, np.array([False, True])
    output = convert(raw, fps=None, settings={"only_successful": True})
    assert (output.holds([(1, 4)]), output.info["fps"]) == (True, 15)


def test_names_that_only_look_special(raw):
    arrays = {f"{side}/action": vectors(0, 4, 2) for side in ("left_arm", "right_arm")}
    arrays |= {"state_joints": vectors(0, 4), "state_time": np.arange(4) * 10**18, "cam2": paint(ids(0, 4)) / 255}
    labels = np.random.default_rng(0).integers(0, 900, (4, 32, 48, 1), np.int16)
    output = convert(
        write_hdf5(raw / "a.h5", arrays | {"seg": labels}), settings={"cameras": {"seg": {"flip": "vertical"}}}
    )
    assert (output["action"].shape, output["observation.state"].shape) == ((4, 4), (4, 4))
    assert output.numbers("observation.images.cam2") == [0, 1, 2, 3]
    assert np.array_equal(output["observation.seg"], labels[:, ::-1])
