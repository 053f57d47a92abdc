"""The ways in which a recording holds episodes. Each module has a `split` that returns None if it does not apply."""

from robodata_pipelines.recordings.layouts import episode_groups, flat, replay_buffer, whole_file
from robodata_pipelines.recordings.layouts.base import Opened, Split

LAYOUTS = (replay_buffer.split, episode_groups.split, flat.split)


def split(recording: Opened) -> Split:
    for layout in LAYOUTS:
        if found := layout(recording):
            return found
    return whole_file.split(recording)
