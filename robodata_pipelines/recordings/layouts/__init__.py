"""The ways in which a recording holds episodes. A layout is a function that returns None if it does not apply."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.formats import FOLDER
from robodata_pipelines.recordings.formats.container import Tree
from robodata_pipelines.recordings.layouts import by_name, end_to_end
from robodata_pipelines.recordings.layouts.base import Cut, OpenRecording, Split, below, main_group
from robodata_pipelines.recordings.model import Omission
from robodata_pipelines.recordings.ordering import natural

LAYOUTS = (end_to_end.split_buffer, by_name.split_groups, by_name.split_numbered, end_to_end.split_flat)
_OUTSIDE = Omission("it lies outside the episodes")


def split(recording: OpenRecording) -> Split:
    """Every array that the layout does not give to an episode is accounted for as left out."""
    if recording.format.is_one_episode:
        _refuse_cutting(recording, f"a {recording.format.name}")
        return Split(f"one {recording.format.name} an episode", [Cut("", "", recording.tree.arrays)])
    if layout := recording.tree.layout:
        _refuse_cutting(recording, layout.partition(",")[0])
        cuts = [
            Cut(label, label, {}, problem=found) if isinstance(found, str) else Cut(label, label, found)
            for label, found in recording.tree.episodes.items()
        ]
        return Split(layout, cuts)
    roots = recording.tree.roots or end_to_end.roots_of(recording.tree)
    whole = _split_each(recording, roots) if len(roots) > 1 else _split_one(recording)
    distinct = {id(cut.arrays): cut.arrays for cut in whole.cuts}
    used = {id(array) for arrays in distinct.values() for array in arrays.values()}
    unused = [path for path, array in recording.tree.arrays.items() if id(array) not in used]
    outside = {path: _OUTSIDE for path in unused if posixpath.basename(path) != "episode_ends"}
    return replace(whole, left_out=outside | whole.left_out)


def _split_one(recording: OpenRecording) -> Split:
    possible = (LAYOUTS[0], LAYOUTS[-1]) if recording.format.has_only_flat_layouts else LAYOUTS
    candidates = (layout(recording) for layout in (LAYOUTS[:1] if recording.is_one_episode else possible))
    if not (whole := next(filter(None, candidates), None)):
        # ALOHA and its relatives, RoboTwin, RoboMIND, and anything that no other layout claims.
        group = main_group(recording.tree, recording.has_own_clocks)
        arrays = below(group, recording.tree.arrays)
        if not any(array.rows for array in arrays.values()):
            reasons = "".join(f"; '{path}': {reason}" for path, reason in list(recording.tree.skipped.items())[:3])
            raise BadEpisodeError(f"it holds no arrays with rows{reasons}. Record it again, or remove it")
        whole = Split(f"one {'folder' if recording.format is FOLDER else 'file'} an episode", [Cut("", group, arrays)])
    if whole.layout in ("replay buffer", "numbered arrays"):
        _refuse_cutting(recording, whole.layout.replace("replay", "a replay"))
    if len(whole.cuts) == 1 and not whole.cuts[0].span and not recording.is_one_episode:
        end_to_end.refuse_without_ends(recording, whole.cuts[0].group)
    return whole


def _refuse_cutting(recording: OpenRecording, what: str) -> None:
    """A setting for all of a lab's datasets need not be meant for this one."""
    settings = recording.settings
    for name, value in (("episode_length", settings.episode_length), ("split_on", recording.split_columns)):
        if value and value != ("none",) and not settings.inherited(name):
            raise BadEpisodeError(f"`{name}` cuts only flat arrays, and this is {what}. Cut it with `episodes`")


def _split_each(recording: OpenRecording, roots: Sequence[str]) -> Split:
    """For a file that holds several recordings."""
    tree, splits = recording.tree, {}
    for root in sorted(roots, key=natural):
        inner = Tree(below(root, tree.arrays), below(root, tree.attrs) | {"": tree.attrs.get(root, {})})
        try:
            splits[root] = _split_one(replace(recording, tree=inner, name=root))
        except BadEpisodeError as error:
            splits[root] = Split("", [Cut("", "", inner.arrays, problem=str(error))])
    joined = Split("; ".join(dict.fromkeys(part.layout for part in splits.values() if part.layout)), [])
    for root, part in splits.items():
        for cut in part.cuts:
            label, group = f"{root}/{cut.label}".rstrip("/"), f"{root}/{cut.group}".rstrip("/")
            joined.cuts.append(replace(cut, label=label, group=group, root=root))
        joined.left_out.update({f"{root}/{path}": why for path, why in part.left_out.items()})
        joined.notices.extend(part.notices)
    return joined
