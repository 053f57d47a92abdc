"""Dataset settings work on a LeRobot dataset as they do on recordings, and video that none touches is copied."""

import numpy as np
import pytest

from robodata_pipelines import RobodataError, verify
from tests.support.reading import convert
from tests.support.recordings import TOP, WRIST, add_aloha, aloha, ids, number_in
from tests.support.written import LENGTHS, STILL

SIDE = "observation.images.side"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Recordings, and the dataset that they give with no settings."""
    raw = aloha(tmp_path_factory.mktemp("source") / "raw", (6, 7, 5, 4))
    return raw, convert(raw, task="Pick.").root


@pytest.mark.slow
@pytest.mark.parametrize(
    ("on_recordings", "on_dataset", "videos"),
    [
        ({"exclude": ["episode_1.hdf5"]}, None, 0),
        ({"exclude": [0, 3], "tasks": {"episode_2": "Place."}}, None, 0),
        ({"drop": ["observations/qvel", "observations/images/wrist"]}, {"drop": ["observation.qvel", WRIST]}, 0),
        ({"rename": {"observations/images/wrist": SIDE}}, {"rename": {WRIST: SIDE}}, 0),
        ({"features": {"action": {"dtype": "float64", "names": list("abcd")}}}, None, 0),
        (
            {"features": {"observation.both": {"from": ["action[0:2]", "observations/qvel[3]"], "names": list("xyz")}}},
            {"features": {"observation.both": {"from": ["action[0:2]", "observation.qvel[3]"], "names": list("xyz")}}},
            0,
        ),
        ({"action_from_next_state": True}, None, 0),
        ({"cameras": {"wrist": {"flip": "both", "resize": [16, 24]}}}, None, 4),
        ({"cameras": {"wrist": {"storage": "image"}}}, None, 0),
        ({"every_nth": 2}, None, 8),
        ({"episode_length": 4}, None, 0),
    ],
)
def test_the_same_as_on_recordings(source, tmp_path, encodings, on_recordings, on_dataset, videos):
    found = convert(source[1], tmp_path / "found", on_dataset or on_recordings, fps=None)
    assert len(encodings) == videos
    wanted = convert(source[0], tmp_path / "wanted", on_recordings, task="Pick.")
    assert (found.features, found.lengths, found.tasks) == (wanted.features, wanted.lengths, wanted.tasks)
    for name, feature in wanted.features.items():
        if feature["dtype"] in ("video", "image"):
            assert found.numbers(name) == wanted.numbers(name)
        else:
            assert np.array_equal(found[name], wanted[name]), name
    assert found.numbers() == found["observation.state"][:, 0].tolist()
    assert verify(found.root, source[1], workers=0).frames == sum(wanted.lengths)
    assert convert(source[1], found.root, on_dataset or on_recordings, fps=None).result.status == "skipped"


def test_lerobot_reads_its_own_dataset_after_the_settings(lerobot, written, out, encodings):
    settings = {"exclude": [1], "rename": {SIDE: WRIST}, "drop": ["note"], "tasks": {"2": "Other."}}
    convert(written, out, settings, fps=None)
    read, kept = lerobot.read(out), lerobot.read(written, [*range(20), *range(40, 80)])
    assert read["task"] == kept["task"][:20] + ["Other."] * 40
    for name, old in ((WRIST, SIDE), (TOP, TOP), (STILL, STILL), ("observation.grid", "observation.grid")):
        assert np.array_equal(read[name], kept[old])
    assert ("note" in read, encodings) == (False, [])

    read = lerobot.read(convert(written, out.with_name("slower"), {"every_nth": 3}, fps=None).root)
    expected = [number for episode, length in enumerate(LENGTHS) for number in ids(episode, length)[::3]]
    assert (read["fps"], [number_in(picture) for picture in read[SIDE]]) == (10, expected)
    assert read["action"][:, 0].tolist() == expected


def test_a_growing_dataset_costs_only_its_new_episode(raw, out, tmp_path, encodings):
    settings = {"cameras": {"wrist": {"flip": "both"}}}
    convert(convert(aloha(raw)).root, tmp_path / "copy", settings, fps=None)
    add_aloha(raw, 3)
    convert(raw)
    encodings.clear()
    assert convert(out, tmp_path / "copy", settings, fps=None).holds([(0, 6), (1, 7), (2, 5), (3, 6)])
    assert len(encodings) == 1


def test_keep_missing_keeps_what_the_source_has_lost(raw, out, tmp_path):
    convert(convert(aloha(raw)).root, tmp_path / "copy", {"keep_missing": True}, fps=None)
    (raw / "episode_0.hdf5").unlink()
    add_aloha(raw, 3)
    convert(raw)
    output = convert(out, tmp_path / "copy", {"keep_missing": True}, fps=None)
    assert output.holds([(0, 6), (1, 7), (2, 5), (3, 6)])


def test_a_key_that_the_dataset_lacks_is_named(source, out):
    with pytest.raises(RobodataError, match=r"`drop` names 'observation.qvell'.*Did you mean 'observation.qvel'"):
        convert(source[1], out, {"drop": ["observation.qvell"]}, fps=None)


def test_an_index_names_that_episode_and_no_other(raw, out, tmp_path):
    for episode in (1, 2, 3):
        add_aloha(raw, episode, name=f"{episode}.hdf5")
    convert(raw)
    assert convert(out, tmp_path / "a", {"exclude": [2]}, fps=None).holds([(1, 6), (2, 6)])
    pieces = convert(out, tmp_path / "b", {"exclude": [1], "episode_length": 4}, fps=None)
    assert pieces.numbers() == [*ids(1, 6), *ids(3, 6)]


def test_an_index_never_names_an_archived_episode(raw, out, tmp_path):
    convert(convert(aloha(raw)).root, tmp_path / "copy", {"keep_missing": True, "exclude": [1]}, fps=None)
    (raw / "episode_0.hdf5").unlink()
    convert(raw)
    for _ in range(2):
        assert convert(out, tmp_path / "copy", {"keep_missing": True, "exclude": [0]}, fps=None).holds([(0, 6), (2, 5)])


def test_cameras_can_be_exchanged_and_a_source_stays(source, out):
    settings = {"rename": {TOP: WRIST, WRIST: TOP}, "features": {"action": {"from": "observation.state"}}}
    output = convert(source[1], out, settings, fps=None)
    assert (output.numbers(WRIST)[0], output.numbers(TOP)[0]) == (0, 500)
    assert np.array_equal(output["action"], output["observation.state"])


def test_an_editors_schema_in_the_source_is_not_copied(foreign, tmp_path):
    (foreign / "dataset.schema.json").write_text("{}")
    assert not (convert(foreign, tmp_path / "copy").root / "dataset.schema.json").exists()
