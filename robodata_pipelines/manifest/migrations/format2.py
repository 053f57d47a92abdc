"""From format 2 to format 3. Format 2 had neither shards nor an index, and noted by name how it imitated format 1."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from robodata_pipelines.dataset.metadata import EPISODES, is_own_column
from robodata_pipelines.dataset.reader import declared_features
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.migrations import sampled_digests
from robodata_pipelines.manifest.preprocessing import PREPROCESSING
from robodata_pipelines.manifest.records import COPIED, TABLE, EpisodeRecord
from robodata_pipelines.manifest.root import MANIFEST, V2, V3, DamagedManifestError, ManifestRoot, Packing, Shard
from robodata_pipelines.serialization import adapter, load
from robodata_pipelines.storage.location import Location

RULES, BY_ROW = "mapping rules", "mapping rules for time"
UNAPPLIED, IGNORED_IN, ANY = "unapplied settings", "ignored settings in ", "any"
_UNAPPLIED_NAMES = (
    *("fps", "rename", "drop", "features", "kinds", "cameras", "every_nth", "length_tolerance", "codec", "quality"),
    *("action_from_next_state", "align", "data_files_size_in_mb", "video_files_size_in_mb", "depth_unit", "tasks"),
    *("exclude", "only_successful", "split_on", "episode_length"),
)
"""What format 1 did not apply to a source that was a LeRobot dataset."""
_UNREAD = ("folder", "rlds")
"""The formats of recording that formats 1 and 2 passed over."""


def migrate_root(stored: dict[str, Any], folder: Location) -> dict[str, Any]:
    operation, choices, members = stored["operation"], dict(stored["decisions"]), defaultdict[str, Any](dict)
    for question in [question for question in choices if operation == "merge" and "/" in question]:
        member, _, own_question = question.partition("/")
        members[member][own_question] = choices.pop(question)
    is_of_format1 = choices.get(RULES) == "1" and operation == "convert" and UNAPPLIED not in choices
    chains = (load((folder / PREPROCESSING).read_if_present(), dict[str, Any]) or {}).get("chains", {})
    if is_of_format1:
        kept = _published_features(stored["settings"], folder)
    else:
        kept = _mapped_features(stored["settings"], chains.values()) if operation == "convert" else {}
    schemas = {}
    for member in (origin["member"] for origin in stored["origins"] if origin.get("member")):
        own = (stages for name, stages in chains.items() if f"{name}/".startswith(f"{member}/"))
        schemas[member] = _schema(members[member].pop("schema", ""), members[member])
        schemas[member]["kept_features"] = _mapped_features(stored["folders"].get(member, {}), own)
    schema = _schema(stored["schema"], choices) | {
        "default_quality": stored["default_quality"],
        "labels": stored["labels"],
        "sources": stored.get("sources", {}),
        "members": schemas,
        "kept_features": kept,
        "has_old_recipes": True,
    }
    steps = {"crop": ["crop"], "export": ["modality"]}.get(operation, [])
    writer = V2 if operation == "export" else V3
    inputs = stored.get("bases", {})
    request = {
        "flags": {step: last["overrides"] for step, last in inputs.items() if last.get("overrides")},
        "is_known": False,
    }
    return stored | {"schema": schema, "inputs": inputs, "request": request, "steps": steps, "writer": writer}


def _schema(key: str, choices: dict[str, str]) -> dict[str, Any]:
    ignored = {}
    for question in [question for question in choices if question == UNAPPLIED or question.startswith(IGNORED_IN)]:
        subfolder, names = ("", _UNAPPLIED_NAMES) if question == UNAPPLIED else (question.removeprefix(IGNORED_IN), ())
        ignored[subfolder] = {"names": names, "fingerprint": choices.pop(question).replace(ANY, "")}
    choices.pop(RULES, None)
    schema = {"key": key, "choices": choices, "ignored": ignored, "unread": _UNREAD}
    if choices.pop(BY_ROW, ""):
        schema |= {"settings_in_effect": {"align": False}, "unread": (*_UNREAD, "bag", "video")}
    return schema


def _published_features(settings: dict[str, Any], folder: Location) -> dict[str, Any]:
    defined = settings.get("features", {})
    return {
        name: {"sources": defined.get(name, {}).get("from") or (), "names": feature.dimensions}
        for name, feature in declared_features(folder).items()
    }


def _mapped_features(settings: dict[str, Any], chains: Iterable[list[dict[str, Any]]]) -> dict[str, Any]:
    """From the first stage of each chain that the `Preprocessor` follows."""
    features: dict[str, Any] = {}
    for stage in (stages[0] for stages in chains):
        for column in stage["columns"]:
            sources = settings.get("features", {}).get(column["name"], {}).get("from") or ()
            empty = {"sources": sources, "names": column["names"], "keys": [], "joints": []}
            kept, keys = features.setdefault(column["name"], empty), [source["key"] for source in column["inputs"]]
            kept["keys"].append(keys)
            kept["joints"] += [joints for key, joints in stage.get("joints", {}).items() if key in keys]
    return features


def migrate_episodes(
    root: ManifestRoot, stored: dict[str, Any], folder: Location
) -> tuple[ManifestRoot, list[list[EpisodeRecord]]]:
    """The root with its shards and with how full each file is, and each shard's records."""
    lists = (json.loads(root.read(folder, path)) for path in stored.get("episode_lists", ()))
    rows = _episode_rows(root, folder)
    try:
        listed = itertools.chain(stored.get("episodes", ()), itertools.chain.from_iterable(lists))
        records = [_record(record, rows.get(index, {})) for index, record in enumerate(listed)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedManifestError.at(folder / MANIFEST) from None
    packings: dict[str, Packing] = {}
    for record in records if root.writer == V3 else ():
        for part in (part for part in record.parts.values() if part.recipe != COPIED):
            before = packings.get(part.file, Packing(part.packs_with))
            packings[part.file] = Packing(part.packs_with, before.size + part.size, before.frames + record.length)
    files = {path: replace(file, packing=packings.get(path)) for path, file in root.files.items()}
    shards = [list(shard) for _, shard in itertools.groupby(records, lambda record: record.parts[TABLE].file)]
    return replace(root, files=files, shards=[Shard(len(shard)) for shard in shards]), shards


def _record(stored: dict[str, Any], row: dict[str, Any]) -> EpisodeRecord:
    sampled_digests.migrate(stored)
    stored["may_be_misread"] = True
    for name, part in stored["parts"].items():
        if traits := part.pop("traits", None):
            part["summary"] = traits | {"anomalies": traits["oddities"], "profile": traits["packed"]}
        if part["recipe"] == COPIED:
            # The digest only repeated the id. Format 1 left the span to meta/episodes.
            part["digest"] = ""
            part["span"] = part.get("span") or [row[f"videos/{name}/{end}_timestamp"] for end in ("from", "to")]
    own_columns = {name: value for name, value in row.items() if is_own_column(name)}
    stored["own_columns"] = fingerprint(own_columns) if own_columns else ""
    record: EpisodeRecord = adapter(EpisodeRecord).validate_python(stored)
    return record


def _episode_rows(root: ManifestRoot, folder: Location) -> dict[int, dict[str, Any]]:
    """Of meta/episodes, by episode and without statistics. A build reports a file that cannot be read."""
    rows: dict[int, dict[str, Any]] = {}
    for path in (path for path in root.files if path.startswith(EPISODES)):
        with suppress(RobodataError, KeyError):
            table = read_table(folder / path)
            names = [name for name in table.column_names if not name.startswith("stats/")]
            rows |= {row["episode_index"]: row for row in table.select(names).to_pylist()}
    return rows
