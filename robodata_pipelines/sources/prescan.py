"""A first read of each episode's action and state: for `trim`, and for an identity that later changes do not touch."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction

from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.mapping.columns import ACTION, STATE, Column
from robodata_pipelines.recordings.mapping.plan import Plan, PlannedEpisode
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.signals import WIDEST, identity_of, motion, read_identity, signals_among
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.remarks import set_aside
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import TrimSettings
from robodata_pipelines.sources.content import PlannedTask, seconds_for
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Failure, Workers

Signals = list[list[Stream]]


@dataclass(frozen=True)
class SignalSummary:
    """`moves` are the first and the last step of an episode's motion; None if it has none, or was not asked."""

    identity: str
    mapped_identity: str
    moves: tuple[int, int] | None


@dataclass(frozen=True)
class _PrescanTask(PlannedTask[SignalSummary]):
    """Reads the `recorded` signals, and every step of some columns before any value is changed. `rate` times them."""

    recorded: Signals
    columns: list[Column]
    rate: float

    def run(self) -> SignalSummary:
        # An action that is taken from the next state has one step fewer than the recording, and was not recorded.
        steps, recorded = self.episode.steps, self.episode.steps + max(column.ahead for column in self.episode.columns)
        reader, identity = self.open_reader(), ""
        reading = replace(self.episode, stride=Fraction(1), length=recorded).reading(reader)
        signals = [reading.values(column, range(recorded)).reshape(recorded, -1) for column in self.columns]
        # What cannot be read may have been dropped for that reason.
        with suppress(BadEpisodeError):
            identity = read_identity(self.recorded, reader)
        mapped = identity_of(signals) if signals else ""
        moves = motion([signal[:steps] for signal in signals], self.rate) if self.rate else None
        return SignalSummary(identity or mapped, mapped, moves)


def _signals(episode: PlannedEpisode) -> list[Column]:
    recorded = (column for column in episode.columns if not (column.picture or column.ahead))
    numbers = [column.unchanged for column in recorded if column.kind == "numeric"]
    small = {column.name: column for column in numbers if math.prod(column.shape) <= WIDEST}
    return [small[name] for name in signals_among({name: column.inputs[0].key for name, column in small.items()})]


def _keys_as_stored(episode: PlannedEpisode) -> list[list[str]] | None:
    """The keys whose values the dataset's own rows would give an identity by. None if those are changed."""
    numbers = {column.name: column for column in episode.columns if column.kind == "numeric"}
    names = signals_among({name: name for name, column in numbers.items() if math.prod(column.shape) <= WIDEST})
    columns = [numbers[name] for name in names]
    if any(column.change or column.ahead or column.picture for column in columns):
        return None
    keys = [["" if source.index else source.key for source in column.inputs] for column in columns]
    return keys if {*names} & {ACTION, STATE} else None


def prescan(
    plan: Plan,
    signals_of: Callable[[str], Signals],
    settings: DatasetSettings,
    reader_for: Callable[[str], Callable[[], StreamReader]],
    folder: Location,
    cache: Cache,
    workers: Workers,
    needs_identity: bool,
) -> None:
    """Gives the plan's episodes their identities where those could not be told later, and trims them."""
    tasks, keys, altered = dict[str, _PrescanTask](), dict[str, str](), set[str]()
    mappings: dict[int, tuple[list[Column], str, list[list[str]] | None]] = {}
    for episode in plan.episodes:
        raw, trim = episode.raw, settings.at(episode.raw.recording).trim
        if id(episode.columns) not in mappings:
            columns = _signals(episode)
            mappings[id(episode.columns)] = (
                columns,
                fingerprint([each.step for each in columns]),
                _keys_as_stored(episode),
            )
        columns, recipe, stored = mappings[id(episode.columns)]
        recorded = [] if raw.identity else signals_of(raw.source)
        is_whole = all(
            stream.rows - episode.length in (0, bool(place)) for place, row in enumerate(recorded) for stream in row
        )
        is_whole = is_whole and episode.stride == 1 and not any(column.delta for column in episode.columns)
        is_whole = is_whole and not any(feature.relative_to for feature in settings.features.values())
        if recorded and (trim or not is_whole or stored != [[stream.key for stream in row] for row in recorded]):
            altered.add(raw.source)
        is_unknown = not raw.identity or any(stream.row_map for stream in raw.streams)
        if not (trim or raw.source in altered or (needs_identity and is_unknown)):
            continue
        if trim and not columns:
            raise RobodataError("`trim` needs an action or a state to see motion in. Define one under `features`.")
        rate = float((plan.fps or 0) * episode.stride) if trim else 0
        if columns or recorded:
            keys[raw.source] = key = fingerprint(raw.source, raw.signature, raw.reading, episode.steps, recipe, rate)
            tasks[key] = _PrescanTask(
                reader_for(raw.recording), episode, seconds_for(raw, folder), recorded, columns, rate
            )
    if tasks:
        summaries = cache.run("prescans", SignalSummary, tasks, workers.map)
        _apply(plan, settings, {source: summaries[key] for source, key in keys.items()}, altered)


def _apply(
    plan: Plan, settings: DatasetSettings, summaries: dict[str, SignalSummary | Failure], altered: set[str]
) -> None:
    """The manifest is to store the identities of the `altered` episodes. For the others, their rows give it."""
    episodes = []
    for episode in plan.episodes:
        raw, summary = episode.raw, summaries.get(episode.raw.source)
        trim = settings.at(raw.recording).trim if plan.fps else None
        if isinstance(summary, Failure):
            plan.remarks.append(set_aside(summary.kind, raw.source, summary.reason))
        elif summary and trim and summary.moves is None:
            reason = "it never moves, so `trim` would leave nothing of it. `exclude` it, or record it again"
            plan.remarks.append(set_aside("never_moves", raw.source, reason))
            # Nor does it stay if it was published untrimmed.
            plan.excluded[raw.source] = raw.signature
        elif summary:
            identity = raw.identity or summary.identity
            raw = replace(raw, identity=identity) if raw.source in altered else raw
            episode = replace(episode, raw=raw, identity=identity, mapped_identity=summary.mapped_identity)
            rate = float((plan.fps or 0) * episode.stride)
            episodes.append(_trimmed(episode, summary.moves, trim, rate) if summary.moves and trim else episode)
        else:
            episodes.append(episode)
    plan.episodes = episodes


def _trimmed(episode: PlannedEpisode, moves: tuple[int, int], trim: TrimSettings, rate: float) -> PlannedEpisode:
    margin, nth = round(trim.margin_seconds * rate), episode.stride
    first = min(max(0, moves[0] - margin) // nth, episode.length - 1) if trim.start else 0
    stop = (
        min(episode.length, math.ceil((moves[1] + margin) / nth + max(Fraction(1), 1 / nth) - 1) + 1)
        if trim.end
        else episode.length
    )
    return episode.within(range(first, stop))
