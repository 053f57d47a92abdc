"""Tables beside a dataset that a column points into, as `subtask_index` does into meta/subtasks.parquet."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature, task_columns
from robodata_pipelines.dataset.labels import SUBTASK_INDEX, SUBTASK_TEXTS
from robodata_pipelines.dataset.tables import read_table
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.steps.renumber import Renumber
from robodata_pipelines.steps.step import apply_step
from robodata_pipelines.storage.location import Location

_USUAL = {SUBTASK_INDEX: SUBTASK_TEXTS, "task_index_high_level": "meta/tasks_high_level.parquet"}
_INDEX = re.compile(r"(^|[._])(index|idx|id)($|[._])")
_TABLE = re.compile(r"meta/[^/]+\.(parquet|jsonl)")
_TEXT = ""
"""In a row: the key of the pandas index, which lerobot takes the text from whatever its name."""
ROWS_OF = "rows of "
"""With a feature's name, a choice: the published rows, which keep their numbers."""
TASK_NUMBERS = "numbers of tasks"
"""The same for the tasks, where a column holds their numbers."""
Row = dict[str, Any]


def may_be_index(name: str, feature: Feature) -> bool:
    is_scalar = feature.is_number and feature.dtype != "bool" and feature.plain.shape == (1,)
    return (is_scalar and name not in BOOKKEEPING and bool(_INDEX.search(name))) or bool(task_columns({name: feature}))


@dataclass(frozen=True)
class SideTable:
    """`key` is the column with the numbers, and `label` the one with the pandas index."""

    path: str
    key: str
    label: str
    rows: Mapping[int, Row]

    @classmethod
    def read(cls, file: Location, path: str, key: str) -> Self | None:
        """None unless `key` points into it. A row's number is its `key`, or else its place, as for tasks."""
        rows, label = list[Row](), ""
        if path.endswith(".parquet"):
            table = read_table(file)
            indices = (table.schema.pandas_metadata or {}).get("index_columns", ())
            texts = [name for name in indices if isinstance(name, str) and name != key]
            if not texts and _USUAL.get(key) == path:
                texts = [each.name for each in table.schema if "string" in str(each.type)]
            rows, label = table.to_pylist(), next(iter(texts), "")
        else:
            with suppress(ValueError, TypeError):
                rows = [dict(json.loads(line)) for line in file.read_bytes().splitlines() if line.strip()]
        numbers = [row.pop(key, None) for row in rows]
        is_numbered = bool(rows) and len({number for number in numbers if isinstance(number, int)}) == len(rows)
        if _USUAL.get(key) != path and not (is_numbered and {"frame_index", "index"}.isdisjoint(rows[0])):
            return None
        plain = [{_TEXT if name == label else name: row[name] for name in row if row[name] is not None} for row in rows]
        by_number = zip(
            numbers if is_numbered else range(len(rows)), json.loads(json.dumps(plain, default=str)), strict=True
        )
        return cls(path, key, label, dict(sorted(by_number)))

    @property
    def content(self) -> bytes:
        names = dict.fromkeys(name for row in self.rows.values() for name in row)
        label = self.label or "text"
        rows = [
            {self.key: number} | {name or label: row.get(name) for name in names} for number, row in self.rows.items()
        ]
        if self.path.endswith(".jsonl"):
            return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        try:
            table, file = pa.Table.from_pylist(rows), pa.BufferOutputStream()
        except pa.ArrowException as error:
            raise RobodataError(
                f"The members' {self.path} do not go together ({error}). `drop` '{self.key}'."
            ) from None
        if _TEXT in names:
            described = {"name": label, "field_name": label, "pandas_type": "unicode", "numpy_type": "object"}
            pandas = {"index_columns": [label], "column_indexes": [], "columns": [described | {"metadata": None}]}
            table = table.replace_schema_metadata({"pandas": json.dumps(pandas)})
        pq.write_table(table, file)
        return bytes(file.getvalue())


def side_tables(listed: SourceEpisodes) -> dict[str, SideTable]:
    """By the feature that points into each."""
    tables, files = dict[str, SideTable](), listed.extras.files
    for name, feature in listed.info.features.items():
        key = next(iter(listed.schema.sources.get(name, ())), name)
        if may_be_index(key, feature) and not task_columns({key: feature}):
            paths = [_USUAL[key]] if _USUAL.get(key) in files else sorted(filter(_TABLE.fullmatch, files))
            found = (SideTable.read(files[path].location, path, key) for path in paths)
            tables |= {name: table} if (table := next(filter(None, found), None)) else {}
    return tables


@dataclass(frozen=True)
class UnitedTables:
    """The `members` with their new numbers, the tables' `files` by path, and the `choices` to publish."""

    members: dict[str, SourceEpisodes]
    files: dict[str, bytes]
    choices: dict[str, str]
    subtasks: dict[str, int]
    """The number of each text that was added."""


