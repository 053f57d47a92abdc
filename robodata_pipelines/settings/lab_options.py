"""The settings at the top of robodata.yaml."""

from typing import Any

from pydantic import Field

from robodata_pipelines.settings.option_types import Options, Text


class LabSettings(Options):
    """robodata.yaml. Dataset settings stay unparsed here, so that one dataset's mistake stops no other."""

    raw: Text = "data/raw"
    """The path or URL of the recordings, in which each folder or recording becomes one dataset."""
    output: Text = "data"
    """The path or s3:// URL under which the datasets are written."""
    settle_seconds: float = Field(default=30, ge=0, allow_inf_nan=False)
    """How many seconds a recording must stay unchanged before an automatic run takes its last episode."""
    max_failures: int = Field(default=3, gt=0)
    """How many automatic runs may fail on bad input before the dataset waits for you to change something."""
    keep_runs_days: float = Field(default=30, gt=0, le=100_000)
    """How many days Dagster keeps automatic runs and their logs."""
    workers: int | None = Field(default=None, ge=0)
    """How many processes each run uses, if not one for each core."""
    scheduler: Text | None = None
    """The address of a Dask cluster that does the work, as tcp://HOST:PORT."""
    storage_options: dict[str, Any] = {}
    """The fsspec options for every URL, such as `endpoint_url`, but never credentials."""
    defaults: Any = None
    """The dataset settings for all datasets."""
    datasets: dict[str, Any] = {}
    """The settings of single datasets, by name, which win over `defaults`."""
    merges: dict[str, Any] = {}
    """The training sets that are joined from several datasets, by name."""
