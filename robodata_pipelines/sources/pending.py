"""The decisions and exclusions that were made where a built dataset came from, and that it does not follow yet."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from robodata_pipelines.engine.earlier import EarlierBuilds
from robodata_pipelines.errors import introduced, some
from robodata_pipelines.manifest.index import IndexEntry
from robodata_pipelines.manifest.records import BY_INDEX, Dropped
from robodata_pipelines.manifest.snapshot import Snapshot
from robodata_pipelines.recordings.discovery import Listing, discover
from robodata_pipelines.recordings.formats import ending
from robodata_pipelines.recordings.mapping.selection import entries_naming
from robodata_pipelines.recordings.model import RawEpisode
from robodata_pipelines.remarks import Remark, notice, warning
from robodata_pipelines.settings.decisions import REVIEW, Decision, Review
from robodata_pipelines.settings.folders_above import decisions_above, files_above, with_exclusions_above
from robodata_pipelines.settings.labels import NO_LABELS, piece_name, uncut_name
from robodata_pipelines.settings.layers import dataset_settings, folder_layers
from robodata_pipelines.settings.subfolders import with_subfolders
from robodata_pipelines.sources.upstream import Link, chain, options_for
from robodata_pipelines.storage.location import Location
from robodata_pipelines.storage.places import current_root


@dataclass
class Pending:
    """The `decisions` name episodes as the dataset does. `mistakes` are as a source's episodes have them."""

    decisions: list[Decision] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    mistakes: dict[str, str] = field(default_factory=dict)


def pending_for(dataset: Location, snapshot: Snapshot, earlier: EarlierBuilds) -> Pending:
    root, entries, pending = snapshot.root, snapshot.entries, Pending()
    names = list(_names(entries))
    # The number of a dropped episode has passed to another.
    taken = set(map(uncut_name, filter(_is_number, names))) if root.reviewed.dropped else ()
    dropped = {old.source + " (dropped)" * (old.source in taken): old.identity for old in root.reviewed.dropped}
    identities = dropped | {name: entry.identity for name, entry in zip(names, entries, strict=True)}
    own, *links = chain(dataset, root, options_for(dataset))
    found, unseen = list[Decision](), [origin.place for origin in root.origins] if own.is_first else []
    for link in reversed(links):
        with introduced(f"{dataset} is made from {link.place}"):
            if isinstance(link.place, str):
                review, unseen = Review(), [*unseen, link.place]
            elif not link.place.exists():
                above = files_above(link.place, is_recording=bool(ending(link.place.name)))
                review, unseen = Review([*decisions_above(above)]), [*unseen, str(link.place)]
            else:
                review = _review_at(link, link.place, identities, earlier, pending)
            made = next((each for each in links if each.root and each.root is link.made), None)
            review = _by_content(review, made, link.prefix) if made and not link.root else review
        found += (review.below(link.prefix[:-1]) if link.prefix else review).decisions
    review = Review(found).translated(root.identities | root.aliases)
    decided = review.by_episode(identities) if found else {}
    if unseen:
        text = f"{dataset} is made from {some(unseen, 3)}, which cannot be looked at from here. If you have reviewed"
        pending.remarks.append(notice("unchecked_review", f"{text} that since, first build the dataset again."))
        decided = _as_before(names, entries, earlier) | decided
    elif back := [name for name in dropped if name not in decided or decided[name].decision != "drop"]:
        text = f"No review drops it now, but {dataset} does not have it yet. First build that again."
        pending.remarks.append(warning("undropped", text, back))
    if not unseen and (
        stale := [name for name, entry in zip(names, entries, strict=True) if _is_taken_back(entry, decided.get(name))]
    ):
        text = f"A review has taken back a cut or a label, but {dataset} still has it. First build that again."
        pending.remarks.append(warning("undropped", text, stale))
    # Each is handed on by itself, so that a fault is told with its own line.
    labelled = defaultdict(list)
    for decision, matched in review.matches(identities) if found else ():
        for name in matched if decision.has_labels else ():
            labelled[name].append(decision)
    for index, name in enumerate(names) if decided else ():
        entry, decision = entries[index], decided.get(name, Decision(name))
        task = "" if entry.tasks == ((decision.task, entry.length),) else decision.task
        if task or decision.decision == "drop":
            pending.decisions.append(
                Decision(f"episode {index}", decision.decision, "", task, entry.identity, file=REVIEW)
            )
        for each in labelled.get(name, [decision]) if decision.labels.over(entry.labels) != entry.labels else ():
            handed = Decision(f"episode {index}", content=entry.identity, file=REVIEW, where=each.where)
            pending.decisions.append(handed.with_labels(each.labels))
    # These may be about episodes that only the output has by now.
    unmatched = (decision for decision, matched in review.matches(identities) if not matched) if found else ()
    for decision in unmatched:
        if not decision.only_this_copy and (decision.content or not BY_INDEX.fullmatch(decision.source)):
            name = f"#{decision.name}" if decision.content else decision.name
            pending.decisions.append(replace(decision, source=name, file=REVIEW, down=""))
    return pending


