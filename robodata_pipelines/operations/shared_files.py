"""The files of one version as they may leave the lab."""

import json
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from robodata_pipelines.dataset.card import ALL_ATTRIBUTES, Card, escape_markdown
from robodata_pipelines.dataset.metadata import EPISODES, INFO, STATS, TASKS
from robodata_pipelines.dataset.reader import list_files, read_declared
from robodata_pipelines.dataset.tables import TableReader
from robodata_pipelines.dataset.v2 import EPISODE_LINES, EPISODE_STATS, TASK_LINES, open_any
from robodata_pipelines.errors import RobodataError, StorageError, some
from robodata_pipelines.manifest.integrity import damaged_source, examine
from robodata_pipelines.manifest.preprocessing import PREPROCESSING
from robodata_pipelines.manifest.root import CARD, MANIFEST, ManifestRoot
from robodata_pipelines.manifest.sharing import (
    GITIGNORE,
    gitignore,
    ignored_lines,
    ignores,
    is_description,
    older_names,
    public_chain,
    read_licenses,
    with_names,
)
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.serialization import load
from robodata_pipelines.storage.location import Entry, LocalLocation, Location, is_stray_file
from robodata_pipelines.storage.places import current_root

_NEEDED = ("data/", "videos/", EPISODES, INFO, STATS, TASKS, EPISODE_LINES, EPISODE_STATS, TASK_LINES)
_NOT_OF_THE_DATASET = re.compile(r"(^|/)\.(git|cache)(/|$)|^images/")
"""What a download leaves, and the pictures that lerobot keeps until it has encoded them."""
_PRIVATE_NAME = re.compile(
    r"(^|[._])((tele)?operator|user|annotator|author|collector|e?mail|host)(_?(name|id))?$", re.IGNORECASE
)
_PRIVATE_TEXT = re.compile(r"(^|[\s\"'=])(~?/[^\s/]+/\S*\.\w|/(home|Users)/|[A-Za-z]:\\)|\w@[\w-]+\.\w")
"""A file's absolute path, a home folder or an e-mail address. A ROS topic has no ending, and is none."""


def state_of(dataset: Location) -> object:
    """Differs after every publish."""
    root = current_root(dataset)
    return root, (root / MANIFEST).entry(), (root / INFO).entry()


@dataclass(frozen=True)
class SharedFile:
    """A file that is uploaded as it is stored, unless it has a `content`. `checksum` is the manifest's."""

    location: Location
    entry: Entry
    checksum: str = ""
    content: bytes | None = None

    @property
    def size(self) -> int:
        return self.entry.size if self.content is None else len(self.content)

    def copy_to(self, path: Path) -> None:
        """A copy cannot be exchanged for the next version's file while it is sent."""
        copy = LocalLocation(path)
        if self.content is not None:
            copy.write_bytes(self.content)
            return
        self.location.copy_to(copy)
        if self.checksum:
            is_same = copy.checksum() == self.checksum
        else:
            is_same = (now := self.location.entry()) is not None and now.link_signature == self.entry.link_signature
        if not is_same:
            raise StorageError(
                f"{self.location} is damaged, or changed during the upload. Push again. If that fails too, build "
                "the dataset again with `force`."
            )


@dataclass(frozen=True)
class SharedVersion:
    """`tag` is the one that lerobot looks for. `id` is empty for another writer's dataset."""

    tag: str
    id: str
    license: str
    member_licenses: dict[str, str]
    files: dict[str, SharedFile] = field(repr=False)

    @classmethod
    def open(cls, dataset: Location) -> Self:
        folder = current_root(dataset)
        snapshot, checksums = Snapshot.open(folder), {}
        published = examine(snapshot) if snapshot else None
        if published and (damaged := published.damaged - {GITIGNORE}):
            raise damaged_source(dataset, damaged)
        if published and not published.edited:
            tag, version, files = published.root.writer, published.root.version, published.root.files
            checksums = {path: files[path].checksum for path in files.keys() - published.extras - published.foreign}
        else:
            tag, version = _checked_layout(folder), ""
        present = {
            path: SharedFile(folder / path, entry, checksums.get(path, ""))
            for path, entry in sorted(list_files(folder).items())
            if not (is_stray_file(path) or _NOT_OF_THE_DATASET.search(path))
        }
        present.setdefault(GITIGNORE, SharedFile(folder / GITIGNORE, Entry(0, 0, "")))
        contents = _cleaned(folder, [*present], snapshot.root if snapshot else None)
        present |= {path: replace(present[path], checksum="", content=content) for path, content in contents.items()}
        is_ignored = ignores(contents[GITIGNORE].decode(errors="replace").splitlines())
        ignored = {path for path in present if path != GITIGNORE and is_ignored(path)}
        if needed := sorted(path for path in ignored if path.startswith(_NEEDED)):
            raise RobodataError(
                f"{folder / GITIGNORE} names files that lerobot needs ({some(needed, 3)}), so the Hub would leave them "
                "out. Remove that line, also from the .gitignore of the dataset's source."
            )
        _refuse_private_texts(folder, present, snapshot.root if snapshot else None)
        card = Card.parse(contents.get(CARD, b"") if CARD not in ignored else b"")
        shared = {path: file for path, file in present.items() if path not in ignored}
        return cls(tag, version, card.license, read_licenses(folder), shared)


def _checked_layout(folder: Location) -> str:
    """Without a manifest to compare with, the dataset's own metadata says whether it is whole."""
    dataset = open_any(folder)
    videos = (span.file for episode in dataset.episodes for span in episode.videos.values())
    absent = sorted({*videos, *(episode.data_file for episode in dataset.episodes)} - dataset.files.keys())
    if faults := [*dataset.problems.values(), *(f"{path} is missing" for path in absent)]:
        raise RobodataError(f"{folder} is not a whole dataset: {some(faults, 3)}. `robodata verify` lists its faults.")
    return dataset.version


def _cleaned(folder: Location, paths: list[str], manifest: ManifestRoot | None) -> dict[str, bytes]:
    """Older releases wrote no .gitignore. Their cards print attributes, and name members after the folders above."""
    stored = load((folder / PREPROCESSING).read_if_present(), dict[str, Any]) or {}
    renamed = older_names(manifest, stored.get("chains", ()))
    contents = {GITIGNORE: gitignore(ignored_lines(folder))}
    for path in (path for path in paths if is_description(path) and path.endswith(CARD)):
        card = Card.parse((folder / path).read_bytes()).without(ALL_ATTRIBUTES)
        for member, name in renamed.items():
            card = replace(
                card, body=card.body.replace(f"| {escape_markdown(member)} |", f"| {escape_markdown(name)} |")
            )
        contents[path] = bytes(card)
    members = {
        *read_licenses(folder),
        *renamed.values(),
        *(each.member for each in (manifest.origins if manifest else ())),
    }
    public = {
        key: {public_chain(name, members): value for name, value in with_names(stored[key], renamed).items()}
        for key in ("chains", "baselines")
        if key in stored
    }
    if stored | public != stored:
        contents[PREPROCESSING] = json.dumps(stored | public).encode()
    return contents


def _refuse_private_texts(folder: Location, paths: Iterable[str], manifest: ManifestRoot | None) -> None:
    """A recorder may write an operator or a path into every row, where it is a column and no attribute."""
    settings = [manifest.made_with, *manifest.made_with._folders.values()] if manifest else []
    shared = {name.casefold() for layer in settings for name in layer.share_attributes}
    features = read_declared(folder)["features"].items()
    texts = [name for name, feature in features if feature.get("dtype") == "string" and name.casefold() not in shared]
    found: dict[str, str] = {}
    for path in (path for path in paths if texts and path.startswith("data/") and path.endswith(".parquet")):
        with closing(TableReader(folder / path, texts)) as reader:
            for block, name in ((block, name) for block in reader.read(0, reader.rows) for name in texts):
                for text in map(str, filter(None, _distinct(block[name]))):
                    if _PRIVATE_NAME.search(name) or _PRIVATE_TEXT.search(text):
                        found.setdefault(name, text)
    if found:
        examples, names = some(f"{name} ({text[:60]!r})" for name, text in found.items()), ", ".join(found)
        raise RobodataError(
            f"Nothing was uploaded, because the rows of {folder} seem to name a person or a machine: {examples}. "
            f"Build it with `drop: [{names}]` and --allow-removal. To upload them, build it with "
            f"`share_attributes: [{names}]`."
        )


def _distinct(column: pa.ChunkedArray) -> list[object]:
    """Another writer may keep a list of texts in each row."""
    values = column.combine_chunks()
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        values = values.flatten()
    return list(values.unique().to_pylist())
