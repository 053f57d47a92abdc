"""Gives a source's episodes the labels of a review, and cuts them into the pieces that it keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import ListedEpisode, State
from robodata_pipelines.engine.subtasks import subtask_runs, with_subtasks_as_tasks
from robodata_pipelines.errors import counted
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import SLACK_SECONDS, Dropped, Timeline
from robodata_pipelines.recordings.mapping.plan import PlannedEpisode, runs_within
from robodata_pipelines.recordings.mapping.selection import check_where, is_wanted
from robodata_pipelines.recordings.model import Facts, RawEpisode
from robodata_pipelines.recordings.row_map import Piece
from robodata_pipelines.remarks import Remark, notice, warning
from robodata_pipelines.settings.decisions import Decision, Review
from robodata_pipelines.settings.labels import RATING, Labels, piece_name, shown, uncut_name
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.sources.review import as_dropped


class Changed(NamedTuple):
    """An episode as it is listed now, the source that it had before, and which of those frames it has, if not all."""

    listed: ListedEpisode
    uncut: str
    piece: Piece | None


@dataclass
class Cuts:
    """With `selects`, `where` has not been asked about the ratings yet. The other fields are what `applied` finds."""

    review: Review
    settings: DatasetSettings
    selects: bool
    changed: dict[str, Changed] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    mistakes: dict[str, str] = field(default_factory=dict)
    used: set[tuple[str, str]] = field(default_factory=set)
    unwanted: list[Dropped] = field(default_factory=list)

    def applied(self, episodes: Sequence[ListedEpisode]) -> list[ListedEpisode]:
        decided = self._decided(episodes) if any(decision.has_labels for decision in self.review.decisions) else {}
        labelled = [_with_labels(each, decided[each.source]) if each.source in decided else each for each in episodes]
        listed = []
        for before, episode in zip(episodes, self._selected(labelled) if self.selects else labelled, strict=True):
            if episode.labels and episode.state is State.READY:
                pieces = list(self._pieces(episode, before.labels))
                self.changed |= {piece.listed.source: piece for piece in pieces}
                listed += [piece.listed for piece in pieces] or [_left_out(episode)]
            else:
                listed.append(episode)
        return listed

    def planned(self, source: str, uncut: PlannedEpisode) -> PlannedEpisode:
        piece = self.changed[source].piece if source in self.changed else None
        return replace(uncut.within(piece.frames), piece=piece) if piece else uncut

    def opened(self, source: str, episode: Episode) -> Episode:
        if source not in self.changed:
            return episode
        listed = self.changed[source].listed
        lineage = replace(episode.lineage, identity=listed.identity, original=listed.original, labels=listed.labels)
        return replace(episode, source=source, attributes=listed.attributes, lineage=lineage)

    def _decided(self, episodes: Sequence[ListedEpisode]) -> dict[str, Labels]:
        ready, decided = {each.source: each for each in episodes if each.state is State.READY}, dict[str, Labels]()
        for decision, names in self.review.matches({episode.source: episode.identity for episode in episodes}):
            meant = [ready[name] for name in names if name in ready] if decision.has_labels else []
            faults = [fault_in(decision, episode.timeline) for episode in meant if episode.timeline]
            is_of_more = len(names) > 1 or bool(decision.content)
            if meant and decision.labels.has_times and is_of_more and _are_parts(decision, meant):
                cause = f"'{decision.source}' has times, but is cut into {counted(len(names), 'episode')}"
                remedy = f"Name one, such as '{names[0]}', and count from its start."
                faults = [f"{decision.where}: {cause}. {remedy}"]
            for fault in filter(None, faults[:1]):
                self.mistakes[f"times {decision.where}"] = fault
                self.remarks.append(warning("bad_times", fault))
            for name in (episode.source for episode in meant if not any(faults)):
                decided[name] = decision.labels.over(decided[name]) if name in decided else decision.labels
        return decided

    def _selected(self, episodes: Sequence[ListedEpisode]) -> list[ListedEpisode]:
        raws = {
            each.source: RawEpisode(each.source, "", "", (), "", Facts(attributes=each.attributes))
            for each in episodes
            if each.state is State.READY
        }
        layers = self.settings, *self.settings._folders.values()
        decided = {name.casefold() for layer in layers for name in layer.where} - {RATING}
        self.remarks += check_where(list(raws.values()), self.settings, decided)
        ratings = {str(raw.facts.attributes[RATING]) for raw in raws.values() if RATING in raw.facts.attributes}
        self.used |= {entry for value in ratings for entry in (("attribute", RATING), (f"where {RATING}", value))}
        unwanted = {source for source, raw in raws.items() if not is_wanted(raw, self.settings)}
        self.unwanted += [as_dropped(each) for each in episodes if each.source in unwanted]
        if unwanted:
            text = f"`where` leaves out {counted(len(unwanted), 'episode')} by their rating."
            self.remarks.append(notice("excluded", text, sorted(unwanted)))
        return [_left_out(each) if each.source in unwanted else each for each in episodes]

    def _pieces(self, episode: ListedEpisode, built: Labels) -> Iterator[Changed]:
        """`built` are the labels that its source has followed already."""
        timeline, labels, length = episode.timeline, episode.labels, episode.length
        if not timeline:
            yield Changed(episode, episode.source, None)
            return
        if labels.subtasks and "task" in self.settings.at(episode.recording).subtasks_as:
            tasks = with_subtasks_as_tasks(episode.tasks, subtask_runs(labels.subtasks, timeline, length))
            episode = episode._replace(tasks=tasks)
        spans = (range(timeline.frame(start, length), timeline.frame(end, length)) for start, end in labels.ranges)
        kept = {
            number: frames for number, frames in enumerate(spans if labels.ranges else [range(length)], 1) if frames
        }
        # A piece of a built dataset has only some of the frames that the ranges speak of.
        if len(kept) < len(labels.ranges) and not built.ranges and not (episode.original and ":" in episode.source):
            text = "`ranges` keeps a part of it that has no frame, as after `trim`. That part gives no episode."
            self.remarks.append(warning("empty_range", text, [episode.source]))
        bounds = pairwise([0, *(frames.start for frames in list(kept.values())[1:]), length])
        for (number, frames), owned in zip(kept.items(), bounds, strict=False):
            piece = Piece(frames, range(*owned), length) if len(frames) < length else None
            listed = episode._replace(
                key=fingerprint(episode.key, repr(labels), repr(piece))[:16],
                length=len(frames),
                tasks=runs_within(episode.tasks, frames),
                timeline=timeline.of(frames),
            )
            if len(kept) > 1:
                original = episode.original and piece_name(uncut_name(episode.original), number)
                listed = listed._replace(source=piece_name(episode.source, number), original=original)
            yield Changed(listed, episode.source, piece)


def _left_out(episode: ListedEpisode) -> ListedEpisode:
    """With its key, a merge would take it for dropped, and leave out its copies in other members too."""
    return episode._replace(state=State.EXCLUDED, key="")


def _with_labels(episode: ListedEpisode, labels: Labels) -> ListedEpisode:
    attributes = episode.attributes
    if labels.rating:
        attributes = {name: attributes[name] for name in attributes if name.casefold() != RATING}
        attributes[RATING] = labels.rating
    return episode._replace(labels=labels.over(episode.labels), attributes=attributes)


def _are_parts(decision: Decision, episodes: Sequence[ListedEpisode]) -> bool:
    """Whether it names a recording, of which these are parts that each count their seconds from their own start."""
    identities = {episode.identity for episode in episodes} | ({decision.content} if decision.content else set())
    return episodes[0].source.startswith(f"{decision.name}:") and len(identities) > 1


def fault_in(decision: Decision, timeline: Timeline) -> str:
    """A sentence on the first of its times that lies outside the episode, if any does. An end may be a frame late."""
    times = [(f"the range {shown(span)}", span) for span in decision.ranges]
    times += [(f"{shown(span)} of the mark '{name}'", span) for name, spans in decision.marks for span in spans]
    times += [(f"the subtask '{text}' at {at:g} s", (at, at)) for at, text in decision.subtasks or ()]
    for what, (start, end) in times:
        if end > timeline.seconds + timeline.step + SLACK_SECONDS or timeline.seconds <= start < end:
            cause = f"{what} lies outside the episode, which lasts {timeline.seconds:.6g} s"
            return f"{decision.where}: {cause}. Give seconds from its start, as it was recorded."
    return ""
