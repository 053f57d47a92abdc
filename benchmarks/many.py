"""A dataset of very many episodes, for what only reads it. It repeats a small one, since a build would take minutes."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.growing import STEPS, Growing
from benchmarks.timing import fresh
from robodata_pipelines.dataset.metadata import EPISODES_PER_FILE, INFO, episodes_path, file_path
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.index import IndexEntry, encode_index
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord
from robodata_pipelines.manifest.root import MANIFEST, MANIFEST_FOLDER, FileRecord, Shard
from robodata_pipelines.manifest.snapshot import Snapshot, write_root
from robodata_pipelines.serialization import dump
from robodata_pipelines.storage.location import LocalLocation

_BUILT = 50


def _write_repeated(table: pa.Table, file: Path, columns: dict[str, np.ndarray]) -> None:
    table = pa.concat_tables([table] * (EPISODES_PER_FILE // _BUILT))
    for name, values in columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values))
    pq.write_table(table, file)


def _as_episode(record: EpisodeRecord, index: int) -> EpisodeRecord:
    """With a name and an identity of its own, so that it is no duplicate."""
    (shard, place), table, mark = divmod(index, EPISODES_PER_FILE), record.parts[TABLE], fingerprint(index)
    summary = replace(table.summary, identity=f"{mark[:16]}-{mark[16:]}", digest=mark[:16])
    table = replace(table, id=mark, digest=mark, file=file_path(None, shard), start=place * STEPS, summary=summary)
    name, lineage = f"episode_{index}.hdf5", replace(record.lineage, identity="")
    return replace(record.with_part(TABLE, table), source=name, recording=name, signature=mark, lineage=lineage)


def repeated_dataset(work: Path, count: int) -> Path:
    """Of whole shards. All its episodes point into one video, and its raw folder holds links."""
    lab = work / f"repeated-{count}"
    if (dataset := lab / "out/lerobot/arm").exists():
        return dataset
    small = Growing(work, _BUILT)
    (raw := fresh(lab) / "raw/arm").mkdir(parents=True)
    for index in range(count):
        os.link(small.raw / f"episode_{index % _BUILT}.hdf5", raw / f"episode_{index}.hdf5")
    stage = shutil.copytree(small.dataset, dataset.with_name("stage"))
    built, entries, shards = Snapshot.require(LocalLocation(small.dataset)), [], []
    rows, episodes = (pq.read_table(stage / path) for path in (file_path(None, 0), episodes_path(0)))
    for shard in range(count // EPISODES_PER_FILE):
        numbers, own = shard * EPISODES_PER_FILE + np.arange(EPISODES_PER_FILE), np.full(EPISODES_PER_FILE, shard)
        indices = numbers[0] * STEPS + np.arange(EPISODES_PER_FILE * STEPS)
        _write_repeated(rows, stage / file_path(None, shard), {"episode_index": indices // STEPS, "index": indices})
        places = {"episode_index": numbers, "data/file_index": own, "meta/episodes/file_index": own}
        places |= {"dataset_from_index": numbers * STEPS, "dataset_to_index": (numbers + 1) * STEPS}
        _write_repeated(episodes, stage / episodes_path(shard), places)
        records = [_as_episode(built.record(index % _BUILT), index) for index in numbers.tolist()]
        entries += [IndexEntry.of(record, record.signature[:16]) for record in records]
        shards.append(Shard(len(records), f"{MANIFEST_FOLDER}episodes-{shard}.json", episodes_path(shard)))
        (stage / shards[-1].episode_list).write_bytes(dump(records, list[EpisodeRecord]))
    (stage / built.root.index).write_bytes(encode_index(entries))
    totals = {"total_episodes": count, "total_frames": count * STEPS, "splits": {"train": f"0:{count}"}}
    (stage / INFO).write_text(json.dumps(json.loads((stage / INFO).read_text()) | totals))
    folder = LocalLocation(stage)
    present = ((path, entry) for path, entry in folder.walk().items() if path != MANIFEST)
    files = {path: FileRecord(entry.size, entry.stamp, (folder / path).checksum()) for path, entry in present}
    write_root(folder, replace(built.root, shards=shards, files=files))
    return stage.rename(dataset)
