"""The columns and files in which a dataset holds subtasks and marks."""

from collections.abc import Mapping

from robodata_pipelines.dataset.features import Feature

SUBTASK_INDEX, SUBTASK_TEXTS = "subtask_index", "meta/subtasks.parquet"
LANGUAGE, LANGUAGE_EVENTS = "language_persistent", "language_events"
STAGE_LISTS = ("sparse_subtask_names", "sparse_subtask_start_frames", "sparse_subtask_end_frames")
PROPORTIONS = "meta/temporal_proportions_sparse.json"
"""SARM reads these: lists in meta/episodes, and each subtask's usual share of an episode."""
SUBTASK_FEATURES = {"index": {SUBTASK_INDEX: Feature("int64", (1,))}, "language": {LANGUAGE: Feature("language", (1,))}}
"""By the word for it in `subtasks_as`."""
MARK = Feature("bool", (1,), other={"is_mark": True})
"""It says so itself, so that even a plain copy of a dataset can be merged with one that lacks the mark."""


def mark_feature(name: str) -> str:
    return f"extra.{name}"


def is_label(name: str, feature: Feature) -> bool:
    """Whether an episode that lacks the column can be given it, empty."""
    if feature.dtype == "language":
        return name in (LANGUAGE, LANGUAGE_EVENTS)
    return (name == SUBTASK_INDEX and feature.is_number) or bool(feature.other.get("is_mark"))


def labels_among(features: Mapping[str, Feature]) -> dict[str, Feature]:
    return {name: feature for name, feature in features.items() if is_label(name, feature)}


def without_labels(features: Mapping[str, Feature]) -> dict[str, Feature]:
    return {name: feature for name, feature in features.items() if not is_label(name, feature)}
