"""What an output says about itself: the card, the licences and side files that travel, and what stays private."""

import json
import shutil

import h5py
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import robodata_pipelines as robodata
from robodata_pipelines.dataset import metadata
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.engine.result import train_command
from tests.support.hub import not_ignored
from tests.support.reading import Output, command, convert, crop, merge, snapshot
from tests.support.recordings import TOP, add_aloha, aloha, aloha_arrays
from tests.support.servers import PROJECT

SMALL = {"resize_size": (16, 16)}


def card(root):
    return (root / "README.md").read_text()


def header(root):
    return yaml.safe_load(card(root).split("---\n")[1])


def edit(root, *pairs):
    text = card(root)
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new, 1)
    (root / "README.md").write_text(text)


def uploaded(root):
    """All that a tool would upload, with tables also as their values."""
    paths = not_ignored(list(snapshot(root)), (root / ".gitignore").read_text(), root.parent / "git")
    tables = [pq.read_table(root / path) for path in paths if path.endswith(".parquet")]
    texts = [*paths, *(f"{table.schema.metadata} {table.to_pylist()}" for table in tables)]
    return " ".join([*texts, *((root / path).read_text("latin-1") for path in paths)])


def export(source, destination, settings=None):
    robodata.export(source, destination, settings, workers=0)
    return destination


def record(folder, *episodes):
    folder.mkdir(parents=True, exist_ok=True)
    for episode in episodes:
        add_aloha(folder, episode)
        with h5py.File(folder / f"episode_{episode}.hdf5", "a") as file:
            file.attrs.update(operator_email="ada@lab.example", scene="kitchen")
    return folder


def partner(root, episodes, license, **columns):
    """Another writer's dataset, with a card, a licence, a calibration and columns of its own."""
    convert(record(root.parent / f"{root.name}-raw", *episodes), root)
    shutil.rmtree(root / "meta/robodata")
    for path in ("meta/robodata.json", "meta/robodata_preprocessor.json"):
        (root / path).unlink()
    (root / "README.md").write_text(f"---\nlicense: {license}\n---\nRecorded by the {root.name} lab.\n")
    (root / "LICENSE").write_text(f"The text of {license}.")
    (root / "meta/calibration.json").write_text(json.dumps({"rig": root.name}))
    (root / ".gitignore").write_text("*.key\n")
    (root / "robot.key").write_text("hunter2")
    table = pq.read_table(file := root / "meta/episodes/chunk-000/file-000.parquet")
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values))
    pq.write_table(table, file)
    return root


def test_no_path_and_no_attribute_is_uploaded_unless_it_is_shared(tmp_path):
    members = [record(tmp_path / "home/adalovelace/raw", 0, 1, 2), record(tmp_path / "home/gracehopper/raw", 3, 4, 5)]
    (members[0] / "review.yaml").write_text("- {source: episode_1.hdf5, decision: drop}\n")
    srv, settings = tmp_path / "srv", {"share_attributes": ["scene"], "license": "mit"}
    convert(members[0], srv / "one")
    merge(members, srv / "both", settings, holdout=0.4)
    crop(srv / "both", srv / "small", **SMALL)
    export(srv / "small", srv / "v21")
    (srv / "both/dataset.yaml").write_text("exclude: [adalovelace_raw/episode_0.hdf5]")
    for name in ("one", "both", "both_val", "small", "v21"):
        text = uploaded(srv / name)
        secrets = ("adalovelace", "gracehopper", "ada@lab", "operator", tmp_path.name, "home/")
        assert [secret for secret in secrets if secret in text] == []
        assert ("kitchen" in text, header(srv / name).get("license")) == (
            (False, None) if name == "one" else (True, "mit")
        )
    assert robodata.Preprocessor(srv / "small", "gracehopper_raw")(
        {key: rows[0] for key, rows in aloha_arrays(0, 5).items()}
    )[TOP].shape == (16, 16, 3)
    export(srv / "small", srv / "v21", {"share_attributes": [], "license": "apache-2.0"})
    assert ("kitchen" in uploaded(srv / "v21"), header(srv / "v21")["license"]) == (False, "apache-2.0")


