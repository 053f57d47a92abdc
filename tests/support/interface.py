"""Describes all that a program can rely on. Run on a release, it writes that release's file in tests/stored."""

import dataclasses
import inspect
import json

import typer.main

import robodata_pipelines as robodata


def _parameters(function):
    return [
        [
            one.name,
            one.kind.name,
            "required" if one.default is one.empty else repr(getattr(one.default, "name", one.default)),
        ]
        for one in inspect.signature(function).parameters.values()
    ]


def _settings(schema):
    models = {"": schema} | schema.get("$defs", {})
    return {
        f"setting {name} {key}": repr(one.get("default"))
        for name in models
        for key, one in models[name]["properties"].items()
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
            [one.name, one.nargs] for one in command.params if one.param_type_name == "argument"
        ]
        for option in (one for one in command.params if one.param_type_name == "option"):
            found |= {f"robodata {name} {flag}": [option.nargs, option.is_flag] for flag in option.opts}
    for model in settings_models:
        found |= _settings(model.model_json_schema())
    repository = definitions.get_repository_def()
    graph = repository.asset_graph
    named = (*graph.get_all_asset_keys(), *graph.asset_check_keys)
    found |= {f"dagster {one.to_user_string()}": "asset or check" for one in named}
    triggers = (*repository.sensor_defs, *repository.schedule_defs)
    found |= {
        f"dagster {one.name}": one.targets[0].job_name if hasattr(one, "targets") else one.job_name for one in triggers
    }
    return json.loads(json.dumps(found))
