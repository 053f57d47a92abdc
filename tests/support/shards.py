"""The shards of a converted dataset."""


def episode_files(root):
    """The paths in meta/episodes, one for each shard."""
    return [str(file.relative_to(root)) for file in sorted(root.glob("meta/episodes/*/*.parquet"))]
