"""What robodata.yaml names, and what of it is stale; `robodata init` and the demo. Nothing here knows Dagster."""
