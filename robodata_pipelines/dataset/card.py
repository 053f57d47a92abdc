"""A dataset card as text. People edit cards, so robodata knows its own lines by their form, and changes only those."""

import itertools
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import yaml

from robodata_pipelines.errors import printable

SIGNATURE = "Made with robodata-pipelines"
SIZES = ("n<1K", "1K<n<10K", "10K<n<100K", "100K<n<1M", "1M<n<10M", "10M<n<100M", "100M<n<1B")
_MOST_TASKS = 20
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+]")
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_TITLE = re.compile(r"^# LeRobot v\d\.\d dataset$", re.MULTILINE)
_COUNTS = r"[\d,]+ episodes? and [\d,]+ frames? at [\d.]+ fps"
_SUMMARY = re.compile(rf"{_COUNTS}(?: on a robot of type .*?)?\. {SIGNATURE}")
_OLD_ENDING = "; `meta/robodata.json` gives each episode's source"
_TASK_LIST = re.compile(r"^(## Tasks[ \t]*\n\s*\n)((?:[-*] .*(?:\n|\Z))*)", re.MULTILINE)
_LEROBOTS_INFO = re.compile(r"(\[meta/info\.json\]\(meta/info\.json\):\s*```json\n).*?(\n```)", re.DOTALL)


def escape_markdown(text: object) -> str:
    """Makes users' text inert in Markdown, also inside a table."""
    return _MARKUP.sub(lambda match: "\\" + match[0], printable(" ".join(str(text).split())))


@dataclass(frozen=True)
class Table:
    """One of robodata's tables. A row is robodata's if its cells after the first match `cells`."""

    heading: str
    columns: tuple[str, ...]
    cells: str = ".*"


FEATURES = Table("## Features", ("Feature", "Type", "Shape"), r"\w+\|\\?\[[\d, ]*\\?\]")
MEMBERS = Table("## Members", ("Member", "Episodes", "Frames"), r"\d+\|\d+")
LICENSES = Table("## Licences", ("Source", "Licence", "Its files"))
ATTRIBUTES = Table("## Attributes", ("Shared attribute", "Episodes", "Values"))
ALL_ATTRIBUTES = Table("## Attributes", ("Attribute", "Episodes", "Values"))
"""Older releases printed every attribute."""
_BLANK_HEADER = """\
task_categories:
- robotics
tags:
- LeRobot
- robodata-pipelines
size_categories:
- n<1K
configs:
- config_name: default
  data_files: data/*/*.parquet
"""


def _cells(line: str) -> tuple[str, ...]:
    return tuple(cell.strip() for cell in re.split(r"(?<!\\)\|", line.strip())[1:-1])


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


