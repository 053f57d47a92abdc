"""`push` against a stand-in Hub. It runs in other processes, since huggingface_hub reads its address only once."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import robodata_pipelines as robodata
from robodata_pipelines import RobodataError
from robodata_pipelines.operations.shared_files import SharedVersion
from robodata_pipelines.storage.places import locate
from tests.support.hub import Hub, Refusal
from tests.support.lerobots import NEW, OLD, Lerobot
from tests.support.reading import Output, command, convert, merge
from tests.support.recordings import THREE, TOP, add_aloha, aloha, aloha_arrays, ids, number_in
from tests.support.servers import PROJECT

REPO = "you/cubes"
PRIVATE = ("meta/robodata.json", "meta/robodata/")
IN_SMALL_STEPS = """
from robodata_pipelines import cli
from robodata_pipelines.operations import push
push.BATCH_FILES, push.COMMIT_FILES = 1, 3
cli.main()
"""


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "hub").mkdir()
    server = Hub(tmp_path / "hub")
    yield server
    server.stop()


def start(hub, dataset, *flags, repo=REPO, python=sys.executable, small_steps=False, **variables):
    program = ["-c", IN_SMALL_STEPS] if small_steps else ["-m", "robodata_pipelines"]
    words = [python, *program, "push", dataset, repo, "--json", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(words, env=os.environ | hub.variables | variables, **pipes)


def push(*arguments, **options):
    printed, said = start(*arguments, **options).communicate()
    assert "Traceback" not in said, said
    return json.loads(printed) | {"said": said}


def public_files(root):
    files = {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}
    return {path: content for path, content in files.items() if not path.startswith(PRIVATE)}


def tagged(hub, tag="v3.0", repo=REPO):
    return {path: content for path, content in hub.repos[repo].files(tag).items() if path != ".gitattributes"}


@pytest.mark.slow
@pytest.mark.parametrize("release", [OLD, NEW])
def test_lerobot_loads_each_pushed_version_by_its_repo_id(release, hub, raw, out, tmp_path):
    def loads(episodes, folder):
        actions, pictures = lerobot.from_hub(REPO, tmp_path / folder)
        return actions == list(map(number_in, pictures)) == [number for pair in episodes for number in ids(*pair)]

    lerobot = Lerobot(release, tmp_path, hub.variables)
    try:
        convert(aloha(raw))
        (out / "review.yaml").write_text("[]")
        first = push(hub, out, python=lerobot.python)
        lerobot.upload_folder("you/plain", out)
        (out / "review.yaml").unlink()
        assert tagged(hub) == tagged(hub, "main", "you/plain") == public_files(out)
        assert (first["status"], first["private"], hub.repos[REPO].private) == ("written", True, True)
        assert (first["files"], "Uploading" in first["said"]) == (sorted(public_files(out)), True)
        assert loads(THREE, "first")

        add_aloha(raw, 3)
        convert(raw, settings={"drop": ["observations/images/wrist"], "license": "mit"}, allow_removal=True)
        before, hub.requests = tagged(hub), []
        second = push(hub, out, "--public", python=lerobot.python)
        assert (tagged(hub), second["private"], hub.repos[REPO].private) == (public_files(out), False, False)
        assert second["removed"] == ["videos/observation.images.wrist/chunk-000/file-000.mp4"]
        assert second["files"] == sorted(path for path, content in tagged(hub).items() if before[path] != content)
        changing = [path for method, path in hub.requests if method != "GET"]
        assert [path.split("/")[5] for path in changing[-4:]] == ["commit", "tag", "tag", "settings"]
        assert loads([*THREE, (3, 6)], "second")

        def refuse(method, path):
            if method == "PUT":
                raise Refusal(403, "Your storage is full", "")

        add_aloha(raw, 4)
        convert(raw, settings={"drop": ["observations/images/wrist"], "license": "mit"})
        hub.before = refuse
        assert "you/cubes (403): Your storage is full" in push(hub, out, "--public", python=lerobot.python)["error"]
    finally:
        lerobot.stop()


@pytest.mark.slow
def test_a_killed_push_leaves_the_old_version_and_the_next_resumes(hub, raw, out):
    convert(aloha(raw))
    push(hub, out)
    old, hub.received = public_files(out), []
    add_aloha(raw, 3)
    convert(raw)
    started = []
    for word, allowed in (("/lfs/you/", 2), ("/commit/", 1)):

        def kill(method, path, word=word, allowed=allowed):
            if sum(word in asked for _, asked in hub.requests) > allowed:
                started[-1].kill()
                raise Refusal(500, "Cut off", "")

        hub.requests, hub.before = [], kill
        started.append(start(hub, out, small_steps=True))
        started[-1].communicate()
        assert (started[-1].returncode, tagged(hub)) == (-9, old)

    def refuse_new_tag(method, path):
        if path.endswith(f"/tag/{hub.repos[REPO].head}"):
            raise Refusal(503, "Try later", "")

    hub.before = refuse_new_tag
    assert ("Push again" in push(hub, out)["error"], tagged(hub)) == (True, old)
    hub.before = lambda method, path: None
    assert [(result["status"], result["files"]) for result in (push(hub, out), push(hub, out))] == [
        ("written", []),
        ("skipped", []),
    ]
    # The table, two videos and meta/episodes, each once.
    assert (tagged(hub), len(hub.received)) == (public_files(out), 4)


@pytest.mark.slow
def test_an_export_in_a_bucket_and_a_build_that_publishes_meanwhile(hub, bucket, raw, out, tmp_path):
    def build_once(method, path):
        if method == "PUT" and not (raw / "episode_3.hdf5").exists():
            add_aloha(raw, 3)
            convert(raw)
            robodata.export(out, bucket, workers=0)

    convert(aloha(raw))
    robodata.export(out, bucket, workers=0)
    hub.before = build_once
    assert push(hub, bucket, small_steps=True)["tag"] == "v2.1"
    robodata.pull(bucket, tmp_path / "pulled")
    assert (tagged(hub, "v2.1"), len(hub.received)) == (public_files(tmp_path / "pulled"), 12)

    (raw / "episode_3.hdf5").unlink()
    convert(raw)
    push(hub, out, small_steps=True)
    assert (tagged(hub), Output(out).lengths) == (public_files(out), [6, 7, 5, 6])


@pytest.mark.slow
def test_refusals_change_nothing(hub, raw, out):
    convert(aloha(raw), settings={"license": "mit"})
    assert ("`hf auth login`" in push(hub, out, HF_TOKEN="")["error"], hub.requests) == (True, [])
    assert "(401)" in push(hub, out, HF_TOKEN="hf_expired")["error"]
    hub.add("you/open", private=False)
    hub.add("you/texts", private=True, files={"data/train.parquet": b"texts"})
    hub.add("you/old", private=True, files={"meta/info.json": b"{}", "meta/robodata.json": b"{}"})
    assert "is public. Add `--public`" in push(hub, out, repo="you/open")["error"]
    assert "no LeRobot dataset (data/train.parquet)" in push(hub, out, repo="you/texts")["error"]
    assert "its history would show" in push(hub, out, "--public", repo="you/old")["error"]
    assert ([len(repo.commits) for repo in hub.repos.values()], hub.received) == ([1, 1, 1], [])


@pytest.mark.slow
def test_a_version_of_an_older_release_leaks_nothing(hub):
    stored = PROJECT / "tests/stored/format-2/merged"
    assert "| sim | 5 |" in (stored / "README.md").read_text()
    push(hub, stored)
    files, card = tagged(hub), (stored / "README.md").read_bytes().partition(b"\n## Attributes")[0]
    assert files == public_files(stored) | {"README.md": card, ".gitignore": files[".gitignore"]}


@pytest.mark.slow
def test_the_printed_command_keeps_a_logged_in_users_run_local(hub, lerobots, raw):
    variable, _, value = shlex.split(convert(aloha(raw)).result.train_command)[0].partition("=")
    script = """
