"""The partitions, and the names of the assets and tags that several modules refer to."""

import dagster as dg

datasets = dg.DynamicPartitionsDefinition(name="datasets")

JOB = "build_dataset"
PARTITION_TAG = "dagster/partition"
INPUT_TAG = "robodata/input"
"""On the runs that the planner requests: a fingerprint of the recordings and settings that it saw."""
