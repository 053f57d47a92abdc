"""A version whose manifest is damaged is named, and hinders no other."""

import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.storage.places import locate
from tests.support.reading import Output, command
from tests.support.recordings import add_aloha


def cut_short(file):
    file.write_bytes(file.read_bytes()[:100])


def episode_list(root):
    return root / next(path for path in root.walk() if path.startswith("meta/robodata/episodes-"))


DAMAGE = {
    "root cut short": lambda root: cut_short(root / "meta/robodata.json"),
    "root missing": lambda root: (root / "meta/robodata.json").remove(),
    "list cut short": lambda root: cut_short(episode_list(root)),
}


def three_pinned_versions(raw, dataset):
    """The root of each pin, and the ids."""
    roots, ids = {}, []
    for episode, name in enumerate(("first", "second", "third")):
        add_aloha(raw, episode)
        ids.append(robodata.convert(raw, dataset, fps=30, workers=0).version)
        roots[name] = locate(robodata.pin(dataset, name))
    return roots, ids


def check_damaged_pin(raw, dataset, pulled, damage):
    roots, ids = three_pinned_versions(raw, dataset)
    DAMAGE[damage](roots["second"])
    listed = [(kept.version, kept.pins, kept.damaged) for kept in robodata.versions(dataset)]
    assert listed == [(ids[2], ["third"], False), (ids[0], ["first"], False), ("second", ["second"], True)]
    assert "damaged" in command("versions", dataset).stdout
    for result in (robodata.diff(dataset), robodata.diff(dataset, "first", ids[2])):
        assert [change.source for change in result.changes] == ["episode_1.hdf5", "episode_2.hdf5"]
        assert ["pin 'second' is damaged" in text for text in result.warnings] == [True]
    for version in ("first", ids[0]):
        assert "pin 'second' is damaged" in robodata.pull(dataset, pulled, version).warnings[0]
        assert Output(pulled).holds([(0, 6)])
    for name in ("second", ids[1]):
        with pytest.raises(RobodataError, match=r"pin 'second' is damaged.*robodata unpin"):
            robodata.pull(dataset, pulled, name)
    for operation in (robodata.diff, robodata.pin):
        with pytest.raises(RobodataError, match="pin 'second' is damaged"):
            operation(dataset, "second")
    robodata.unpin(dataset, "second")
    assert [kept.version for kept in robodata.versions(dataset)] == [ids[2], ids[0]]


@pytest.mark.parametrize("damage", DAMAGE)
def test_on_a_disk(raw, out, tmp_path, damage):
    check_damaged_pin(raw, out, tmp_path / "pulled", damage)


def test_in_a_bucket(raw, bucket, tmp_path):
    check_damaged_pin(raw, bucket, tmp_path / "pulled", "root cut short")


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_pins_of_a_damaged_current_version_still_work(raw, out, tmp_path, damage):
    three_pinned_versions(raw, out)
    DAMAGE[damage](locate(out))
    assert [kept.damaged for kept in robodata.versions(out) if kept.current] == [True]
    assert len(robodata.diff(out, "first", "second").changes) == 1
    assert robodata.pull(out, tmp_path / "pulled", "second").episodes == 2
    robodata.unpin(out, "first")
