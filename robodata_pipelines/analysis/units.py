"""Warns where a merge's members seem to have other units, such as degrees and radians. Few datasets state theirs."""

from collections import defaultdict

import numpy as np

from robodata_pipelines.dataset.features import ACTION, STATE
from robodata_pipelines.dataset.metadata import EPISODES
from robodata_pipelines.dataset.tables import open_parquet
from robodata_pipelines.manifest.manifest import require_manifest
from robodata_pipelines.remarks import Remark, about, warning
from robodata_pipelines.storage.location import Location

_SIGNALS, _FACTOR = (ACTION, STATE), 15


def unlike_units(root: Location) -> list[Remark]:
    """From each episode's statistics: how large the middle one of a member's joints gets."""
    manifest, sizes, remarks = require_manifest(root), defaultdict[str, list[float]](list), []
    for path in sorted(path for path in manifest.files if path.startswith(EPISODES)):
        with open_parquet(root / path) as parquet:
            for name in (name for name in _SIGNALS if f"stats/{name}/max" in parquet.schema_arrow.names):
                ends = parquet.read([f"stats/{name}/{end}" for end in ("min", "max")], use_threads=False)
                sizes[name] += np.median(np.abs([one.to_pylist() for one in ends]).max(axis=0), axis=1).tolist()
    members = np.array([record.lineage.member for record in manifest.episodes])
    for name, by_episode in sizes.items():
        typical = {
            one: float(np.median(np.array(by_episode)[members == one])) for one in dict.fromkeys(members.tolist())
        }
        small, large = (end(typical, key=typical.__getitem__) for end in (min, max))
        if typical[large] > _FACTOR * typical[small] > 0:
            text = (
                f"reaches about {typical[large]:.3g} in {large}, but {typical[small]:.3g} in {small}. If their units "
                "differ, give one a `scale` under `features`: 0.0174533 turns degrees into radians."
            )
            remarks.append(about(name, warning("other_units", text, features=[name])))
    return remarks
