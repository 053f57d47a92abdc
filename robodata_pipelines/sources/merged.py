"""Episodes from several sources, the members of a merge. Each is named by its member and its source there."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from robodata_pipelines.dataset.features import Feature, task_columns
from robodata_pipelines.dataset.labels import without_labels
from robodata_pipelines.dataset.masks import is_mask, masks_among
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.reader import declared_features
from robodata_pipelines.engine.episodes import Episode
from robodata_pipelines.engine.source import ListedEpisode, Source, SourceContext, SourceEpisodes, State
from robodata_pipelines.errors import RobodataError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import Reviewed
from robodata_pipelines.manifest.root import Origin, PublishedSchema
from robodata_pipelines.manifest.sharing import public_name
from robodata_pipelines.recordings.mapping.rewording import joined_wordings
from robodata_pipelines.recordings.mapping.selection import unknown_attribute, unused_values
from robodata_pipelines.remarks import Level, Remark, about, concerned, notice, warning
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.labels import repeated_name
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import Bounds, Modality, RelativeActions, is_measured
from robodata_pipelines.sources.agreement import Filling, agree, check_filling
from robodata_pipelines.sources.choosing import chosen
from robodata_pipelines.sources.duplicates import Duplicates
from robodata_pipelines.sources.joint_evidence import refuse_other_orders, refuse_other_units
from robodata_pipelines.sources.joint_ranges import measure_ranges, with_archived
from robodata_pipelines.sources.labels import with_labels
from robodata_pipelines.sources.members import Member, MemberNames, Members, list_member
from robodata_pipelines.sources.side_files import as_member, merged_extras
from robodata_pipelines.sources.side_tables import TASK_NUMBERS
from robodata_pipelines.sources.smoothness import Measured
from robodata_pipelines.splits import SPLIT
from robodata_pipelines.steps.conform import conformed
from robodata_pipelines.steps.fill import filled
from robodata_pipelines.steps.language import with_one_language_type
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

_ORDERS, _FILLED = "orders of joints", "filled features"
"""Choices of the merge's own."""


def published_fill(schema: PublishedSchema) -> Filling:
    return tuple(json.loads(schema.choices.get(_FILLED, "[]")))


