"""What we tell users, as data, and the one renderer behind the terminal, the JSON and Dagster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self, TypeVar

from robodata_pipelines.errors import some

Shown = TypeVar("Shown")
_MOST_FINDINGS = 20
INTERRUPTED = "interrupted"
"""The kind of a set-aside whose worker died or ran out of time, which need not be the recording's fault."""


class Level(StrEnum):
    """How much a remark matters. Its value starts the remark's line on a terminal."""

    NOTICE = "notice"
    WARNING = "warning"
    SET_ASIDE = "set aside"
    WAITING = "waiting"
    FINDING = "finding"


@dataclass(frozen=True, slots=True)
class Spot:
    """Where a finding is: the episode's index in the dataset, and perhaps a frame and a place in the feature."""

    episode: int
    frame: int | None = None
    dimension: int | None = None


@dataclass(frozen=True, slots=True)
class Remark:
    """One thing to tell the user. Code may branch on any field but `text` and `detail`."""

    level: Level
    kind: str
    text: str
    episodes: tuple[str, ...] = ()
    """The sources that it concerns. The renderer puts them in front of the text."""
    features: tuple[str, ...] = ()
    detail: str = ""
    """What holds for these episodes alone, where the text holds for others too."""
    keys: tuple[str, ...] = ()
    """The source keys or features that the text is about. The renderer starts the sentence with them."""
    spot: Spot | None = None


@dataclass(frozen=True)
class Rejection:
    """An episode or recording that was set aside, and why, as results list it."""

    source: str
    reason: str


@dataclass(frozen=True)
class Finding:
    """Data that loads but may spoil training, as results list it. Fields that do not apply are None."""

    kind: str
    source: str | None
    episode: int | None
    feature: str | None
    message: str

    @classmethod
    def of(cls, remark: Remark) -> Self:
        message = f"{remark.text.removesuffix('.')}: {remark.detail}." if remark.detail else remark.text
        source, feature = next(iter(remark.episodes), None), next(iter(remark.features), None)
        return cls(remark.kind, source, remark.spot.episode if remark.spot else None, feature, message)


def notice(kind: str, text: str, episodes: Iterable[str] = (), features: Iterable[str] = ()) -> Remark:
    return Remark(Level.NOTICE, kind, text, tuple(episodes), tuple(features))


def warning(kind: str, text: str, episodes: Iterable[str] = (), features: Iterable[str] = ()) -> Remark:
    return Remark(Level.WARNING, kind, text, tuple(episodes), tuple(features))


def about(key: str, remark: Remark) -> Remark:
    """For a text such as "is left out.", which many keys can then share."""
    return replace(remark, keys=(key,))


def set_aside(kind: str, source: str, reason: str) -> Remark:
    return Remark(Level.SET_ASIDE, kind, reason, (source,))


def still_written(sources: Iterable[str]) -> Remark:
    return Remark(Level.WAITING, "still_written", "", tuple(sources))


def concerned(remarks: Iterable[Remark], level: Level) -> list[str]:
    """The episodes that the remarks of one level name."""
    return [source for remark in remarks if remark.level == level for source in remark.episodes]


def sentences(remarks: Iterable[Remark], level: Level) -> list[str]:
    """The remarks of one level. Those that say the same of several episodes or keys become one sentence."""
    by_key: dict[tuple[str, tuple[str, ...]], dict[str, None]] = {}
    for remark in (remark for remark in remarks if remark.level == level):
        names = (f"{source} ({remark.detail})" if remark.detail else source for source in remark.episodes)
        by_key.setdefault((remark.text.removesuffix("."), remark.keys), {}).update(dict.fromkeys(names))
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for (text, keys), sources in by_key.items():
        groups.setdefault((text, tuple(sources)), []).extend(f"'{key}'" for key in keys)
    return [
        f"{some(names)}: " * bool(names) + "Each of " * (len(keys) > 1) + f"{some(keys, 12)} {text}.".lstrip()
        for (text, names), keys in groups.items()
    ]


def reasons(remarks: Iterable[Remark]) -> str:
    """The first few reasons why episodes were set aside, for an error message."""
    return " ".join(sentences(remarks, Level.SET_ASIDE)[:3])


def render(result: Shown, remarks: Sequence[Remark]) -> Shown:
    """A result with the remarks in its public fields, as far as it has those fields."""
    shown = {
        "notices": sentences(remarks, Level.NOTICE),
        "warnings": sentences(remarks, Level.WARNING),
        "rejected": [Rejection(item.episodes[0], item.text) for item in remarks if item.level == Level.SET_ASIDE],
        "waiting": concerned(remarks, Level.WAITING),
        "findings": [Finding.of(remark) for remark in remarks if remark.level == Level.FINDING],
        "_remarks": tuple(remarks),
    }
    return replace(result, **{name: value for name, value in shown.items() if hasattr(result, name)})  # type: ignore[type-var]


def lines(result: object) -> Iterator[tuple[Level, str]]:
    """What `render` put into a result, as lines for a terminal or a log."""
    yield from ((Level.NOTICE, text) for text in getattr(result, "notices", ()))
    yield from ((Level.WARNING, text) for text in getattr(result, "warnings", ()))
    for rejection in getattr(result, "rejected", ()):
        yield Level.SET_ASIDE, f"{rejection.source}: {rejection.reason}."
    for source in getattr(result, "waiting", ()):
        yield Level.WAITING, f"{source} is still being written. The next run takes it."
    findings = sentences(getattr(result, "_remarks", ()), Level.FINDING)
    yield from ((Level.FINDING, text) for text in findings[:_MOST_FINDINGS])
    if len(findings) > _MOST_FINDINGS:
        yield Level.FINDING, f"And {len(findings) - _MOST_FINDINGS:,} more, which --json and `robodata review` list."