def test_edits_to_the_card_stay_and_the_rest_is_renewed(raw, out):
    convert(record(raw, 0), task="Pick.")
    edits = [
        ("tags:\n", "license: mit  # Ask first.\ntags:\n- towels\n"),
        ("# LeRobot v3.0 dataset\n", "# Towels\n\nWe thank Ada.\n"),
        ("- Pick.\n", "- Pick.\n- More are to come.\n"),
        ("| action | float32 | \\[4\\] |", "| action | float32 | 4 joints, in radians |"),
    ]
    edit(out, *edits)
    edited = card(out)
    assert (convert(raw, task="Pick.").result.status, card(out)) == ("skipped", edited)
    for episode in (1, 2):
        convert(record(raw, episode), task="Pick.", settings={"tasks": {"episode_0.hdf5": "Fold."}})
    renewed = edited.replace("1 episode and 6 frames", "3 episodes and 18 frames").replace(
        "- Pick.", "- Fold.\n- Pick."
    )
    assert card(out) == renewed
    robodata.stats(out, quantiles="exact", force=True, workers=0)
    assert card(out) == renewed
    assert card(crop(out, **SMALL).root) == renewed.replace("32, 48, 3", "16, 16, 3")
    merged = merge([out], out.parent / "merged").root
    assert ("| out | mit |" in card(merged), card(merged / "meta/members/out")) == (True, renewed)


def test_the_license_alone_renews_the_card(raw, out, encodings):
    version, made = convert(aloha(raw)).result.version, len(encodings)
    for is_edited in (False, True):
        for license in ("mit", "cc-by-4.0", None):
            assert convert(raw, settings={"license": license}).result.version == version
            assert (header(out).get("license"), "Mine." in card(out)) == (license, is_edited)
        edit(out, ("## Tasks", "Mine.\n\n## Tasks"))
    assert len(encodings) == made


def test_an_older_releases_output_and_edited_card(tmp_path, encodings):
    lab = shutil.copytree(PROJECT / "tests/stored/format-2", tmp_path / "lab")
    version = robodata.versions(lab / "merged")[0].version
    # That release never renewed an edited card.
    edit(lab / "merged", ("tags:", "license: mit\ntags:"), ("5 episodes and 31", "1 episode and 6"))
    edit(lab / "merged", ("## Members", "Thanks, Ada.\n\n## Members"))
    assert merge([lab / "arm"], lab / "merged", holdout=0.3).result.version == version
    assert (header(lab / "merged")["license"], encodings) == ("mit", [])
    assert card(lab / "merged").endswith(
        "Thanks, Ada.\n\n## Members\n\n| Member | Episodes | Frames |\n| --- | --- | --- |\n| arm | 5 | 31 |\n"
    )
    assert "5 episodes and 31 frames" in card(lab / "merged")
    assert ["| sim |" in uploaded(lab / name) for name in ("merged", "merged_val")] == [False, False]


def test_lines_of_a_gitignore_stay(tmp_path, out):
    source = partner(tmp_path / "source", [0], "mit")
    convert(source, out)
    with open(out / ".gitignore", "a") as file:
        file.write("notes/\n!*.json\n")
    convert(source, out)
    paths = ["robot.key", "notes/a.txt", "meta/robodata.json", "meta/robodata/episodes-a.json", "meta/info.json"]
    assert not_ignored(paths, (out / ".gitignore").read_text(), tmp_path / "git") == ["meta/info.json"]
    before = snapshot(out)
    assert (convert(source, out).result.status, snapshot(out)) == ("skipped", before)
    assert card(out) == card(source)


