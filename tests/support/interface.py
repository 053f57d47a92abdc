"""Describes all that a program can rely on. Run on a release, it writes that release's file in tests/stored."""

import dataclasses
import inspect
import json

import typer.main

import robodata_pipelines as robodata


def _parameters(function):
    return [
        [
            parameter.name,
            parameter.kind.name,
            "required"
            if parameter.default is parameter.empty
            else repr(getattr(parameter.default, "name", parameter.default)),
        ]
        for parameter in inspect.signature(function).parameters.values()
    ]


def _settings(schema):
    models = {"": schema} | schema.get("$defs", {})
    return {
        f"setting {name} {key}": repr(field.get("default"))
        for name in models
        for key, field in models[name]["properties"].items()
    }


def describe(app, definitions, settings_models):
    """Each promise as a key, with what has to stay the same about it."""
    found = {}
    for name in robodata.__all__:
        value = getattr(robodata, name)
        found[name] = _parameters(value) if inspect.isfunction(value) else "class"
        if dataclasses.is_dataclass(value):
            found |= {f"{name}.{field.name}": "field" for field in dataclasses.fields(value)}
        elif inspect.isclass(value) and not issubclass(value, Exception):
            for key, member in inspect.getmembers(value):
                if key == "__init__" or not key.startswith("_"):
                    found[f"{name}.{key}"] = _parameters(member) if callable(member) else "attribute"
    for name, command in typer.main.get_command(app).commands.items():
        found[f"robodata {name}"] = [
            [parameter.name, parameter.nargs] for parameter in command.params if parameter.param_type_name == "argument"
        ]
        for option in (parameter for parameter in command.params if parameter.param_type_name == "option"):
            found |= {f"robodata {name} {flag}": [option.nargs, option.is_flag] for flag in option.opts}
    for model in settings_models:
        found |= _settings(model.model_json_schema())
    repository = definitions.get_repository_def()
    graph = repository.asset_graph
    named = (*graph.get_all_asset_keys(), *graph.asset_check_keys)
    found |= {f"dagster {entry.to_user_string()}": "asset or check" for entry in named}
    triggers = (*repository.sensor_defs, *repository.schedule_defs)
    found |= {
        f"dagster {trigger.name}": trigger.targets[0].job_name if hasattr(trigger, "targets") else trigger.job_name
        for trigger in triggers
    }
    return json.loads(json.dumps(found))


def describe_today():
    from robodata_pipelines.cli import app
    from robodata_pipelines.definitions import defs
    from robodata_pipelines.settings.lab_options import LabSettings
    from robodata_pipelines.settings.merge_options import MemberSettings, MergeSettings

    return describe(app, defs, [MemberSettings, MergeSettings, LabSettings])
