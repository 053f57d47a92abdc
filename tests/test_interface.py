"""A program written against a release keeps working, and a newcomer finds every module and class explained."""

import ast
import json

from robodata_pipelines.cli import app
from robodata_pipelines.definitions import defs
from robodata_pipelines.settings.lab_options import LabSettings
from robodata_pipelines.settings.options import DatasetSettings
from tests.support.interface import describe
from tests.support.servers import PROJECT

NEW_DEFAULTS = {"setting StatsSettings quantiles": "'merged'"}
"""Each is in CHANGELOG.md, and its old value is still accepted."""


def test_all_that_the_release_offered_is_still_there():
    today = describe(app, defs, [DatasetSettings, LabSettings])
    for name, promised in json.loads((PROJECT / "tests/stored/interface-1.json").read_text()).items():
        offered = today[name]
        if isinstance(promised, list) and not name.startswith("robodata "):
            # A function may gain keyword arguments that have defaults.
            offered = [
                item for item in offered if item in promised or item[1] != "KEYWORD_ONLY" or item[2] == "required"
            ]
        assert offered == NEW_DEFAULTS.get(name, promised), name


def test_every_module_and_class_has_a_docstring():
    trees = {file: ast.parse(file.read_text()) for file in (PROJECT / "robodata_pipelines").rglob("*.py")}
    assert len(trees) > 100
    assert not [
        f"{file.name} {getattr(node, 'name', '')}"
        for file, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
