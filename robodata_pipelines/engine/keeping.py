"""Keeps the version that a build replaces, if episodes go with it, and says how to get it back."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass

from robodata_pipelines.dataset.metadata import STATS
from robodata_pipelines.engine.changes import EpisodeChange, Kind, Reason
from robodata_pipelines.errors import some
from robodata_pipelines.manifest.integrity import Published
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.remarks import Remark, notice
from robodata_pipelines.storage.store import Store

_LOSING_NOTHING = (Reason.FORCED, Reason.DAMAGED)


@dataclass(frozen=True)
class Keeping:
    """`versions` is how many remain, as `Store.publish` takes it."""

    versions: int | None
    remarks: Sequence[Remark] = ()


def keep_before(
    store: Store,
    published: Published | None,
    changes: Sequence[EpisodeChange],
    versions: int | None,
    follows_its_source: bool,
    allows_removal: bool,
) -> Keeping:
    """For just before a commit. A version with an episode's last copy is pinned, so that no later build prunes it."""
    if not published and (store.current() is None or store.is_overtaken()):
        return Keeping(versions)
    place, previous = shlex.quote(str(store.location)), published.root if published else None
    # Nothing is known of what goes with a damaged manifest, another command's output or another tool's changes.
    is_unknown = not (published and any(change.old for change in changes)) or bool(published.edited - {STATS})
    last = [change.old.name for change in changes if change.old and change.is_last_copy]
    if (is_unknown or (last and not follows_its_source)) and not allows_removal:
        store.pin(name := pin_name(previous))
        what = f"the only copy of {some(last, 3)}" if last else "data that this one lacks"
        text = f"The version before may hold {what}, so it is pinned. To get it back: {_pull(place, name)}."
        return Keeping(versions, [notice("kept_before", f"{text} To free its space: `robodata unpin {place} {name}`.")])
    losses = (change for change in changes if change.kind in (Kind.REMOVE, Kind.REPLACE))
    if not (is_unknown or any(change.reason not in _LOSING_NOTHING for change in losses)):
        return Keeping(versions)
    text = f"The version before is kept. To get it back: {_pull(place, previous.version)}." if previous else ""
    return Keeping(max(2, versions or store.count_versions()), [notice("kept_before", text)] if text else [])


def pin_name(previous: ManifestRoot | None) -> str:
    return f"before-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{previous.version[:6] if previous else 'unknown'}"


def _pull(place: str, version: str) -> str:
    return f"`robodata pull {place} NEW_FOLDER --version {version}`"