class MergeSource(Source):
    """`settings` are those that the members share. With `only_compares`, what is published is not judged again."""

    def __init__(
        self,
        members: Sequence[Member],
        name: str,
        settings: DatasetSettings,
        fill: Filling,
        only_compares: bool = False,
    ) -> None:
        super().__init__(members[0].source.location, name, settings)
        self.members, self._fill, self._only_compares = members, fill, only_compares
        self.repeats = Counter[str]()
        """By merged source: its repeats in a member that is itself a weighted merge. As of the last listing."""
        self._opened: dict[str, Episode] = {}
        """By merged source: the episode as its member has opened it."""

    def __str__(self) -> str:
        return f"the merge of {some(member.name for member in self.members)}"

    @property
    def locations(self) -> list[Location]:
        return [member.source.location for member in self.members]

    def origins(self, output: Location, state: str) -> list[Origin]:
        homes = {member.name: member.home.seen_from(output) for member in self.members if member.home}
        return [
            Origin(member.source.location.seen_from(output), state, member.name, homes.get(member.name, ""))
            for member in self.members
        ]

    def reopen(self) -> bool:
        return any([member.source.reopen() for member in self.members])  # noqa: C419 (each has to be asked)

    def verify_files(self, episodes: Sequence[Episode], workers: Workers) -> None:
        for member, opened in self._by_member(episodes):
            member.source.verify_files(list(opened.values()), workers)

    def changed(self, episodes: Collection[Episode], workers: Workers) -> dict[str, bool]:
        changed: dict[str, bool] = {}
        for member, opened in self._by_member(episodes):
            now = member.source.changed(opened.values(), workers)
            changed |= {name: now[episode.source] for name, episode in opened.items() if episode.source in now}
        return changed

    def _by_member(self, episodes: Collection[Episode]) -> Iterator[tuple[Member, dict[str, Episode]]]:
        groups: dict[str, dict[str, Episode]] = defaultdict(dict)
        for episode in episodes:
            groups[episode.lineage.member][episode.source] = self._opened[episode.source]
        return ((member, groups[member.name]) for member in self.members if member.name in groups)

    def _open(self, members: Members, names: Mapping[str, MemberNames], sources: Sequence[str]) -> list[Episode]:
        wanted, episodes = set(sources), {}
        for member, listed in members.items():
            of_member = [episode.source for episode in listed.ready if names[member](episode.source) in wanted]
            for episode in listed.open(of_member) if of_member else ():
                named = names[member].opened(episode)
                episodes[named.source], self._opened[named.source] = named, episode
        return [episodes[source] for source in sources]

    def list_episodes(self, context: SourceContext) -> SourceEpisodes:
        self.repeats.clear()
        members = {each.name: self._without_repeats(each.name, list_member(each, context)) for each in self.members}
        ready = {name: listed for name, listed in members.items() if listed.ready}
        self._check_shared(list(members.values()), is_complete=len(ready) == len(members))
        _check_places(ready)
        names = {name: MemberNames(name, listed.episodes) for name, listed in members.items()}
        if not ready:
            return self._joined(members, names, context.schema)
        choices = {key: json.loads(context.schema.choices.get(key, "null")) for key in (_ORDERS, TASK_NUMBERS)}
        united = with_labels(members, context, self._archived(members, names, context))
        ready = united.members
        infos = {name: listed.info for name, listed in ready.items()}
        kept = self._published_features(ready, members, context)
        features = agree(infos, choices[_ORDERS] or {}, self._fill, kept)
        if len(ready) == len(members) and not (kept or self._only_compares):
            check_filling(self._fill, features)
        pictures = {name: form for listed in ready.values() for name, form in listed.pictures.items()}
        own, ready = ready, {name: filled(listed, features, pictures) for name, listed in ready.items()}
        numbers = {name: feature for name, feature in features.items() if feature.is_number}
        orders = {name: feature.dimensions for name, feature in numbers.items() if feature.dimensions}
        tasks = [*(choices[TASK_NUMBERS] or ()), *(text for listed in ready.values() for text in listed.tasks)]
        tasks = list(dict.fromkeys(tasks)) if task_columns(features) else []
        public = {each.name: public_name(each.name, each.source.location.name) for each in self.members}
        settings = self.settings
        fitted = {name: conformed(as_member(ready[name], public[name]), features, tasks) for name in ready}
        fitted = {name: with_one_language_type(listed) for name, listed in fitted.items()}
        if not self._only_compares:
            self._check_values(own, fitted, features, context)
        duplicates = Duplicates(
            {each.name: each for each in self.members}, members, names, context, self._only_compares
        )
        merged = duplicates.removed_from(self._joined(members | fitted, names, context.schema))
        merged = chosen(merged, context, partial(self._smoothness, members, names))
        robots = sorted({part for each in ready.values() for part in (each.info.robot_type or "").split("+")} - {""})
        fps, robot = next(iter(ready.values())).info.fps, "+".join(robots) or None
        extras, remarks = merged_extras(ready, features, public)
        if len({listed.info.robot_type for listed in ready.values()} - {None, ""}) > 1:
            text = f"The members' robots differ, so '{robot}' is stored. If they are one kind, set `robot_type`."
            remarks.append(warning("other_robots", text))
        made = {_ORDERS: json.dumps(orders), TASK_NUMBERS: json.dumps(tasks)} | united.choices
        made |= {_FILLED: json.dumps([*masks])} if (masks := masks_among(features)) else {}
        return replace(
            merged,
            info=Info(fps, features, robot, settings.data_files_size_in_mb, settings.video_files_size_in_mb),
            schema=replace(merged.schema, choices=merged.schema.choices | made),
            settings=_with_modality(merged.settings, own, features),
            open=partial(self._open, fitted, names),
            examples=[names[name].opened(episode) for name, listed in fitted.items() for episode in listed.examples],
            remarks=[*merged.remarks, *remarks, *_differences(own, features), *_what_is_filled(own, features)],
            tasks=tasks,
            relabel=next(iter(ready.values())).relabel,
            extras=replace(extras, made_files=united.files),
            relative_actions=None if settings.stats.chooses_actions else _choice_of_actions(ready),
            relative_from="source",
            preprocessing={
                f"{public[name]}/{folder}".rstrip("/"): stages
                for name, listed in fitted.items()
                for folder, stages in listed.preprocessing.items()
            },
        )

    def _smoothness(
        self, members: Members, names: Mapping[str, MemberNames], episodes: Sequence[ListedEpisode]
    ) -> Measured:
        wanted, measured = {episode.source for episode in episodes}, Measured()
        for member in self.members:
            name = names[member.name]
            if own := [episode for episode in members[member.name].ready if name(episode.source) in wanted]:
                measured |= {name(source): value for source, value in member.source.inner.smoothness(own).items()}
        return measured

    def _without_repeats(self, member: str, listed: SourceEpisodes) -> SourceEpisodes:
        """They count towards their episodes' weights here, so they share frames again and are never held out."""
        repeats = {
            each.source: name for each in listed.ready if (name := repeated_name(each.original)) != each.original
        }
        self.repeats.update(f"{member}/{name}" for name in repeats.values())
        return (
            replace(listed, episodes=[each for each in listed.episodes if each.source not in repeats])
            if repeats
            else listed
        )

    def _published_features(self, ready: Members, members: Members, context: SourceContext) -> dict[str, Feature]:
        """If they were filled, and a member's episodes may stay without it: the others go on being filled to them."""
        absent = {entry.member for snapshot in context.published for entry in snapshot.entries} - ready.keys()
        is_unusable = any(concerned(members[name].remarks, Level.WAITING) for name in absent & members.keys())
        is_kept = self.settings.keep_missing or self._only_compares or is_unusable
        if not (
            _FILLED in context.schema.choices and context.published and (self._only_compares or (absent and is_kept))
        ):
            return {}
        return without_labels(declared_features(context.published[0].folder))

    def _archived(self, members: Members, names: Mapping[str, MemberNames], context: SourceContext) -> set[str]:
        """The members with published episodes that `keep_missing` keeps, and that have no source now."""
        if not (self.settings.keep_missing and context.earlier.entries):
            return set()
        present = {names[name](episode.source) for name, listed in members.items() for episode in listed.episodes}
        return {entry.member for entry in context.earlier.entries if entry.source not in present}

    def _check_values(
        self, members: Members, fitted: Members, features: Mapping[str, Feature], context: SourceContext
    ) -> None:
        entries = context.earlier.entries if self.settings.keep_missing else ()
        archived = [entry for entry in entries if entry.member not in members]
        if len(members) > 1 or archived:
            declared = {name: listed.info.features for name, listed in members.items()}
            measured = measure_ranges(fitted, features, context).items()
            ranges = {name: {each: rows[each] for each in rows if name in declared[each]} for name, rows in measured}
            ranges = {name: rows for name, rows in ranges.items() if rows}
            refuse_other_orders(ranges, features, declared)
            refuse_other_units(with_archived(ranges, archived), features, declared)

    def _check_shared(self, members: list[SourceEpisodes], is_complete: bool) -> None:
        """An entry for all members need not apply to each. One that applies to none is a typing mistake."""
        used = {entry for listed in members for entry in listed.used}
        attributes = sorted({SPLIT, *(name for setting, name in used if setting == "attribute")})
        is_waiting = any(concerned(listed.remarks, Level.WAITING) for listed in members)
        asked = (name for name, wanted in self.settings.where.items() if not is_measured(name, wanted))
        for name in (name for name in asked if name.casefold() not in attributes and not is_waiting):
            raise unknown_attribute(name, attributes)
        for setting in ("drop", "rename", "kinds", "cameras", "features") if is_complete else ():
            for pattern in (entry for entry in getattr(self.settings, setting) if (setting, entry) not in used):
                known = some(dict.fromkeys(name for listed in members for name in listed.info.features), 40)
                raise RobodataError(f"`{setting}` names '{pattern}', which no member has. Their features are: {known}.")

    def _unused_values(self, members: Members) -> Iterator[Remark]:
        for name, wanted in self.settings.where.items():
            used = (entry for listed in members.values() for entry in listed.used)
            values = (value for key, value in used if key == f"where {name.casefold()}")
            yield from unused_values(name, () if isinstance(wanted, Bounds) else wanted, sorted(values))

    def _joined(self, members: Members, names: Mapping[str, MemberNames], published: PublishedSchema) -> SourceEpisodes:
        """All that the members say, but for their features."""
        settings, episodes, schemas = self.settings.model_copy(), list[ListedEpisode](), {}
        settings._folders, sources = {}, defaultdict[str, list[str]](list)
        for name, listed in members.items():
            settings._folders |= {name: listed.settings}
            settings._folders |= {f"{name}/{folder}": below for folder, below in listed.settings._folders.items()}
            own = list(map(names[name].listed, listed.episodes))
            # What a build before has left out on purpose has not vanished.
            present = (episode for episode in own if episode.state in (State.READY, State.EXCLUDED))
            known = {episode.source for episode in present} if listed.left_out else ()
            earlier = (f"{name}/{source}" for source in listed.left_out)
            episodes += own + [ListedEpisode(source, State.EXCLUDED) for source in earlier if source not in known]
            if not listed.ready and concerned(listed.remarks, Level.WAITING):
                episodes.append(ListedEpisode(name, State.UNREADABLE))
            schemas[name] = listed.schema if listed.ready else published.members.get(name, PublishedSchema())
            for feature, keys in listed.schema.sources.items():
                sources[feature] += [key for key in keys if key not in sources[feature]]
        labels = tuple(sorted({label for listed in members.values() for label in listed.schema.labels}))
        # A name that was given for several members has to be in only one.
        named = {entry for listed in members.values() for entry in listed.schema.named}
        unknown = ((name, *item) for name, listed in members.items() for item in listed.mistakes.items())
        mistakes = {entry: f"In the member {name}: {text}" for name, entry, text in unknown if entry not in named}
        remarks = [names[name].remark(remark) for name, listed in members.items() for remark in listed.remarks]
        remarks = [remark for remark in remarks if mistakes or remark.kind != "mistyped_name"]
        decisions = [decision for name, listed in members.items() for decision in listed.review.below(name).decisions]
        wordings = joined_wordings(*(each.wordings for each in schemas.values()))
        return SourceEpisodes(
            settings=settings,
            state=fingerprint([listed.state for listed in members.values()]),
            schema=PublishedSchema(
                "", published.choices, published.default_quality, labels, dict(sources), schemas, wordings=wordings
            ),
            episodes=episodes,
            remarks=[*remarks, *self._unused_values(members)],
            left_out=[episode.source for episode in episodes if episode.state is State.EXCLUDED],
            review=Review(decisions),
            identities={key: stored for listed in members.values() for key, stored in listed.identities.items()},
            aliases={key: identity for listed in members.values() for key, identity in listed.aliases.items()},
            mistakes=mistakes,
            is_held_out=any(listed.is_held_out for listed in members.values()),
            reviewed=sum((listed.reviewed.below(name) for name, listed in members.items()), Reviewed()),
            keys={key for listed in members.values() for key in listed.keys},
        )


