"""Episodes from several inputs, the members of a merge. Each is named by its member and its source there."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from robodata_pipelines.dataset.features import Feature, task_columns
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.dataset.v2 import MODALITY
from robodata_pipelines.engine.guards import fault_of, refuse_if_strict
from robodata_pipelines.engine.offer import Episode, Extras, Input, Offer, Precedent
from robodata_pipelines.errors import RobodataError, introduced, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.preparation import Stage
from robodata_pipelines.manifest.records import Origin, Reviewed
from robodata_pipelines.recordings.mapping.attributes import unknown_attribute, unused_values
from robodata_pipelines.recordings.mapping.candidates import LEFT_OUT, RULES
from robodata_pipelines.recordings.mapping.sampling import MappingChoices
from robodata_pipelines.remarks import Level, Remark, about, concerned, notice, reasons, warning
from robodata_pipelines.settings.decisions import Review
from robodata_pipelines.settings.options import DatasetSettings, Modality, RelativeActions
from robodata_pipelines.sources.agreement import agree
from robodata_pipelines.sources.folder import FolderInput
from robodata_pipelines.steps.conform import conformed, joint_orders
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Workers

_SCHEMA, _ORDERS, _TASKS = "schema", "orders of joints", "numbers of tasks"
"""Choices. A member's own have its name and a slash in front."""


@dataclass(frozen=True)
class Member:
    """One input of a merge. `home` is where it was converted to, if `input` reads a crop of that."""

    name: str
    input: FolderInput
    home: Location | None = None


