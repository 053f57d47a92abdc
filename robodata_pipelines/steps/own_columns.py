"""Hands on the columns that a source's writer has added to meta/episodes, through a merge or an export."""

from dataclasses import replace

import pyarrow as pa

from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.extras import joined_columns
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.hashing import fingerprint

MEMBER_COLUMN = "merged_from"


def with_own_columns(listed: SourceEpisodes, member: str = "") -> SourceEpisodes:
    """A `member` is named in a further column, which tells whose side files describe each episode."""
    schemas = [listed.extras.own_columns, pa.schema({MEMBER_COLUMN: pa.string()}) if member else None]
    if not any(schemas):
        return listed

    def named(episode: Episode) -> Episode:
        columns = {name: value for name, value in episode.own_columns.items() if value is not None}
        if member:
            columns[MEMBER_COLUMN] = f"{member}/{columns[MEMBER_COLUMN]}" if MEMBER_COLUMN in columns else member
        return replace(episode, own_columns=columns)

    return replace(
        listed,
        episodes=[episode._replace(key=fingerprint(episode.key, member)[:16]) for episode in listed.episodes],
        open=lambda sources: list(map(named, listed.open(sources))),
        extras=replace(listed.extras, own_columns=joined_columns(list(filter(None, schemas)))),
    )
