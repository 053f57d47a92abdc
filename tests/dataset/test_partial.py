"""Opening and checking some of a dataset's episodes, without the files of the others."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robodata_pipelines import RobodataError
from robodata_pipelines.analysis.checks import find_problems
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.pictures import Pictures
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.dataset.v2 import V2Dataset
from robodata_pipelines.storage.places import locate
from robodata_pipelines.workers.tasks import Workers
from tests.support.reading import convert
from tests.support.recordings import TOP, aloha
from tests.support.shards import episode_files
from tests.support.v2 import table_of, video_of, write_v2


def shift_index(file):
    table = pq.ParquetFile(file).read()
    file.unlink()
    shifted = pa.array(table["index"].to_numpy() + 1)
    pq.write_table(table.set_column(table.column_names.index("index"), "index", shifted), file)


@pytest.mark.parametrize("kind", [Dataset, RepairedDataset])
def test_some_files_of_episodes(raw, out, kind):
    convert(aloha(raw, (6, 7, 5, 4)), settings={"data_files_size_in_mb": 1e-4})
    paths = episode_files(out)
    for shard in (0, 2):
        for path in (paths[shard], f"data/chunk-000/file-00{shard}.parquet"):
            (out / path).write_bytes(b"never opened")
    part = kind(locate(out), only=[paths[3], paths[1]])
    assert ([episode.index for episode in part.episodes], part.numbers, part.frames) == ([0, 1], [1, 3], 11)
    assert (part.name_of(1), Pictures.of(part, TOP, part.episodes[1]).episode) == ("episode 3", 3)
    assert not getattr(part, "faults", [])
    videos = [span.file for span in part.episodes[0].videos.values()]
    assert find_problems(part, Workers(), None, None, dict.fromkeys(videos, 11)) == ([], [])
    assert "holds 2 frames" in find_problems(part, Workers(), None, None, dict.fromkeys(videos, 9))[1][0].text
    shift_index(out / part.episodes[1].data_file)
    assert "frame 0 of episode 3 has index 19, not 18" in find_problems(part, Workers())[0][0]


def test_some_episodes_of_v2(out):
    write_v2(out, {number: (number, 5 + number) for number in range(4)})
    for file in (table_of(out, 0), video_of(out, 0), table_of(out, 2)):
        file.write_bytes(b"never opened")
    part = V2Dataset(locate(out), only={3, 1})
    assert (part.numbers, part.frames, part.name_of(0), part.problems) == ([1, 3], 14, "episode 1", {})
    assert find_problems(part, Workers()) == ([], [])
    shift_index(table_of(out, 3))
    assert "frame 0 of episode 3 has index 19, not 18" in find_problems(part, Workers())[0][0]
    with pytest.raises(RobodataError, match="lacks episode 9"):
        V2Dataset(locate(out), only=[9])