class MergeInput(Input):
    """`settings` are those that the members share."""

    def __init__(self, members: Sequence[Member], name: str, settings: DatasetSettings) -> None:
        super().__init__(members[0].input.location, name, settings)
        self.members = members
        self._own: dict[str, tuple[Member, Episode]] = {}
        """By merged source: the episode as its member offered it."""

    def __str__(self) -> str:
        return f"the merge of {some(member.name for member in self.members)}"

    @property
    def locations(self) -> list[Location]:
        return [member.input.location for member in self.members]

    def origins(self, output: Location, state: str) -> list[Origin]:
        return [
            Origin(
                one.input.location.seen_from(output), state, one.name, one.home.seen_from(output) if one.home else ""
            )
            for one in self.members
        ]

    def reopen(self) -> bool:
        return any([member.input.reopen() for member in self.members])  # noqa: C419 (each has to be asked)

    def vouch(self, episodes: Sequence[Episode], workers: Workers) -> None:
        for member, own in self._by_member(episodes):
            member.input.vouch(list(own.values()), workers)

    def changed(self, episodes: Sequence[Episode], workers: Workers) -> dict[str, bool]:
        changed: dict[str, bool] = {}
        for member, own in self._by_member(episodes):
            found = member.input.changed(list(own.values()), workers)
            changed |= {name: found[one.source] for name, one in own.items() if one.source in found}
        return changed

    def _by_member(self, episodes: Sequence[Episode]) -> Iterator[tuple[Member, dict[str, Episode]]]:
        groups: dict[str, dict[str, Episode]] = defaultdict(dict)
        for episode in episodes:
            groups[episode.lineage.member][episode.source] = self._own[episode.source][1]
        return ((member, groups[member.name]) for member in self.members if member.name in groups)

    def offer(self, precedent: Precedent, workers: Workers) -> Offer:
        offers = {member.name: _offer_of(member, precedent, workers) for member in self.members}
        ready = {name: offer for name, offer in offers.items() if offer.episodes}
        self._check_shared(list(offers.values()), is_complete=len(ready) == len(offers))
        _check_places(ready)
        merged = self._joined(offers, precedent)
        merged = replace(merged, remarks=[*merged.remarks, *self._unused_values(offers)])
        if not ready:
            return merged
        decisions = {key: json.loads(precedent.decisions.get(key, "null")) for key in (_ORDERS, _TASKS)}
        features = agree({name: offer.info for name, offer in ready.items()}, decisions[_ORDERS] or {})
        orders = {name: one.dimensions for name, one in features.items() if one.is_number and one.dimensions}
        tasks = [*(decisions[_TASKS] or ()), *(text for offer in ready.values() for text in offer.tasks)]
        tasks = list(dict.fromkeys(tasks)) if task_columns(features) else []
        episodes, chains, self._own = [], dict[str, tuple[Stage, ...]](), {}
        for member in (member for member in self.members if member.name in ready):
            offer = ready[member.name]
            fitted = conformed(offer, features, tasks)
            chains |= {f"{member.name}/{part}".rstrip("/"): stages for part, stages in fitted.chains.items()}
            for own, episode in zip(offer.episodes, fitted.episodes, strict=True):
                source, recording = (_named(member.name, offer, name) for name in (own.source, own.recording))
                lineage = replace(own.lineage, member=member.name)
                episodes.append(replace(episode, source=source, recording=recording, lineage=lineage))
                self._own[source] = member, own
        settings, robots = (
            self.settings,
            {name: one.info.robot_type for name, one in ready.items() if one.info.robot_type},
        )
        fps, robot = next(iter(ready.values())).info.fps, next(iter(robots.values()), None)
        extras, remarks = _extras(ready, features)
        if len(set(robots.values())) > 1:
            text = (
                f"The members' robots differ ({some(set(robots.values()))}), and '{robot}' is stored. Set `robot_type`."
            )
            remarks.append(warning("other_robots", text))
        return replace(
            merged,
            info=Info(fps, features, robot, settings.data_files_size_in_mb, settings.video_files_size_in_mb),
            settings=_with_modality(merged.settings, ready, features),
            episodes=episodes,
            remarks=[*merged.remarks, *remarks, *_differences(ready, features), *_duplicates(episodes)],
            tasks=tasks,
            decisions=merged.decisions | {_ORDERS: json.dumps(orders), _TASKS: json.dumps(tasks)},
            extras=extras,
            relative_actions=None if settings.stats.chooses_actions else _choice_of_actions(ready),
            relative_from="source",
            chains=chains,
        )

    def _check_shared(self, offers: list[Offer], is_complete: bool) -> None:
        """An entry for all members need not apply to each. One that applies to none is a typing mistake."""
        used = {entry for offer in offers for entry in offer.used}
        attributes = sorted(name for setting, name in used if setting == "attribute")
        is_waiting = any(concerned(offer.remarks, Level.WAITING) for offer in offers)
        for name in (name for name in self.settings.where if name.casefold() not in attributes and not is_waiting):
            raise unknown_attribute(name, attributes)
        for setting in ("drop", "rename", "kinds", "cameras", "features") if is_complete else ():
            for pattern in (one for one in getattr(self.settings, setting) if (setting, one) not in used):
                known = some(dict.fromkeys(name for offer in offers for name in offer.info.features), 40)
                raise RobodataError(f"`{setting}` names '{pattern}', which no member has. Their features are: {known}.")

    def _unused_values(self, offers: Mapping[str, Offer]) -> Iterator[Remark]:
        for name, wanted in self.settings.where.items():
            own = (value for one in offers.values() for key, value in one.used if key == f"where {name.casefold()}")
            yield from unused_values(name, wanted, sorted(own))

    def _joined(self, offers: Mapping[str, Offer], precedent: Precedent) -> Offer:
        """All that the members say, but for their episodes."""
        settings = self.settings.model_copy()
        settings._folders, sources = {}, defaultdict[str, list[str]](list)
        excluded: dict[str, str] = {}
        decisions: MappingChoices = {key: one for key, one in precedent.decisions.items() if "/" not in key}
        for name, offer in offers.items():
            settings._folders |= {name: offer.settings}
            settings._folders |= {f"{name}/{folder}": own for folder, own in offer.settings._folders.items()}
            # What a build before has left out on purpose has not vanished.
            present = {_named(name, offer, episode.source) for episode in offer.episodes}
            excluded |= {f"{name}/{one}": "" for one in offer.left_out if f"{name}/{one}" not in present}
            excluded |= {_named(name, offer, source): mark for source, mark in offer.excluded.items()}
            own = offer.decisions | {_SCHEMA: offer.schema} if offer.episodes else _decisions_of(name, precedent)
            decisions |= {f"{name}/{question}": answer for question, answer in own.items()}
            for feature, keys in offer.sources.items():
                sources[feature] += [key for key in keys if key not in sources[feature]]
        waiting = [name for name, one in offers.items() if not one.episodes and concerned(one.remarks, Level.WAITING)]
        return Offer(
            settings=settings,
            state=fingerprint([offer.state for offer in offers.values()]),
            remarks=[_of_member(name, offer, one) for name, offer in offers.items() for one in offer.remarks],
            excluded=excluded,
            left_out=list(excluded),
            review=Review([one for name, offer in offers.items() for one in offer.review.below(name).decisions]),
            reviewed=sum((offer.reviewed.below(name) for name, offer in offers.items()), Reviewed()),
            busy=[f"{name}/{path}" for name, offer in offers.items() for path in offer.busy],
            unread=[*waiting, *(f"{name}/{path}" for name, offer in offers.items() for path in offer.unread)],
            decisions=decisions,
            default_quality=precedent.default_quality,
            labels=sorted({label for offer in offers.values() for label in offer.labels}),
            sources=dict(sources),
            keys={key for offer in offers.values() for key in offer.keys},
        )


