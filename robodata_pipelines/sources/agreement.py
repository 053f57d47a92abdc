"""Finds the features and the rate that the members of a merge share, or lists all in which they differ."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.errors import RobodataError, some

_DEPTH_CODING = ("video.depth_min", "video.depth_max", "video.shift", "video.use_log")
_MOST_LINES = 40
Features = Mapping[str, Feature]
"""One feature, by member."""


def agree(members: Mapping[str, Info], orders: Mapping[str, list[str]]) -> dict[str, Feature]:
    """The merged features. `orders` are the published orders of joints, by feature."""
    by_name: dict[str, dict[str, Feature]] = defaultdict(dict)
    for member, info in members.items():
        for name in (name for name in info.features if name not in BOOKKEEPING):
            by_name[name][member] = info.features[name].plain
    lines = list(_rates({member: info.fps for member, info in members.items()}))
    for name, features in by_name.items():
        lines += [*_absence(name, by_name, list(members)), *_differences(name, features)]
    if lines:
        listed = "".join(f"\n- {line}" for line in lines[:_MOST_LINES])
        more = f"\n- and {len(lines) - _MOST_LINES} more" * (len(lines) > _MOST_LINES)
        raise RobodataError(
            "The members differ, so nothing was merged. Give these settings to the member that is to change:"
            f"{listed}{more}"
        )
    return {name: _merged(features, orders.get(name, [])) for name, features in by_name.items()} | BOOKKEEPING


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


def _absence(name: str, by_name: Mapping[str, Features], members: list[str]) -> Iterator[str]:
    holders = by_name[name]
    if lacking := [member for member in members if member not in holders]:
        held = next(iter(holders.values()))
        # A like feature that only the others have is probably the same under another name.
        twins = [
            other
            for other, theirs in by_name.items()
            if lacking[0] in theirs and not theirs.keys() & holders.keys() and _is_like(held, theirs[lacking[0]])
        ]
        rename = f"`rename: {{{name}: {twins[0]}}}` if that is the same, or " if twins else ""
        yield f"'{name}' is in {some(holders)}, but not in {some(lacking)}. Where it is: {rename}`drop: [{name}]`."


def _is_like(first: Feature, second: Feature) -> bool:
    if first.is_picture or second.is_picture:
        return first.is_picture == second.is_picture
    return _kind(first) == _kind(second) != "language" and first.shape == second.shape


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
        yield from differing(
            "has the shape", lambda feature: list(feature.shape), setting('from: "KEY[JOINT,JOINT,...]"')
        )
        yield from differing("has the unit", _unit, setting("scale: FACTOR"))
        if len({feature.shape for feature in features.values()}) == 1:
            remedy = f"If they are the same joints in the same order: {setting('names: [...]')}"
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
    is_reordered = feature.is_number and published and _joints(replace(feature, names=published)) == _joints(feature)
    return replace(feature, names=published) if is_reordered and tuple(published) != feature.dimensions else feature
