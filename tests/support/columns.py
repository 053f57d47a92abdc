"""Adds to a small v3.0 dataset what other tools add."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq


def declare(root, name, **declared):
    """The dataset then counts as another writer's."""
    (root / "meta/robodata.json").unlink(missing_ok=True)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"][name] = info["features"].get(name, {"shape": [1], "names": None}) | declared
    (root / "meta/info.json").write_text(json.dumps(info))


def add_column(root, name, values, dtype, **declared):
    file = root / "data/chunk-000/file-000.parquet"
    table = pq.read_table(file)
    file.unlink()
    pq.write_table(table.drop_columns([name] * (name in table.column_names)).append_column(name, values), file)
    declare(root, name, dtype=dtype, **declared)
    return root


def add_labels(root, labels, table, name="subtask_index", path="meta/subtasks.parquet"):
    """One of the `labels` for each frame, as lerobot 0.4.4 stores them."""
    pd.DataFrame({name: range(len(table))}, index=list(table)).to_parquet(root / path)
    return add_column(root, name, pa.array([table.index(label) for label in labels]), "int64")


def labels_in(root, name="subtask_index", path="meta/subtasks.parquet"):
    table = pd.read_parquet(root / path)
    assert table[name].tolist() == list(range(len(table)))
    numbers = (pq.read_table(file)[name].to_pylist() for file in sorted(root.glob("data/*/*.parquet")))
    return "".join(table.iloc[number].name for column in numbers for number in column)
