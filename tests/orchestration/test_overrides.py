"""Options from the Launchpad: one rule for every trigger, shown on each materialization."""

import pytest
import yaml

from robodata_pipelines.orchestration import assets
from tests.support.lab import failure, shown
from tests.support.reading import command
from tests.support.recordings import THREE, TOP, WRIST, add_aloha, aloha

pytestmark = pytest.mark.slow
BOX = {"crop_params": {TOP: [0, 0, 16, 16]}, "resize_size": []}


def size(lab):
    return lab.output("arm", "cropped").features[TOP]["shape"][0]


def test_they_hold_for_every_trigger_until_reset_or_a_change_of_their_section(lab):
    aloha(lab.raw / "arm")
    result = lab.run("arm", cropped_dataset=BOX, dataset_stats={"quantiles": "lerobot"})
    assert f"'{WRIST}' has no box" in shown(result, "cropped_dataset")["notices"].replace("\\", "")
    assert any("has no box" in entry.user_message for entry in lab.instance.all_logs(result.run_id))
    assert (size(lab), lab.wanted()) == (16, {})
    refused = failure(lab.run("arm", ["cropped_dataset"], cropped_dataset={"crop_params": {TOP: [0, 0, 99, 9]}}))
    assert ("outside" in refused, "were not applied" in refused, "Once you" in refused) == (True, True, False)
    retry, backfill = lab.catch_up()["arm"], lab.run("arm")
    assert "[0, 0, 99, 9]" in shown(retry, "cropped_dataset")["not_applied"]
    assert "not_applied" not in shown(backfill, "cropped_dataset")
    add_aloha(lab.raw / "arm", 3)
    landed = lab.catch_up()["arm"]
    for result in (retry, backfill, landed):
        assert shown(result, "cropped_dataset")["settings_from"].startswith("The Launchpad (crop_params, resize_size)")
        assert "[0, 0, 16, 16]" in shown(result, "cropped_dataset")["settings"]
    assert (size(lab), shown(landed, "cropped_dataset")["episodes_encoded"]) == (16, 1)
    assert "quantiles: lerobot" in shown(landed, "dataset_stats")["settings"]
    assert "fps" in yaml.safe_load(shown(landed, "lerobot_dataset")["settings"])

    lab.configure(datasets={"arm": {"crop": {"resize_size": [24, 24]}}})
    assert "options have ended" in shown(lab.catch_up()["arm"], "cropped_dataset")["settings_from"]
    assert (size(lab), lab.wanted()) == (24, {})
    for config in ({"reset": True}, {}):
        result = lab.run("arm", ["dataset_stats"], dataset_stats=config)
        assert shown(result, "dataset_stats")["settings_from"].startswith("The settings files.")


def test_they_are_the_flags_that_commands_remember(lab):
    aloha(lab.raw / "arm")
    lab.run("arm", cropped_dataset=BOX)
    converted, cropped = (lab.folder / "data" / kind / "arm" for kind in ("lerobot", "cropped"))
    for words in (
        ("convert", lab.raw / "arm", converted, "--task", "Wave."),
        ("crop", converted, cropped, "--task", "Look."),
    ):
        assert command(*words, "--workers", 0, cwd=lab.folder).returncode == 0
    add_aloha(lab.raw / "arm", 3)
    lab.catch_up()
    assert (size(lab), lab.output("arm").tasks[-1], lab.output("arm", "cropped").tasks[-1]) == (16, "Wave.", "Look.")
    lab.run("arm", lerobot_dataset={"reset": True}, cropped_dataset={"reset": True})
    assert (size(lab), set(lab.output("arm", "cropped").tasks), lab.wanted()) == (128, {"arm"}, {})


def test_a_dataset_yaml_that_is_archived_with_the_recordings_holds(lab):
    (aloha(lab.raw / "arm") / "dataset.yaml").write_text("keep_missing: true\ntask: Pick.")
    lab.catch_up()
    (lab.raw / "arm").rename(lab.folder / "archive")
    add_aloha(lab.raw / "arm", 3)
    lab.catch_up()
    assert (lab.output("arm").holds([*THREE, (3, 6)]), set(lab.output("arm").tasks)) == (True, {"Pick."})


@pytest.mark.parametrize("file", ["robodata.yaml", "raw/arm/dataset.yaml"])
def test_the_offered_yaml_works_as_pasted(lab, file):
    add_aloha(lab.raw / "arm", 0)
    lab.configure(datasets={"arm": {"task": "Stay.", "crop": {"roi_mode": "center_square", "resize_size": [8, 8]}}})
    if file != "robodata.yaml":
        (lab.folder / file).write_text("crop: {resize_size: [64, 64]}\n")
    else:
        (lab.folder / file).write_text((lab.folder / file).read_text() + "merges:\n  # cubes: {from: [arm]}")
    task = '```\n_Go_: "on" <b>*www.x.org*</b> [a](b) \\ 抓 🦾'
    offered = shown(lab.run("arm", cropped_dataset=BOX | {"task": task}), "cropped_dataset")["make_permanent"]
    assert (file.rpartition("/")[2] in offered, "crop" in str(yaml.safe_load(offered))) == (True, True)
    assert not any(markup in offered for markup in ("`", "<", "*", "_Go", "](", "www."))
    with (lab.folder / file).open("a") as settings:
        settings.write(offered + "  later: {from: [arm]}\n" * (file == "robodata.yaml"))
    found = shown(lab.catch_up()["arm"], "cropped_dataset")
    assert (found["status"], "make_permanent" in found, size(lab)) == ("skipped", False, 16)
    assert lab.output("arm").tasks[0] == "Stay."
    assert (lab.output("arm", "cropped").tasks[0], list(lab.wanted())) == (task, ["later"] * (file == "robodata.yaml"))


def test_every_field_has_a_description():
    for model in (assets.BuildConfig, assets.StatsConfig, assets.CropConfig):
        assert all(field.description for field in model.to_fields_dict().values())
