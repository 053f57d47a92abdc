"""What a source, or the members of a merge, hand on beside their episodes."""

import json
import re
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import replace

from robodata_pipelines.dataset.card import ALL_ATTRIBUTES, ATTRIBUTES, Card
from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import EPISODES, INFO, STATS, TASKS
from robodata_pipelines.dataset.metadata_repair import RepairedDataset
from robodata_pipelines.dataset.tables import open_parquet, readable
from robodata_pipelines.dataset.v2 import EPISODE_LINES, EPISODE_STATS, MODALITY, TASK_LINES, V2Dataset
from robodata_pipelines.engine.episodes import SourceFile
from robodata_pipelines.engine.extras import Credits, Extras, joined_columns
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.integrity import is_trainers_file
from robodata_pipelines.manifest.preprocessing import PREPROCESSING
from robodata_pipelines.manifest.root import CARD, MANIFEST, MANIFEST_FOLDER, ManifestRoot
from robodata_pipelines.manifest.sharing import MEMBER_FOLDER, folder_of, ignores, is_description, line_for
from robodata_pipelines.recordings.discovery import Listing
from robodata_pipelines.remarks import Remark, notice, warning
from robodata_pipelines.settings.decisions import REVIEW
from robodata_pipelines.settings.layers import SCHEMA_FILES, SETTINGS_FILES, Layer, overridden
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.lerobot_survey import own_columns
from robodata_pipelines.steps.conform import joint_orders
from robodata_pipelines.steps.crop import CROP_PARAMS
from robodata_pipelines.steps.own_columns import with_own_columns
from robodata_pipelines.storage.location import Location, is_stray_file

_REWRITTEN = (INFO, STATS, TASKS, MANIFEST, PREPROCESSING, REVIEW, *SETTINGS_FILES, *SCHEMA_FILES.values())
_NOT_SIDE_FILES = ("data/", "videos/", "images/", EPISODES, MANIFEST_FOLDER, ".cache/", ".git/")
_OF_THE_SOURCE = "meta/source/"
_ASIDE = (_OF_THE_SOURCE, MEMBER_FOLDER)
_CREDITS = re.compile(r"(licen[cs]e|copying|notice|citation|authors|credits)(-[\w-]+)?(\.(md|txt|rst|cff|bib))?", re.I)


def extras_of(dataset: RepairedDataset, settings: DatasetSettings, file: Callable[[str], SourceFile]) -> Extras:
    columns, is_v2 = own_columns(dataset), isinstance(dataset, V2Dataset)
    rewritten = {*_REWRITTEN, *(_layout_files(dataset) if isinstance(dataset, V2Dataset) else ())}
    paths = [path for path in dataset.files if path not in rewritten and not path.startswith(_NOT_SIDE_FILES)]
    stats = {} if is_v2 else dataset.stored_stats or {}
    credits = Credits.read(dataset.root, paths, dataset.tasks)
    card = Card.parse(credits.cards.get(CARD, b""))
    # The setting replaces the licence in the card, and another writer's must still be named.
    is_replaced = not card.is_ours and settings.given("license") and card.license not in ("", settings.license)
    return Extras(
        files={path: file(path) for path in paths if not (is_stray_file(path) or is_description(path))},
        stats={
            name: values
            for name, values in stats.items()
            if name not in (*dataset.info.features, *dataset.absent_videos)
        },
        own_columns=columns.schema if columns.num_columns else None,
        credits=replace(credits, licenses=({"original": card.license} if is_replaced else {}) | credits.licenses),
    )


def without_tables_by_row(extras: Extras) -> tuple[Extras, list[Remark]]:
    """For an output with other rows. A trainer would join such a table, as of rewards, with the wrong frames."""
    paths = [path for path in extras.files if path.endswith(".parquet") and not path.startswith(_ASIDE)]
    if not (by_row := [path for path in paths if _is_by_row(extras.files[path].location)]):
        return extras, []
    files = {_OF_THE_SOURCE + path if path in by_row else path: file for path, file in extras.files.items()}
    text = f"{some(by_row)} go by the source's episodes and frames, so they are put into {_OF_THE_SOURCE}."
    return replace(extras, files=files), [notice("side_files", text)]


def _is_by_row(file: Location) -> bool:
    with suppress(RobodataError), readable(file), open_parquet(file) as parquet:
        return not {"episode_index", "frame_index", "index"}.isdisjoint(parquet.schema_arrow.names)
    return False


