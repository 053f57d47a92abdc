"""A first read of each episode's action and state: for `trim`, and for an identity that later changes do not touch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from robodata_pipelines.engine.cache import Cache
from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.mapping.mapper import ACTION, STATE
from robodata_pipelines.recordings.mapping.plan import Plan, PlannedEpisode
from robodata_pipelines.recordings.signals import WIDEST, identity_of, motion, signals_among
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.remarks import set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings, TrimSettings
from robodata_pipelines.sources.content import seconds_for
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Failure, SourceTask, Workers


@dataclass(frozen=True)
class SignalSummary:
    """`moves` are the first and the last step of an episode's motion; None if it has none, or was not asked."""

    identity: str
    moves: tuple[int, int] | None


@dataclass(frozen=True)
class _PrescanTask(SourceTask[SignalSummary]):
    """Reads every step of some columns, as they are before any value is changed. Without a `rate`, nothing is timed."""

    open_reader: Callable[[], StreamReader]
    episode: PlannedEpisode
    columns: list[Column]
    rate: float
    seconds_allowed: float

    @property
    def subject(self) -> str:
        return self.episode.raw.source

    @property
    def seconds(self) -> float:
        return self.seconds_allowed

    def run(self) -> SignalSummary:
        # An action that is taken from the next state has one step fewer than the recording, and was not recorded.
        steps, recorded = self.episode.steps, self.episode.steps + max(column.ahead for column in self.episode.columns)
        reading = replace(self.episode, every_nth=1, length=recorded).reading(self.open_reader())
        signals = [reading.values(column, range(recorded)).reshape(recorded, -1) for column in self.columns]
        return SignalSummary(
            identity_of(signals), motion([signal[:steps] for signal in signals], self.rate) if self.rate else None
        )


def _signals(episode: PlannedEpisode) -> list[Column]:
    recorded = (column for column in episode.columns if not (column.picture or column.ahead))
    numbers = [column.unchanged for column in recorded if column.kind == "numeric"]
    small = {column.name: column for column in numbers if math.prod(column.shape) <= WIDEST}
    return [small[name] for name in signals_among({name: column.inputs[0].key for name, column in small.items()})]


def _is_altered(episode: PlannedEpisode, signals: list[Column]) -> bool:
    """Whether the dataset's own rows would give another identity."""
    names = [column.name for column in signals]
    is_renamed = names != signals_among({column.name: column.name for column in episode.columns})
    is_changed = any(column.change or column.ahead for column in episode.columns)
    return episode.every_nth > 1 or is_renamed or is_changed or not {*names} & {ACTION, STATE}


def prescan(
    plan: Plan,
    settings: DatasetSettings,
    reader_for: Callable[[str], Callable[[], StreamReader]],
    folder: Location,
    cache: Cache,
    workers: Workers,
    needs_identity: bool,
) -> None:
    """Gives the plan's episodes their identities where those could not be told later, and trims them."""
    tasks: dict[str, _PrescanTask] = {}
    keys: dict[str, str] = {}
    signals: dict[int, tuple[list[Column], str, bool]] = {}
    for episode in plan.episodes:
        raw, trim = episode.raw, settings.at(episode.raw.recording).trim
        if id(episode.columns) not in signals:
            columns = _signals(episode)
            recipe = fingerprint([column.step for column in columns])
            signals[id(episode.columns)] = columns, recipe, _is_altered(episode, columns)
        columns, recipe, is_altered = signals[id(episode.columns)]
        if not (trim or ((is_altered or needs_identity) and not raw.identity)):
            continue
        if trim and not columns:
            raise RobodataError("`trim` needs an action or a state to see motion in. Define one under `features`.")
        rate = float((plan.fps or 0) * episode.every_nth) if trim else 0
        if columns:
            keys[raw.source] = key = fingerprint(raw.source, raw.signature, raw.reading, episode.steps, recipe, rate)
            tasks[key] = _PrescanTask(reader_for(raw.recording), episode, columns, rate, seconds_for(raw, folder))
    if tasks:
        summaries = cache.run("prescans", SignalSummary, tasks, workers.map)
        _apply(plan, settings, {source: summaries[key] for source, key in keys.items()})


def _apply(plan: Plan, settings: DatasetSettings, summaries: dict[str, SignalSummary | Failure]) -> None:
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
            episode = replace(episode, raw=replace(raw, identity=raw.identity or summary.identity))
            rate = float((plan.fps or 0) * episode.every_nth)
            episodes.append(_trimmed(episode, summary.moves, trim, rate) if summary.moves and trim else episode)
        else:
            episodes.append(episode)
    plan.episodes = episodes
    outcomes = [column.name for column in plan.columns if roles.outcome(column.inputs[0].key)]
    if outcomes and (cut := [episode.raw.source for episode in episodes if episode.trimmed[1]]):
        text = f"`trim` cuts the last steps, and with them what {', '.join(outcomes)} hold there."
        plan.remarks.append(warning("outcomes_dropped", text, cut, outcomes))


def _trimmed(episode: PlannedEpisode, moves: tuple[int, int], trim: TrimSettings, rate: float) -> PlannedEpisode:
    margin, nth = round(trim.margin_seconds * rate), episode.every_nth
    first = min(max(0, moves[0] - margin) // nth, episode.length - 1) if trim.start else 0
    stop = min(episode.length, -(-(moves[1] + margin) // nth) + 1) if trim.end else episode.length
    tasks, position = [], 0
    for text, count in episode.tasks:
        tasks.append((text, min(position + count, stop) - max(position, first)))
        position += count
    kept = tuple(run for run in tasks if run[1] > 0)
    return replace(episode, length=stop - first, tasks=kept, trimmed=(first, episode.length - stop))