def _check_places(members: Members) -> None:
    """A member's settings are applied before its joints are reordered, so one list cannot serve two orders."""
    seen: dict[tuple[str, str, frozenset[str]], tuple[str, tuple[str, ...]]] = {}
    for member, listed in members.items():
        for name, feature in listed.settings.features.items():
            joints = listed.joints.get(name, ())
            for key in (key for key in feature.by_place if listed.settings.is_shared("features", name, key)):
                first, order = seen.setdefault((name, key, frozenset(joints)), (member, joints))
                if order != joints:
                    raise RobodataError(
                        f"The `{key}` of '{name}' is set for all members, and depends on the order of the joints. "
                        f"But {first} has {list(order)}, and {member} has {list(joints)}. Give each member its own, or "
                        'put the joints in one order with `from: "KEY[JOINT,JOINT,...]"`.'
                    )


def _differences(members: Members, features: Mapping[str, Feature]) -> Iterator[Remark]:
    """Those that the merge settles by itself."""
    for member, listed in members.items():
        for name, whole in features.items():
            own = listed.info.features.get(name)
            if not (own and whole.is_number and len(whole.dimensions) > 1) or is_mask(whole):
                continue
            if own.dimensions != tuple(joint for joint in whole.dimensions if joint in own.dimensions):
                yield about(name, notice("reordered", "had its joints in another order, and is reordered.", [member]))
            if not own.dimensions:
                text = "has no names, so its values are taken to be in the order of the other members'."
                yield about(name, warning("unnamed_joints", text, [member]))
    for name in (name for name, feature in features.items() if feature.dtype == "video"):
        videos = filter(None, (listed.info.features.get(name) for listed in members.values()))
        codecs = {str(video.info.get("video.codec")) for video in videos} - {"None"}
        if len(codecs) > 1:
            text = f"has videos in {' and '.join(sorted(codecs))}, each in files of its own. info.json names only one."
            yield about(name, notice("mixed_codecs", text))


