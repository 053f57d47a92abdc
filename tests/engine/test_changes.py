"""A build lists what it changes. A dry run foretells that list, and `diff` finds it again between two versions."""

import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from tests.support.reading import Output, command, convert, crop, foretold, snapshot
from tests.support.recordings import THREE, add_aloha, aloha

SETTINGS = {"fps": 30, "keep_versions": 2}


def brief(result):
    return [(change.change, change.source, change.episode) for change in result.changes]


def planned_and_built(home, build, encodings):
    """The dry run must change no file."""
    before, encoded = snapshot(home), len(encodings)
    build(dry_run=True, workers=0)
    assert (snapshot(home), len(encodings)) == (before, encoded)
    return foretold(build)


def rename(raw):
    (raw / "episode_1.hdf5").rename(raw / "b.hdf5")


def remove(raw):
    (raw / "episode_1.hdf5").unlink()


def drop(raw):
    (raw / "review.yaml").write_text("- {source: episode_1.hdf5, decision: drop}")


ONE = "episode_1.hdf5"


@pytest.mark.parametrize(
    ("edit", "settings", "expected", "reason"),
    [
        (lambda raw: add_aloha(raw, 3), {}, [("add", "episode_3.hdf5", 3)], "new"),
        (lambda raw: add_aloha(raw, 8, 7, name=ONE), {}, [("replace", ONE, 1)], "source has changed"),
        (lambda raw: add_aloha(raw, 8, 3, name=ONE), {}, [("replace", ONE, 1)], "source has changed"),
        (rename, {}, [("rename", "b.hdf5", 1)], f"was called {ONE}"),
        (remove, {}, [("remove", ONE, 1)], "source is gone"),
        (remove, {"keep_missing": True}, [("archive", ONE, 1)], "keep_missing"),
        (drop, {}, [("remove", ONE, 1)], "review drops"),
        (None, {"exclude": ["1"]}, [("remove", ONE, 1)], "settings leave it out"),
        (None, {"tasks": {"1": "Other."}}, [("replace", ONE, 1)], "task has changed"),
        (None, {"quality": 10}, [("replace", f"episode_{n}.hdf5", n) for n in range(3)], "settings"),
        (None, {"drop": ["*wrist"]}, [("replace", f"episode_{n}.hdf5", n) for n in range(3)], "settings"),
        (lambda raw: (raw / ONE).touch(), {"robot_type": "arm"}, [], ""),
    ],
)
def test_each_change_with_its_reason(raw, out, tmp_path, encodings, edit, settings, expected, reason):
    assert brief(convert(aloha(raw), settings=SETTINGS).result) == [("add", f"episode_{n}.hdf5", n) for n in range(3)]
    if edit:
        edit(raw)
    built = planned_and_built(tmp_path, lambda **run: robodata.convert(raw, out, SETTINGS | settings, **run), encodings)
    assert (brief(built), all(reason in change.reason for change in built.changes)) == (expected, True)
    between = robodata.diff(out)
    assert (between.changes, between.new) == (built.changes, robodata.versions(out)[0].version)
    assert {change.setting: change.new for change in between.settings} == settings


@pytest.mark.parametrize("operation", ["crop", "merge", "export"])
def test_what_is_made_from_a_dataset_follows_its_changes(raw, out, tmp_path, encodings, operation):
    source, prefix = ([out], "out/") if operation == "merge" else (out, "")

    def build(**run):
        options = {"crop_params": {"top": (0, 0, 32, 48)}} if operation == "crop" else {}
        return getattr(robodata, operation)(source, tmp_path / "next", {"keep_versions": 2}, **options, **run)

    convert(aloha(raw))
    assert [change.change for change in planned_and_built(tmp_path, build, encodings).changes] == ["add"] * 3
    for edit, expected in (
        (lambda: add_aloha(raw, 3), ("add", "episode_3.hdf5", 3)),
        (lambda: add_aloha(raw, 8, 7, name=ONE), ("replace", ONE, 1)),
        (lambda: (raw / "episode_0.hdf5").unlink(), ("remove", "episode_0.hdf5", 0)),
    ):
        edit()
        convert(raw)
        built = planned_and_built(tmp_path, build, encodings)
        assert brief(built) == [(expected[0], prefix + expected[1], expected[2])]
        assert robodata.diff(tmp_path / "next").changes == built.changes
    assert build(workers=0).changes == []
    assert robodata.verify(tmp_path / "next", out, workers=0).episodes == 3