def _names(entries: Sequence[IndexEntry]) -> Iterator[str]:
    """As a review further up may know them."""
    firsts: dict[tuple[str, str], str] = {}
    for index, entry in enumerate(entries):
        # Where an episode has only a number, that is of the build before. Further up it means another.
        name = f"#{entry.name}" if entry.original and BY_INDEX.fullmatch(entry.name) else entry.name
        # Pieces that a later build has numbered still share their decisions.
        if len(entry.labels.ranges) > 1 and name == uncut_name(name) and _is_number(entry.name):
            name = piece_name(firsts.setdefault((entry.member, entry.identity), name), index)
        yield name


def _is_taken_back(entry: IndexEntry, decision: Decision | None) -> bool:
    """Whether only its own build can give an episode the labels, or the frames, that the review wants now."""
    built, now = entry.labels, decision.labels if decision else NO_LABELS
    if not built or entry.missing:
        return False
    kept = built.ranges or [(0, float("inf"))]
    return now.over(built) != now or not all(any(a <= start and end <= b for a, b in kept) for start, end in now.ranges)


def _review_at(
    link: Link, place: Location, identities: Mapping[str, str], earlier: EarlierBuilds, pending: Pending
) -> Review:
    if link.root:
        return _by_recorded_names(place)
    listing = discover(
        current_root(place), link.made.made_with.at(link.prefix[:-1]).episode_folders if link.made else ""
    )
    review = listing.review()
    if typed := [decision for decision in review.decisions if decision.is_typed and decision.is_change]:
        names = (name.removeprefix(link.prefix) for name in (*identities, *earlier.names()))
        pending.mistakes |= _mistyped(link, listing, typed, names)
    own = {name.removeprefix(link.prefix): known for name, known in identities.items() if name.startswith(link.prefix)}
    return Review([*review.decisions, *_excluded(link, listing, own)])


def _is_number(name: str) -> bool:
    return bool(BY_INDEX.fullmatch(name.rpartition("/")[2]))


def _by_content(review: Review, made: Link, prefix: str) -> Review:
    """A typed number holds only in the dataset that is `made` from its source, since later builds count anew."""
    numbered = [decision for decision in review.decisions if not decision.content and _is_number(decision.source)]
    if not numbered or isinstance(made.place, str):
        return review
    snapshot, member = Snapshot.require(current_root(made.place)), prefix.removeprefix(made.prefix)
    known: list[IndexEntry | Dropped] = [*snapshot.root.reviewed.dropped, *snapshot.entries]
    own = {old.source.removeprefix(member): old.identity for old in known if old.source.startswith(member)}
    contents = {decision: sorted({own[name] for name in names}) for decision, names in Review(numbered).matches(own)}
    pairs = ((each, content) for each in review.decisions for content in contents.get(each, [each.content]))
    return Review([replace(each, content=content) for each, content in pairs])


def _by_recorded_names(dataset: Location) -> Review:
    """The review.yaml inside one of our datasets."""
    review = Review.read(folder := current_root(dataset), [REVIEW])
    entries = Snapshot.require(folder).entries if review.decisions else ()
    numbered = {f"episode {index}": entry for index, entry in enumerate(entries)}
    pairs = ((decision, numbered.get(decision.source)) for decision in review.decisions)
    return Review([replace(each, source=old.name, content=old.identity) if old else each for each, old in pairs])


