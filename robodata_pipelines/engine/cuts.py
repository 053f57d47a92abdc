"""Tells when a recording is still there, but is cut into other episodes than those that are published."""

import re

from robodata_pipelines.engine.source import SourceEpisodes, State
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.root import PublishedSchema
from robodata_pipelines.settings.options import DatasetSettings

_NUMBERED = re.compile(r":\d+$")


class Recut:
    """`before` and `schema` are those of the last build."""

    def __init__(self, before: DatasetSettings, schema: PublishedSchema, listed: SourceEpisodes) -> None:
        self._before, self._now = before, listed.settings
        present = (episode for episode in listed.episodes if episode.state in (State.READY, State.OTHER_SIDE))
        files = ((_file(episode.source, episode.recording), episode.source) for episode in present)
        self._is_split = {file: source != file for file, source in files}
        members = () if schema.has_old_recipes else listed.schema.members.items()
        self._members = {name for name, now in members if schema.members.get(name, now).cuts != now.cuts}

    def by_settings(self, old: IndexEntry) -> bool:
        """Its own, or those of a dataset that it came through."""
        has_other_cuts = self._before.at(old.recording).cuts != self._now.at(old.recording).cuts
        return _file(old.source, old.recording) in self._is_split and (has_other_cuts or old.member in self._members)

    def applies(self, old: IndexEntry) -> bool:
        was_split = old.source != (file := _file(old.source, old.recording))
        return self.by_settings(old) or self._is_split.get(file, was_split) != was_split


def _file(source: str, recording: str) -> str:
    """In a merge, an episode of one of our datasets has its recording only in its name."""
    return recording if source != recording else _NUMBERED.sub("", source)
