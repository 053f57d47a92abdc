"""Recipes: what shapes a part of an episode, declared field by field. A part is made again when its recipe changes."""

from dataclasses import fields
from typing import Any

from robodata_pipelines.hashing import fingerprint

RecipeStep = dict[str, Any]


def step(name: str, revision: int, source: Any, *names: str, **values: object) -> RecipeStep:
    """One step of a recipe: the named fields of the dataclass `source`, and further values.

    A field at its default, and a value that is None or false, is left out. So adding one changes no recipe.
    Raise `revision` when the same fields now give another output.
    """
    defaults = {one.name: one.default for one in fields(source)} if source else {}
    declared = {key: getattr(source, key) for key in names if getattr(source, key) != defaults[key]}
    return {"step": f"{name} {revision}"} | declared | {key: value for key, value in values.items() if value}


def recipe(*steps: RecipeStep | str) -> str:
    """The steps as the manifest stores them. A transform passes the recipe that it builds on as the first."""
    return fingerprint(*steps)
