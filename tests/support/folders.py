"""Folders as recorders write them. Every picture shows its own number, and every row holds it."""

import json
import pickle
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.recordings import encoded, ids, paint, vectors
from tests.support.videos import write_video

TWO = [(0, 6), (1, 8)]
START = 1_750_000_000 * 10**9


def put(file, content):
    """Bytes or a text as they are. Anything else in the format of the file's ending."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes | str):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    elif file.suffix == ".json":
        file.write_text(json.dumps(content, default=np.ndarray.tolist))
    elif file.suffix == ".npy":
        np.save(file, content)
    elif file.suffix == ".npz":
        np.savez_compressed(file, **content)
    elif file.suffix == ".parquet":
        pq.write_table(pa.table({key: list(values) for key, values in content.items()}), file)
    else:
        file.write_bytes(pickle.dumps(content))


def jpegs(folder, episode, length, name="{:06}.jpg".format):
    for step, content in enumerate(encoded(paint(ids(episode, length)))):
        put(folder / name(step), content)


def video(file, episode, length):
    write_video(file, paint(ids(episode, length)))


def states(episode, length):
    return vectors(episode, length, seed=1).astype(np.float64)


def actions(episode, length):
    return vectors(episode, length).astype(np.float64)


def csv(episode, length):
    headings = ["frame", *(f"joint_{n}" for n in range(4)), *(f"action_{n}" for n in range(4))]
    rows = np.hstack([states(episode, length), actions(episode, length)]).tolist()
    return "".join(
        ",".join(map(str, row)) + "\n" for row in [headings, *([step, *row] for step, row in enumerate(rows))]
    )


def home_made(raw, episode, length):
    jpegs(raw / f"episode_{episode}/top", episode, length)
    put(raw / f"episode_{episode}/data.csv", csv(episode, length))
    return raw / f"episode_{episode}"


def unitree(raw, episode, length):
    folder, steps = raw / f"episode_{episode:04}", []
    jpegs(folder / "colors", episode, length, "{:06}_color_0.jpg".format)
    jpegs(folder / "colors", episode + 5, length, "{:06}_color_1.jpg".format)

    def limbs(row):
        parts = {"left_arm": row[:2], "left_ee": row[3:], "right_arm": row[2:3], "right_ee": [], "body": []}
        return {limb: {"qpos": qpos, "qvel": [], "torque": []} for limb, qpos in parts.items()}

    for step, (state, action) in enumerate(zip(states(episode, length), actions(episode, length), strict=True)):
        colors = {f"color_{camera}": f"colors/{step:06}_color_{camera}.jpg" for camera in (0, 1)}
        empty = {"depths": {}, "tactiles": None, "audios": None, "sim_state": None}
        steps.append({"idx": step, "colors": colors, "states": limbs(state), "actions": limbs(action), **empty})
    info = {"version": "1.0.0", "image": {"fps": 30}, "joint_names": {"left_arm": ["a", "b"], "body": []}}
    put(folder / "data.json", {"info": info, "text": {"goal": "Pick.", "desc": "More."}, "data": steps})


def gello(raw, episode, length):
    rows = zip(paint(ids(episode, length)), states(episode, length), actions(episode, length), strict=True)
    for step, (picture, state, action) in enumerate(rows):
        moment = datetime(2025, 4, 3, 10, episode) + timedelta(seconds=step / 30)
        depth = np.full((32, 48, 1), step, np.uint16)
        values = {"base_rgb": picture, "base_depth": depth, "joint_positions": state, "control": action}
        put(raw / f"gello/0403_100{episode}00/{moment.isoformat()}.pkl", values)


def bridge(raw, episode, length):
    folder = raw / f"2025-04-03_10-00-00/raw/traj_group0/traj{episode}"
    jpegs(folder / "images0", episode, length + 1, "im_{}.jpg".format)
    times = [1.75e9 + step / 30 for step in range(length + 1)]
    state = np.vstack([states(episode, length), np.ones(4)])
    put(folder / "obs_dict.pkl", {"state": state, "time_stamp": times})
    put(
        folder / "policy_out.pkl",
        [{"actions": row, "new_robot_transform": np.eye(4)} for row in actions(episode, length)],
    )
    put(folder / "agent_data.pkl", b"(dp0\nVcamera_info\ncsensor_msgs.msg\nCameraInfo\n)Rs.")
    put(folder / "lang.txt", "Pick.\nconfidence: 1\n")
    put(folder.parents[2] / "config.json", {"agent": {"T": 50}})
    return folder


def openarm(raw, episode, length):
    folder, times = raw / f"episodes/{episode}", START + np.arange(length) * 10**9 // 30
    jpegs(folder / "cameras/head", episode, length, lambda step: f"{times[step]}.jpeg")
    often = np.repeat(times, 2) + np.tile([0, 10**6], length)
    for side, part in (("left", slice(2)), ("right", slice(2, 4))):
        state, action = np.repeat(states(episode, length), 2, axis=0)[:, part], actions(episode, length)[:, part]
        put(folder / f"obs/arms/{side}/state.parquet", {"timestamp": often.astype("M8[ns]"), "qpos": state})
        put(folder / f"action/arms/{side}/qpos.parquet", {"timestamp": times.astype("M8[ns]"), "value": action})
    listed = "".join(
        f"  - {{id: '{number}', success: {number == 1}, task_index: 0}}\n" for number in range(episode + 1)
    )
    put(raw / "metadata.yaml", f"operator: Ann\ntasks:\n  - prompt: Pick.\nepisodes:\n{listed}")
    return folder


def rh20t(raw, episode, length):
    folder = raw / f"task_0001_user_0001_scene_000{episode}_cfg_0001"
    times = [START // 10**6 + step * 100 for step in range(length)]
    for serial in ("036422060909", "f0172289"):
        video(folder / f"cam_{serial}/color.mp4", episode, length)
        video(folder / f"cam_{serial}/depth.mp4", 9, length)
        put(folder / f"cam_{serial}/timestamps.npy", {"color": times, "depth": [time + 40 for time in times]})
    rows = list(zip(times, states(episode, length), strict=True))
    tcp = [{"timestamp": time, "tcp": row[:3], "robot_ft": None} for time, row in rows]
    gripper = {time: {"gripper_info": [row[3]], "gripper_command": [1.0]} for time, row in rows}
    for name, values in (("tcp_base", tcp), ("gripper", gripper)):
        put(folder / f"transformed/{name}.npy", {"036422060909": values, "f0172289": values})
    put(folder / "metadata.json", {"rating": 9})


def step_list(raw, episode, length):
    rows = zip(paint(ids(episode, length)), states(episode, length), actions(episode, length), strict=True)
    steps = [
        {"image": image, "state": state, "action": action, "language_instruction": "Pick."}
        for image, state, action in rows
    ]
    put(raw / f"train/episode_{episode}.npy", steps)


def json_and_videos(raw, episode, length):
    video(raw / f"videos/val/000{episode}/0.mp4", episode, length + episode)
    named = [{"video_path": f"videos/val/000{episode}/0.mp4"}]
    rows = {"states": states(episode, length), "actions": actions(episode, length)}
    put(
        raw / f"annotation/val/000{episode}.json", {"texts": ["Pick."], "video_length": length, "videos": named, **rows}
    )
