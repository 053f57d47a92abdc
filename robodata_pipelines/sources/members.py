"""The members of a merge, and the names that their episodes have in it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.guards import fault_of, refuse_if_strict
from robodata_pipelines.engine.source import ListedEpisode, SourceContext, SourceEpisodes
from robodata_pipelines.errors import introduced
from robodata_pipelines.manifest.root import PublishedSchema
from robodata_pipelines.recordings.mapping.rates import refuse_relabelling
from robodata_pipelines.remarks import Level, Remark, concerned, reasons
from robodata_pipelines.sources.folder import FolderSource
from robodata_pipelines.storage.location import Location

Members = Mapping[str, SourceEpisodes]


@dataclass(frozen=True)
class Member:
    """One source of a merge. `home` is where it was converted to, if `source` reads a crop of that."""

    name: str
    source: FolderSource
    home: Location | None = None
    weight: float = 1


class MemberNames:
    """A member's episode is named by its recording, if it is from one of our datasets and no other shares that."""

    def __init__(self, member: str, episodes: Sequence[ListedEpisode]) -> None:
        originals = {episode.source: episode.original for episode in episodes if episode.original}
        uses = Counter(originals.values())
        self.member, self._originals = member, {source: name for source, name in originals.items() if uses[name] == 1}

    def __call__(self, source: str) -> str:
        return f"{self.member}/{self._originals.get(source, source)}"

    def listed(self, episode: ListedEpisode) -> ListedEpisode:
        source = self(episode.source)
        recording = source if episode.recording == episode.source else self(episode.recording)
        return episode._replace(source=source, recording=recording, original=episode.original and source)

    def opened(self, episode: Episode) -> Episode:
        lineage = replace(episode.lineage, member=self.member)
        return replace(episode, source=self(episode.source), recording=self(episode.recording), lineage=lineage)

    def remark(self, remark: Remark) -> Remark:
        whole = () if remark.level == Level.WAITING else (self.member,)
        return replace(remark, episodes=tuple(map(self, remark.episodes)) or whole)


def list_member(member: Member, context: SourceContext) -> SourceEpisodes:
    schema = context.schema.members.get(member.name, PublishedSchema())
    schema = replace(schema, default_quality=context.schema.default_quality)
    with introduced(f"In the member {member.name}"):
        cache = context.cache.of_member(member.name)
        listed = member.source.list_episodes(
            replace(context, schema=schema, cache=cache, earlier=context.earlier.of_member(member.name))
        )
        refuse_if_strict(listed.settings, listed.remarks)
        if not listed.ready and reasons(listed.remarks) and not concerned(listed.remarks, Level.WAITING):
            raise fault_of(listed.remarks)(f"no episode can be used, so nothing was merged. {reasons(listed.remarks)}")
        if listed.ready and any("fps" in layer.values for layer in member.source.settings._above):
            _check_rate(member, listed)
    return listed


def _check_rate(member: Member, listed: SourceEpisodes) -> None:
    """Whoever gives a member the merge's rate most likely wants it resampled. Only pairing by time does that."""
    for raw in (episode.raw for episode in member.source.inner.mapped([]).plan.episodes):
        settings = listed.settings.at(raw.recording)
        if not (raw.facts.fps and settings.fps) or settings.relabel_fps or any(each.timing for each in raw.streams):
            continue
        refuse_relabelling(float(Fraction(raw.facts.fps)), float(settings.fps))
