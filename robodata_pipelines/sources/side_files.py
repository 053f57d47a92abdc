"""What a LeRobot dataset, or the members of a merge, hand on beside their episodes."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Set

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import EPISODES, INFO, STATS, TASKS
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.v2 import EPISODE_LINES, EPISODE_STATS, MODALITY, TASK_LINES, V2Dataset
from robodata_pipelines.engine.episodes import SourceFile
from robodata_pipelines.engine.extras import Extras
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import some
from robodata_pipelines.manifest.integrity import is_trainers_file
from robodata_pipelines.manifest.preprocessing import PREPROCESSING
from robodata_pipelines.manifest.root import CARD, CARD_SIGNATURE, MANIFEST, MANIFEST_FOLDER, ManifestRoot
from robodata_pipelines.remarks import Remark, notice, warning
from robodata_pipelines.settings.decisions import REVIEW
from robodata_pipelines.settings.layers import SCHEMA_FILES, SETTINGS_FILES
from robodata_pipelines.sources.lerobot_survey import own_columns
from robodata_pipelines.steps.conform import joint_orders
from robodata_pipelines.storage.location import is_stray_file

_REWRITTEN = (INFO, STATS, TASKS, MANIFEST, PREPROCESSING, REVIEW, *SETTINGS_FILES, *SCHEMA_FILES.values())
_NOT_SIDE_FILES = ("data/", "videos/", "images/", EPISODES, MANIFEST_FOLDER, ".cache/", ".git/")


def extras_of(dataset: RepairedDataset, manifest: ManifestRoot | None, file: Callable[[str], SourceFile]) -> Extras:
    columns, is_v2 = own_columns(dataset), isinstance(dataset, V2Dataset)
    rewritten = {*_REWRITTEN, *(_layout_files(dataset) if isinstance(dataset, V2Dataset) else ())}
    rewritten |= {CARD} if _has_our_card(dataset, manifest) else set()
    paths = (path for path in dataset.files if path not in rewritten and not path.startswith(_NOT_SIDE_FILES))
    stats = {} if is_v2 else dataset.stored_stats or {}
    return Extras(
        files={path: file(path) for path in paths if not is_stray_file(path)},
        stats={name: values for name, values in stats.items() if name not in dataset.info.features},
        own_columns=columns.schema if columns.num_columns else None,
    )


def _has_our_card(dataset: RepairedDataset, manifest: ManifestRoot | None) -> bool:
    """Ours would describe the source rather than the copy. Anyone else's, or an edited one, is a side file."""
    content = (dataset.root / CARD).read_if_present() or b""
    file = manifest.files.get(CARD) if manifest else None
    is_as_written = not file.content and file.checksum == file.of(content).checksum if file else not manifest
    return is_as_written and CARD_SIGNATURE.encode() in content


def _layout_files(dataset: V2Dataset) -> set[str]:
    """Those that are no side files, since they hold its episodes or describe its layout."""
    held = [episode.data_file for episode in dataset.episodes]
    held += [span.file for episode in dataset.episodes for span in episode.videos.values()]
    return {EPISODE_LINES, EPISODE_STATS, TASK_LINES, CARD, *held, *filter(is_trainers_file, dataset.files)}


def _is_named_in(modality: bytes, features: Set[str]) -> bool:
    """GR00T's file names a camera by its whole name or by its last word."""
    return any(json.dumps(word).encode() in modality for name in features for word in (name, name.rpartition(".")[2]))


def merged_extras(
    members: Mapping[str, SourceEpisodes], features: Mapping[str, Feature]
) -> tuple[Extras, list[Remark]]:
    """Of the members' side files only GR00T's stays, and only if it describes the merged features."""
    files = {name: listed.extras.files[MODALITY] for name, listed in members.items() if MODALITY in listed.extras.files}
    reshaped = [
        name
        for name, listed in members.items()
        if listed.settings.features
        or listed.settings.rename
        or joint_orders(listed.info.features, features)
        or (name in files and _is_named_in(files[name].location.read_bytes(), listed.keys - features.keys()))
    ]
    contents = Counter(b"".join(file.location.read_bytes().split()) for file in files.values())
    kept = [file for name, file in files.items() if name not in reshaped][: len(contents) == 1]
    remarks = [
        notice("side_files", f"These files are not taken into the merge: {some(others)}.", [name])
        for name, listed in members.items()
        if (others := [path for path in listed.extras.files if path != MODALITY])
    ]
    if files and not kept:
        text = f"{MODALITY} is left out, because the members' differ, or their features were changed. Write a new one."
        remarks.append(warning("side_files", text))
    return Extras({MODALITY: kept[0]} if kept else {}), remarks
