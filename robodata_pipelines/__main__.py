"""`python -m robodata_pipelines` is the `robodata` command."""

from robodata_pipelines.cli import main

main()
