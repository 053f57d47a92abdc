"""The manifest: a checksummed root, over episode lists that versions share."""

import io
import json

import pyarrow.parquet as pq
import pytest
import xxhash

from robodata_pipelines import RobodataError, inspect, verify
from robodata_pipelines.manifest import index
from tests.support.reading import convert, crop, snapshot
from tests.support.recordings import THREE, add_aloha, aloha, aloha_arrays, write_hdf5

ROOT = "meta/robodata.json"


def stored(out):
    root = json.loads((out / ROOT).read_text())
    return root, [
        record
        for path in (shard["episode_list"] for shard in root["shards"])
        for record in json.loads((out / path).read_text())
    ]


def test_it_records_sources_settings_and_checksums(raw, out):
    convert(aloha(raw))
    root, episodes = stored(out)
    assert (root["format"], root["settings"], root["origins"][0]["place"]) == (3, {"fps": "30"}, "../raw")
    assert [episode["source"] for episode in episodes] == [f"episode_{n}.hdf5" for n in range(3)]
    assert {path: file["checksum"] for path, file in root["files"].items()} == {
        path: xxhash.xxh3_128_hexdigest((out / path).read_bytes()) for path in set(snapshot(out)) - {ROOT}
    }


def test_a_newer_format_is_refused(raw, out):
    convert(aloha(raw))
    (out / ROOT).write_text(json.dumps(stored(out)[0] | {"format": 4}))
    for action in (lambda: convert(raw, force=True), lambda: verify(out), lambda: crop(out), lambda: inspect(out)):
        with pytest.raises(RobodataError, match=r"newer robodata-pipelines\. Upgrade"):
            action()


@pytest.mark.parametrize(
    ("pattern", "old", "new"), [(ROOT, '"30"', '"31"'), ("meta/robodata/*.json", '"start":6', '"start":7')]
)
def test_one_changed_digit_is_noticed(raw, out, pattern, old, new):
    convert(aloha(raw))
    (file,) = out.glob(pattern)
    file.write_text(file.read_text().replace(old, new, 1))
    add_aloha(raw, 3)
    with pytest.raises(RobodataError, match=f"{file.name} is damaged.*`force`"):
        convert(raw)
    assert convert(raw, force=True).holds([(0, 6), (1, 7), (2, 5), (3, 6)])


def test_an_append_shares_the_lists_of_full_files(raw, out):
    settings = {"data_files_size_in_mb": 0.001, "keep_versions": 2}
    convert(aloha(raw), settings=settings)
    before = {file.name: file.stat().st_ino for file in out.glob("meta/robodata/*.json")}
    add_aloha(raw, 3)
    convert(raw, settings=settings)
    after = {file.name: file.stat().st_ino for file in out.glob("meta/robodata/*.json")}
    assert (len(before), len(after), before.items() < after.items()) == (3, 4, True)


def test_attributes_follow_the_recordings_and_reach_the_crop(raw, out, encodings):
    attributes = {"operator": "a", "trial": 3, "scene": "x" * 5000, "limits": [1, 2]}
    write_hdf5(raw / "a.h5", aloha_arrays(0, 4), {"/": attributes})
    (raw / "a.json").write_text(json.dumps({"Grade": 0.5, "operator": "outranked"}))
    version = convert(raw).result.version
    assert stored(out)[1][0]["attributes"] == {"operator": "a", "trial": 3, "grade": 0.5}
    (raw / "a.json").write_text(json.dumps({"grade": 0.9}))
    encodings.clear()
    assert (convert(raw).result.version, encodings) == (version, [])
    assert stored(crop(out).root)[1][0]["attributes"] == {"operator": "a", "trial": 3, "grade": 0.9}


def test_an_index_without_the_newest_columns_takes_an_append(raw, out, monkeypatch, encodings):
    def without_labels(entries, encode=index.encode_index):
        table, file = pq.read_table(io.BytesIO(encode(entries))), io.BytesIO()
        pq.write_table(table.drop_columns(["timeline", "labels"]), file)
        return file.getvalue()

    with monkeypatch.context() as patch:
        patch.setattr("robodata_pipelines.engine.commit.encode_index", without_labels)
        convert(aloha(raw))
    encodings.clear()
    add_aloha(raw, 3, 4)
    assert (convert(raw).holds([*THREE, (3, 4)]), len(encodings)) == (True, 2)
