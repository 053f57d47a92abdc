"""Finds the features and the rate that the members of a merge share, or lists all in which they differ."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from fractions import Fraction
from typing import cast

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature, task_columns, with_shared_frames
from robodata_pipelines.dataset.masks import is_mask, mask_for, mask_name, masks_among
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.errors import RobodataError, some, suggest

_DEPTH_CODING = ("video.depth_min", "video.depth_max", "video.shift", "video.use_log")
_MOST_LINES = 40
Features = Mapping[str, Feature]
"""One feature, by member."""
Filling = bool | tuple[str, ...]
"""As the setting `fill` has it."""
_PUBLISHED = "the published episodes"


def agree(
    members: Mapping[str, Info], orders: Mapping[str, list[str]], fill: Filling, kept: Mapping[str, Feature]
) -> dict[str, Feature]:
    """The merged features. `orders` are the published orders of joints, and `kept` published features that stay."""
    declared = ({_PUBLISHED: kept} if kept else {}) | {member: info.features for member, info in members.items()}
    by_name, masked = defaultdict[str, dict[str, Feature]](dict), set[str]()
    for member, own in declared.items():
        masked.update(masks_among(own))
        for name in (name for name in own if name not in BOOKKEEPING and not is_mask(own[name])):
            by_name[name][member] = own[name].plain
    lines = list(_rates({member: info.fps for member, info in members.items()}))
    absent = defaultdict[tuple[tuple[str, ...], str, bool, bool], list[str]](list)
    for name, features in by_name.items():
        lines += _other_references(name, features)
        may_fill = fill is True or any(_names(entry, name) for entry in fill or ())
        if len(features) < len(declared):
            masked.add(name)
            if not (may_fill and _can_fill(name, features)):
                is_picture = next(iter(features.values())).is_picture
                absent[tuple(features), _twin(name, by_name), _can_fill(name, features), is_picture].append(name)
        if may_fill and _can_unite(features):
            masked.add(name)
            lines += _other_spellings(name, features)
            by_name[name] = _united(features, orders.get(name, []))
        lines += _differences(name, by_name[name])
    for (holders, twin, can_fill, _), names in absent.items():
        lines.append(_absence(names, holders, [member for member in declared if member not in holders], twin, can_fill))
    for name in (name for name in masked if mask_name(name) in by_name):
        lines.append(f"'{mask_name(name)}' is a recorded feature, and `fill` needs that name. `rename` it.")
    if lines:
        listed = "".join(f"\n- {line}" for line in lines[:_MOST_LINES])
        more = f"\n- and {len(lines) - _MOST_LINES} more" * (len(lines) > _MOST_LINES)
        raise RobodataError(
            "The members differ, so nothing was merged. `fill` goes beside `from`, and other settings into the member "
            "that is to change:"
            f"{listed}{more}"
        )
    merged = {name: _merged(features, orders.get(name, [])) for name, features in by_name.items()}
    shared = (name for name, features in by_name.items() if any(each.shares_frames for each in features.values()))
    merged |= with_shared_frames({name: merged[name] for name in shared})
    return merged | {mask_name(name): mask_for(merged[name]) for name in merged if name in masked} | BOOKKEEPING


def check_filling(fill: Filling, features: Mapping[str, Feature]) -> None:
    for entry in () if isinstance(fill, bool) else fill:
        if not any(_names(entry, name) for name in features):
            raise RobodataError(f"`fill` names '{entry}', which no member has. {suggest(entry, list(features))}")


def _names(entry: str, feature: str) -> bool:
    """An entry of `fill` is a feature, a glob, or the end of a name, such as a camera's own."""
    return entry == feature or fnmatchcase(feature, entry) or feature.endswith(f".{entry}")


def _can_fill(name: str, features: Features) -> bool:
    """In a column of task numbers, a zero would be some task."""
    first = next(iter(features.values()))
    return (first.is_picture or first.is_number or first.dtype == "string") and not task_columns({name: first})


def _can_unite(features: Features) -> bool:
    """Whether they are vectors of different joints, each with a name of its own."""
    joints = [feature.dimensions for feature in features.values() if feature.is_number]
    are_named = len(joints) == len(features) and all(0 < len({*names}) == len(names) for names in joints)
    return are_named and len(set(map(frozenset, joints))) > 1