def _decisions_of(member: str, precedent: Precedent) -> MappingChoices:
    start, renewed = f"{member}/", (RULES, LEFT_OUT) if precedent.force else ()
    own = ((key.removeprefix(start), one) for key, one in precedent.decisions.items() if key.startswith(start))
    return {question: answer for question, answer in own if not question.startswith(renewed)}


def _offer_of(member: Member, precedent: Precedent, workers: Workers) -> Offer:
    decisions, cache = _decisions_of(member.name, precedent), precedent.cache
    own = replace(precedent, schema=decisions.pop(_SCHEMA, ""), decisions=decisions, of_format_1=())
    with introduced(f"In the member {member.name}"):
        offer = member.input.offer(replace(own, cache=cache and cache / f"member-{fingerprint(member.name)}"), workers)
        refuse_if_strict(offer.settings, offer.remarks)
        if not offer.episodes and reasons(offer.remarks) and not concerned(offer.remarks, Level.WAITING):
            raise fault_of(offer.remarks)(f"no episode can be used, so nothing was merged. {reasons(offer.remarks)}")
    return offer


def _check_places(offers: Mapping[str, Offer]) -> None:
    """A member's settings are applied before its joints are reordered, so one list cannot serve two orders."""
    seen: dict[tuple[str, str, frozenset[str]], tuple[str, tuple[str, ...]]] = {}
    for member, offer in offers.items():
        for name, feature in offer.settings.features.items():
            joints = offer.joints.get(name, ())
            for key in (key for key in feature.by_place if offer.settings.is_shared("features", name, key)):
                first, order = seen.setdefault((name, key, frozenset(joints)), (member, joints))
                if order != joints:
                    raise RobodataError(
                        f"The `{key}` of '{name}' is set for all members, and depends on the order of the joints. "
                        f"But {first} has {list(order)}, and {member} has {list(joints)}. Give each member its own, or "
                        'put the joints in one order with `from: "KEY[JOINT,JOINT,...]"`.'
                    )


def _named(member: str, offer: Offer, source: str) -> str:
    return f"{member}/{offer.originals.get(source, source)}"


def _of_member(member: str, offer: Offer, remark: Remark) -> Remark:
    whole = () if remark.level == Level.WAITING else (member,)
    return replace(remark, episodes=tuple(_named(member, offer, one) for one in remark.episodes) or whole)