from lerobot.common.trackio_utils import TrackioConfig, _resolve_space
_resolve_space(config := TrackioConfig())
print(config.space_id)
"""
    variables = os.environ | hub.variables | {variable: value}
    done = subprocess.run([lerobots(NEW).python, "-c", script], env=variables, capture_output=True, text=True)
    assert (done.stdout, "locally only" in done.stderr, hub.requests) == ("None\n", True, [])


def test_a_dry_run_lists_the_files_and_names_other_licences(raw, out, tmp_path):
    members = [{"path": aloha(raw), "license": "cc-by-nc-4.0"}]
    merge(members, out)
    with pytest.raises(RobodataError, match=r"has no `license`.* raw \(cc-by-nc-4\.0\)"):
        robodata.push(out, REPO, public=True, dry_run=True)
    merge(members, out, {"license": "mit"})
    (planned,) = command("push", out, REPO, "--public", "--dry-run", "--json").objects
    assert (planned["status"], planned["private"], planned["files"]) == ("planned", False, sorted(public_files(out)))
    assert "raw (cc-by-nc-4.0)" in planned["warnings"][0]
    assert "(private, tag v3.0)" in command("push", robodata.pin(out, "run"), REPO, "--dry-run").stdout


def test_only_a_whole_dataset_is_pushed(foreign, raw, tmp_path):
    def fails(dataset, text, repo=REPO):
        with pytest.raises(RobodataError, match=text):
            robodata.push(dataset, repo, dry_run=True)

    assert robodata.push(foreign, REPO, dry_run=True).files == sorted(public_files(foreign))
    fails(foreign, "Give OWNER/NAME", "cubes")
    fails(aloha(raw), "meta/info.json")
    (foreign / ".gitignore").write_text("*.mp4\n")
    fails(foreign, "names files that lerobot needs")
    for root, text in ((foreign, "is missing"), (convert(raw, tmp_path / "ours").root, "damaged")):
        shutil.rmtree(root / "videos/observation.images.top")
        fails(root, text)


def test_no_subfolder_is_named_and_the_robot_still_finds_its_own(raw, out, tmp_path):
    for number, folder in enumerate(("ada/monday", "grace")):
        add_aloha(raw / folder, number)
    swap = "rename: {observations/images/top: wrist, observations/images/wrist: top}"
    (raw / "ada/monday/dataset.yaml").write_text(swap)
    (raw / "grace/dataset.yaml").write_text("task: Wave.")
    row = {key: values[0] for key, values in aloha_arrays(5, 1).items()}
    convert(raw)
    merge([out], tmp_path / "merged")
    for name, member in (("out", ""), ("merged", "out/")):
        robodata.export(tmp_path / name, tmp_path / f"{name}21", workers=0)
        for root in (tmp_path / name, tmp_path / f"{name}21"):
            file = SharedVersion.open(locate(root)).files["meta/robodata_preprocessor.json"]
            file.copy_to(copy := tmp_path / "uploaded.json")
            assert re.findall(r"\bada\b|monday|grace", copy.read_text()) == []
            for folder, camera in (("ada", "wrist"), ("ada/monday", "wrist"), ("grace", "top")):
                prepared = robodata.Preprocessor(copy, member + folder)(row)
                assert (prepared[TOP] == row[f"observations/images/{camera}"]).all()


def test_columns_that_name_people_or_machines_go_only_if_they_are_shared(raw, out):
    texts = {"operator": "ada", "log": "/data/ada/1.log", "contact": "ada@lab.example", "topic": "/arm/joint_states"}
    add_aloha(raw, 0, **{key: [text] * 6 for key, text in texts.items()})
    convert(raw)
    with pytest.raises(RobodataError, match=r"`drop: \[extra.contact, extra.log, extra.operator\]`"):
        robodata.push(out, REPO, dry_run=True)
    convert(
        raw,
        settings={"drop": ["extra.contact", "extra.log"], "share_attributes": ["extra.operator"]},
        allow_removal=True,
    )
    assert robodata.push(out, REPO, dry_run=True).status == "planned"


def test_lists_of_texts_are_searched_too(foreign):
    info = json.loads((file := foreign / "meta/info.json").read_text())
    info["features"]["notes"] = {"dtype": "string", "shape": [2], "names": None}
    file.write_text(json.dumps(info))
    for file in foreign.glob("data/*/*.parquet"):
        table = pq.read_table(file)
        pq.write_table(table.append_column("notes", [[["fine", "ada@lab.example"]] * len(table)]), file)
    with pytest.raises(RobodataError, match=r"notes \('ada@lab.example'\)"):
        SharedVersion.open(locate(foreign))


@pytest.mark.parametrize("prefix", ["", "hf://datasets/"])
def test_a_pull_from_the_hub_names_the_command_that_does_it(prefix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RobodataError, match=f"`hf download {REPO} --repo-type dataset .* --local-dir copy`"):
        robodata.pull(prefix + REPO, "copy")
