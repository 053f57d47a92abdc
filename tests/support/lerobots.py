"""The real lerobot releases, each in a process of its own that stays up, since importing one takes seconds."""

import os
import pickle
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.servers import PROJECT

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
V2, OLD, NEW = "0.3.3", "0.4.4", "newest"


def environment(home):
    """torch's threads spin while they wait for each other. Beside other tests, two are much slower than one."""
    return os.environ | OFFLINE | {"OMP_NUM_THREADS": "1", "HF_HOME": str(home)}


def lacking(what):
    """CI installs every tool, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("ROBODATA_REQUIRE_TOOLS") else pytest.skip)(what)


@cache
def _pythons():
    found = {V2: python} if (python := PROJECT / ".tools/lerobot-v2/bin/python").exists() else {}
    for python in filter(Path.exists, (PROJECT / ".venv-other/bin/python", Path(sys.executable))):
        script = "import importlib.metadata as m; print(m.version('lerobot'))"
        if version := subprocess.run([python, "-c", script], capture_output=True, text=True).stdout.strip():
            found[OLD if version == OLD else NEW] = python
    return found


class Lerobot:
    """Its methods are the functions of judge.py."""

    def __init__(self, release, folder, variables=None):
        if release not in _pythons():
            lacking(f"lerobot {release} is not installed. `make test` installs each, given Python 3.11 and 3.12.")
        self.release, self.python = release, _pythons()[release]
        with open(folder / "log", "w") as log:
            command = [self.python, "-P", Path(__file__).with_name("judge.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(command, env=environment(folder) | (variables or {}), **pipes)

    def __getattr__(self, name):
        def call(*arguments, **options):
            pickle.dump((name, arguments, options), self._process.stdin)
            self._process.stdin.flush()
            succeeded, answer = pickle.load(self._process.stdout)
            assert succeeded, answer
            return answer

        if name.startswith("_"):
            raise AttributeError(name)
        return call

    def train(self, train_command, folder):
        """Two steps of a tiny ACT on the CPU, with the command that a build gave."""
        offline, program, *flags = shlex.split(train_command)
        assert offline == "HF_HUB_OFFLINE=1"
        flags += ["--policy.device=cpu", "--policy.pretrained_backbone_weights=null", "--policy.dim_model=32"]
        flags += ["--policy.dim_feedforward=32", "--policy.chunk_size=4", "--policy.n_action_steps=4", "--steps=2"]
        flags += [
            "--batch_size=2",
            "--num_workers=0",
            "--log_freq=1",
            "--save_checkpoint=false",
            f"--output_dir={folder}",
        ]
        flags += ["--trackio.enable=false"] * (self.release == NEW)
        return self.run_script(program, flags)

    def stop(self):
        self._process.kill()
        self._process.communicate()