def by_numbers(review: Review, entries: Sequence[IndexEntry]) -> Review:
    """For a review that may name the episodes of one of our datasets by their recordings."""
    numbers = {entry.name: index for index, entry in enumerate(entries) if review.decisions and entry.recording}
    indices = defaultdict(list)
    for name, index in numbers.items():
        for alias in () if BY_INDEX.fullmatch(name) else {name, uncut_name(name)}:
            indices[alias].append(f"episode {index}")
    return Review(
        [replace(each, source=name) for each in review.decisions for name in indices.get(each.source, [each.source])]
    )


def _mistyped(link: Link, listing: Listing, typed: Sequence[Decision], episodes: Iterable[str]) -> dict[str, str]:
    """Entries that the last build has not seen, and that name neither a recording nor one of these `episodes`."""
    if not link.made or link.made.schema.has_old_recipes or listing.lerobot_roots:
        return {}
    schema = link.made.schema
    named = {entry for each in (schema, *schema.members.values()) for entry in each.named}
    files = [replace(decision, source=decision.source.partition(":")[0]) for decision in typed]
    paths = (
        *(recording.path for recording in listing.recordings),
        *(uncut_name(name).partition(":")[0] for name in episodes),
    )
    matches = Review(files).matches(dict.fromkeys(paths, ""))
    return {
        f"review {link.prefix}{decision.name}": f"{listing.folder / decision.file}, line {decision.lines.start + 1}, "
        f"names no recording with '{decision.source}'. Correct it, or first build again what is made from that folder."
        for decision, (_, names) in zip(typed, matches, strict=True)
        if not names and f"review {decision.name}" not in named
    }


def _excluded(link: Link, listing: Listing, identities: Mapping[str, str]) -> Iterator[Decision]:
    """What the dataset.yaml files leave out now, and did not at the last build."""
    if not link.made or listing.lerobot_roots or link.made.schema.ignored or link.made.request.replaces_exclude:
        return
    settings = with_exclusions_above(dataset_settings(folder_layers(listing.folder)), listing.above)
    paths = [recording.path for recording in listing.recordings]
    settings = with_subfolders(settings, listing.folder, listing.files, paths)
    if any(layer.exclude for layer in (settings, *settings._folders.values())):
        present = set(paths)
        for name, identity in identities.items():
            uncut = uncut_name(name)
            recording, _, label = (uncut, "", "") if uncut in present else uncut.rpartition(":")
            if recording in present and entries_naming("exclude", RawEpisode(recording, label, "", (), ""), settings):
                yield Decision(name, "drop", content=identity, only_this_copy=True, file=REVIEW)


def _as_before(names: Sequence[str], entries: Sequence[IndexEntry], earlier: EarlierBuilds) -> dict[str, Decision]:
    """What the output has followed stands while the review cannot be read."""
    reviews = [root.reviewed for root in earlier.roots]
    dropped = {old.identity for reviewed in reviews for old in reviewed.dropped}
    corrected = {name for reviewed in reviews for name in reviewed.corrected}
    labels = {old.identity: old.labels for old in earlier.entries if old.labels}
    if not (dropped or corrected or labels):
        return {}
    tasks = {old.identity: old.tasks[0][0] for old in earlier.entries if old.name in corrected}
    # A copy of a dropped episode may have been kept.
    published = {(old.name, old.identity) for old in earlier.entries if old.identity in dropped}
    decided = {}
    for name, entry in zip(names, entries, strict=True):
        is_dropped = entry.identity in dropped and (earlier.prefix + entry.name, entry.identity) not in published
        if entry.identity and (is_dropped or entry.identity in tasks or entry.identity in labels):
            decision = Decision(name, "drop" * is_dropped, task=tasks.get(entry.identity, ""))
            decided[name] = decision.with_labels(entry.labels.over(labels.get(entry.identity, NO_LABELS)))
    return decided