def unite(
    members: Mapping[str, SourceEpisodes],
    choices: Mapping[str, str],
    archived: Collection[str],
    subtasks: Sequence[str] = (),
) -> UnitedTables:
    """Rows are only ever added, so published numbers keep their meaning. `archived` members cannot be renumbered.

    The texts of these `subtasks` are added to their table, which is made if there is none.
    """
    own = {member: side_tables(members[member]) for member in sorted(members, key=lambda name: name not in archived)}
    united, numbers = (
        UnitedTables(dict(members), {}, {}, {}),
        {member: dict[str, dict[int, int]]() for member in members},
    )
    added = {SUBTASK_INDEX: subtasks} if subtasks else {}
    for name in dict.fromkeys([*(name for tables in own.values() for name in tables), *added]):
        tables = {member: own[member][name] for member in own if name in own[member]}
        first = next(iter(tables.values()), SideTable(SUBTASK_TEXTS, SUBTASK_INDEX, "subtask", {}))
        lacking = [member for member in members if name in members[member].info.features and member not in tables]
        if lacking and not tables and ROWS_OF + name not in members[lacking[0]].schema.choices:
            raise RobodataError(
                f"The source has '{name}' but no {first.path}, so its numbers would pass for the review's subtasks. "
                f"Nothing was changed. Restore that file, or set `drop: [{name}]`."
            )
        if name in added and first.path in united.files:
            raise RobodataError(
                f"A review's subtasks become '{name}', which `rename` gives another name. Remove that entry."
            )
        if lacking and tables:
            raise RobodataError(
                f"'{name}' points into {first.path} in {some(tables)}, but there is no such table in {some(lacking)}. "
                f"Nothing was merged. Restore that file, or set `drop: [{name}]` for all members."
            )
        rows = {
            json.dumps(row, sort_keys=True): at for at, row in enumerate(json.loads(choices.get(ROWS_OF + name, "[]")))
        }
        for member, table in tables.items():
            texts = {number: json.dumps(row, sort_keys=True) for number, row in table.rows.items()}
            numbers[member][name] = {number: rows.setdefault(text, len(rows)) for number, text in texts.items()}
        moved = {member for member in tables if any(old != new for old, new in numbers[member][name].items())}
        if ROWS_OF + name not in choices and (
            stuck := [each for each in archived if each in moved or (each not in tables and name not in added)]
        ):
            raise RobodataError(
                f"'{name}' has to be numbered anew for one {first.path}, but episodes of {some(stuck)} were archived "
                "with their old numbers. Nothing was changed. Bring them back for one build."
            )
        known = {json.loads(row).get(_TEXT): number for row, number in reversed(rows.items())}
        for text in added.get(name, ()):
            united.subtasks[text] = (
                known[text] if text in known else rows.setdefault(json.dumps({_TEXT: text}), len(rows))
            )
        united.files[first.path] = replace(first, rows=dict(enumerate(map(json.loads, rows)))).content
        united.choices[ROWS_OF + name] = f"[{', '.join(rows)}]"
    for member in (member for member in members if own[member]):
        listed, paths = members[member], {table.path for table in own[member].values()}
        files = {path: file for path, file in listed.extras.files.items() if path not in paths}
        listed = replace(listed, extras=replace(listed.extras, files=files))
        united.members[member] = apply_step(listed, Renumber(numbers[member]))
    return united


def with_lasting_numbers(
    listed: SourceEpisodes, tasks: Mapping[int, str], choices: Mapping[str, str]
) -> SourceEpisodes:
    """For a source with these `tasks`, which may have gaps. Archived episodes need its tables as they once were."""
    is_archiving = listed.settings.keep_missing and not listed.settings.is_member
    made: dict[str, str] = {}
    if columns := task_columns(listed.info.features):
        published = json.loads(choices.get(TASK_NUMBERS, "[]")) if is_archiving else []
        places = {text: place for place, text in enumerate(dict.fromkeys((*published, *tasks.values())))}
        numbers, listed = {old: places[text] for old, text in tasks.items()}, replace(listed, tasks=list(places))
        if any(old != new for old, new in numbers.items()):
            listed = apply_step(listed, Renumber(dict.fromkeys(columns, numbers)))
        made |= {TASK_NUMBERS: json.dumps(list(places))} if is_archiving else {}
    if is_archiving:
        united = unite({"": listed}, choices, ())
        listed, made = united.members[""], made | united.choices
        listed = replace(listed, extras=replace(listed.extras, made_files=united.files))
    return replace(listed, schema=replace(listed.schema, choices=listed.schema.choices | made))
