"""Faults that other writers leave in a dataset. Each function returns one that changes a dataset's folder."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.recordings import TOP

EPISODES, DATA = "meta/episodes/chunk-000/file-000.parquet", "data/chunk-000/file-000.parquet"
VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"


def cell(path, column, row, value):
    def change(root):
        table = pq.ParquetFile(root / path).read()
        rows = table.to_pylist()
        rows[row][column] = value
        pq.write_table(pa.Table.from_pylist(rows, table.schema), root / path)

    return change


def stat(feature, key, value):
    def change(root):
        stats = json.loads((root / "meta/stats.json").read_text())
        stats[feature][key] = value
        (root / "meta/stats.json").write_text(json.dumps(stats))

    return change


def in_json(path, change):
    def apply(root):
        content = json.loads((root / path).read_text())
        change(content)
        (root / path).write_text(json.dumps(content))

    return apply


def in_column(paths, name, change):
    def apply(root):
        for path in paths:
            table = pq.ParquetFile(root / path).read()
            values = pa.array(change(table[name].to_numpy()), table[name].type)
            pq.write_table(table.set_column(table.column_names.index(name), name, values), root / path)

    return apply
