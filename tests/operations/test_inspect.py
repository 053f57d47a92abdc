"""What `inspect` reports, and the starter file that it writes."""

import re

import pytest

from robodata_pipelines import RobodataError, inspect
from tests.support.reading import convert
from tests.support.recordings import TOP, WRIST, add_aloha, aloha, vectors, write_hdf5


def test_inspect_accounts_for_every_key(raw, tmp_path):
    aloha(raw)
    add_aloha(raw, 3, action=vectors(3, 2))
    found = inspect(
        raw,
        {"drop": "observations/qvel"},
        workers=0,
        write_config=tmp_path / "starter.yaml",
        contact_sheet=tmp_path / "sheet.png",
    )
    assert (found.layout, found.fps, found.frames) == ("one file an episode", None, 18)
    assert {key.key: key.features or key.reason for key in found.keys} == {
        "action": ["action"],
        "observations/qpos": ["observation.state"],
        "observations/qvel": "`drop` names it",
        "observations/images/top": [TOP],
        "observations/images/wrist": [WRIST],
    }
    assert [rejection.source for rejection in found.rejected] == ["episode_3.hdf5"]
    assert (tmp_path / "sheet.png").read_bytes().startswith(b"\x89PNG")
    assert convert(raw, config=tmp_path / "starter.yaml").lengths == [6, 7, 5]


def test_a_starter_that_asks_for_the_state_and_action_works_with_any_of_them_filled_in(raw):
    write_hdf5(raw / "episode_0.hdf5", {"foo": vectors(0, 6), "bar": vectors(1, 6)})
    file = raw / "dataset.yaml"
    inspect(raw, write_config=file, workers=0)
    output = convert(raw)
    assert (output["observation.foo"] == vectors(0, 6)).all()
    assert "features: {action: {from: [KEY, ...]}}" in output.remarks
    file.write_text(file.read_text().replace('      # - "bar"', '      - "bar"', 1))
    assert (convert(raw, allow_removal=True)["observation.state"] == vectors(1, 6)).all()
    with pytest.raises(RobodataError, match="names 'action', which the recordings lack"):
        convert(raw, settings={"features": {"action": {"scale": 2}}})


def test_the_starter_of_a_dataset_offers_only_keys_that_can_be_dropped(raw, out, tmp_path):
    convert(aloha(raw))
    inspect(out, write_config=tmp_path / "starter.yaml", workers=0)
    offered = re.findall(r'# - "(.*)"', (tmp_path / "starter.yaml").read_text())
    assert "action" in offered
    assert not {*offered} & {"timestamp", "index", "frame_index", "episode_index", "task_index"}
