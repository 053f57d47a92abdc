"""Which side files, cards and licences the next version holds: its source's, and those of its archived episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from robodata_pipelines.dataset.v2 import MODALITY
from robodata_pipelines.engine.extras import Credits, Extras
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.integrity import CONTENT_FOLDERS, Published
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.manifest.sharing import MEMBER_FOLDER, find_public_name, is_description, public_name
from robodata_pipelines.storage.location import Location


@dataclass
class SideFiles:
    """The fields are those of its `VersionPlan`. Without `locate` no source was read, and all stays as it is."""

    published: Published | None
    root: ManifestRoot
    entries: Sequence[IndexEntry]
    extras: Extras
    locate: Callable[[str], tuple[Location, str]] | None

    @cached_property
    def members(self) -> dict[str, str]:
        """The public name of each member that has episodes here. Empty unless this is a merge."""
        names = dict.fromkeys(entry.member for entry in self.entries if self.root.operation == "merge")
        return {name: self.extras.members.get(name) or self._earlier_public_name(name) for name in names}

    def _earlier_public_name(self, member: str) -> str:
        """Where an older release has left no record, any name may have been joined from those of folders."""
        origins = (*self.root.origins, *(self.published.root.origins if self.published else ()))
        folders = (origin.place.rpartition("/")[2] for origin in origins if origin.member == member)
        folder = next(folders, member.rpartition("_")[2])
        return find_public_name(member, self._published_credits.licenses) or public_name(member, folder)

    @cached_property
    def archived(self) -> set[str]:
        """The members, or '' outside a merge, with episodes that only the published version can tell about."""
        unread = {public for name, public in self.members.items() if name not in self.extras.members}
        if not self.locate:
            return {"", *unread}
        return unread | {self.members.get(entry.member, "") for entry in self.entries if entry.missing}

    def _owner(self, path: str) -> str:
        """The member that a side file came with; '' outside a merge."""
        return path.split("/")[2] if self.members and path.startswith(MEMBER_FOLDER) else ""

    def _is_used(self, member: str) -> bool:
        return not (member and self.members) or member in self.members.values()

    @cached_property
    def published_paths(self) -> set[str]:
        files = self.published.root.files if self.published else {}
        copied = (path for path, file in files.items() if file.content and not path.startswith(CONTENT_FOLDERS))
        return {path for path in copied if not is_description(path)}

    @cached_property
    def copied(self) -> dict[str, tuple[Location, str]]:
        """Those that are copied, by their paths: where each lies now, and its checksum.

        Archived episodes keep those that came with them. A user's own file of the same name wins.
        """
        published, files = self.published, {}
        for path in sorted(self.published_paths - {MODALITY, *self.extras.made_files}):
            if published and self._owner(path) in self.archived and published.is_intact(path):
                files[path] = published.folder / path, published.root.files[path].checksum
        for path, file in self.extras.files.items():
            if self.locate and self._is_used(self._owner(path)) and not (published and path in published.extras):
                files[path] = self.locate(file.alias)
        return files

    @cached_property
    def _published_credits(self) -> Credits:
        return Credits.read(self.published.folder, [*self.published.root.files]) if self.published else Credits()

    @cached_property
    def credits(self) -> Credits:
        """Those of the members that have episodes here. Archived episodes keep those that came with them."""
        given, old = self.extras.credits, self._published_credits if self.archived else Credits()
        cards = {path: card for path, card in old.cards.items() if self._owner(path) in self.archived} | given.cards
        licenses = dict.fromkeys(self.members.values(), "") | given.licenses
        for name, text in old.licenses.items():
            if not self.members or name.partition("/")[0] in self.archived:
                licenses[name] = licenses.get(name) or text
        return replace(
            given,
            cards={path: card for path, card in cards.items() if self._is_used(self._owner(path))},
            licenses={name: text for name, text in sorted(licenses.items()) if self._is_used(name.partition("/")[0])},
        )
