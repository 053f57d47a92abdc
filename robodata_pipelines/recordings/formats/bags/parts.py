"""The files of one bag, in order: a lone file, or those that a rosbag2 folder lists."""

import posixpath
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import yaml
from natsort import natsorted

from robodata_pipelines.deferred import zstandard
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings.formats.bags import mcap_file, ros1_file, sqlite_file
from robodata_pipelines.recordings.formats.bags.messages import Message, Record
from robodata_pipelines.recordings.formats.container import UnfinishedError
from robodata_pipelines.storage.location import LocalLocation, Location, is_hidden, scratch_folder

METADATA = "metadata.yaml"
_PART = re.compile(r"(.*?)(_\d+)?\.(db3|mcap)(\.zstd)?")
_READERS: dict[str, Any] = {".mcap": mcap_file, ".db3": sqlite_file, ".bag": ros1_file, ".active": ros1_file}


def is_bag_folder(name: str, children: Collection[str]) -> bool:
    """A rosbag2, or the parts of a split ROS 1 bag in a folder that ends in `.bag`.

    Until its recorder stops, a rosbag2 has no metadata.yaml. Its parts are then known by bearing its name.
    """
    if _ros1_parts(name, children):
        return True
    parts = [found for child in children if not is_hidden(child) and (found := _PART.fullmatch(child))]
    is_one_series = len({found[1] for found in parts}) == 1
    return is_one_series and (
        METADATA in children or (parts[0][1] == name and f"{name}_0" in {one[1] + (one[2] or "") for one in parts})
    )


def _ros1_parts(folder: str, children: Collection[str]) -> list[str]:
    parts = (name for name in children if name.endswith((".bag", ".bag.active")) and not is_hidden(name))
    return natsorted(parts) if folder.endswith(".bag") else []


class Parts:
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
                self._reader(file).check_finished(file, entry.size)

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
            raise BadEpisodeError(
                f"its {METADATA} is not rosbag2's. If each file in it is an episode, rename that file"
            )
        self._packs_messages = str(about.get("compression_mode")).lower() == "message"
        self.notes = {str(key): str(value) for key, value in (about.get("custom_data") or {}).items()}
        # Early versions put the folder's name in front.
        listed = [posixpath.basename(name) for name in about["relative_file_paths"]]
        return [f"{name}.zstd" if name not in present and f"{name}.zstd" in present else name for name in listed]

    @staticmethod
    def _reader(file: Location) -> Any:
        return _READERS[posixpath.splitext(file.name.lower().removesuffix(".zstd"))[1]]

    def records(self) -> Iterator[Record]:
        for file in self._files:
            with ExitStack() as stack:
                reader = self._reader(file)
                source = self._on_disk(file) if reader is sqlite_file else self._opened(file, stack)
                for record in reader.records(source):
                    if self._packs_messages and isinstance(record, Message):
                        yield record._replace(
                            payload=zstandard.ZstdDecompressor().decompressobj().decompress(record.payload)
                        )
                    else:
                        yield record

    @staticmethod
    def _opened(file: Location, stack: ExitStack) -> IO[bytes]:
        content = stack.enter_context(file.open())
        return stack.enter_context(zstandard.open(content)) if file.name.endswith(".zstd") else content

    def _on_disk(self, file: Location) -> Path:
        """SQLite reads only plain files."""
        if isinstance(file, LocalLocation) and not file.name.endswith(".zstd"):
            return file.path
        if file not in self._copies:
            path = self._scratch.enter_context(scratch_folder()) / "part.db3"
            with ExitStack() as stack:
                shutil.copyfileobj(self._opened(file, stack), stack.enter_context(path.open("wb")), 4 << 20)
            self._copies[file] = path
        return self._copies[file]

    def close(self) -> None:
        self._scratch.close()
