"""`where`: keeps the episodes whose attributes match."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from robodata_pipelines.errors import RobodataError, some, suggest
from robodata_pipelines.recordings.model import Attributes, RawEpisode
from robodata_pipelines.remarks import Remark, warning
from robodata_pipelines.settings.options import DatasetSettings

_TRUTHS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}


def attributes_of(episode: RawEpisode) -> Attributes:
    return episode.facts.attributes | ({} if episode.facts.success is None else {"success": episode.facts.success})


def _plain(value: object) -> object:
    """So that 3, 3.0 and "3" are equal, and so are true, "Yes" and 1. A float32 is not exact beyond seven digits."""
    text = str(value).strip().casefold()
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return number if (number := float(text)).is_integer() else float(f"{number:.7g}")
    return _TRUTHS.get(text, text)


def truth(value: object) -> bool | None:
    """None for a value that says neither yes nor no."""
    return bool(plain) if value is not None and (plain := _plain(value)) in (0, 1) else None


def _by_name(episode: RawEpisode) -> dict[str, object]:
    return {name.casefold(): value for name, value in attributes_of(episode).items()}


def matches(episode: RawEpisode, settings: DatasetSettings) -> bool:
    """An episode that cannot be read has no attributes, and is not left out for that."""
    if not settings.where or episode.problem:
        return True
    own = _by_name(episode)
    return all(
        name.casefold() in own and _plain(own[name.casefold()]) in map(_plain, wanted)
        for name, wanted in settings.where.items()
    )


def check_where(episodes: Sequence[RawEpisode], settings: DatasetSettings) -> Iterator[Remark]:
    """Warns of episodes that lack an attribute, and of values that none has."""
    asked = [(one, where) for one in episodes if not one.problem and (where := settings.at(one.recording).where)]
    found = [_by_name(episode) for episode, _ in asked]
    for name in dict.fromkeys(name for _, where in asked for name in where):
        pairs = [(one, where[name], own) for (one, where), own in zip(asked, found, strict=True) if name in where]
        lacking = [one.source for one, _, own in pairs if name.casefold() not in own]
        if len(lacking) == len(pairs) and not settings.is_shared("where", name):
            raise unknown_attribute(name, sorted({key for own in found for key in own}))
        if lacking:
            yield warning("no_attribute", f"It has no attribute '{name}', so `where` leaves it out.", lacking)
        if not settings.is_shared("where", name):
            values = (one for _, _, own in pairs if (one := own.get(name.casefold())) is not None)
            yield from unused_values(name, (one for _, wanted, _ in pairs for one in wanted), values)


def unused_values(name: str, wanted: Iterable[object], found: Iterable[object]) -> Iterator[Remark]:
    values = {_plain(one): one for one in found}
    if values and (unused := {str(one) for one in wanted if _plain(one) not in values}):
        text = f"No episode has {some(sorted(unused))} as its '{name}'. They have: {some(values.values(), 20)}."
        yield warning("unused_entry", text)


def unknown_attribute(name: str, known: Sequence[str]) -> RobodataError:
    return RobodataError(f"`where` names '{name}', an attribute that no episode has. {suggest(name, known)}")
