"""What users stored with format 3 opens whole, and takes an append.

`python -m tests.manifest.test_stored_3` writes tests/stored/format-3. After the release, never run that again.
"""

import json
import re
import shutil
import socket
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import robodata_pipelines as robodata
from tests.support import rlds, shifts
from tests.support.mixing import record
from tests.support.reading import Output, content, convert, crop, merge
from tests.support.recordings import TOP, WRIST, ids, number_in, paint, vectors
from tests.support.servers import PROJECT

STORED = PROJECT / "tests/stored/format-3"
OUTPUTS = ("arm", "arm-crop", "mix", "mix_val", "exported", "shift", "rlds")
TAKES, LATER_TAKES = [(0.6, 1.0), (1.6, 2.0)], [(0.6, 1.2)]
WORDINGS = ["Fold the towel.", "Fold it."]
REVIEW = """\
- {source: 1.h5, decision: drop, reason: It slipped.}
- {source: 2.h5, ranges: [[0, 0.1], [0.2, 0.3]]}
- source: 3.h5
  subtasks: [{at: 0, text: reach}, {at: 0.1, text: place}]
  marks: {intervention: [[0.1, 0.2]]}
  rating: 4
"""
ARM = {0: [*range(9)], 2: [2000, 2001, 2002, 2006, 2007, 2008], 3: [*range(3000, 3009)], 4: [*range(4000, 4009)]}
"""By recording: the numbers of the frames that the review keeps. Recording 0 is archived."""
PARTNER = {number: ids(number, 4).tolist() for number in (10, 11)}


def record_arm(lab, number):
    attributes = {"operator": "bo" if number in (4, 6) else "ann", "task": "Pick."}
    return record(lab / "raw/arm", number, ["n", "a", "b"], 9, attributes)


def record_shift(lab, name, takes):
    shift = shifts.Shift(takes, seconds=3).add_pedal().add_values("/instruction", [(0.5, "fold towel")], "String")
    shift.add_values("/result", [(stop + 0.2, "success") for _, stop in takes], "String").write(lab / "raw/shift", name)


def record_all(lab, episodes_of_rlds=2):
    for number in range(1, 5):
        record_arm(lab, number)
    for number, operator in zip(PARTNER, ("ann", "bo"), strict=True):
        wrist = paint(ids(number, 4) + 500)
        record(lab / "raw/partner", number, ["n", "b"], 4, {"operator": operator, "task": "Pour."}, wrist=wrist)
    record_shift(lab, "monday", TAKES)
    rlds.write_rlds(lab / "raw/rlds", train=[[rlds.episode(number) for number in range(episodes_of_rlds)]])


def build_arm(lab):
    return convert(lab / "raw/arm", lab / "arm", {"keep_missing": True, "license": "mit"}).result


def build_all(lab):
    members = [lab / "arm", {"path": str(lab / "raw/partner"), "weight": 2}]
    of_shift = shifts.SETTINGS | {"reword": {"fold towel": WORDINGS}}
    names = {"names": ["n", "a", "b", "c"]}
    relative = {"features": {"action": names | {"relative_to": "state", "absolute": [0]}, "observation.state": names}}
    return [
        build_arm(lab),
        crop(lab / "arm", lab / "arm-crop", crop_params={"top": (0, 0, 32, 48)}, resize_size=(16, 24)).result,
        merge(members, lab / "mix", {"fill": True, "holdout": {"share": 0.001, "by": "operator"}}).result,
        robodata.export(lab / "mix_val", lab / "exported", workers=0),
        convert(lab / "raw/shift", lab / "shift", of_shift, fps=25).result,
        convert(lab / "raw/rlds", lab / "rlds", relative, fps=5).result,
    ]


def frames_of(lab, name):
    """From its rows, which its pictures are checked against."""
    output = Output(lab / name)
    assert output.numbers() == output["action"][:, 0].tolist()
    return output.numbers()


def check_arm(lab, recordings):
    frames = [frame for kept in recordings.values() for frame in kept]
    assert frames_of(lab, "arm") == frames_of(lab, "arm-crop") == frames
    arm, labelled = Output(lab / "arm"), np.isin(frames, ARM[3])
    assert arm.lengths[:5] == [9, 3, 3, 9, 9]
    assert np.array(frames)[arm["extra.intervention"]].tolist() == [3003, 3004, 3005]
    texts = pq.read_table(lab / "arm/meta/subtasks.parquet").drop_columns("subtask_index")[0].to_pylist()
    assert [texts[index] for index in arm["subtask_index"][labelled]] == ["reach"] * 3 + ["place"] * 6


def check_mix(lab, recordings):
    """Operator bo is held out, and the training side holds the partner's episode twice."""
    held = [frame for number in (4, 6, 11) for frame in (recordings | PARTNER).get(number, ())]
    trained = [
        frame for kept in (*recordings.values(), PARTNER[10], PARTNER[10]) for frame in kept if frame not in held
    ]
    for name, frames in (("mix", trained), ("mix_val", held)):
        numbers = frames_of(lab, name)
        assert sorted(numbers) == sorted(frames)
        side, is_partner = Output(lab / name), np.array(numbers) >= 10_000
        assert side.numbers(WRIST) == np.where(is_partner, np.array(numbers) + 500, 0).tolist()
        assert side[f"mask.{WRIST}"].tolist() == is_partner.tolist()
        assert side["mask.action"][:, 1].tolist() == (side["action"][:, 1] != 0).tolist() == (~is_partner).tolist()
    tables = [pq.read_table(file) for file in sorted((lab / "exported/data").rglob("*.parquet"))]
    assert [row[0] for table in tables for row in table["action"].to_pylist()] == numbers


