"""What the published manifests know of a source's episodes, for the source to go on from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.settings.options import DatasetSettings


@dataclass(frozen=True)
class EarlierBuilds:
    """A merge with a holdout has two `roots`. For one of its members, `prefix` is what that one's names start with."""

    roots: Sequence[ManifestRoot] = ()
    entries: Sequence[IndexEntry] = ()
    identities: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Both as a manifest has them."""
    unconfirmed: Mapping[str, str] = field(default_factory=dict)
    """By name: the identities that an older release has stored, and that no build has compared since."""
    prefix: str = ""

    @classmethod
    def of(cls, roots: Sequence[ManifestRoot], entries: Sequence[IndexEntry] = ()) -> Self:
        dropped = (episode for root in roots if root.schema.has_old_recipes for episode in root.reviewed.dropped)
        unconfirmed = {episode.source: episode.identity for episode in dropped if episode.identity}
        unconfirmed |= {old.source: old.identity for old in entries if old.identity and not (old.key or old.missing)}
        identities = {recorded: stored for root in roots for recorded, stored in root.identities.items()}
        aliases = {content: identity for root in roots for content, identity in root.aliases.items()}
        return cls(roots, entries, identities, aliases, unconfirmed)

    def of_member(self, name: str) -> Self:
        prefix, stored = f"{name}/", self.unconfirmed.items()
        unconfirmed = {source.removeprefix(prefix): old for source, old in stored if source.startswith(prefix)}
        return replace(self, unconfirmed=unconfirmed, prefix=prefix)

    @property
    def settings(self) -> DatasetSettings | None:
        return self.roots[0].made_with.at(self.prefix.rstrip("/")) if self.roots else None

    @property
    def is_upgrade(self) -> bool:
        """Whether an older release did the last build."""
        return any(root.schema.has_old_recipes for root in self.roots)

    @property
    def was_reviewed(self) -> bool:
        """Whether a review had dropped, cut or labelled episodes, which are then to be known again."""
        return any(root.reviewed.dropped or root.review_labels for root in self.roots)

    def names(self) -> Iterator[str]:
        """Of all episodes that are published, archived ones too, that were left out, or that have lately vanished."""
        names = [entry.name for entry in self.entries]
        for root in self.roots:
            names += [*root.left_out, *(episode.source for episode in root.vanished)]
        return (name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix))
