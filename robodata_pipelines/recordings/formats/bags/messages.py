"""What the three kinds of bag have in common."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Channel:
    """A topic, without its first slash, and how its messages are written. `definition` may be empty."""

    topic: str
    type: str
    encoding: str
    definition: bytes = b""
    language: str = ""
    """Of the definition, such as ros2msg."""

    @property
    def short_type(self) -> str:
        return self.type.replace(".", "/").rpartition("/")[2]


class Message(NamedTuple):
    """`time` is when it was logged, in nanoseconds."""

    channel: Channel
    time: int
    payload: bytes


Record = Message | Channel | dict[str, str]
"""A reader yields these in the order of the file. A dict holds notes on the recording."""
