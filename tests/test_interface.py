"""A program written against a release keeps working, and a newcomer finds every module and class explained."""

import ast
import json

import pytest

from tests.support.interface import describe_today
from tests.support.servers import PROJECT

NEW_DEFAULTS = {"setting StatsSettings quantiles": "'merged'"}
"""Each is in CHANGELOG.md, and its old value is still accepted."""
SAME_IN_EFFECT = {"setting  holdout": "None", "setting RotationSettings to": "''"}
"""The default share is still 0, but comes from a factory. `to` was required."""


@pytest.mark.parametrize("file", ["interface-1.json", "interface-2.json", "format-3/interface.json"])
def test_all_that_a_release_offered_is_still_there(file):
    today = describe_today()
    for name, promised in json.loads((PROJECT / "tests/stored" / file).read_text()).items():
        offered = today[name]
        if isinstance(promised, list) and not name.startswith("robodata "):
            # A function may gain arguments that have defaults, if no other changes its place.
            places = sum(item[1] != "KEYWORD_ONLY" for item in promised)
            offered = offered[:places] + [
                item for item in offered[places:] if item in promised or item[2] == "required"
            ]
        assert offered == (NEW_DEFAULTS | SAME_IN_EFFECT).get(name, promised), name


def test_every_module_and_class_has_a_docstring():
    trees = {file: ast.parse(file.read_text()) for file in (PROJECT / "robodata_pipelines").rglob("*.py")}
    assert len(trees) > 100
    assert not [
        f"{file.name} {getattr(node, 'name', '')}"
        for file, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