def check_shift_and_rlds(lab, takes, episodes):
    shift, relative = Output(lab / "shift"), Output(lab / "rlds")
    assert (shifts.spans_in(shift), {*shift.tasks} <= {*WORDINGS}) == (takes, True)
    assert np.flatnonzero(shift["next.success"]).tolist() == (np.cumsum(shift.lengths) - 1).tolist()
    action, state = (np.concatenate([vectors(n, 4, seed=seed) for n in range(episodes)]) for seed in (0, 1))
    np.testing.assert_allclose(relative["action"], action - state * [0, 1, 1, 1], atol=1e-6)
    assert relative.numbers(rlds.CAMERA) == action[:, 0].tolist()


@pytest.fixture
def lab(tmp_path):
    return shutil.copytree(STORED, tmp_path / "lab")


def test_each_output_opens_whole(lab):
    assert [robodata.verify(lab / name, workers=0).warnings for name in OUTPUTS] == [[]] * len(OUTPUTS)
    check_arm(lab, ARM)
    check_mix(lab, ARM)
    check_shift_and_rlds(lab, TAKES, 2)
    robodata.pull(lab / "arm", lab / "pinned", version="run")
    assert frames_of(lab, "pinned") == ARM[0]

    prepare = robodata.Preprocessor(lab / "checkpoint")
    observation = {"observation/image": paint([7])[0], "observation/state": vectors(0, 4, seed=1)[1]}
    assert number_in(prepare(observation)[rlds.CAMERA]) == 7
    restored = prepare.restore_action(Output(lab / "rlds")["action"][1], observation)
    np.testing.assert_allclose(restored["action"], vectors(0, 4)[1], atol=1e-6)
    partner = robodata.Preprocessor(lab / "mix", member="partner")
    assert partner({"state": [1, 2], "top": paint([7])[0], "wrist": paint([8])[0]})["observation.state"].tolist() == [
        1,
        0,
        2,
    ]
    assert robodata.Preprocessor(lab / "arm-crop")({"state": [1, 2, 3], "top": paint([7])[0]})[TOP].shape == (16, 24, 3)


def test_a_build_encodes_only_what_is_appended(lab, encodings):
    before = [content(lab / name) for name in OUTPUTS]
    record_all(lab)
    assert {built.status for built in build_all(lab)} == {"skipped"}
    assert ([content(lab / name) for name in OUTPUTS], encodings) == (before, [])

    sides = [frames_of(lab, name) for name in ("mix", "mix_val")]
    record_all(lab, episodes_of_rlds=3)
    record_shift(lab, "tuesday", LATER_TAKES)
    grown = ARM | {number: record_arm(lab, number)["action"][:, 0].tolist() for number in (5, 6)}
    build_all(lab)
    check_arm(lab, grown)
    check_mix(lab, grown)
    check_shift_and_rlds(lab, TAKES + LATER_TAKES, 3)
    assert [frames_of(lab, name)[: len(was)] for name, was in zip(("mix", "mix_val"), sides, strict=True)] == sides
    # Each new episode of the arm has a video, a cropped one and a black one.
    assert len(encodings) == 2 * 3 + len(LATER_TAKES) + 1
    assert [robodata.verify(lab / name, workers=0).warnings for name in OUTPUTS] == [[]] * len(OUTPUTS)


def names_of_this_machine(file, lab):
    """Parquet is compressed, and a short host name is in any video by chance."""
    text = str(pq.read_table(file).to_pylist()) if file.suffix == ".parquet" else file.read_text("latin-1")
    host = [rf"\b{re.escape(socket.gethostname())}\b"] * (file.suffix != ".mp4")
    folders = ("/tmp", "/dev/shm", str(lab), str(PROJECT), str(Path.home()))
    return re.findall("|".join([*(rf"(?<![\w+/]){re.escape(folder)}\b" for folder in folders), *host]), text)


def store(lab):
    from tests.support.interface import describe_today

    record_arm(lab, 0)
    build_arm(lab)
    robodata.pin(lab / "arm", "run")
    (lab / "raw/arm/0.h5").unlink()
    (lab / "raw/arm/review.yaml").write_text(REVIEW)
    record_all(lab)
    build_all(lab)
    (lab / "checkpoint").mkdir()
    shutil.copy(lab / "rlds/meta/robodata_preprocessor.json", lab / "checkpoint")
    promises = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(describe_today().items()))
    (lab / "interface.json").write_text("{\n" + ",\n".join(promises) + "\n}\n")

    kept = (*OUTPUTS, "raw/arm/review.yaml", ".arm.robodata/pins", "checkpoint", "interface.json")
    files = [file for name in kept for file in (lab / name, *(lab / name).rglob("*")) if file.is_file()]
    assert not {file: names for file in files if (names := names_of_this_machine(file, lab))}
    shutil.rmtree(STORED, ignore_errors=True)
    for file in files:
        (copy := STORED / file.relative_to(lab)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    size = sum(file.stat().st_size for file in files)
    print(f"Wrote {size // 1000} kB. Outputs have a .gitignore, so add them with `git add --force {STORED}`.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store(Path(folder))
