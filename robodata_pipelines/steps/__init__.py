"""What is done to episodes after they are mapped. The table of steps is the settings that are marked `AppliedBy`."""

import importlib

from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.manifest.preprocessing import Stage
from robodata_pipelines.serialization import adapter
from robodata_pipelines.settings.options import STEP_SETTINGS, DatasetSettings
from robodata_pipelines.steps.conform import Conform
from robodata_pipelines.steps.fill import Fill
from robodata_pipelines.steps.relative import Relative, with_relative_action
from robodata_pipelines.steps.step import Step, apply_step


def step_named(name: str) -> type[Step] | None:
    """By its setting. A merge fills and conforms its members without one, and `relative_to` is part of `features`."""
    if name not in STEP_SETTINGS:
        return next((step for step in (Fill, Conform, Relative) if step.name == name), None)
    module, _, class_name = STEP_SETTINGS[name].step.partition(".")
    step: type[Step] = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
    return step


def step_of(stage: Stage) -> Step | None:
    """The step that a build has stored for the `Preprocessor`."""
    if not stage.step:
        return None
    if (kind := step_named(stage.step)) is None:
        raise RobodataError(
            f"The dataset was made with the step '{stage.step}' of a newer robodata-pipelines. Upgrade this one."
        )
    step: Step = adapter(kind).validate_python(stage.parameters)
    return step


def steps_for(settings: DatasetSettings, operation: str) -> list[type[Step]]:
    """In the order of their settings."""
    names = (
        name
        for name, applied_by in STEP_SETTINGS.items()
        if (applied_by.only_in == operation if applied_by.only_in else getattr(settings, name))
    )
    return list(filter(None, map(step_named, names)))


def with_steps(listed: SourceEpisodes, settings: DatasetSettings, operation: str) -> SourceEpisodes:
    if not listed.examples:
        return listed
    listed = with_relative_action(listed)
    for step in steps_for(listed.settings, operation):
        listed = apply_step(listed, step.of(settings, listed))
    return listed
