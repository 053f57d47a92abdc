"""The versions that a dataset keeps, by their ids and pins. A damaged one is named, and hinders no other."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.manifest.root import MANIFEST, MANIFEST_FOLDER, DamagedManifestError, ManifestRoot
from robodata_pipelines.manifest.snapshot import not_published, read_root
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root, open_store


@dataclass(frozen=True)
class SoundVersion:
    """A version at its root, before its episodes are read."""

    root: Location
    id: str
    long_id: str
    time: float
    pins: list[str]


@dataclass(frozen=True)
class DamagedVersion:
    """A version whose manifest is not as it was written, so that its id is unknown."""

    root: Location
    pins: list[str]

    @property
    def name(self) -> str:
        return self.pins[0] if self.pins else self.root.name

    @property
    def message(self) -> str:
        subject = f"the pin {some(map(repr, self.pins))}" if self.pins else f"the version {self.name}"
        remedy = "Restore it from a backup" + ", or remove the pin with `robodata unpin`" * bool(self.pins)
        return f"The manifest of {subject} is damaged, in {self.root}. {remedy}."


class KeptVersions:
    """The current version, the older ones and the pinned ones."""

    def __init__(self, dataset: Location) -> None:
        self.dataset, self.current, store = dataset, current_root(dataset), open_store(dataset)
        self._folders, pins_at, versions = store.kept(), defaultdict(list), dict[str, SoundVersion]()
        if not (self._folders or (self.current / MANIFEST).exists()):
            raise not_published(self.current)
        for name, root in sorted(store.pins().items()):
            pins_at[root].append(name)
        self.damaged: list[DamagedVersion] = []
        for root in dict.fromkeys((self.current, *self._folders.values())):
            if manifest := _sound_manifest(root):
                # On a disk, a pin is a folder of its own, with the same manifest as its version.
                checksum = (root / MANIFEST).checksum()
                version = SoundVersion(root, manifest.version, f"{manifest.version}-{checksum[:6]}", manifest.time, [])
                versions.setdefault(checksum, version).pins.extend(pins_at[root])
            # A build may have pruned it meanwhile.
            elif pins_at[root] or root.exists():
                self.damaged.append(DamagedVersion(root, pins_at[root]))
        uses = Counter(version.id for version in versions.values())
        ordered = sorted(versions.values(), key=lambda version: (version.root != self.current, -version.time))
        self.sound = {version.long_id if uses[version.id] > 1 else version.id: version for version in ordered}
        """Newest first, by id: the short one, unless several share it."""
        self.warnings = [version.message for version in self.damaged]

    def find(self, name: str) -> tuple[Location, list[str]]:
        """The root with this pin's name, folder's name or id; and the warnings."""
        root = self._folders.get(name)
        for damaged in self.damaged:
            if damaged.root == root or damaged.name == name:
                raise RobodataError(damaged.message)
        if root:
            return root, self.warnings
        ids = [key for key, version in self.sound.items() if name in (version.long_id, version.id)]
        if not ids:
            valid = [*self.sound, *(pin for version in self.sound.values() for pin in version.pins)]
            unknown = f"{self.dataset} has no version or pin '{name}'."
            raise RobodataError(" ".join((unknown, suggest(name, valid), *self.warnings)))
        shared = (
            f"{len(ids)} kept versions have the id {name}, and their statistics may differ. This is the newest, "
            f"{ids[0]}. For another, give its whole id: {some(ids[1:])}."
        )
        return self.sound[ids[0]].root, [shared] * bool(ids[1:]) + self.warnings


def _sound_manifest(root: Location) -> ManifestRoot | None:
    """None if any file of it is damaged or missing. The index does not count, since the others give it."""
    try:
        if manifest := read_root(root):
            for path in manifest.files:
                if path.startswith(MANIFEST_FOLDER) and path != manifest.index:
                    manifest.read(root, path)
    except DamagedManifestError:
        return None
    return manifest
