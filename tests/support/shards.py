"""Cuts a converted dataset's meta/episodes into one file for each data file."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robodata_pipelines.dataset.metadata import episodes_path


def in_shards(root):
    """Returns the files' paths. The manifest goes, since it would no longer fit."""
    table = pa.concat_tables(pq.ParquetFile(file).read() for file in sorted(root.glob("meta/episodes/*/*.parquet")))
    shards, column = table["data/file_index"].to_numpy(), "meta/episodes/file_index"
    table = table.set_column(table.column_names.index(column), column, pa.array(shards))
    (root / "meta/robodata.json").unlink()
    for shard in np.unique(shards).tolist():
        (root / episodes_path(shard)).unlink(missing_ok=True)
        pq.write_table(table.filter(shards == shard), root / episodes_path(shard))
    return [episodes_path(shard) for shard in np.unique(shards).tolist()]