def _what_is_filled(members: Members, features: Mapping[str, Feature]) -> Iterator[Remark]:
    for name in masks_among(features):
        for member, listed in members.items():
            own, whole = listed.info.features.get(name), features[name]
            if not own:
                blank = "black" if whole.is_picture else "zeros" if whole.is_number else "empty texts"
                what = f"is missing, and is filled with {blank}"
            elif own.dimensions and (lacking := [each for each in whole.dimensions if each not in own.dimensions]):
                what = f"lacks the joints {some(lacking, 10)}, which are filled with zeros"
            else:
                continue
            yield about(name, notice("filled", f"{what}. Stock trainers ignore the mask that says so.", [member]))


def _choice_of_actions(members: Members) -> RelativeActions | None:
    """Recordings have made no choice, unless their settings have."""
    choices: dict[RelativeActions | None, list[str]] = defaultdict(list)
    for name, listed in members.items():
        if (stats := listed.settings.stats).chooses_actions or listed.relative_from:
            choices[stats.relative_actions if stats.chooses_actions else listed.relative_actions].append(name)
    if len(choices) > 1:
        kinds = [f"chunks of {choice.chunk_size} but for {[*choice.absolute]}" if choice else "" for choice in choices]
        told = (f"{kind or 'absolute'} in {some(names)}" for kind, names in zip(kinds, choices.values(), strict=True))
        raise RobodataError(
            f"The members' statistics are of different actions: {'; '.join(told)}. Choose for the merge, with "
            "`stats: {relative_actions: CHUNK_SIZE}` or `stats: {relative_actions: false}`."
        )
    return next(iter(choices), None)


def _has_joints_in_place(own: Mapping[str, Feature], merged: Mapping[str, Feature]) -> bool:
    pairs = ((own[name], feature) for name, feature in merged.items() if feature.is_number and name in own)
    return all(before.dimensions in ((), now.dimensions) for before, now in pairs)


def _with_modality(settings: DatasetSettings, members: Members, features: Mapping[str, Feature]) -> DatasetSettings:
    """The groups of joints that the members have, if those agree and their joints stay in place."""
    named = (listed for listed in members.values() if _has_joints_in_place(listed.info.features, features))
    groups = [listed.settings.modality for listed in named if listed.settings.modality != Modality()]
    if "modality" in settings.model_fields_set or not groups or groups.count(groups[0]) < len(groups):
        return settings
    return settings.model_copy(update={"modality": groups[0]})