def _other_spellings(name: str, features: Features) -> Iterator[str]:
    spellings = defaultdict[str, dict[str, str]](dict)
    for member, feature in features.items():
        for joint in feature.dimensions:
            spellings[re.sub(r"[\s_]|(?<=\w)[-.](?=\w)", "", joint.casefold())].setdefault(member, joint)
    for spread in filter(None, map(_spread, spellings.values())):
        yield f"'{name}' has the joint {spread}. Give it one name: `features: {{{name}: {{names: [...]}}}}`."


def _united(features: Features, published: list[str]) -> dict[str, Feature]:
    """Each as it is with all joints. Those that are published keep their places."""
    found = dict.fromkeys(joint for feature in features.values() for joint in feature.dimensions)
    joints = list(dict.fromkeys((*(joint for joint in published if joint in found), *found)))
    listed = {member: each for member, each in features.items() if isinstance(each.unit, list)}
    units = {
        member: dict(zip(each.dimensions, cast(list[str], each.unit), strict=False)) for member, each in listed.items()
    }
    known = {joint: unit for own in units.values() for joint, unit in own.items()}
    united = {member: replace(feature, shape=(len(joints),), names=joints) for member, feature in features.items()}
    for member, own in units.items():
        unit = [own.get(joint, known.get(joint)) for joint in joints]
        united[member] = replace(united[member], other=united[member].other | {"unit": unit})
    return united


def _relative_values(features: Features) -> dict[str, dict[str, str]]:
    """By member. Values without names are taken to be in the order of the others'."""
    names = next((feature.dimensions for feature in features.values() if feature.dimensions), ())
    named = {member: each if each.dimensions else replace(each, names=list(names)) for member, each in features.items()}
    return {
        member: each.relative_values
        if each.dimensions
        else named[member].relative("", each.relative_parts).relative_values
        for member, each in features.items()
        if each.relative_parts
    }


def _other_references(name: str, features: Features) -> Iterator[str]:
    """A difference and a target look alike, and so do differences from two things."""
    remedy = f"Give all the same `features: {{{name}: {{relative_to: ..., absolute: [...]}}}}`"
    kinds = {member: each.relative_to and f"`relative_to: {each.relative_to}`" for member, each in features.items()}
    if spread := _spread({member: kind or "absolute" for member, kind in kinds.items()}):
        yield f"'{name}' is {spread}. {remedy}."
    values = _relative_values(features)
    for joint in dict.fromkeys(joint for own in values.values() for joint in own):
        if spread := _spread({member: own[joint] for member, own in values.items() if joint in own}):
            yield f"The value {joint} of '{name}' is {spread}. {remedy}."


def _spread(values: Mapping[str, object]) -> str:
    """Such as "30 in a, b; 60 in c". Empty if all are equal."""
    groups = defaultdict(list)
    for member, value in values.items():
        groups[str(value)].append(member)
    return "; ".join(f"{value} in {some(names)}" for value, names in groups.items()) if len(groups) > 1 else ""


def _rates(rates: Mapping[str, Fraction]) -> Iterator[str]:
    if len(set(rates.values())) > 1:
        slowest = min(rates.values())
        wanted = f"{float(slowest):g}" if Fraction(f"{float(slowest):g}") == slowest else slowest
        spread = _spread({member: f"{float(rate):g} fps" for member, rate in rates.items()})
        yield f"The rate is {spread}. Set `resample: {wanted}`, or any other rate, for the whole merge."


def _absence(names: list[str], holders: Iterable[str], lacking: list[str], twin: str, can_fill: bool) -> str:
    remedies = [f"`rename: {{{names[0]}: {twin}}}` if that is the same"] * bool(twin)
    remedies += [f"`{setting}: [{', '.join(names)}]`" for setting in ["fill"] * can_fill + ["drop"]]
    subject = f"'{names[0]}' is" if len(names) == 1 else f"{len(names)} features are"
    return f"{subject} in {some(holders)}, but not in {some(lacking)}. Set {', or '.join(remedies)}."


def _twin(name: str, by_name: Mapping[str, Features]) -> str:
    """A like feature that only others have is probably the same under another name. They are paired in order."""
    holders = by_name[name].keys()
    alike = [other for other, theirs in by_name.items() if _form(theirs) == _form(by_name[name]) != ("language", ())]
    own = [other for other in alike if by_name[other].keys() == holders]
    others = [other for other in alike if holders.isdisjoint(by_name[other])]
    return dict(zip(own, others, strict=False)).get(name, "")


