"""Changes entries of a review.yaml. All other lines, and every comment, stay as people wrote them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import yaml

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.settings.decisions import KEYS, Decision, parse_decisions

_HEADER = """\
# Decisions on episodes. `robodata review` writes this file, and every build follows it. You may edit it.
# `content` lets a decision follow a renamed recording. An entry without it goes by `source` alone.
"""
_LINE_ENDS = re.compile(r"(?<=[\n\x85\u2028\u2029])|(?<=\r)(?!\n)")


def edited(text: str, changes: Mapping[Decision, Decision | None], added: Sequence[Decision], origin: str) -> str:
    """`changes` has entries as they were read from this text, each with what replaces it."""
    old = list(parse_decisions(text, origin, next(iter(changes)).file if changes else ""))
    text = text if text.strip() else _HEADER
    lines = _LINE_ENDS.split(text if text.endswith("\n") else f"{text}\n")
    first = lines[old[0].lines.start] if old else ""
    indent, end = first[: len(first) - len(first.lstrip(" "))], "\r\n" if "\r\n" in text else "\n"
    for before, after in changes.items():
        start, stop = before.lines.start, before.lines.stop
        new = [*_comments("".join(lines[start:stop])), *([_line(after)] if after else [])]
        lines[start:stop] = ["".join(indent + line + end for line in new), *[""] * (stop - start - 1)]
    result = "".join([*lines, *(indent + _line(entry) + end for entry in added)])
    wanted = [*filter(None, (changes.get(entry, entry) for entry in old)), *added]
    with suppress(RobodataError):
        if list(map(_bare, parse_decisions(result, origin))) == list(map(_bare, wanted)):
            return result
    # Its entries do not each start a line, as in `[{...}, {...}]`.
    return "".join(line + end for line in (*_comments(text), *map(_line, wanted)))


def _bare(decision: Decision) -> Decision:
    return replace(decision, file="", lines=range(0))


def _line(decision: Decision) -> str:
    values = {key: getattr(decision, key) for key in KEYS if getattr(decision, key)}
    style = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True, "width": 1 << 30}
    return "- " + yaml.dump(values, Dumper=yaml.CSafeDumper, **style).strip()  # type: ignore[call-overload, no-any-return]


def _comments(text: str) -> list[str]:
    """Whatever starts with # outside a value."""
    if "#" not in text:
        return []
    outside, position = [], 0
    with suppress(yaml.YAMLError):
        for token in (token for token in yaml.scan(text) if isinstance(token, yaml.ScalarToken)):
            outside.append(text[position : token.start_mark.index])
            position = token.end_mark.index
    return [comment for part in (*outside, text[position:]) for comment in re.findall(r"#[^\r\n]*", part)]