@dataclass(frozen=True)
class Card:
    """`header` is the YAML between the dashes, which is edited as text so that comments stay."""

    header: str
    body: str
    newline: str = "\n"

    @classmethod
    def parse(cls, content: bytes) -> Self:
        text = content.decode("utf-8-sig", "surrogateescape")
        newline, text = "\r\n" if "\r\n" in text else "\n", text.replace("\r\n", "\n")
        match = _HEADER.match(text)
        return cls(match[1], text[match.end() :], newline) if match else cls("", text, newline)

    @classmethod
    def blank(cls) -> Self:
        """With a place for all that every dataset has."""
        summary = f"0 episodes and 0 frames at 0 fps. {SIGNATURE}."
        sections = "# LeRobot v3.0 dataset", summary, "## Tasks", "- and 0 more", FEATURES.heading
        return cls(_BLANK_HEADER, "\n" + "\n\n".join((*sections, _row(FEATURES.columns))) + "\n")

    def __bytes__(self) -> bytes:
        text = f"---\n{self.header}---\n{self.body}" if self.header else self.body
        return text.replace("\n", self.newline).encode("utf-8", "surrogateescape")

    @property
    def is_ours(self) -> bool:
        return SIGNATURE in self.body

    @property
    def license(self) -> str:
        """Empty if it states none."""
        value = self._value("license") or ""
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    def _entry(self, key: str) -> re.Match[str] | None:
        return re.search(rf"^[\"']?{key}[\"']? *:.*\n(?:[ -].*\n)*", self.header, re.MULTILINE)

    def _value(self, key: str) -> Any:
        if entry := self._entry(key):
            with suppress(yaml.YAMLError, ValueError, AttributeError):
                return yaml.safe_load(entry[0]).get(key)
        return None

    def _with_value(self, key: str, value: object) -> Self:
        text = yaml.safe_dump({key: value}, allow_unicode=True) if value else ""
        start, end = entry.span() if (entry := self._entry(key)) else (0, 0)
        return replace(self, header=self.header[:start] + text + self.header[end:])

    def with_license(self, name: str) -> Self:
        return self if name == self.license else self._with_value("license", name)

    def with_summary(self, layout: str, counts: str, robot: str, frames: int) -> Self:
        body = _TITLE.sub(f"# LeRobot {layout} dataset", self.body.replace(_OLD_ENDING, ""))
        robot = f" on a robot of type {escape_markdown(robot)}" if robot else ""
        body, found = _SUMMARY.subn(lambda _: f"{counts}{robot}. {SIGNATURE}", body, count=1)
        if not found:
            body = re.sub(f"^{_COUNTS}", counts, body, count=1, flags=re.MULTILINE)
        card, size = replace(self, body=body), SIZES[min(max(len(str(frames)) - 3, 0), len(SIZES) - 1)]
        is_outdated = self._value("size_categories") in [[other] for other in SIZES if other != size]
        return card._with_value("size_categories", [size]) if is_outdated else card

    def with_info(self, info: dict[str, Any]) -> Self:
        """lerobot's own cards hold a copy of info.json."""
        body = _LEROBOTS_INFO.sub(lambda match: match[1] + json.dumps(info, indent=4) + match[2], self.body)
        return replace(self, body=body)

    def with_tasks(self, tasks: Sequence[str], earlier: Collection[str]) -> Self:
        """An item of the list that is none of these tasks, and none of the `earlier` ones, is the user's."""
        if not (match := _TASK_LIST.search(self.body)):
            return self
        known, items = set(map(escape_markdown, {*tasks, *earlier})), match[2].splitlines()
        others = [item for item in items if item[2:] not in known and not re.fullmatch(r". and \d+ more", item)]
        if others == items and not self.is_ours:
            return self
        listed = [f"- {escape_markdown(task)}" for task in tasks[:_MOST_TASKS]]
        listed += [f"- and {len(tasks) - _MOST_TASKS} more"] if len(tasks) > _MOST_TASKS else []
        text = "".join(f"{item}\n" for item in (*listed, *others)) + "\n" * (bool(listed) and not items)
        return replace(self, body=self.body[: match.start(2)] + text + self.body[match.end(2) :])

    def with_table(self, table: Table, rows: Sequence[Sequence[object]], may_add: bool = True) -> Self:
        """A table without rows goes, with its heading."""
        lines, cells = self.body.split("\n"), [list(map(escape_markdown, row)) for row in rows]
        head = [_row(table.columns), _row(["---"] * len(table.columns))]
        starts = (number for number, line in enumerate(lines) if _cells(line) == table.columns)
        if (start := next(starts, None)) is None:
            section = "\n".join([self.body.rstrip("\n"), "", table.heading, "", *head, *map(_row, cells), ""])
            return replace(self, body=section) if rows and may_add else self
        present = list(itertools.takewhile(lambda line: line.lstrip().startswith("|"), lines[start:]))
        others = [line for line in present[2:] if not re.fullmatch(table.cells, "|".join(_cells(line)[1:]))]
        edited = {_cells(line)[:1]: line for line in others}
        renewed = [edited.get((row[0],)) or _row(row) for row in cells]
        renewed += [line for line in others if line not in renewed]
        before, after = lines[:start], lines[start + len(present) :]
        if not renewed and before[-3:] == ["", table.heading, ""]:
            before = before[:-3]
        return replace(self, body="\n".join([*before, *(head + renewed if renewed else ()), *after]))

    def without(self, *tables: Table) -> Self:
        card = self
        for table in tables:
            card = card.with_table(table, [])
        return card

    def has_own_text(self, tasks: Collection[str]) -> bool:
        """Whether it says more than a licence and what robodata writes about a dataset with these tasks."""

        def own_lines(card: Self) -> set[str]:
            card = card.without(FEATURES, MEMBERS, LICENSES, ATTRIBUTES, ALL_ATTRIBUTES).with_tasks([], tasks)
            return set(bytes(card.with_license("").with_summary("", "", "", 0)).decode(errors="replace").splitlines())

        return bool(own_lines(self) - own_lines(self.blank()) - {""})
