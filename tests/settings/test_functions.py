"""An edit to any of the user's modules behind a `function` makes the tables again, with the new code."""

import importlib
import json
import uuid

import pytest
import xxhash

from robodata_pipelines import Preprocessor, RobodataError
from robodata_pipelines.settings import modules
from robodata_pipelines.settings.functions import Function
from tests.support.reading import command, convert
from tests.support.recordings import add_aloha, aloha


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The folder of an empty package with a name of its own."""
    folder = tmp_path / f"code/lab_{uuid.uuid4().hex}"
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    monkeypatch.syspath_prepend(folder.parent)
    return folder


def scaled_by(package, imports="from .units import FACTOR", factor="FACTOR"):
    """The settings for a function whose factor lies two imports away."""
    text = f"{imports}\n    return {factor} * rows\n" if "def " in imports else ""
    text = text or f"{imports}\ndef scaled(rows):\n    return {factor} * rows\n"
    (package / "filters.py").write_text(text.replace("PACKAGE", package.name))
    (package / "units.py").write_text("from . import filters\nfrom .numbers import FACTOR\n")
    set_factor(package, 2)
    return {"features": {"action": {"function": f"{package.name}.filters:scaled"}}}


def set_factor(package, factor):
    (package / "numbers.py").write_text(f"FACTOR = {factor}\n")


@pytest.mark.parametrize(
    ("imports", "factor"),
    [
        ("from .units import *", "FACTOR"),
        ("import PACKAGE.units", "PACKAGE.units.FACTOR"),
        ("def scaled(rows):\n    from PACKAGE import units", "units.FACTOR"),
        ("import importlib", "importlib.import_module('PACKAGE.units').FACTOR"),
    ],
)
def test_an_edit_of_an_imported_module_makes_the_tables_again(raw, package, encodings, imports, factor):
    add_aloha(raw, 1)
    settings = scaled_by(package, imports, factor)
    assert convert(raw, settings=settings)["action"][0, 0] == 2000
    encodings.clear()
    set_factor(package, 3)
    assert (convert(raw, settings=settings)["action"][0, 0], encodings) == (3000, [])
    (package / "unrelated.py").write_text("FACTOR = 4\n")
    assert convert(raw, settings=settings).result.status == "skipped"


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_module_that_the_program_has_imported_itself_is_not_run_as_it_was(raw, package, workers):
    add_aloha(raw, 1)
    settings = scaled_by(package)
    importlib.import_module(f"{package.name}.filters")
    for factor in (3, 4):
        set_factor(package, factor)
        assert convert(raw, settings=settings, workers=workers)["action"][0, 0] == factor * 1000


def test_two_functions_share_an_edited_module(package):
    scaled_by(package)
    (package / "other.py").write_text((package / "filters.py").read_text())
    for factor in (2, 3, 2):
        set_factor(package, factor)
        names = (f"{package.name}.{module}:scaled" for module in ("filters", "other"))
        assert [Function.find(name).load()(1) for name in names] == [factor] * 2
    function = Function.find(f"{package.name}.other:scaled")
    set_factor(package, 5)
    with pytest.raises(RobodataError, match="or a module that it imports has changed during the build"):
        function.load()


def test_a_package_without_an_init_file_and_a_library_beside_it(package):
    scaled_by(package, "from PACKAGE import numbers", "numbers.FACTOR")
    (package / "__init__.py").unlink()
    for factor in (2, 3):
        set_factor(package, factor)
        assert Function.find("json:dumps").load() is json.dumps
        assert Function.find(f"{package.name}.filters:scaled").load()(1) == factor


def test_libraries_do_not_count(package):
    scaled_by(package, "import os.path, numpy, robodata_pipelines, absent\nfrom scipy import signal", "2")
    digest = xxhash.xxh3_128_hexdigest((package / "filters.py").read_bytes())
    assert Function.find(f"{package.name}.filters:scaled").digest == digest


def test_archived_episodes_outlast_a_digest_without_imports_but_not_an_edit(raw, out, package, monkeypatch):
    settings = scaled_by(package) | {"keep_missing": True}
    with monkeypatch.context() as older_release:
        older_release.setattr(modules, "imported_by", lambda *_: {})
        convert(aloha(raw), settings=settings)
    (raw / "episode_1.hdf5").unlink()
    for episode in (3, 4):
        add_aloha(raw, episode)
        assert convert(raw, settings=settings)["action"][6, 0] == 2000
    stored = json.loads((out / "meta/robodata_preprocessor.json").read_text())
    (change,) = filter(None, (column["change"] for column in stored["chains"][""][0]["columns"]))
    assert (sorted(change["function"]), bool(Preprocessor(out))) == (["digest", "folders", "name"], True)
    set_factor(package, 3)
    with pytest.raises(RobodataError, match="It does not fit the features or settings"):
        convert(raw, settings=settings)


def test_a_lab_sees_the_edit(lab, package):
    add_aloha(lab.raw / "arm", 1)
    lab.configure(defaults={"fps": 30, "crop": False} | scaled_by(package))
    for factor in (2, 3):
        set_factor(package, factor)
        assert (command("build").returncode, lab.output("arm")["action"][0, 0]) == (0, factor * 1000)