def _form(features: Features) -> tuple[str, tuple[int, ...]]:
    first = next(iter(features.values()))
    return _kind(first), () if first.is_picture or _kind(first) == "language" else first.shape


def _differences(name: str, features: Features) -> Iterator[str]:
    def differing(what: str, aspect: Callable[[Feature], object], remedy: str) -> Iterator[str]:
        """An aspect that a member does not declare is None, and differs from nothing."""
        values = {member: aspect(feature) for member, feature in features.items()}
        if spread := _spread({member: value for member, value in values.items() if value is not None}):
            yield f"'{name}' {what} {spread}. {remedy}."

    first, no_setting = next(iter(features.values())), f"No setting changes that: `drop: [{name}]`"
    if kinds := list(differing("is", _kind, f"`rename` one, or `drop: [{name}]`")):
        yield from kinds
    elif first.is_picture:
        smallest = list(min(feature.shape[:2] for feature in features.values()))
        resize = f"`cameras: {{{name}: {{resize: {smallest}}}}}`"
        yield from differing("has the size", lambda feature: list(feature.shape[:2]), resize)
        yield from differing("has channels:", lambda feature: feature.shape[2:] and feature.shape[2], no_setting)
        yield from differing(
            "is stored as", lambda feature: feature.dtype, f"`cameras: {{{name}: {{storage: video}}}}`"
        )
        remedy = f"If a member only declares the wrong unit, set its `depth_unit`. Otherwise `drop: [{name}]`"
        yield from differing("has the unit", _depth_unit, remedy)
        yield from differing("codes depth as", _depth_coding, no_setting)
    elif first.is_number:

        def setting(text: str) -> str:
            return f"`features: {{{name}: {{{text}}}}}`"

        yield from differing("has the type", lambda feature: feature.dtype, setting("dtype: float32"))
        unite, select = f"`fill: [{name}]` unites the joints by name", setting('from: "KEY[JOINT,JOINT,...]"')
        if unnamed := [member for member, feature in features.items() if not feature.dimensions]:
            unite += f", once {setting('names: [...]')} gives them names in {some(unnamed)}"
        are_vectors = all(len(feature.shape) == 1 for feature in features.values())
        remedy = f"{unite}. Or keep those that all have: {select}" if are_vectors else select
        yield from differing("has the shape", lambda feature: list(feature.shape), remedy)
        yield from differing("has the unit", _unit, setting("scale: FACTOR"))
        if len({feature.shape for feature in features.values()}) == 1:
            remedy = f"If they are the same joints in the same order: {setting('names: [...]')}. Otherwise {unite}"
            yield from differing("has the joints", _joints, remedy)


def _kind(feature: Feature) -> str:
    if feature.is_picture:
        return "depth" if feature.is_depth and feature.shape[2:] == (1,) else "a camera"
    return "numbers" if feature.is_number else feature.dtype


def _depth_unit(feature: Feature) -> object:
    return feature.info.get("depth_unit", "unknown") if feature.is_depth else None


def _depth_coding(feature: Feature) -> object:
    return [feature.info.get(key) for key in _DEPTH_CODING] if feature.is_depth_video else None


def _unit(feature: Feature) -> str | None:
    return json.dumps(feature.unit).lower() if feature.unit else None


def _joints(feature: Feature) -> list[str] | None:
    """Where a name comes twice, only the order tells the two apart."""
    names = list(feature.dimensions)
    return (sorted(names) if len(set(names)) == len(names) else names) or None


def _merged(features: Features, published: list[str]) -> Feature:
    feature = next((feature for feature in features.values() if feature.dimensions), next(iter(features.values())))
    if any(each.other.get("delta") for each in features.values()):
        feature = replace(feature, other=feature.other | {"delta": True})
    if relative := {joint: part for own in _relative_values(features).values() for joint, part in own.items()}:
        feature = replace(feature, other=feature.other | {"relative_values": relative})
    is_reordered = feature.is_number and published and _joints(replace(feature, names=published)) == _joints(feature)
    return replace(feature, names=published) if is_reordered and tuple(published) != feature.dimensions else feature
