"""One field of one topic over a whole recording."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from natsort import natsorted

from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.formats.bags.fields import Value
from robodata_pipelines.recordings.formats.container import Times


@dataclass
class Series:
    """Numbers are kept packed, by the joints that their messages name, since a bag can hold millions."""

    logged: "array[int]" = field(default_factory=lambda: array("q"))
    stamped: "array[int]" = field(default_factory=lambda: array("q"))
    first: Value | None = None
    groups: dict[tuple[str, ...], tuple["array[int]", bytearray]] = field(default_factory=dict)
    """By the names in a message: the rows that have them, and their numbers."""

    def add(self, logged: int, stamped: int, value: Value | None = None) -> None:
        """Without a `value`, only the times are noted."""
        if value is not None and isinstance(value.content, np.ndarray):
            self.first = self.first or value
            like = self.first.content
            assert isinstance(like, np.ndarray)
            if bool(value.joints) != bool(self.first.joints) or (
                not value.joints and like.shape != value.content.shape
            ):
                raise ValueError(f"its messages differ: one has {like.size} values, and another {value.content.size}")
            rows, content = self.groups.setdefault(value.joints, (array("q"), bytearray()))
            rows.append(len(self.logged))
            content += value.content.astype(self.dtype, casting="same_kind", copy=False).tobytes()
        self.logged.append(logged)
        self.stamped.append(stamped)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        assert self.first
        return np.asarray(self.first.content).dtype.newbyteorder("=")

    def table(self) -> tuple[Array, tuple[str, ...], Times]:
        """A row for each message, and the names of the columns. Joints are sorted, so every episode has one order.

        Where a message holds only some joints, the others keep their last values. Rows start when all have one.
        """
        names = tuple(natsorted({name for joints in self.groups for name in joints}))
        parts = {
            joints: (np.array(rows), np.frombuffer(content, self.dtype).reshape(len(rows), -1))
            for joints, (rows, content) in self.groups.items()
        }
        if not names:
            assert self.first
            return parts[()][1], self.first.axes, self.times()
        values, is_given = np.zeros((len(self.logged), len(names))), np.zeros((len(self.logged), len(names)), bool)
        for joints, (rows, numbers) in parts.items():
            places = np.ix_(rows, np.array([names.index(name) for name in joints]))
            values[places], is_given[places] = numbers, True
        if is_given.all():
            return values, names, self.times()
        latest = np.maximum.accumulate(np.where(is_given, np.arange(len(values))[:, None], -1))
        start = int(is_given.argmax(axis=0).max())
        every, heard = self.times(), {}
        for name, rows in zip(names, map(np.unique, latest[start:].T), strict=True):
            heard[name] = Times(every.logged[rows], every.stamped[rows], {})
        return np.take_along_axis(values, latest[start:], axis=0), names, self.times(start, heard)

    def times(self, start: int = 0, heard: dict[str, Times] | None = None) -> Times:
        return Times(np.array(self.logged[start:], np.int64), np.array(self.stamped[start:], np.int64), heard or {})
