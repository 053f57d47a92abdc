"""Keeps what a survey has found in an output's cache, so that the next one opens only the files that changed."""

from collections.abc import Iterator, Mapping

from robodata_pipelines.manifest.records import adapter, load
from robodata_pipelines.recordings.model import Contents
from robodata_pipelines.storage.location import Location

_NOTE = "survey.lines"
"""A line for each recording: its key, a space, and JSON. One document would take many times its size to parse."""


def _lines(cache: Location) -> Iterator[tuple[str, bytes]]:
    for line in ((cache / _NOTE).read_if_present() or b"").splitlines():
        key, _, content = line.partition(b" ")
        yield key.decode(errors="replace"), content


def read_memo(cache: Location) -> dict[str, Contents]:
    return {key: contents for key, content in _lines(cache) if (contents := load(content, Contents))}


def write_memo(cache: Location, memo: Mapping[str, Contents], before: Mapping[str, Contents]) -> None:
    """What was read `before` keeps its lines."""
    if memo.keys() == before.keys():
        return
    lines = {key: content for key, content in _lines(cache) if key in before} if before else {}
    with (cache / _NOTE).writing() as path, path.open("wb") as file:
        for key, contents in memo.items():
            content = lines.get(key) or adapter(Contents).dump_json(contents, exclude_defaults=True)
            file.write(b"%s %s\n" % (key.encode(), content))
