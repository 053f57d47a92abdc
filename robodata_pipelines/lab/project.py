"""A lab's folder: writing its settings files, and serving it with `dg dev`."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import NoReturn

import yaml

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.lab.config import CONFIG_FILE, CONFIG_VARIABLE, LabConfig
from robodata_pipelines.lab.demo import DEMO_MERGE, record_demo
from robodata_pipelines.lab.ports import REVIEW_VARIABLE, address, listen
from robodata_pipelines.settings.layers import SCHEMA_FILES, laid_over
from robodata_pipelines.settings.schemas import pointer_line, schema_text
from robodata_pipelines.storage.location import LocalLocation

_FILES = (CONFIG_FILE, "workspace.yaml", "dagster.yaml")
ASSET_GRAPH = "/asset-groups"
_DG = "robodata_pipelines.orchestration.dg"


def _template(name: str) -> str:
    return (resources.files("robodata_pipelines") / "templates" / name).read_text("utf-8")


def init(folder: Path, demo: bool = False) -> None:
    if existing := [name for name in _FILES if (folder / name).exists()]:
        raise RobodataError(
            f"{folder} already has {' and '.join(existing)}, which is never overwritten. Use a new folder."
        )
    (folder / "data" / "raw").mkdir(parents=True, exist_ok=True)
    if demo:
        record_demo(folder / "data" / "raw")
    for name in _FILES:
        text = (pointer_line(name) if name == CONFIG_FILE else "") + _template(name)
        if demo and name == CONFIG_FILE:
            text = text.replace("settle_seconds: 30", "settle_seconds: 3 ") + DEMO_MERGE
        (folder / name).write_text(text, "utf-8")
    refresh_schema(folder / CONFIG_FILE)


def refresh_schema(file: Path) -> None:
    """Writes the schema that a robodata.yaml points to, if it does. An older release's would refuse newer settings."""
    if pointer_line(CONFIG_FILE).strip().encode() in file.read_bytes():
        file.with_name(SCHEMA_FILES[CONFIG_FILE]).write_text(schema_text(CONFIG_FILE), "utf-8")


def serve(host: str, port: int, review_port: int | None) -> NoReturn:
    """Becomes `dg dev`, so that signals reach it. The review page's server ends with it."""
    lab = LabConfig.load()
    folder = lab.file.parent
    home, data = folder / ".dagster", folder / "data"
    # A new clone has no raw folder yet. In a lab that has run, a missing one was moved away or is not mounted.
    if lab.raw == LocalLocation(data / "raw") and not (home.exists() or (data / "lerobot").exists()):
        (data / "raw").mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        if name != CONFIG_FILE and not (folder / name).exists():
            (folder / name).write_text(_template(name), "utf-8")
    # The pipeline runs without it, so a read-only folder is no reason to stop.
    with suppress(OSError):
        refresh_schema(lab.file)
    with listen(host, port, "--port"), listen(host, review_port, "--review-port", usual=port + 1) as second:
        review_port = second.getsockname()[1]
    # Dagster reads its settings only from its home, and leaves other files there.
    home.mkdir(exist_ok=True)
    (home / "dagster.yaml").write_text(_with_retention(folder / "dagster.yaml"), "utf-8")
    page = {REVIEW_VARIABLE: os.environ.get(REVIEW_VARIABLE) or address(host, review_port)}
    print(f"Dagster is starting at http://{host}:{port}{ASSET_GRAPH}\nThe review page is at {page[REVIEW_VARIABLE]}")
    print(f"Recordings are read from {lab.raw}", flush=True)
    os.chdir(folder)
    # A background job inherits an ignored SIGINT, and Dagster would then ignore SIGTERM too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-m", _DG, "dev", "--host", host, "--port", str(port), "-w", "workspace.yaml"]
    # At the level `info`, every tick prints two lines.
    command += ["--log-level", "warning"]
    environment = os.environ | page | {"DAGSTER_HOME": str(home), CONFIG_VARIABLE: str(lab.file)}
    flags = ["--host", host, "--port", str(review_port), "--parent", str(os.getpid())]
    subprocess.Popen([sys.executable, "-m", "robodata_pipelines", "review", *flags], env=environment)
    os.execve(sys.executable, command, environment)


def _with_retention(file: Path) -> str:
    """Dagster keeps most ticks for good. A lab's dagster.yaml gets our limits wherever it sets none."""
    try:
        settings = yaml.safe_load(file.read_bytes()) or {}
        return yaml.safe_dump(laid_over({"retention": yaml.safe_load(_template(file.name))["retention"]}, settings))
    except (yaml.YAMLError, TypeError, AttributeError) as error:
        raise RobodataError(f"{file} cannot be read: {error}. Mend it, or delete it to get a new one.") from None