def test_what_members_say_travels_even_when_they_are_gone(tmp_path, out, monkeypatch):
    def holds_all(root, rows):
        for name, license in (("north", "cc-by-nc-4.0"), ("south", "mit")):
            folder = root / "meta/members" / name
            assert (folder / "LICENSE").read_text() == f"The text of {license}."
            assert json.loads((folder / "meta/calibration.json").read_text()) == {"rig": name}
            assert f"Recorded by the {name} lab." in card(folder)
            assert f"| {name} | {license} | meta/members/{name}/ |" in card(root)
        assert [(row.get("merged_from"), row.get("grade"), row.get("rig")) for row in rows] == [
            (None, None, None),
            ("north", "3", "left"),
            ("north", "4", "right"),
            ("south", "good", None),
        ]
        assert "hunter2" not in uploaded(root)

    monkeypatch.setattr(metadata, "EPISODES_PER_FILE", 1)
    own, keeping = record(tmp_path / "own", 0), {"keep_missing": True}
    south = partner(tmp_path / "south", [3], "mit", grade=["good"])
    merge([own], out, keeping)
    monkeypatch.undo()
    north = partner(tmp_path / "north", [1, 2], "cc-by-nc-4.0", grade=[3, 4], rig=["left", "right"])
    monkeypatch.setattr(metadata, "EPISODES_PER_FILE", 1)
    assert [row["grade"] for row in merge([own, north], out, keeping).episodes] == [None, 3, 4]
    shutil.rmtree(north)
    for _ in range(2):
        holds_all(out, merge([own, south], out, keeping).episodes)
    before = card(out)
    robodata.stats(out, quantiles="exact", force=True, workers=0)
    assert card(out) == before

    # As others get it from the Hub.
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns("robodata.json", "robodata"))
    small = crop(copy, **SMALL)
    holds_all(small.root, small.episodes)
    exported = export(small.root, tmp_path / "v21")
    holds_all(exported, map(json.loads, (exported / "meta/episodes.jsonl").read_text().splitlines()))
    again = merge([exported], tmp_path / "again")
    assert [row["merged_from"] for row in again.episodes] == ["v21", "v21/north", "v21/north", "v21/south"]
    assert "| v21/north | cc-by-nc-4.0 | meta/members/v21/meta/members/north/ |" in card(again.root)

    left = merge([own], out, allow_removal=True)
    assert ((out / "meta/members").exists(), "Licence" in card(out), "grade" in left.episodes[0]) == (False,) * 3
    assert robodata.verify(out, workers=0).warnings == []


@pytest.mark.slow
def test_a_labs_copies_follow_a_licence(lab):
    aloha(lab.raw / "arm")
    for license in ("mit", "cc-by-4.0"):
        lab.configure(datasets={"arm": {"license": license}}, merges={"all": {"from": ["arm"], "export": "v2.1"}})
        assert command("build").returncode == 0
        assert header(lab.output("arm", "cropped").root)["license"] == license
        assert f"| arm | {license} |" in card(lab.folder / "data/exported/all")
    with open(lab.folder / "data/lerobot/arm/.gitignore", "a") as file:
        file.write("notes/\n")
    assert [report["status"] for report in command("build", "--json").objects] == ["skipped"] * 2


def test_a_license_beside_recordings_travels(raw, out):
    for name in ("LICENSE", "README.md"):
        (aloha(raw) / name).write_text(name)
    convert(raw)
    assert ((out / "LICENSE").read_text(), "3 episodes" in card(out)) == ("LICENSE", True)
    # The folder around a single recording may be any.
    assert not (convert(raw / "episode_0.hdf5", out.parent / "single").root / "LICENSE").exists()


def test_another_writers_licence_is_named_if_the_setting_replaces_it(tmp_path, out):
    convert(partner(tmp_path / "north", [0], "cc-by-nc-4.0"), out, {"license": "mit"})
    assert (header(out)["license"], "| original | cc-by-nc-4.0 |" in card(out)) == ("mit", True)


@pytest.mark.slow
def test_lerobot_reads_a_merge_with_its_members_columns(lerobot, tmp_path, out):
    merge([record(tmp_path / "own", 0), partner(tmp_path / "north", [1], "mit", grade=[[3, 4]])], out)
    assert lerobot.read(out, keys=["action"], backend="pyav")["action"].tolist() == Output(out)["action"].tolist()


def test_exports_get_distinct_links(raw, out, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "home"))
    convert(record(raw, 0))
    results = [robodata.export(out, tmp_path / name, workers=0) for name in ("抓取", "放置", "a/v21", "b/v21")]
    assert len({result.repo_id for result in results[:3]}) == 3
    (tmp_path / "home/local").mkdir(parents=True)
    (tmp_path / "home/local/v21").symlink_to(tmp_path / "a/v21")
    assert [result.pointers[1].endswith("/local/v21") for result in results[2:]] == [True, False]


def test_the_training_command_can_name_episodes():
    vector, picture = {"dtype": "float32", "shape": [4]}, {"dtype": "video", "shape": [8, 8, 3]}
    features = {"action": vector, "observation.state": vector, TOP: picture}
    features = {name: Feature.from_json(feature) for name, feature in features.items()}
    assert " '--dataset.episodes=[0,2]' " in train_command(features, "local/a", "a", [0, 2])
