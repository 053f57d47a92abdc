"""Runs inside a Python that has lerobot, and answers the tests' calls. It imports nothing of ours."""

import contextlib
import importlib.metadata
import io
import os
import pickle
import sys
import traceback

import numpy as np


def _open(root, **options):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return LeRobotDataset("local/test", root=root, **options)


def read(root, indices=None, backend="torchcodec", keys=None):
    """Feature → the items' values. Colour pictures come as bytes, (frame, height, width, channel)."""
    dataset = _open(root, video_backend=backend)
    items = [dataset[index] for index in (range(len(dataset)) if indices is None else indices)]
    found = {"episodes": dataset.num_episodes, "frames": len(dataset), "fps": dataset.fps}
    found["task"] = [item["task"] for item in items]
    found["subtask"] = [item.get("subtask") for item in items]
    for key in keys or dataset.features:
        values = np.stack([np.asarray(item[key]) for item in items])
        is_colour = key in dataset.meta.camera_keys and values.shape[1] == 3
        found[key] = np.rint(np.moveaxis(values, 1, 3) * 255).astype(np.uint8) if is_colour else values
    return found


def column(root, key):
    return np.stack([np.asarray(value) for value in _open(root).hf_dataset.with_format(None)[key]])


def write(root, features, episodes, fps=30, robot_type="test_arm"):
    """With lerobot's own writer. An episode maps each feature, and 'task', to its rows."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset.create("local/test", fps, features, root=root, robot_type=robot_type)
    for episode in episodes:
        for step in range(len(episode["task"])):
            dataset.add_frame({key: rows[step] for key, rows in episode.items()})
        # With numpy 2.4, lerobot 0.4.4 cannot save the arrays of shape (1,) that it demands.
        for rows in (getattr(dataset, "episode_buffer", None) or {}).values():
            if isinstance(rows, list) and rows and np.shape(rows[0]) == (1,):
                rows[:] = [row[0] for row in rows]
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def merge(roots, output):
    from lerobot.datasets.dataset_tools import merge_datasets

    merge_datasets([_open(root) for root in roots], "local/merged", output)


def delete(root, episodes, output):
    from lerobot.datasets.dataset_tools import delete_episodes

    delete_episodes(_open(root), episodes, output, "local/deleted")


def relative_stats(root, chunk_size):
    """Writes them into the dataset."""
    from lerobot.datasets.dataset_tools import recompute_stats

    recompute_stats(_open(root), relative_action=True, chunk_size=chunk_size)


def train_relative(root, chunk_size):
    """Two steps of a tiny ACT behind lerobot's step for relative actions, which only its large policies switch on.

    Returns the losses, and every whole chunk as the policy gets it.
    """
    import torch
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.factory import make_policy, make_pre_post_processors
    from lerobot.processor import NormalizerProcessorStep, RelativeActionsProcessorStep

    dataset = _open(root, delta_timestamps={"action": [step / 30 for step in range(chunk_size)]})
    sizes = {"chunk_size": chunk_size, "n_action_steps": chunk_size, "dim_model": 32, "dim_feedforward": 32}
    config = ACTConfig(device="cpu", pretrained_backbone_weights=None, push_to_hub=False, **sizes)
    policy = make_policy(config, ds_meta=dataset.meta)
    prepare, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    steps = list(prepare.steps)
    place = [isinstance(step, NormalizerProcessorStep) for step in steps].index(True)
    relative = RelativeActionsProcessorStep(True, ["gripper"], dataset.features["action"]["names"])
    prepare.steps = [*steps[:place], relative, *steps[place:]]
    batch = prepare(next(iter(torch.utils.data.DataLoader(dataset, len(dataset)))))
    optimizer, losses = torch.optim.Adam(policy.parameters(), 1e-4), []
    for _ in range(2):
        loss = policy.train()(batch)[0]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, batch["action"][~batch["action_is_pad"].any(dim=1)].numpy()


def run_script(program, flags):
    """One of lerobot's commands, in this process, which has imported torch already. Returns what it logged."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name=program)
    sys.argv, log = [program, *flags], io.StringIO()
    with contextlib.redirect_stderr(log), contextlib.redirect_stdout(log):
        script.load()()
    return log.getvalue()


def from_hub(repo_id, root):
    """The first value of each frame's action, and its picture."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset(repo_id, root=root, video_backend="pyav")
    items = [dataset[index] for index in range(len(dataset))]
    pictures = [item["observation.images.top"].permute(1, 2, 0).numpy() * 255 for item in items]
    return [float(item["action"][0]) for item in items], pictures


def upload_folder(repo_id, folder):
    import huggingface_hub

    huggingface_hub.create_repo(repo_id, repo_type="dataset")
    huggingface_hub.upload_folder(repo_id=repo_id, folder_path=folder, repo_type="dataset")


def own_quantiles(episodes):
    from lerobot.datasets.compute_stats import aggregate_stats, compute_episode_stats

    stats = [compute_episode_stats({"x": values}, {"x": {"dtype": "float32"}}) for values in episodes]
    return aggregate_stats(stats)["x"], [entry["x"] for entry in stats]


def resized(pictures, box, size, nearest=False):
    """torchvision's crop and resize of (frame, height, width, channel)."""
    import torch
    from torchvision.transforms import InterpolationMode, functional

    batch = functional.crop(torch.from_numpy(pictures.astype(np.float32)).permute(0, 3, 1, 2), *box)
    mode = InterpolationMode.NEAREST if nearest else InterpolationMode.BILINEAR
    return functional.resize(batch, list(size), mode, antialias=True).permute(0, 2, 3, 1).numpy()


if __name__ == "__main__":
    # Libraries print, so the answers get a channel of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        name, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            answer = True, globals()[name](*arguments, **options)
        except (Exception, SystemExit):
            answer = False, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()
