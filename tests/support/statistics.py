"""Statistics as numpy computes them."""

import numpy as np
import pytest

LEVELS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def by_numpy(values):
    flat = np.asarray(values, np.float64).reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    expected = {
        "min": flat.min(0),
        "max": flat.max(0),
        "mean": flat.mean(0),
        "std": flat.std(0),
        "count": [len(values)],
    }
    return expected | {name: np.quantile(flat, level, axis=0) for name, level in LEVELS.items()}


def agree(found, expected, tolerance=1e-9):
    assert set(found) == set(expected)
    for name, values in expected.items():
        assert np.ravel(found[name]) == pytest.approx(values, rel=tolerance, abs=tolerance), name
    return True
