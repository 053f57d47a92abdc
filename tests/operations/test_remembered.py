"""A dataset remembers how it was asked for, so leaving an option out changes nothing."""

import json
import shutil
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.manifest.snapshot import read_root, write_root
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.storage.places import locate
from tests.support.reading import Output, command, convert, crop
from tests.support.recordings import THREE, TOP, WRIST, add_aloha, aloha, vectors

FOUR = [*THREE, (3, 6)]


def run(*words, cwd=None):
    done = command(*words, "--workers", 0, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def config(raw, out, tmp_path):
    (file := tmp_path / "c.yaml").write_text("drop: [wrist]\nkeep_missing: true")
    run("convert", aloha(raw), out, "--fps", 25, "--task", "Pick.", "--config", "c.yaml", cwd=tmp_path)
    return file


def test_flags_and_the_config_are_remembered_from_any_folder(config, raw, out):
    (raw / "episode_0.hdf5").unlink()
    add_aloha(raw, 3)
    said, output = run("convert", raw, out, cwd=raw).stderr, Output(out)
    assert (output.holds(FOUR), output.info["fps"], set(output.tasks)) == (True, 25, {"Pick."})
    assert (WRIST in output.features, f'--config {config}, fps "25", task "Pick."' in said) == (False, True)


def test_a_flag_replaces_only_its_own_setting(config, raw, out):
    run("convert", raw, out, "--task", "Place.")
    run("convert", raw, out)
    output = Output(out)
    assert (output.info["fps"], set(output.tasks), WRIST in output.features) == (25, {"Place."}, False)


def test_edits_to_the_config_apply_and_a_config_that_is_gone_holds(config, raw, out):
    config.write_text("drop: [top]")
    run("convert", raw, out)
    config.unlink()
    assert "which is gone" in run("convert", raw, out).stderr
    assert (TOP in Output(out).features, WRIST in Output(out).features) == (False, True)


def test_a_new_config_replaces_the_old_one_and_a_newer_value_ends_a_flag(config, raw, out, tmp_path):
    (tmp_path / "d.yaml").write_text("task: Wave.")
    assert "another `task`" in run("convert", raw, out, "--config", tmp_path / "d.yaml").stderr
    output = Output(out)
    assert (output.info["fps"], set(output.tasks), WRIST in output.features) == (25, {"Wave."}, True)


def test_a_flag_goes_on_outranking_a_file_that_has_not_changed(raw, out):
    (aloha(raw) / "dataset.yaml").write_text("fps: 50")
    rates = []
    for flags, text in ((["--fps", 25], "fps: 50"), ([], "fps: 50\ntask: Wave."), ([], "fps: 10"), ([], "fps: 50")):
        (raw / "dataset.yaml").write_text(text)
        run("convert", raw, out, *flags)
        rates.append(Output(out).info["fps"])
    assert rates == [25, 25, 10, 50]


def test_reset_forgets_both(config, raw, out):
    assert "frame rate" in command("convert", raw, out, "--reset", "--workers", 0).stderr
    run("convert", raw, out, "--reset", "--fps", 30)
    run("convert", raw, out)
    output = Output(out)
    assert (output.info["fps"], set(output.tasks), WRIST in output.features) == (30, {"raw"}, True)


def test_neither_run_options_nor_a_build_that_did_not_happen_are_remembered(raw, out):
    run("convert", aloha(raw), out, "--fps", 30, "--limit", 1, "--force", "--strict")
    run("convert", raw, out, "--task", "Wave.", "--dry-run")
    (raw / "bad.h5").write_text("broken")
    assert command("convert", raw, out, "--task", "Wave.", "--workers", 0).returncode == 1
    result = command("convert", raw, out, "--no-strict", "--workers", 0, "--json").objects[0]
    assert (result["episodes"], result["converted"], set(Output(out).tasks)) == (3, 2, {"raw"})


def test_a_dataset_yaml_that_is_archived_with_the_recordings_holds(raw, out, tmp_path):
    (aloha(raw) / "dataset.yaml").write_text("keep_missing: true\nfps: 25\ntask: Pick.")
    run("convert", raw, out)
    shutil.move(raw, tmp_path / "archive")
    for number in (3, 4):
        run("convert", add_aloha(raw, number).parent, out)
    assert (Output(out).holds([*FOUR, (4, 6)]), set(Output(out).tasks)) == (True, {"Pick."})


def test_deleting_any_other_dataset_yaml_ends_its_settings(raw):
    (aloha(raw) / "dataset.yaml").write_text("exclude: [2]\nkeep_missing: no")
    convert(raw)
    (raw / "dataset.yaml").unlink()
    assert convert(raw).holds(THREE)


@pytest.mark.parametrize("kind", [dict, DatasetSettings])
def test_the_settings_argument_is_remembered(raw, out, kind):
    values = {"fps": Fraction(25), "tasks": {2: "Wave."}, "features": {"action": {"scale": np.float32(2).item()}}}
    robodata.convert(aloha(raw), out, kind(**values, cameras={"top": {"resize": (np.int64(16), 16)}}), workers=0)
    assert robodata.convert(raw, out, workers=0).status == "skipped"
    assert np.array_equal(Output(out)["action"][:6], 2 * vectors(0, 6))


def test_keep_versions_counts_from_the_build_that_raises_it(raw, out):
    for keep in (1, 5):
        convert(aloha(raw) if keep == 1 else raw, settings={"keep_versions": keep})
    assert json.loads((out / "meta/robodata.json").read_text())["settings"]["keep_versions"] == 5
    before = len(robodata.versions(out))
    robodata.stats(out, relative_actions=2, workers=0)
    assert len(robodata.versions(out)) == before + 1


def test_a_function_is_never_run_on_a_datasets_word(raw, out, tmp_path):
    (tmp_path / "recalled.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndouble = lambda rows: rows * 2"
    )
    (file := tmp_path / "c.yaml").write_text("features: {action: {function: 'recalled:double'}}")
    convert(aloha(raw), config=file)
    (tmp_path / "ran").unlink()
    for _ in ("there", "gone"):
        done = command("convert", raw, out, cwd=tmp_path, fresh=True)
        assert (done.returncode, f"Give --config {file} again" in done.stderr) == (1, True)
        file.unlink(missing_ok=True)
    assert not (tmp_path / "ran").exists()


def test_a_crop_remembers_each_option(raw, out, tmp_path):
    crop(convert(aloha(raw)).root, crop_params={TOP: (0, 0, 32, 48)}, resize_size=(16, 16), task="Look.")
    add_aloha(raw, 3)
    output = crop(convert(raw).root, resize_size=(8, 8))
    assert (output.holds(FOUR), output[TOP].shape[1:3], output[WRIST].shape[1:3]) == (True, (8, 8), (32, 48))
    assert (set(output.tasks), crop(out, reset=True)[WRIST].shape[1:3]) == ({"Look."}, (128, 128))


def test_an_export_remembers_its_config(raw, out, tmp_path):
    (file := tmp_path / "c.yaml").write_text(f"drop: [{WRIST}]")
    robodata.export(convert(aloha(raw)).root, tmp_path / "old", config=file, workers=0)
    assert robodata.export(out, tmp_path / "old", workers=0).status == "skipped"
    assert WRIST in robodata.export(out, tmp_path / "old", reset=True, workers=0).features


def test_a_merge_remembers_the_members_in_its_config(raw, out, tmp_path):
    (file := tmp_path / "c.yaml").write_text("fps: 30\nfrom: [raw]")
    aloha(raw)
    run("merge", out, "--config", file)
    add_aloha(raw, 3)
    run("merge", out)
    assert Output(out).holds(FOUR)


def test_another_command_takes_nothing_over(raw, out):
    convert(aloha(raw), task="Pick.")
    with pytest.raises(RobodataError, match="frame rate"):
        robodata.merge([raw], out, force=True, workers=0)


def test_the_method_of_statistics_outlasts_an_append(raw, out):
    convert(aloha(raw))
    robodata.stats(out, video_frames_per_episode=2, force=True, workers=0)
    add_aloha(raw, 3)
    assert convert(raw).stats[TOP]["count"] == [8]


def test_a_changed_setting_is_shown_where_it_differs(raw, out):
    boxes = {TOP: (0, 0, 32, 48), WRIST: (0, 0, 32, 48)}
    crop(convert(aloha(raw)).root, crop_params=boxes)
    said = crop(out, crop_params=boxes | {WRIST: (0, 8, 32, 32)}).remarks
    assert f"`crop.crop_params.{WRIST}` was [0, 0, 32, 48] in the last build, and is now [0, 8, 32, 32]." in said


def test_a_merge_remembers_the_settings_that_were_given_with_a_member(raw, out):
    robodata.merge([{"path": aloha(raw), "exclude": [2], "fps": 30}], out, workers=0)
    run("merge", raw, out)
    assert Output(out).holds(THREE[:2])
    assert robodata.merge([{"path": raw, "fps": 30}], out, workers=0).episodes == 3


def test_another_folder_gets_no_names_from_the_dataset_yaml_of_the_first(raw, out, tmp_path):
    (aloha(raw) / "dataset.yaml").write_text("keep_missing: true\nexclude: [episode_2]")
    convert(raw)
    assert convert(add_aloha(tmp_path / "tuesday", 9, name="episode_2.hdf5").parent, out).holds([*THREE[:2], (9, 6)])


@pytest.mark.parametrize("place", ["flags", "in_folder", "given", "in_config"])
def test_a_function_in_an_edited_manifest_is_refused(raw, out, place):
    root = read_root(locate(convert(aloha(raw)).root))
    request = replace(root.request, **{place: {"fps": 30, "features": {"action": {"function": "numpy:negative"}}}})
    write_root(locate(out), replace(root, request=request))
    with pytest.raises(RobodataError, match="never run on a dataset's word"):
        convert(raw)
