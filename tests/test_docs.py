"""The manual's examples run, and it describes every setting."""

import re
import shlex

import dagster as dg
import numpy as np
import pytest
import yaml

from robodata_pipelines.definitions import defs
from robodata_pipelines.lab.config import LabConfig
from robodata_pipelines.recordings import layouts
from robodata_pipelines.settings import options as settings
from tests.support.reading import command, convert, crop
from tests.support.recordings import TOP, WRIST, aloha, buffer_arrays, paint, write_hdf5
from tests.support.servers import PROJECT


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/layouts.md", "docs/commands.md", "docs/stats.md", "docs/crop.md"])
def test_commands(page, tmp_path):
    for name in ("recordings", "my_recordings"):
        aloha(tmp_path / name)
    lines = [line for block in examples(page, "sh") for line in block.splitlines() if line.startswith("robodata ")]
    assert lines
    for line in lines:
        done = command(*shlex.split(line)[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("number", "made"), [(0, "small"), (1, "takes.zarr")])
def test_python(number, made, tmp_path, monkeypatch):
    aloha(tmp_path / "recordings")
    monkeypatch.chdir(tmp_path)
    exec(examples("docs/api.md", "python")[number], {})
    assert (tmp_path / made).is_dir()


def test_settings(raw, tmp_path):
    lab, episodes, mapping, cameras, files = examples("docs/settings.md", "yaml")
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
    for model in settings.Options.__subclasses__():
        for name, field in model.model_fields.items():
            assert f"`{field.alias or name}`" in text


def test_the_launchpad_example_is_valid():
    (example,) = examples("docs/operations.md", "yaml")
    assert dg.validate_run_config(defs.resolve_job_def("build_dataset"), yaml.safe_load(example))


def test_the_example_layout(raw, monkeypatch):
    module = {}
    exec(examples("docs/contributing.md", "python")[0], module)
    monkeypatch.setattr(layouts, "LAYOUTS", (module["split"], *layouts.LAYOUTS))
    write_hdf5(raw / "a.h5", buffer_arrays([(0, 4), (1, 3)]) | {"episode_lengths": np.array([4, 3])})
    assert convert(raw).holds([(0, 4), (1, 3)])


def test_links_lead_somewhere():
    for page in (PROJECT / "README.md", *(PROJECT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