def with_sources_terms(settings: DatasetSettings, extras: Extras, manifest: ManifestRoot | None) -> DatasetSettings:
    """The source's `license` and `share_attributes` hold unless others are given. A merge chooses what it shares."""
    values: dict[str, object] = {}
    if not settings.given("license") and (stated := Card.parse(extras.credits.cards.get(CARD, b"")).license):
        values["license"] = stated
    shared = manifest.settings.get("share_attributes") if manifest and not settings.is_member else None
    if shared and "share_attributes" not in settings.model_fields_set:
        values["share_attributes"] = shared
    return overridden(settings, [Layer("The source", values)]) if values else settings


def with_credits(listed: SourceEpisodes, listing: Listing) -> SourceEpisodes:
    """Of the other files in a folder of recordings, only those such as LICENSE are meant for others."""
    paths = () if listing.lerobot_roots else filter(_CREDITS.fullmatch, listing.files)
    files = {
        path: SourceFile(listing.folder / path, fingerprint(str(listing.folder), path, listing.files[path].signature))
        for path in paths
    }
    return replace(listed, extras=replace(listed.extras, files=listed.extras.files | files))


def _layout_files(dataset: V2Dataset) -> set[str]:
    """Those that are no side files, since they hold its episodes or describe its layout."""
    held = [episode.data_file for episode in dataset.episodes]
    held += [span.file for episode in dataset.episodes for span in episode.videos.values()]
    return {EPISODE_LINES, EPISODE_STATS, TASK_LINES, *held, *filter(is_trainers_file, dataset.files)}


def _is_named_in(modality: bytes, features: Set[str]) -> bool:
    """GR00T's file names a camera by its whole name or by its last word."""
    return any(json.dumps(word).encode() in modality for name in features for word in (name, name.rpartition(".")[2]))


def _own_files(listed: SourceEpisodes) -> dict[str, SourceFile]:
    """A member's side files, but for those that say nothing of its episodes or that the merge records itself."""
    is_cropped = any(stage.step == "crop" for stages in listed.preprocessing.values() for stage in stages)
    left_out = (".gitattributes", CROP_PARAMS if is_cropped else "")
    return {path: file for path, file in listed.extras.files.items() if path not in left_out}


def as_member(listed: SourceEpisodes, public_name: str) -> SourceEpisodes:
    """Its episodes keep their own columns, and name the member if it brings side files."""
    return with_own_columns(listed, public_name if _own_files(listed).keys() - {MODALITY} else "")


def merged_extras(
    members: Mapping[str, SourceEpisodes], features: Mapping[str, Feature], public_names: Mapping[str, str]
) -> tuple[Extras, list[Remark]]:
    """Each member's side files and cards get a folder of their own. GR00T's file stays in place if it fits all."""
    modality, remarks = _merged_modality(members, features)
    files, cards, licenses, ignored = {MODALITY: modality} if modality else {}, {}, {}, []
    for member, listed in members.items():
        name, credits = public_names[member], listed.extras.credits
        folder, is_ignored = folder_of(name), ignores(credits.ignored)
        own_files = {path: file for path, file in _own_files(listed).items() if not (modality and path == MODALITY)}
        files |= {folder + path: file for path, file in own_files.items()}
        for path, card in ((path, Card.parse(content)) for path, content in credits.cards.items()):
            if path != CARD or card.has_own_text(credits.tasks):
                cards[folder + path] = bytes(card.without(ATTRIBUTES, ALL_ATTRIBUTES))
        ignored += [line_for(folder + path) for path in own_files if is_ignored(path)]
        licenses[name] = (listed.settings.given("license") and listed.settings.license) or ""
        licenses |= {f"{name}/{inner}": text for inner, text in credits.licenses.items()}
    named = (as_member(listed, public_names[member]) for member, listed in members.items())
    columns = joined_columns([listed.extras.own_columns for listed in named if listed.extras.own_columns])
    known = {member: public_names[member] for member in members}
    return Extras(files, own_columns=columns, credits=Credits(cards, licenses, ignored), members=known), remarks


def _merged_modality(
    members: Mapping[str, SourceEpisodes], features: Mapping[str, Feature]
) -> tuple[SourceFile | None, list[Remark]]:
    files = {name: listed.extras.files[MODALITY] for name, listed in members.items() if MODALITY in listed.extras.files}
    reshaped = [
        name
        for name, listed in members.items()
        if listed.settings.features
        or listed.settings.rename
        or joint_orders(listed.info.features, features)
        or (name in files and _is_named_in(files[name].location.read_bytes(), listed.keys - features.keys()))
    ]
    contents = {b"".join(file.location.read_bytes().split()) for file in files.values()}
    kept = next((file for name, file in files.items() if name not in reshaped and len(contents) == 1), None)
    text = f"{MODALITY} is left out, because the members' differ, or their features were changed. Write a new one."
    return kept, [warning("side_files", text)] if files and not kept else []
