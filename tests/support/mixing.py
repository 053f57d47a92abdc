"""Members that differ, and what numpy makes of their real values."""

import numpy as np

from tests.support.recordings import ids, paint, vectors, write_hdf5

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def record(folder, number, joints, length=6, attributes=None, **more):
    """An episode with a top camera and these joints. The first joint holds the frame's number."""
    arrays = {key: vectors(number, length, len(joints), seed) for seed, key in enumerate(("action", "state"))}
    for rows in arrays.values():
        rows[:, 1:] += 5
    arrays |= {"top": paint(ids(number, length))} | more
    write_hdf5(folder / f"{number}.h5", arrays, {"/": attributes or {}})
    names = ", ".join(joints)
    settings = f"features: {{action: {{names: [{names}]}}, observation.state: {{names: [{names}]}}}}"
    if not (folder / "dataset.yaml").exists():
        (folder / "dataset.yaml").write_text(settings)
    return arrays


def has_stats_of(stats, values, keys=("min", "max", "mean", "std", *QUANTILES)):
    """`values` are (row, joint), with NaN for what is not real."""
    values = np.asarray(values, np.float64).reshape(len(values), -1)
    for key in keys:
        true = np.nanquantile(values, QUANTILES[key], 0) if key in QUANTILES else getattr(np, f"nan{key}")(values, 0)
        np.testing.assert_allclose(np.ravel(stats[key]), true, rtol=1e-6, atol=1e-6, err_msg=key)
    return True
