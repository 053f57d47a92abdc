"""The files that describe a version: its card, its members' cards and licences, and its .gitignore."""

from collections import Counter, defaultdict

from robodata_pipelines.dataset.card import ALL_ATTRIBUTES, ATTRIBUTES, FEATURES, LICENSES, MEMBERS, Card
from robodata_pipelines.dataset.features import plain_number
from robodata_pipelines.dataset.metadata import INFO
from robodata_pipelines.engine.plan import VersionPlan
from robodata_pipelines.errors import counted, some
from robodata_pipelines.manifest.root import CARD
from robodata_pipelines.manifest.sharing import (
    EPISODE_NOTES,
    GITIGNORE,
    MEMBER_LIST,
    EpisodeNotes,
    dump_licenses,
    folder_of,
    gitignore,
    ignored_lines,
)
from robodata_pipelines.serialization import dump
from robodata_pipelines.splits import is_held_out


def descriptions(plan: VersionPlan) -> dict[str, bytes]:
    credits, published = plan.side_files.credits, plan.published
    files = {path: content for path, content in credits.cards.items() if path != CARD}
    files[GITIGNORE] = gitignore(ignored_lines(published.folder) if published else (), credits.ignored)
    files[CARD] = bytes(_renewed(_with_own_text(plan), plan))
    held_out = tuple(index for index, entry in enumerate(plan.entries) if is_held_out(entry.attributes))
    identities = {entry.of_rows: entry.identity for entry in plan.entries if entry.of_rows}
    if identities or held_out or plan.root.is_held_out:
        files[EPISODE_NOTES] = dump(EpisodeNotes(identities, len(plan.entries), held_out, plan.root.is_held_out))
    return files | ({MEMBER_LIST: dump_licenses(credits.licenses)} if credits.licenses else {})


def _with_own_text(plan: VersionPlan) -> Card:
    """The card that the user has edited; else the source's. Of the setting `license` and an edit, the later wins."""
    published, wanted = plan.published, plan.root.made_with.license or ""
    before = (published and published.root.made_with.license) or ""
    if published and CARD in published.extras:
        card = Card.parse((published.folder / CARD).read_bytes())
        is_later = card.license not in ("", before) and wanted in ("", before)
        return card if is_later else card.with_license(wanted)
    card = Card.parse(content) if (content := plan.side_files.credits.cards.get(CARD)) else Card.blank()
    return card.with_license(wanted) if wanted or card.license == before else card


def _renewed(card: Card, plan: VersionPlan) -> Card:
    info, frames = plan.info, plan.first_frames[-1]
    counts = f"{counted(len(plan.entries), 'episode')} and {counted(frames, 'frame')} at {plain_number(info.fps):g} fps"
    card = card.with_summary(plan.writer.name, counts, info.robot_type or "", frames)
    card = card.with_info(plan.json_files[INFO] if plan.locate else plan.published_info)
    card = card.with_tasks(list(plan.tasks), [*plan.published_tasks, *plan.side_files.credits.tasks])
    features = [[name, feature.dtype, list(feature.shape)] for name, feature in info.features.items()]
    card = card.with_table(FEATURES, features, may_add=False).without(ALL_ATTRIBUTES)
    card = card.with_table(MEMBERS, _members(plan), may_add=card.is_ours)
    return card.with_table(LICENSES, _licenses(plan)).with_table(ATTRIBUTES, _attributes(plan))


def _members(plan: VersionPlan) -> list[list[object]]:
    lengths = defaultdict(list)
    for entry in plan.entries if plan.side_files.members else ():
        lengths[plan.side_files.members[entry.member]].append(entry.length)
    return [[name, len(frames), sum(frames)] for name, frames in lengths.items()]


def _licenses(plan: VersionPlan) -> list[list[object]]:
    licenses, paths = plan.side_files.credits.licenses, [*plan.side_files.copied, *plan.side_files.credits.cards]
    folders = {name: folder_of(name) for name in licenses if any(path.startswith(folder_of(name)) for path in paths)}
    if not (folders or any(licenses.values())):
        return []
    return [[name, text or "not stated", folders.get(name, "")] for name, text in licenses.items()]


def _attributes(plan: VersionPlan) -> list[list[object]]:
    """A member may share more than the merge does, for its own episodes."""
    settings, values = plan.root.made_with, defaultdict[str, Counter[object]](Counter)
    shared = {
        member: {
            name.casefold()
            for layer in (settings, settings._folders.get(member, settings))
            for name in layer.share_attributes
        }
        for member in ("", *plan.side_files.members)
    }
    for entry in plan.entries if any(shared.values()) else ():
        for name, value in entry.attributes.items():
            if name.casefold() in shared.get(entry.member, shared[""]):
                values[name][value] += 1
    return [
        [name, counter.total(), some((f"{str(value)[:60]} ({count})" for value, count in counter.most_common()), 8)]
        for name, counter in sorted(values.items())
    ]
