"""Data that is held out already never becomes training data unasked."""

import json
import shutil

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.operations.test_holdout import numbers_in, record, sides, sides_of_bags
from tests.support.layouts import as_groups
from tests.support.reading import Output, convert, crop, merge
from tests.support.recordings import THREE, age, aloha, aloha_arrays, write_hdf5
from tests.support.timed import takes, takes_in
from tests.support.v2 import write_v2


def test_a_glob_skips_held_out_sides_and_a_name_takes_one(raw, out, tmp_path):
    training, held = sides([record(raw, range(10))], tmp_path / "sets/cubes")
    convert(tmp_path / "sets/cubes_val", tmp_path / "sets/copy")
    assert numbers_in(merge([tmp_path / "sets/*"], out)) == training
    assert numbers_in(merge([tmp_path / "sets/*_val"], tmp_path / "evaluation")) == held
    named = merge([tmp_path / "sets/cubes", tmp_path / "sets/cubes_val"], tmp_path / "all")
    assert (len(named.lengths), "cubes_val: It is the held-out side" in named.remarks) == (10, True)


def test_a_merge_that_only_has_the_name_of_a_held_out_side_is_left_alone(raw, out, tmp_path):
    merge([record(tmp_path / "other", [20])], tmp_path / "out_val")
    merge([record(raw, range(3))], out)
    assert numbers_in(Output(tmp_path / "out_val")) == [20]


@pytest.fixture
def declared(raw, tmp_path):
    """Another writer's dataset, whose last episode is for testing."""
    dataset = write_v2(tmp_path / "declared", dict(enumerate(THREE)))
    info = json.loads((dataset / "meta/info.json").read_text())
    (dataset / "meta/info.json").write_text(json.dumps(info | {"splits": {"train": "0:2", "test": "2:3"}}))
    return dataset


def test_declared_test_data_stays_apart_until_it_is_asked_for(declared, tmp_path):
    for source in (declared, convert(declared, tmp_path / "copy").root):
        training = merge([source], out := tmp_path / f"{source.name}_merged")
        assert (training.holds(THREE[:2]), Output(f"{out}_val").holds(THREE[2:])) == (True, True)
    assert [episode.attributes["split"] for episode in robodata.inspect(f"{out}_val").episodes] == ["test"]
    assert merge([source], out, {"where": {"split": ["train", "test"]}}).holds(THREE)
    assert not out.with_name(f"{out.name}_val").exists()


def test_a_declared_split_outlasts_an_excluded_episode(declared, out, tmp_path):
    output = convert(declared, out, {"exclude": [0]})
    robodata.export(crop(out).root, tmp_path / "old", workers=0)
    splits = json.loads((tmp_path / "old/meta/info.json").read_text())["splits"]
    assert splits == output.info["splits"] == {"train": "0:1", "test": "1:2"}
    assert "--dataset.episodes=[0]" in output.result.train_command


def test_the_validation_mask_of_robomimic_is_held_out(raw, out):
    as_groups(raw, THREE)
    write_hdf5(
        raw / "all.hdf5",
        {"mask/train": np.array([b"demo_0", b"demo_2"]), "mask/valid": np.array([b"demo_1"])},
        mode="a",
    )
    assert (merge([raw], out).holds(THREE[::2]), Output(f"{out}_val").holds(THREE[1:2])) == (True, True)


def uploaded(dataset, folder):
    """A copy of the files that `push` sends."""
    for path in robodata.push(dataset, "you/it", dry_run=True).files:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(dataset / path, folder / path)
    assert not (folder / "meta/robodata.json").exists()
    return folder


def test_sides_outlast_an_upload(raw, out, tmp_path):
    (takes(raw, range(6)) / "dataset.yaml").write_text("fps: 30")
    copy = uploaded(convert(raw).root, tmp_path / "copy")
    split = sides_of_bags(raw, tmp_path / "sets/direct")
    assert sides_of_bags(copy, tmp_path / "of_copy") == sides_of_bags(crop(copy).root, tmp_path / "of_crop") == split
    uploaded(tmp_path / "sets/direct_val", tmp_path / "sets/download")
    assert sorted(takes_in(merge([tmp_path / "sets/*"], tmp_path / "all").root)) == split[0]


def test_a_declared_split_outlasts_an_upload(raw, out, tmp_path):
    for number, split in enumerate(("train", "test", "train")):
        write_hdf5(raw / f"{number}.h5", aloha_arrays(*THREE[number]), {"/": {"split": split}})
    assert merge([uploaded(convert(raw).root, tmp_path / "copy")], tmp_path / "merged").holds(THREE[::2])


def test_a_merge_of_held_out_sides_is_skipped_by_a_glob_and_is_no_side_itself(raw, out, tmp_path):
    sets = tmp_path / "sets"
    training, held = sides([record(raw, range(10))], tmp_path / "cubes")
    merge([tmp_path / "cubes_val"], sets / "all_val")
    merge([tmp_path / "cubes"], sets / "all")
    assert (numbers_in(merge([sets / "*"], out)), numbers_in(Output(sets / "all_val"))) == (training, held)
    with pytest.raises(RobodataError, match="is the held-out side of a merge"):
        merge([raw], tmp_path / "cubes_val", force=True)


def test_test_data_is_not_published_as_training_data_while_the_rest_waits(raw, out, tmp_path):
    write_hdf5(tmp_path / "test/0.h5", aloha_arrays(9, 6), {"/": {"split": "test"}})
    age(tmp_path / "test")
    result = robodata.merge([aloha(raw), tmp_path / "test"], out, {"fps": 30}, settle_seconds=60, workers=0)
    assert (result.episodes, len(result.waiting), out.exists()) == (0, 3, False)
