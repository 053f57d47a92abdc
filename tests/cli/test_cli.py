"""The command line's contract: its JSON, its exit status, and its messages."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
import typer.main

from robodata_pipelines import RobodataError
from robodata_pipelines.cli import app, terminal
from robodata_pipelines.cli.shared import exit_on_error
from tests.support.reading import ROBODATA, Output, command, convert
from tests.support.recordings import TOP, add_aloha, aloha, aloha_arrays, write_hdf5
from tests.support.servers import PROJECT


@pytest.mark.slow
def test_the_commands_in_turn(raw, out, tmp_path):
    aloha(raw)
    (raw / "episode_3.hdf5").write_bytes(b"broken")
    assert "observations/qpos" in command("inspect", raw).stdout
    done = command("convert", raw, out, "--fps", "29,97", "--task", "Pick.", "--json", fresh=True)
    (built,) = done.objects
    assert done.returncode == 3
    assert [built[key] for key in ("status", "episodes", "frames", "converted", "reused")] == ["written", 3, 18, 3, 0]
    assert list(built["rejected"][0]) == ["source", "reason"]
    assert "set aside: episode_3.hdf5" in done.stderr
    assert command("convert", raw, out, "--fps", "30", "--strict").returncode == 1
    (skipped,) = command("stats", out, "--json").objects
    assert (skipped["status"], skipped["features"]) == ("skipped", Output(out).stats)
    assert command("stats", out, "--force").stdout.startswith("written")
    done = command("crop", out, tmp_path / "small", "--roi", f"{TOP}=0,0,32,48", "--resize", 16, 24)
    assert (done.returncode, Output(tmp_path / "small")[TOP].shape) == (0, (18, 16, 24, 3))
    assert command("verify", out, "--source", raw).stdout.startswith("verified")
    assert "episode_2.hdf5" in command("inspect", out).stdout
    assert Output(command("pin", out, "run").stdout.strip()).lengths == [6, 7, 5]


@pytest.mark.parametrize(
    "arguments",
    [
        ("convert", "a"),
        ("convert", "a", "b", "--fps", "fast"),
        ("convert", "a", "b", "--limit", "0"),
        ("crop", "a", "b", "--roi", "top=1,2"),
    ],
)
def test_wrong_usage_exits_2(arguments):
    assert command(*arguments).returncode == 2


def test_the_help_lists_every_command_once_in_a_group():
    listed = re.findall(r"^  ([a-z]+) {2,}[A-Z].*\.$", command("--help").stdout, re.MULTILINE)
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)


def test_every_command_explains_its_flags_and_has_examples_that_parse():
    for name, subcommand in typer.main.get_command(app).commands.items():
        assert all(flag.help or flag.hidden for flag in subcommand.params if flag.param_type_name == "option"), name
        examples = re.findall(rf"^    robodata {name}\b([^>\n]*)", command(name, "--help").stdout, re.MULTILINE)
        assert examples, name
        for example in examples:
            subcommand.make_context(name, shlex.split(example))


def test_the_help_loads_nothing_slow():
    arguments = [sys.executable, "-X", "importtime", "-m", "robodata_pipelines", "--help"]
    loaded = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr.split()
    assert not {"numpy", "pydantic", "rich.console", "yaml", "filelock", "multiprocessing"} & set(loaded)


def test_the_path_of_a_failure_has_no_credentials(capsys):
    with pytest.raises(typer.Exit), exit_on_error(True, "s3://me:word@lab/cubes?token=word"):
        raise RobodataError("It has failed.")
    assert json.loads(capsys.readouterr().out)["path"] == "s3://lab/cubes"


def test_a_failure_is_a_sentence_and_a_json_object(tmp_path):
    done = command("convert", tmp_path / "nowhere", tmp_path / "out", "--json", fresh=True)
    assert (done.returncode, done.objects[0]["status"]) == (1, "failed")
    assert "nowhere does not exist" in done.objects[0]["error"]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_terminal_gets_progress_bars(raw, out):
    ours, theirs = pty.openpty()
    arguments = [ROBODATA, "convert", aloha(raw), out, "--fps", "30"]
    with subprocess.Popen(arguments, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        try:
            while block := os.read(ours, 4096):
                shown += block
        except OSError:
            os.close(ours)
    assert "━" in shown.decode()
    assert "3/3" in shown.decode()


def test_init_writes_the_projects_own_settings_files_once(tmp_path):
    assert command("init", tmp_path / "lab").returncode == 0
    for name in ("workspace.yaml", "dagster.yaml"):
        assert (tmp_path / "lab" / name).read_text() == (PROJECT / name).read_text()
    assert (tmp_path / "lab/robodata.yaml").exists()
    assert "never overwritten" in command("init", tmp_path / "lab").stderr
    assert "robodata init" in command("up", cwd=tmp_path, fresh=True).stderr


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("robodata_pipelines.definitions", "torch lerobot"), ("robodata_pipelines.cli", "dagster torch lerobot")],
)
@pytest.mark.slow
def test_imports_stay_light(module, unwanted):
    script = (
        f"import sys, {module}; from robodata_pipelines import *; print(set({unwanted.split()}) & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_the_converter_loads_no_file_format_before_it_meets_one():
    script = (
        "import sys; from robodata_pipelines import convert; print({'zarr', 'h5py', 'av', 'cv2'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_control_characters_reach_neither_the_terminal_nor_the_card(raw, out):
    task = "Pick\x1b[2J it\x07 up\x9b"
    write_hdf5(raw / "a\x1b[31m.h5", aloha_arrays(0, 4), {"/": {"task": task}})
    (raw / "b\x08.h5").write_text("broken")
    runs = command("convert", raw, out, "--fps", 30, "--workers", 0), command("inspect", out)
    shown = "".join(run.stdout + run.stderr for run in runs) + (out / "README.md").read_text()
    assert not set(shown) & set("\x1b\x07\x08\x9b")
    assert (r"Pick\x1b[2J" in shown, Output(out).tasks[0]) == (True, task)


def test_progress_ends_at_its_total_and_one_is_singular(raw, out):
    add_aloha(raw, 0, 1)
    done = command("convert", raw, out, "--fps", 30, "--workers", 0)
    stages = dict(re.findall(r"^(\w[\w ]*): (\d+/\d+)", done.stderr, re.MULTILINE))
    assert len(stages) > 2
    assert all(len(set(count.split("/"))) == 1 for count in stages.values())
    assert "1 episode, 1 frame," in done.stdout
    assert "1 episode and 1 frame " in (out / "README.md").read_text()


def test_a_removal_lists_only_a_few_of_the_later_episodes(raw, capsys):
    convert(aloha(raw, [3] * 9), settings={"drop": ["observations/images"]})
    (raw / "episode_0.hdf5").unlink()
    terminal.print_build(convert(raw).result)
    said = capsys.readouterr().out
    assert (said.count(" is now "), "episode_0.hdf5) was removed" in said, "and 3 more" in said) == (5, True, True)
