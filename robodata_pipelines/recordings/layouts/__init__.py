"""The ways in which a recording holds episodes. Each module has a `split` that returns None if it does not apply."""

import posixpath
from dataclasses import replace

from robodata_pipelines.recordings.layouts import episode_groups, flat, replay_buffer, whole_file
from robodata_pipelines.recordings.layouts.base import ONE_EPISODE, Opened, Split
from robodata_pipelines.recordings.model import SINGLE_VALUE, Omission

LAYOUTS = (replay_buffer.split, episode_groups.split, flat.split)


def split(recording: Opened) -> Split:
    """Every array that the layout does not give to an episode is accounted for as left out."""
    is_whole = recording.settings.split_on in ((), ("none",)) or recording.tree.attrs.get("", {}).get(ONE_EPISODE)
    candidates = (layout(recording) for layout in (LAYOUTS[:1] if is_whole else LAYOUTS))
    found = next(filter(None, candidates), None) or whole_file.split(recording)
    used = {
        id(array) for arrays in {id(cut.arrays): cut.arrays for cut in found.cuts}.values() for array in arrays.values()
    }
    unused = {
        path: Omission("it lies outside the episodes") if array.rows > 1 else SINGLE_VALUE
        for path, array in recording.tree.arrays.items()
        if id(array) not in used and posixpath.basename(path) != "episode_ends"
    }
    return replace(found, left_out=unused | found.left_out)
