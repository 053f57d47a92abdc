"""Keeps the version that a build replaces, if episodes go with it, and says how to get it back."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass

from robodata_pipelines.engine.changes import EpisodeChange, Kind, Reason
from robodata_pipelines.errors import some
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
    previous: ManifestRoot | None,
    changes: Sequence[EpisodeChange],
    versions: int | None,
    guards_last_copies: bool,
) -> Keeping:
    """For just before a commit. A version with an episode's last copy is pinned, so that no later build prunes it."""
    if store.current() is None:
        return Keeping(versions)
    place = shlex.quote(str(store.location))
    # Without a manifest, or with that of another command, nothing is known of the episodes that go.
    is_unknown = not (previous and any(change.old for change in changes))
    last = [change.old.name for change in changes if change.old and change.is_last_copy]
    if guards_last_copies and (last or is_unknown):
        store.pin(name := pin_name(previous))
        what = f"the only copy of {some(last, 3)}" if last else "episodes that this one lacks"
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
