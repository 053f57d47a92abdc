"""Joints whose names come in groups, or with their numbers."""

import json

import numpy as np
import pytest

from robodata_pipelines import RobodataError, export, stats
from robodata_pipelines.dataset.features import Feature
from tests.analysis.test_relative import LENGTHS, arrays, chunks, has, record
from tests.support.columns import declare
from tests.support.reading import convert, merge

GROUPED = {"arm": ["j1", "j2"], "hand": ["gripper"]}
ACTIONS = np.concatenate([arrays(*pair)["action"] for pair in LENGTHS.items()])


def named(folder, names, state=None, lengths=LENGTHS):
    root = convert(record(folder.with_suffix(".raw"), lengths), folder).root
    declare(root, "action", names=names)
    declare(root, "observation.state", names=state or names)
    return root


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (GROUPED, "j1 j2 gripper"),
        ({"arm": ["j1", "j2"], "hand": "gripper", "head": None}, "j1 j2 gripper"),
        ({"left": {"arm": ["j1", "j2"], "hand": ["gripper"]}}, "j1 j2 gripper"),
        ({"motors": ["j1", "j2", "gripper"], "units": ["rad", "rad", "m"]}, "j1 j2 gripper"),
        ({"gripper": 2, "j1": 0, "j2": 1}, "j1 j2 gripper"),
        ({"2": "gripper", "0": "j1", "1": "j2"}, "j1 j2 gripper"),
        ([["j1", "j2"], ["gripper"]], "j1 j2 gripper"),
        ([["j1", "j2", "gripper"]], "j1 j2 gripper"),
        ({"left": ["j1"], "right": ["j1", "j2"]}, "left_j1 right_j1 right_j2"),
        ({"j1": 0, "j2": 0, "gripper": 2}, ""),
        ({"arm": ["j1"], "hand": ["gripper"]}, ""),
        (["action"], ""),
        ({}, ""),
    ],
)
def test_every_form_of_names(names, expected):
    assert list(Feature("float32", (3,), names).dimensions) == expected.split()


def test_they_serve_statistics_settings_and_exports(tmp_path, out):
    source = named(tmp_path / "source", GROUPED)
    stats(source, relative_actions=4, workers=0)
    assert has(source, chunks(LENGTHS))
    output = convert(
        source, out, {"features": {"extra.grip": {"from": "action[gripper]"}, "action": {"from": "action"}}}
    )
    assert np.array_equal(output["extra.grip"].ravel(), ACTIONS[:, 2])
    groups = {"arm": {"start": 0, "end": 2}, "gripper": {"start": 2, "end": 3}}
    modality = export(source, tmp_path / "old", workers=0).modality
    assert modality["state"] == modality["action"] == groups


def test_a_merge_gives_them_one_order(tmp_path, out):
    members = [named(tmp_path / "a", GROUPED), named(tmp_path / "b", dict(reversed(GROUPED.items())), lengths={3: 5})]
    assert np.array_equal(merge(members, out)["action"], [*ACTIONS, *arrays(3, 5)["action"][:, [1, 2, 0]]])
    assert merge(members, out).result.status == "skipped"


def test_one_arms_joints_are_not_paired_with_the_others(tmp_path):
    sides = {"left": ["j1"], "right": ["j1"], "hand": ["gripper"]}
    source = named(tmp_path / "source", sides, {key: sides[key] for key in ("right", "left", "hand")})
    with pytest.raises(RobodataError, match="cannot be paired"):
        stats(source, relative_actions=4, workers=0)


@pytest.mark.parametrize("is_build", [True, False])
def test_statistics_that_took_them_for_no_names_are_corrected(tmp_path, out, monkeypatch, is_build):
    source = named(tmp_path / "source", GROUPED)
    with monkeypatch.context() as earlier:
        earlier.setattr(Feature, "joined_names", ())
        convert(source, out, {"stats": {"relative_actions": 4}})
    assert has(out, chunks(LENGTHS, mask=(1, 1, 1)))
    statuses = [(convert(source, out).result if is_build else stats(out, workers=0)).status for _ in range(2)]
    assert (statuses, has(out, chunks(LENGTHS))) == (["written", "skipped"], True)
    assert json.loads((out / "meta/info.json").read_text())["features"]["action"]["names"] == GROUPED
