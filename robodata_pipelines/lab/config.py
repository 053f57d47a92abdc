"""A lab's robodata.yaml: its raw and output roots, and the datasets that lie in the raw one."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from robodata_pipelines.errors import PassingError, RobodataError, some, suggest
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.lab.outputs import last_request
from robodata_pipelines.manifest.integrity import is_published
from robodata_pipelines.recordings.formats import ending, stem
from robodata_pipelines.settings.functions import look_in
from robodata_pipelines.settings.lab_options import LabSettings
from robodata_pipelines.settings.layers import Layer, dataset_settings, folder_layers, parse, validate, without_code
from robodata_pipelines.settings.merges import MergeEntry
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.upstream import HELD_OUT_ENDING
from robodata_pipelines.storage.location import Location, is_hidden
from robodata_pipelines.storage.places import locate
from robodata_pipelines.storage.store import SAFE_NAME, check_name

CONFIG_VARIABLE = "ROBODATA_CONFIG"
CONFIG_FILE = "robodata.yaml"
_KEPT = Layer("The pipeline", {"keep_versions": 3}, is_default=True)


def config_path() -> Path:
    return Path(os.environ.get(CONFIG_VARIABLE) or CONFIG_FILE).expanduser().absolute()


def partition_key(name: str) -> str:
    """A safe name is its own key. Any other gets a readable stem and a digest, so that no two share a key."""
    if SAFE_NAME.fullmatch(name):
        return name
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', letters).strip('_')[:60] or 'dataset'}-{fingerprint(name)[:8]}"


@dataclass(frozen=True)
class LabDataset:
    """One dataset of a lab: its partition key, its raw folder, its two outputs and its settings."""

    key: str
    raw: Location
    lerobot: Location
    cropped: Location
    settings: DatasetSettings
    in_folder: tuple[Layer, ...]


class LabConfig:
    """A robodata.yaml as it was when it was loaded."""

    def __init__(self, file: Path, layer: Layer) -> None:
        self._layer = layer
        self.file = file
        look_in(file.parent)
        self.settings = validate(LabSettings, [layer])
        self.raw = locate(self.settings.raw, self.settings.storage_options, file.parent)
        self.output = locate(self.settings.output, self.settings.storage_options, file.parent)

    @classmethod
    def load(cls, file: Path | None = None) -> Self:
        file = file or config_path()
        if not file.is_file():
            raise RobodataError(f"{file} does not exist. Make one with `robodata init`, or set {CONFIG_VARIABLE}.")
        return cls(file, parse(file.read_bytes(), str(file)))

    @cached_property
    def entries(self) -> dict[str, str]:
        """The names of the folders and recordings in the raw root, by partition key."""
        outputs = [self.output / kind for kind in ("lerobot", "cropped", "merged", "exported")]
        # Where the output root lies inside the raw one, it is no dataset.
        outputs = outputs if self.raw.contains(self.output) else []
        names = sorted(name for name, entry in self.raw.children().items() if entry.is_dir or ending(name))
        names = [name for name in names if not is_hidden(name) and not any(map((self.raw / name).contains, outputs))]
        stems = Counter(stem(name) for name in names)
        return {partition_key(name if stems[stem(name)] > 1 else stem(name)): name for name in names}

    @cached_property
    def published(self) -> list[str]:
        """The keys of the datasets that are built, whether or not their recordings are still there."""
        folder = self.output / "lerobot"
        return [key for key in sorted(folder.children()) if SAFE_NAME.fullmatch(key) and is_published(folder / key)]

    def require_raw(self) -> None:
        """A disk that is not mounted looks like an empty folder."""
        remedy = f"Check `raw` in {self.file}, and that its disk is mounted."
        if not self.raw.exists():
            raise PassingError(f"{self.raw} does not exist. {remedy}")
        if not self.entries and self.published:
            raise PassingError(
                f"{self.raw} is empty, so the recordings of {some(self.published, 3)} are gone. {remedy} If you have "
                "archived them all, leave an empty folder in it."
            )

    @cached_property
    def merges(self) -> dict[str, str]:
        """The names under `merges`, by partition key."""
        return {partition_key(name): name for name in self.settings.merges}

    def merge(self, key: str) -> MergeEntry:
        if key not in self.merges:
            raise RobodataError(f"{self.file} has no merge '{key}'. {suggest(key, self.merges)}")
        section = self._layer.section("merges", self.merges[key])
        if key.endswith(HELD_OUT_ENDING) and key.removesuffix(HELD_OUT_ENDING) in self.merges:
            raise RobodataError(
                f"{section.where(())}: the merge '{key.removesuffix('_val')}' needs the name '{key}' "
                "for its held-out episodes. Rename this merge."
            )
        return MergeEntry.of(_KEPT, section)

    def unused_sections(self) -> list[str]:
        known = {alias for key, name in self.entries.items() for alias in (key, name, stem(name))}
        return [
            f"{self._layer.where(('datasets', name))}: there is no dataset '{name}'. {suggest(name, self.entries)}"
            for name in self.settings.datasets
            if name not in known
        ]

    def layers(self, name: str, key: str = "") -> list[Layer]:
        """From robodata.yaml, for the dataset with this file or folder name."""
        defaults = self._layer.section("defaults", is_default=True)
        aliases = [alias for alias in dict.fromkeys((stem(name), name, key)) if alias in self.settings.datasets]
        return [_KEPT, defaults, *(self._layer.section("datasets", alias) for alias in aliases)]

    def dataset(self, key: str, reset: bool = False) -> LabDataset:
        """A dataset whose raw folder is gone still has outputs, and so is not an error here."""
        check_name(key, "a dataset's partition key")
        raw = self.raw / self.entries.get(key, key)
        converted, folder = self.output / "lerobot" / key, folder_layers(raw)
        if not (folder or reset) and (archived := last_request(converted).in_folder):
            folder = [without_code(Layer(f"The dataset.yaml that {converted} remembers", archived))]
        settings = dataset_settings([*self.layers(raw.name, key), *folder])
        return LabDataset(key, raw, converted, self.output / "cropped" / key, settings, tuple(folder))
