"""The manual's examples run, and it describes every setting."""

import re
import shlex
import shutil
import subprocess
import sys

import dagster as dg
import numpy as np
import pytest
import yaml

from robodata_pipelines.analysis import findings
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.definitions import defs
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.recordings import layouts
from robodata_pipelines.remarks import Level, sentences
from robodata_pipelines.settings.merge_options import MergeSettings
from robodata_pipelines.settings.option_types import Options
from robodata_pipelines.storage.places import locate
from tests.support.folders import jpegs
from tests.support.lerobots import NEW, OLD
from tests.support.mixing import has_stats_of
from tests.support.reading import Output, command, convert, crop
from tests.support.recordings import TOP, WRIST, aloha, aloha_arrays, buffer_arrays, ids, paint, vectors, write_hdf5
from tests.support.rlds import droid, write_rlds
from tests.support.servers import PROJECT
from tests.support.timed import Bag, Rig
from tests.support.v2 import write_v2


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("layouts", "commands", "stats", "crop", "export", "versions"))],
)
def test_commands(page, tmp_path):
    for name in ("recordings", "my_recordings"):
        aloha(tmp_path / name)
    lines = [line for block in examples(page, "sh") for line in block.splitlines() if line.startswith("robodata ")]
    assert lines
    for line in lines:
        done = command(*shlex.split(line)[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("number", "made"), [(0, "small"), (1, "takes.zarr")])
@pytest.mark.slow
def test_python(number, made, tmp_path, monkeypatch):
    aloha(tmp_path / "recordings")
    monkeypatch.chdir(tmp_path)
    exec(examples("docs/api.md", "python")[number], {})
    assert (tmp_path / made).is_dir()


def test_the_robot_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (aloha(tmp_path / "recordings") / "dataset.yaml").write_text(examples("docs/robot.md", "yaml")[0])
    convert(tmp_path / "recordings", tmp_path / "dataset")
    exec(examples("docs/robot.md", "python")[0], found := {})
    assert (found["batch"][TOP].shape, found["command"]["action"].tolist()) == ((16, 24, 3), [0, 20, 40, 60])
    exec(next(block for block in examples("docs/robot.md", "python") if ".check(" in block), found)


def test_the_example_of_choosing(tmp_path):
    convert(aloha(tmp_path / "recordings", (20, 21, 22, 23)), tmp_path / "dataset")
    (tmp_path / "best.yaml").write_text(examples("docs/choosing.md", "yaml")[0])
    for line in examples("docs/choosing.md", "sh")[0].splitlines():
        assert command(*shlex.split(line)[1:], cwd=tmp_path).returncode == 0
    assert len(Output(tmp_path / "smoothest").lengths) == 3


def test_the_example_of_decisions(raw):
    (aloha(raw) / "review.yaml").write_text(examples("docs/review.md", "yaml")[0])
    assert convert(raw).tasks == ["raw"] * 7 + ["Put the cube down."] * 5


def test_the_example_of_cuts_and_labels(raw):
    review, forms = examples("docs/cuts-and-labels.md", "yaml")
    (aloha(raw, (1, 1, 100)) / "review.yaml").write_text(review)
    (raw / "dataset.yaml").write_text(forms)
    output = convert(raw, fps=10)
    assert output["action"][2:, 0].tolist() == [*range(2010, 2030), *range(2045, 2090)]
    assert output.tasks[2:] == ["reach"] * 11 + ["place"] * 54
    assert output["action"][output["extra.intervention"], 0].tolist() == list(range(2020, 2030))


def test_settings(raw, tmp_path):
    episodes, mapping, cameras, files, lab = examples("docs/settings.md", "yaml")
    (tmp_path / "robodata.yaml").write_text(lab)
    assert LabConfig.load(tmp_path / "robodata.yaml").dataset("pick_cube").settings.fps == 50

    def converted(text, name):
        (aloha(raw) / "dataset.yaml").write_text(text)
        return convert(raw, tmp_path / name, fps=None if "fps" in text else 30)

    output = converted(episodes, "episodes")
    assert (output.info["fps"], output.tasks) == (29.97, ["Pick up the cube."] * 6 + ["Put it down."] * 5)
    output = converted(mapping, "mapping")
    assert (output.info["fps"], output["action"][:2, 0].tolist()) == (15, [2, 4])
    assert output.features["observation.state"]["names"] == ["x", "y", "z", "speed"]
    output = converted(cameras, "cameras")
    assert output[TOP].shape == (18, 16, 24, 3)
    assert np.array_equal(output[WRIST][:1], paint([500]))
    output = converted(files, "files")
    assert crop(output.root, settings=yaml.safe_load(files)).result.boxes == {TOP: (0, 8, 32, 32)}


def test_every_setting_is_described():
    text = (PROJECT / "docs/settings.md").read_text()
    for model in (*Options.__subclasses__(), MergeSettings):
        for name, field in model.model_fields.items():
            assert f"`{field.alias or name}`" in text


def test_the_training_set_from_three_folders(tmp_path, lerobots, monkeypatch):
    def take(number, idle, size=(32, 48), unit=1):
        joints = np.clip(np.arange(idle + 12) - idle, 0, None)[:, None] * np.float32([0.1, 0.2, 0.1, 0.3]) + number / 9
        pictures = paint(1000 * number + np.arange(len(joints)), size)
        return {"action": np.float32(unit * joints), "state": np.float32(unit * joints / 2), "top": pictures}

    for number in range(5):
        write_hdf5(tmp_path / f"monday/{number}.h5", take(number, 30), {"/": {"fps": 30, "success": number != 2}})
    arrays = take(5, 0, (64, 96), 57.2958)
    write_hdf5(tmp_path / "sim/0.h5", arrays | {"top": None, "cam": arrays["top"]}, {"/": {"fps": 60}})
    write_v2(tmp_path / "partner", {0: (6, 12), 1: (7, 12)})
    page, (settings, lab) = "docs/training-sets.md", examples("docs/training-sets.md", "yaml")
    monkeypatch.chdir(tmp_path)
    assert examples(page, "text")[0] in command("merge", "monday", "sim", "partner", "cubes", "--workers", 0).stderr
    (tmp_path / "cubes.yaml").write_text(settings)
    lines, training = examples(page, "sh")
    done = [command(*shlex.split(line)[1:]) for line in lines.splitlines()]
    assert [step.returncode for step in done] == [0, 0, 0]
    assert training in done[0].stdout.replace(f"{tmp_path}/", "")
    numbers = sorted(Output("cubes").numbers() + Output("cubes_val").numbers())
    kept = [1000 * number + frame for number in (0, 1, 3, 4) for frame in range(24, 42)]
    assert numbers == [*kept, *range(5000, 5012, 2), *range(6000, 6012), *range(7000, 7012)]
    assert "End of training" in lerobots(OLD).train(training.replace("root=", f"root={tmp_path}/"), tmp_path / "run")
    (tmp_path / "robodata.yaml").write_text(lab)
    assert LabConfig.load().merge("pick_all").settings.holdout.share == 0.1


def test_from_three_unlike_sources_to_the_robot(samples, tmp_path, lerobots, monkeypatch):
    operators, takes = ("ann", "bo", "cy"), {}
    for number in range(6):
        takes[number] = {key: vectors(number, 20, seed=seed) for seed, key in enumerate(("action", "state"))}
        pictures = {"top": paint(ids(number, 20)), "wrist": paint(ids(number, 20) + 500)}
        write_hdf5(tmp_path / f"own/{number}.h5", takes[number] | pictures, {"/": {"operator": operators[number % 3]}})
    write_v2(tmp_path / "partner", {0: (6, 12), 1: (7, 12)})
    (bridge,) = (samples / "rlds-bridge").rglob("dataset_info.json")
    shutil.copytree(bridge.parent, tmp_path / "bridge_dataset/1.0.0")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mix.yaml").write_text(examples(page := "docs/mixing.md", "yaml")[0])
    lines, training = examples(page, "sh")
    done = [command(*shlex.split(line)[1:]) for line in lines.splitlines()]
    assert [step.returncode for step in done] == [0, 0], done[0].stderr
    assert training in done[0].stdout.replace(f"{tmp_path}/", "")

    mix, held = Output("mix"), Output("mix_val")
    is_own, is_public = mix[f"mask.{WRIST}"], mix["mask.action"][:, -1]
    trained = sorted({int(first) // 1000 for first in mix["action"][is_own, 0]})
    kept_out = sorted({int(first) // 1000 for first in held["action"][held[f"mask.{WRIST}"], 0]})
    assert sorted(trained + kept_out) == list(range(6))
    assert {number % 3 for number in trained}.isdisjoint(number % 3 for number in kept_out)
    assert (len(kept_out) > 0, held[f"mask.{WRIST}"].sum()) == (True, 12 * len(kept_out))
    own = np.vstack([takes[number]["action"][np.arange(12) * 5 // 3] for number in trained] * 3)
    assert sorted(mix["action"][is_own, :4].tolist()) == sorted(own.tolist())
    partner = {tuple(row) for number in (6, 7) for row in vectors(number, 12)[:, [0, 2, 1, 3]].tolist()}
    assert {*map(tuple, mix["action"][~is_own & ~is_public, :4].tolist())} <= partner
    assert np.array(mix.numbers())[~is_public].tolist() == mix["action"][~is_public, 0].tolist()
    assert (5 < is_public.sum() / 60 < 20, mix[WRIST][~is_own].max() <= 2) == (True, True)
    for name in ("action", "observation.state"):
        assert np.array_equal(mix[f"mask.{name}"], (np.arange(11) >= 4) == is_public[:, None])
        assert has_stats_of(mix.stats[name], np.where(mix[f"mask.{name}"], mix[name], np.nan))

    for release in (OLD, NEW):
        loaded = lerobots(release).read(tmp_path / "mix", rows := [0, int(is_public.argmax()), int(is_own.argmin())])
        assert all(np.array_equal(loaded[name], mix[name][rows]) for name in ("action", "mask.action"))
        assert (loaded[WRIST].max(axis=(1, 2, 3)) > 2).tolist() == is_own[rows].tolist()
    assert "End of training" in lerobots(OLD).train(training.replace("root=", f"root={tmp_path}/"), tmp_path / "run")
    exec(examples(page, "python")[0], found := {})
    assert found["batch"]["observation.state"].tolist() == [*takes[0]["state"][0], *[0] * 7]
    assert found["command"]["action"].tolist() == takes[0]["state"][0].tolist()


def test_from_bags_to_training(tmp_path, lerobots, monkeypatch):
    rigs, page = [Rig.of(number, 1) for number in range(2)], "docs/timed-recordings.md"
    for number, rig in enumerate(rigs):
        Bag("mcap").add_rig(rig).write(tmp_path / "bags", f"take_{number}")
    monkeypatch.chdir(tmp_path)
    lines, training = examples(page, "sh")
    done = [command(*shlex.split(line)[1:]) for line in lines.splitlines()]
    assert ([step.returncode for step in done], rigs[1].check(Output("cubes"), 1)) == ([0, 0, 0], True)
    assert training in done[1].stdout.replace(f"{tmp_path}/", "")
    assert "End of training" in lerobots(OLD).train(training.replace("root=", f"root={tmp_path}/"), tmp_path / "run")
    assert len(convert(tmp_path / "bags", settings=yaml.safe_load(examples(page, "yaml")[-1])).lengths) == 2


def test_from_a_folder_of_jpegs_to_training(tmp_path, lerobots, monkeypatch):
    page, raw = "docs/folders.md", tmp_path / "recordings"
    headings, *rows = examples(page, "csv")[0].splitlines()
    for episode in range(2):
        jpegs(raw / f"episode_{episode}/top", episode, 12)
        lines = (f"{step},{episode + step / 10},{rows[step % 2].split(',', 2)[2]}" for step in range(12))
        (raw / f"episode_{episode}/data.csv").write_text("\n".join((headings, *lines)))
    monkeypatch.chdir(tmp_path)
    lines, training = examples(page, "sh")
    done = [command(*shlex.split(line)[1:]) for line in lines.splitlines()]
    assert ([step.returncode for step in done], Output("cubes").numbers()[12:]) == ([0, 0, 0], [*range(1000, 1012)])
    assert Output("cubes")["action"][1].tolist() == [0.14, 0.48, 0]
    assert training in done[1].stdout.replace(f"{tmp_path}/", "")
    assert "End of training" in lerobots(OLD).train(training.replace("root=", f"root={tmp_path}/"), tmp_path / "run")
    assert convert(raw, settings=yaml.safe_load(examples(page, "yaml")[0])).lengths == [12, 12]


@pytest.mark.slow
def test_from_a_shift_to_training_with_subtasks(tmp_path, lerobots, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines, training = examples("docs/shifts.md", "sh")
    done = [command(*shlex.split(line)[1:]) for line in lines.splitlines()]
    assert [step.returncode for step in done] == [0, 0, 0]
    assert training in done[2].stdout.replace(f"{tmp_path}/", "")
    assert examples("docs/shifts.md", "yaml")[0] == (tmp_path / "demo/data/raw/block_shift/dataset.yaml").read_text()
    output = Output("blocks")
    assert (output.lengths, np.flatnonzero(output["next.success"]).tolist()) == ([96, 120, 104, 108], [95, 215, 427])
    assert np.flatnonzero(np.diff(output["subtask_index"][:96].ravel())).tolist() == [35, 71]
    assert "End of training" in lerobots(OLD).train(training.replace("root=", f"root={tmp_path}/"), tmp_path / "run")


def test_from_rlds_to_training(tmp_path, lerobots, monkeypatch):
    cases = enumerate(("success", "failure", "success"))
    takes = [droid(n, 6, [paint(range(6))] * 3, outcome, ("Pick.", "Lift.", "")) for n, outcome in cases]
    write_rlds(source := tmp_path / "droid_100", "r2d2_faceblur", train=[takes[:2]], val=[takes[2:]])
    monkeypatch.chdir(tmp_path)
    lines, training = examples("docs/rlds.md", "sh")
    done = [command(*shlex.split(line)[1:]) for line in lines.replace("gs://gresearch/robotics/", "").splitlines()]
    assert [step.returncode for step in done] == [0, 0, 0]
    assert training in done[1].stdout.replace(f"{tmp_path}/", "")
    assert "End of training" in lerobots(OLD).train(training.replace("root=", f"root={tmp_path}/"), tmp_path / "run")
    output = convert(source, settings=yaml.safe_load("".join(examples("docs/rlds.md", "yaml"))))
    velocities = np.vstack([take["action_dict/joint_velocity"] for take in takes[::2]])
    assert (output["action"][:, :7].tolist(), set(output.tasks)) == (velocities.tolist(), {"Lift."})


def test_the_launchpad_example_is_valid():
    (example,) = examples("docs/operations.md", "yaml")
    assert dg.validate_run_config(defs.resolve_job_def("build_dataset"), yaml.safe_load(example))


def contributed(number, name):
    module = {"__name__": __name__}
    exec(examples("docs/contributing.md", "python")[number], module)
    return module[name]


def test_the_example_layout(raw, monkeypatch):
    monkeypatch.setattr(layouts, "LAYOUTS", (contributed(0, "split"), *layouts.LAYOUTS))
    write_hdf5(raw / "a.h5", buffer_arrays([(0, 4), (1, 3)]) | {"episode_lengths": np.array([4, 3])})
    assert convert(raw).holds([(0, 4), (1, 3)])


def contribute(heading, before, tmp_path, monkeypatch):
    """A copy of the package with a section's new file, and with its line in front of the text `before`."""
    section = (PROJECT / "docs/contributing.md").read_text().split(f"## {heading}")[1].split("\n## ")[0]
    pattern = r"`(\S+\.py)`:\n+```python\n(.*?)```.*?`(\S+\.py)`.*?```text\n(.*?)```"
    file, code, table, line = re.search(pattern, section, re.DOTALL).groups()
    package = shutil.copytree(PROJECT / "robodata_pipelines", tmp_path / "copy/robodata_pipelines")
    (package.parent / file).write_text(code)
    table = package.parent / table
    assert table.read_text().count(f"\n{before}") == 1
    table.write_text(table.read_text().replace(f"\n{before}", f"\n{line}{before}"))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))


def test_the_example_format(raw, out, tmp_path, monkeypatch):
    contribute("Adding a format", "]\n", tmp_path, monkeypatch)
    np.savez(raw / "a.npz", **buffer_arrays([(0, 4), (1, 3)]), episode_ends=[4, 7])
    (raw / "b.npz").write_text("broken")
    done = command("convert", raw, out, "--fps", 30, "--workers", 1, fresh=True)
    assert "b.npz" in done.stdout + done.stderr
    assert Output(out).holds([(0, 4), (1, 3)])


@pytest.mark.slow
def test_the_example_step(raw, out, tmp_path, monkeypatch):
    plain = convert(aloha(raw)).numbers()
    contribute("Adding a step", "    crop: Annotated", tmp_path, monkeypatch)
    (raw / "dataset.yaml").write_text("{fps: 30, negative: true}")
    (result,) = command("convert", raw, out, "--workers", 1, "--json", fresh=True).objects
    assert [change["change"] for change in result["changes"]] == ["replace"] * 3
    assert Output(out).numbers() == [0xFFFF - number for number in plain]
    assert command("verify", out, "--source", raw, fresh=True).returncode == 0
    # A crop takes the pictures as they are, and the robot gets both steps.
    assert command("crop", out, tmp_path / "crop", "--roi", "top=0,0,32,48", "--no-resize", fresh=True).returncode == 0
    assert Output(tmp_path / "crop").numbers() == Output(out).numbers()
    np.savez(tmp_path / "row.npz", **{key: rows[0] for key, rows in aloha_arrays(0, 6).items()})
    script = (
        "import numpy as np, robodata_pipelines as robodata; row = dict(np.load('row.npz')); "
        f"assert (robodata.Preprocessor('crop')(row)['{TOP}'] == 255 - row['observations/images/top']).all()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_example_finding(raw, monkeypatch):
    monkeypatch.setattr(findings, "FINDERS", [contributed(3, "short_episodes")])
    found = findings.find_in_dataset(Dataset(locate(convert(aloha(raw, (30, 29))).root)))
    assert sentences(found, Level.FINDING) == ["episode_1.hdf5: It lasts under a second."]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in (PROJECT / "README.md", *(PROJECT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (PROJECT / "README.md").read_text()
    assert [page.name for page in (PROJECT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []
