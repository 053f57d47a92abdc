"""The files of one bag, in order: a lone file, or those that a rosbag2 folder lists."""

import posixpath
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import yaml
from natsort import natsorted

from robodata_pipelines.deferred import zstandard
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.formats.bags import records
from robodata_pipelines.recordings.formats.bags.records import Message, Record
from robodata_pipelines.recordings.formats.container import UnfinishedError
from robodata_pipelines.storage.location import LocalLocation, Location, is_hidden, scratch_folder

METADATA = "metadata.yaml"
_PART = re.compile(r"(.*?)(_\d+)?\.(db3|mcap)(\.zstd)?")
_CHECKS = {".mcap": records.check_mcap, ".db3": records.check_sqlite}


def is_bag_folder(name: str, children: Collection[str]) -> bool:
    """A rosbag2, or the parts of a split ROS 1 bag in a folder that ends in `.bag`.

    Until its recorder stops, a rosbag2 has no metadata.yaml. Its parts are then known by bearing its name.
    """
    if _ros1_parts(name, children):
        return True
    parts = [match for child in children if not is_hidden(child) and (match := _PART.fullmatch(child))]
    is_one_series = len({match[1] for match in parts}) == 1
    bears_its_name = any(part[1] == name and part[2] == "_0" for part in parts)
    return is_one_series and (METADATA in children or bears_its_name)


def _ros1_parts(folder: str, children: Collection[str]) -> list[str]:
    parts = (name for name in children if name.endswith((".bag", ".bag.active")) and not is_hidden(name))
    return natsorted(parts) if folder.endswith(".bag") else []


def _suffix(file: Location) -> str:
    return posixpath.splitext(file.name.lower().removesuffix(".zstd"))[1]


def _opened(file: Location) -> IO[bytes]:
    """Closing the unpacked stream closes the file too."""
    return zstandard.open(file.open(), closefd=True) if file.name.endswith(".zstd") else file.open()


class BagFiles:
    """It raises at once if the bag is not whole. `notes` are the custom data of a rosbag2."""

    def __init__(self, location: Location) -> None:
        self.notes: dict[str, str] = {}
        self._files, self._packs_messages = [location], False
        self._copies: dict[Location, Path] = {}
        self._scratch = ExitStack()
        if (entry := location.entry()) and entry.is_dir:
            self._files = [location / name for name in self._listed(location)]
        for file in self._files:
            if not (entry := file.entry()):
                raise UnfinishedError(f"its part {file.name} is missing. Copy the whole folder again")
            if not file.name.endswith(".zstd"):
                _CHECKS.get(_suffix(file), records.check_ros1)(file, entry.size)

    def _listed(self, folder: Location) -> list[str]:
        if parts := _ros1_parts(folder.name, children := folder.children()):
            return parts
        present = natsorted(name for name in children if not is_hidden(name) and _PART.fullmatch(name))
        if (content := (folder / METADATA).read_if_present()) is None:
            if len(present) == 1 and present[0].endswith(".mcap"):
                return present
            raise UnfinishedError(
                f"it has no {METADATA}, so its recorder did not finish. `ros2 bag reindex` writes one. If each file in "
                "it is an episode of its own, rename the folder"
            )
        about = yaml.safe_load(content)
        if not isinstance(about := isinstance(about, dict) and about.get("rosbag2_bagfile_information"), dict):
            remedy = "If each file in it is an episode, rename that file"
            raise BadEpisodeError(f"its {METADATA} is not rosbag2's. {remedy}")
        self._packs_messages = str(about.get("compression_mode")).lower() == "message"
        self.notes = {str(key): str(value) for key, value in (about.get("custom_data") or {}).items()}
        # Early versions put the folder's name in front.
        listed = [posixpath.basename(name) for name in about["relative_file_paths"]]
        return [f"{name}.zstd" if name not in present and f"{name}.zstd" in present else name for name in listed]

    def records(self) -> Iterator[Record]:
        for file in self._files:
            for record in self._records_in(file):
                if self._packs_messages and isinstance(record, Message):
                    unpacker = zstandard.ZstdDecompressor().decompressobj()
                    record = record._replace(payload=unpacker.decompress(record.payload))
                yield record

    def _records_in(self, file: Location) -> Iterator[Record]:
        if _suffix(file) == ".db3":
            yield from records.read_sqlite(self._on_disk(file))
            return
        with _opened(file) as content:
            yield from records.read_mcap(content) if _suffix(file) == ".mcap" else records.read_ros1(content)

    def _on_disk(self, file: Location) -> Path:
        """SQLite reads only plain files."""
        if isinstance(file, LocalLocation) and not file.name.endswith(".zstd"):
            return file.path
        if file not in self._copies:
            path = self._scratch.enter_context(scratch_folder()) / "part.db3"
            with _opened(file) as content, path.open("wb") as copy:
                shutil.copyfileobj(content, copy, 4 << 20)
            self._copies[file] = path
        return self._copies[file]

    def close(self) -> None:
        self._scratch.close()
