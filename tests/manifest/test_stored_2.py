"""What users stored with format 2 opens whole, and takes an append. tests/stored says how it was made."""

import shutil

import numpy as np
import pyarrow.parquet as pq

from robodata_pipelines import Preprocessor, export, verify
from tests.support.reading import Output, content, convert, crop, merge
from tests.support.recordings import TOP, add_aloha, aloha_arrays, ids
from tests.support.servers import PROJECT

OUTPUTS = ("arm", "arm-crop", "merged", "merged_val", "exported")
RECORDED = [(number, 5 + number % 3) for number in range(8)]
KEPT = [episode for episode in RECORDED if episode[0] != 1]


def build_all(lab, episodes):
    for episode in episodes:
        add_aloha(lab / "raw", *episode)
    return [
        convert(lab / "raw", lab / "arm", task="Pick.").result,
        crop(lab / "arm", lab / "arm-crop", crop_params={"top": (0, 0, 32, 48)}, resize_size=(16, 24)).result,
        merge([lab / "arm"], lab / "merged", holdout=0.3).result,
        export(lab / "merged", lab / "exported", workers=0),
    ]


def test_each_output_opens_and_takes_an_append(tmp_path, encodings):
    lab = shutil.copytree(PROJECT / "tests/stored/format-2", tmp_path / "lab")
    assert [verify(lab / name, workers=0).warnings for name in OUTPUTS] == [[]] * 5
    before, sides = [content(lab / name) for name in OUTPUTS], [Output(lab / name).takes for name in OUTPUTS[2:4]]
    assert sorted(sides[0] + sides[1]) == [(number, 0) for number, _ in KEPT]
    step = {key: rows[0] for key, rows in aloha_arrays(0, 5).items()}
    assert Preprocessor(lab / "arm-crop")(step)[TOP].shape == (16, 24, 3)

    assert [built.status for built in build_all(lab, RECORDED)] == ["skipped"] * 3 + ["written"]
    # The export's statistics lose their `count`.
    assert before[-1].pop("meta/stats.json") != (after := content(lab / "exported")).pop("meta/stats.json")
    assert ([*(content(lab / name) for name in OUTPUTS[:-1]), after], encodings) == (before, [])

    new = [(number, 6) for number in range(8, 13)]
    build_all(lab, new)
    assert (Output(lab / "arm").holds(KEPT + new), Output(lab / "arm-crop").holds(KEPT + new)) == (True, True)
    assert (len(encodings), Output(lab / "arm").tasks[5]) == (3 * len(new), "Put it down.")
    grown = [Output(lab / name).takes for name in OUTPUTS[2:4]]
    assert all(now[: len(was)] == was != now for was, now in zip(sides, grown, strict=True))
    assert sorted(grown[0] + grown[1]) == [(number, 0) for number, _ in KEPT + new]
    tables = [pq.read_table(file) for file in sorted((lab / "exported/data").rglob("*.parquet"))]
    exported = [[row[0] for row in table["action"].to_pylist()] for table in tables]
    assert exported == [ids(number, dict(KEPT + new)[number]).tolist() for number, _ in grown[0]]
    assert np.all([verify(lab / name, workers=0).warnings == [] for name in OUTPUTS])
