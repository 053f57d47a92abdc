"""Warns where a merge's members seem to have other units, such as degrees and radians. Few datasets state theirs."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from robodata_pipelines.dataset.features import ACTION, STATE
from robodata_pipelines.dataset.tables import open_parquet
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.remarks import Remark, about, warning

_FACTOR = 15


def unlike_units(snapshot: Snapshot) -> Iterator[Remark]:
    """How large the middle one of a member's joints gets, from the shards that hold each member's newest episode."""
    newest = {entry.member: index for index, entry in enumerate(snapshot.entries)}
    sizes = {name: defaultdict[str, list[float]](list) for name in (ACTION, STATE)}
    for path in snapshot.episode_files(newest.values()) or ():
        with open_parquet(snapshot.folder / path) as parquet:
            for name in (name for name in sizes if f"stats/{name}/max" in parquet.schema_arrow.names):
                columns = parquet.read(["episode_index", f"stats/{name}/min", f"stats/{name}/max"], use_threads=False)
                indices, *ends = (column.to_pylist() for column in columns)
                for index, size in zip(indices, np.median(np.abs(ends).max(axis=0), axis=1).tolist(), strict=True):
                    sizes[name][snapshot.entries[index].member].append(size)
    for name in filter(sizes.get, sizes):
        typical = {member: float(np.median(values)) for member, values in sizes[name].items()}
        small, large = (end(typical, key=typical.__getitem__) for end in (min, max))
        if typical[large] > _FACTOR * typical[small] > 0:
            text = (
                f"reaches about {typical[large]:.3g} in {large}, but {typical[small]:.3g} in {small}. If their units "
                "differ, give one a `scale` under `features`: 0.0174533 turns degrees into radians."
            )
            yield about(name, warning("other_units", text, features=[name]))
