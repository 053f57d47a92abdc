"""Edits a v3.0 dataset as another writer would have made it."""

import json

import pyarrow.parquet as pq


def declare(root, name, **declared):
    (root / "meta/robodata.json").unlink(missing_ok=True)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"][name] = info["features"].get(name, {"shape": [1], "names": None}) | declared
    (root / "meta/info.json").write_text(json.dumps(info))


def add_column(root, name, values, **declared):
    file = root / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(file).append_column(name, values), file)
    declare(root, name, **declared)