def _differences(offers: Mapping[str, Offer], features: Mapping[str, Feature]) -> Iterator[Remark]:
    """Those that the merge settles by itself."""
    for member, offer in offers.items():
        for name in joint_orders(offer.info.features, features):
            yield about(name, notice("reordered", "had its joints in another order, and is reordered.", [member]))
        for name in (name for name, one in features.items() if one.is_number and len(one.dimensions) > 1):
            if not offer.info.features[name].dimensions:
                text = "has no names, so its values are taken to be in the order of the other members'."
                yield about(name, warning("unnamed_joints", text, [member]))
    for name in (name for name, feature in features.items() if feature.dtype == "video"):
        codecs = {str(offer.info.features[name].info.get("video.codec")) for offer in offers.values()} - {"None"}
        if len(codecs) > 1:
            text = f"has videos in {' and '.join(sorted(codecs))}, each in files of its own. info.json names only one."
            yield about(name, notice("mixed_codecs", text))


def _choice_of_actions(offers: Mapping[str, Offer]) -> RelativeActions | None:
    """Recordings have made no choice, unless their settings have."""
    choices: dict[RelativeActions | None, list[str]] = defaultdict(list)
    for name, offer in offers.items():
        if (stats := offer.settings.stats).chooses_actions or offer.relative_from:
            choices[stats.relative_actions if stats.chooses_actions else offer.relative_actions].append(name)
    if len(choices) > 1:
        told = (
            f"{f'chunks of {one.chunk_size} but for {list(one.absolute)}' if one else 'absolute'} in {some(names)}"
            for one, names in choices.items()
        )
        raise RobodataError(
            f"The members' statistics are of different actions: {'; '.join(told)}. Choose for the merge, with "
            "`stats: {relative_actions: CHUNK_SIZE}` or `stats: {relative_actions: false}`."
        )
    return next(iter(choices), None)


def _duplicates(episodes: Sequence[Episode]) -> Iterator[Remark]:
    firsts: dict[str, Episode] = {}
    for episode in (episode for episode in episodes if episode.lineage.identity):
        first = firsts.setdefault(episode.lineage.identity, episode)
        if first.lineage.member != episode.lineage.member:
            text = "It has the same actions and states as an episode of another member. Both are kept: `exclude` one."
            yield replace(warning("duplicate", text, [episode.source]), detail=f"like {first.source}")


def _with_modality(
    settings: DatasetSettings, offers: Mapping[str, Offer], features: Mapping[str, Feature]
) -> DatasetSettings:
    """The groups of joints that the members have, if those agree and their joints stay in place."""
    named = (one for one in offers.values() if not joint_orders(one.info.features, features))
    groups = [one.settings.modality for one in named if one.settings.modality != Modality()]
    if "modality" in settings.model_fields_set or not groups or groups.count(groups[0]) < len(groups):
        return settings
    return settings.model_copy(update={"modality": groups[0]})


def _is_named_in(modality: bytes, features: Set[str]) -> bool:
    """GR00T's file names a camera by its whole name or by its last word."""
    return any(json.dumps(word).encode() in modality for one in features for word in (one, one.rpartition(".")[2]))


def _extras(offers: Mapping[str, Offer], features: Mapping[str, Feature]) -> tuple[Extras, list[Remark]]:
    """Of the members' side files only GR00T's stays, and only if it describes the merged features."""
    files = {name: offer.extras.files[MODALITY] for name, offer in offers.items() if MODALITY in offer.extras.files}
    reshaped = [
        name
        for name, offer in offers.items()
        if offer.settings.features
        or offer.settings.rename
        or joint_orders(offer.info.features, features)
        or (name in files and _is_named_in(files[name].location.read_bytes(), offer.keys - features.keys()))
    ]
    contents = Counter(b"".join(file.location.read_bytes().split()) for file in files.values())
    kept = [file for name, file in files.items() if name not in reshaped][: len(contents) == 1]
    remarks = [
        notice("side_files", f"These files are not taken into the merge: {some(others)}.", [name])
        for name, offer in offers.items()
        if (others := [path for path in offer.extras.files if path != MODALITY])
    ]
    if files and not kept:
        text = f"{MODALITY} is left out, because the members' differ, or their features were changed. Write a new one."
        remarks.append(warning("side_files", text))
    return Extras({MODALITY: kept[0]} if kept else {}), remarks