def test_a_dry_run_plans_both_sides_of_a_holdout(raw, out, tmp_path, encodings):
    aloha(raw, [4] * 10)
    for share in (0.3, 0.6):
        built = planned_and_built(
            tmp_path,
            lambda share=share, **run: robodata.merge([raw], out, {"fps": 30}, holdout=share, **run),
            encodings,
        )
    assert {change.source for change in built.changes} == {change.source for change in built.holdout.changes} != set()
    assert all("other side" in change.reason for change in built.changes)


def test_a_dry_run_foresees_a_refusal(raw, out, tmp_path):
    convert(aloha(raw, [3] * 10))
    for episode in range(4):
        (raw / f"episode_{episode}.hdf5").unlink()
    before, words = snapshot(tmp_path), ("convert", raw, out, "--fps", 30, "--workers", 0)
    dry, shown = command(*words, "--dry-run", "--json"), command(*words, "--dry-run")
    assert (dry.returncode, dry.objects[0]["status"], snapshot(tmp_path)) == (1, "failed", before)
    assert [change["change"] for change in dry.objects[0]["changes"]] == ["remove"] * 4
    assert "episode_3.hdf5" in shown.stdout
    assert dry.objects == command(*words, "--json").objects
    assert command(*words, "--dry-run", "--allow-removal", "--json").objects[0]["status"] == "planned"


def test_a_dry_run_foresees_that_no_episode_holds_a_chunk(raw, out):
    with pytest.raises(RobodataError, match="No episode holds a chunk of 50"):
        robodata.convert(aloha(raw), out, {"stats": {"relative_actions": 50}}, fps=30, dry_run=True, workers=0)


def test_diff_takes_pins_and_ids(raw, out):
    first = convert(aloha(raw)).result.version
    with pytest.raises(RobodataError, match=r"keeps no version before this one.*keep_versions"):
        robodata.diff(out)
    robodata.pin(out, "run")
    add_aloha(raw, 3)
    second = convert(raw, task="Pick.").result.version
    assert robodata.diff(out, "run") == robodata.diff(out, first, second) == robodata.diff(out)
    assert brief(robodata.diff(out, second, "run"))[-1] == ("remove", "episode_3.hdf5", 3)
    (shown,) = command("diff", out, "run", "--json").objects
    assert shown["settings"] == [{"setting": "task", "old": None, "new": "Pick."}]
    assert shown["changes"][-1] == {"change": "add", "source": "episode_3.hdf5", "episode": 3, "reason": "It is new."}
    assert "no version or pin 'rum'" in command("diff", out, "rum").stderr
    assert Output(out).holds([*THREE, (3, 6)])


def test_a_crop_names_the_recording_that_has_left_its_source(raw, out, tmp_path):
    crop(convert(aloha(raw)).root, tmp_path / "crop")
    (raw / "episode_2.hdf5").unlink()
    add_aloha(raw, 9)
    cropped = crop(convert(raw).root, tmp_path / "crop")
    changes = [(change.change, change.source) for change in cropped.result.changes]
    assert changes == [("remove", "episode_2.hdf5"), ("add", "episode_9.hdf5")]


def test_a_dry_run_says_that_force_would_replace_another_commands_output(raw, out):
    convert(aloha(raw))
    planned = robodata.merge([raw], out, {"fps": 30}, force=True, dry_run=True, workers=0)
    assert any("replaces an output of convert" in warning for warning in planned.warnings)
