"""rosbag2's SQLite files. They are opened as unchanging, so no lock is taken and nothing is written beside them."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from robodata_pipelines.recordings.formats.bags.messages import Channel, Message, Record
from robodata_pipelines.recordings.formats.container import UnfinishedError
from robodata_pipelines.storage.location import Location


def check_finished(file: Location, size: int) -> None:
    journals = ((file.parent / f"{file.name}-{kind}").entry() for kind in ("wal", "journal"))
    if not size or any(entry and entry.size for entry in journals):
        raise UnfinishedError(
            f"{file.name} was not closed, and its last messages are in a journal beside it. `ros2 bag reindex` mends it"
        )


def records(path: Path) -> Iterator[Record]:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as database:
        database.execute("PRAGMA trusted_schema = OFF")
        # Up to Humble, a bag holds no definitions.
        has_definitions = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'").fetchone()
        query = "SELECT topic_type, encoded_message_definition, encoding FROM message_definitions"
        definitions = {
            kind: (text.encode(), language)
            for kind, text, language in (database.execute(query) if has_definitions else ())
        }
        channels = {
            number: Channel(topic.strip("/"), kind, encoding, *definitions.get(kind, ()))
            for number, topic, kind, encoding in database.execute(
                "SELECT id, name, type, serialization_format FROM topics"
            )
        }
        yield from channels.values()
        for number, time, payload in database.execute("SELECT topic_id, timestamp, data FROM messages ORDER BY id"):
            yield Message(channels[number], time, payload)
