"""The `robodata` command."""

from robodata_pipelines.cli.commands import main

__all__ = ["main"]
