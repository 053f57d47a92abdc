"""One bag an episode."""

from robodata_pipelines.recordings.layouts.base import Cut, Opened, Split


def split(recording: Opened) -> Split | None:
    return Split("one bag an episode", [Cut("", "", recording.tree.arrays)]) if recording.is_bag else None
