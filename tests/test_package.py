"""The package works outside the checkout, with no extras."""

import shutil
import subprocess
import sys

import pytest

from tests.support.lerobots import lacking
from tests.support.reading import Output
from tests.support.recordings import aloha
from tests.support.servers import PROJECT


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_clean_install(raw, tmp_path, origin):
    def run(*words, cwd=tmp_path, status=0):
        done = subprocess.run([str(word) for word in words], cwd=cwd, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr

    uv = shutil.which("uv", path=PROJECT / ".tools/uv/bin") or lacking("uv is missing. `make test` installs it.")
    project = tmp_path / "project"
    shutil.copytree(PROJECT / "robodata_pipelines", project / "robodata_pipelines")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(PROJECT / name, project)
    if origin == "wheel":
        run(uv, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for words in (
            ("init",),
            ("add", "."),
            ("-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "x"),
        ):
            run("git", *words, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(uv, "venv", "--python", sys.executable, "clean")
    pins = PROJECT / f"constraints/python{'3.11' if sys.version_info < (3, 12) else '3.12'}.txt"
    run(uv, "pip", "install", "--python", "clean", "--constraints", pins, requirement)
    shutil.rmtree(project)
    robodata = tmp_path / "clean/bin/robodata"
    assert "No module named" in run(tmp_path / "clean/bin/python", "-c", "import lerobot", status=1)
    run(robodata, "init", "lab")
    if origin == "git":
        return
    run(robodata, "convert", aloha(raw), "out", "--fps", 30, "--workers", 1)
    run(robodata, "crop", "out", "small", "--roi", "top=0,0,32,48", "--workers", 0)
    assert Output(tmp_path / "small").holds([(0, 6), (1, 7), (2, 5)])
    assert 'pip install ".[s3]"' in run(robodata, "inspect", "s3://bucket/raw", status=1)
    assert 'pip install ".[dask]"' in run(robodata, "convert", raw, "out", "--scheduler", "tcp://127.0.0.1:1", status=1)
