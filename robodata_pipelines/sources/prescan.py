"""A first read of each episode's action and state: for `trim`, and for an identity that later changes do not touch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from robodata_pipelines.errors import RobodataError, counted
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import dump, load
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.identity import WIDEST, identity_of, signals_among
from robodata_pipelines.recordings.idleness import motion
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.mapping.mapper import ACTION, STATE
from robodata_pipelines.recordings.mapping.plan import Plan, PlannedEpisode
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.remarks import notice, set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings, TrimSettings
from robodata_pipelines.storage.location import Location
from robodata_pipelines.workers.tasks import Failure, SourceTask, Workers, allowance

_NOTE = "gists.json"


@dataclass(frozen=True)
class _Gist:
    """`moves` are the first and the last step of an episode's motion; None if it has none, or was not asked."""

    identity: str
    moves: tuple[int, int] | None


@dataclass(frozen=True)
class _GistTask(SourceTask[_Gist]):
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

    def run(self) -> _Gist:
        # An action that is taken from the next state has one step fewer than the recording, and was not recorded.
        steps, recorded = self.episode.steps, self.episode.steps + max(one.ahead for one in self.episode.columns)
        reading = replace(self.episode, every_nth=1, length=recorded).reading(self.open_reader())
        signals = [reading.values(column, range(recorded)).reshape(recorded, -1) for column in self.columns]
        return _Gist(identity_of(signals), motion([one[:steps] for one in signals], self.rate) if self.rate else None)


def _signals(episode: PlannedEpisode) -> list[Column]:
    numbers = [one.unchanged for one in episode.columns if one.kind == "numeric" and not (one.picture or one.ahead)]
    small = {one.name: one for one in numbers if math.prod(one.shape) <= WIDEST}
    return [small[name] for name in signals_among({name: one.inputs[0].key for name, one in small.items()})]


def _is_altered(episode: PlannedEpisode, signals: list[Column]) -> bool:
    """Whether the dataset's own rows would give another identity."""
    is_renamed = [one.name for one in signals] != signals_among({one.name: one.name for one in episode.columns})
    is_guessed = not {one.name for one in signals} & {ACTION, STATE}
    return episode.every_nth > 1 or is_renamed or is_guessed or any(one.change or one.ahead for one in episode.columns)


def with_gists(
    plan: Plan,
    settings: DatasetSettings,
    reader_for: Callable[[PlannedEpisode], Callable[[], StreamReader]],
    folder: Location,
    cache: Location | None,
    workers: Workers,
    is_reviewed: bool = False,
) -> None:
    """Gives the plan's episodes their identities where those could not be told later, and trims them."""
    needs_identity = settings.is_member or is_reviewed
    tasks: dict[str, _GistTask] = {}
    keys: dict[str, str] = {}
    signals: dict[int, tuple[list[Column], str, bool]] = {}
    for episode in plan.episodes:
        raw, trim = episode.raw, settings.at(episode.raw.recording).trim
        if id(episode.columns) not in signals:
            columns = _signals(episode)
            signals[id(episode.columns)] = (
                columns,
                fingerprint([one.step for one in columns]),
                _is_altered(episode, columns),
            )
        columns, recipe, is_altered = signals[id(episode.columns)]
        if not (trim or ((is_altered or needs_identity) and not raw.identity)):
            continue
        if trim and not columns:
            raise RobodataError("`trim` needs an action or a state to see motion in. Define one under `features`.")
        rate = float((plan.fps or 0) * episode.every_nth) if trim else 0
        if columns:
            keys[raw.source] = key = fingerprint(raw.source, raw.signature, raw.reading, episode.steps, recipe, rate)
            seconds = allowance(sum(one.rows * one.row_bytes + one.chunk_bytes for one in raw.streams), folder)
            tasks[key] = _GistTask(reader_for(episode), episode, columns, rate, seconds)
    if not tasks:
        return
    known = (cache and load((cache / _NOTE).read_if_present(), dict[str, _Gist])) or {}
    missing = [key for key in tasks if key not in known]
    found = known | dict(zip(missing, workers.map([tasks[key] for key in missing]), strict=True))
    if cache and missing:
        sound = {key: one for key in tasks if isinstance(one := found[key], _Gist)}
        (cache / _NOTE).write_bytes(dump(sound, dict[str, _Gist]))
    _apply(plan, settings, {source: found[key] for source, key in keys.items()})


def _apply(plan: Plan, settings: DatasetSettings, gists: dict[str, _Gist | Failure]) -> None:
    episodes, before = [], 0
    for episode in plan.episodes:
        raw, gist = episode.raw, gists.get(episode.raw.source)
        trim = settings.at(raw.recording).trim if plan.fps else None
        if isinstance(gist, Failure):
            plan.remarks.append(set_aside(gist.kind, raw.source, gist.reason))
        elif gist and trim and gist.moves is None:
            reason = "it never moves, so `trim` would leave nothing of it. `exclude` it, or record it again"
            plan.remarks.append(set_aside("never_moves", raw.source, reason))
            # Nor does it stay if it was published untrimmed.
            plan.excluded[raw.source] = raw.signature
        else:
            before += episode.length
            episode = replace(episode, raw=replace(raw, identity=raw.identity or gist.identity)) if gist else episode
            rate = float((plan.fps or 0) * episode.every_nth)
            episodes.append(_trimmed(episode, gist.moves, trim, rate) if gist and gist.moves and trim else episode)
    plan.episodes = episodes
    if plan.fps and episodes and any(settings.at(one.raw.recording).trim for one in episodes):
        start, end = (sum(one.trimmed[side] for one in episodes) for side in (0, 1))
        text = (
            f"`trim` cut {counted(start + end, 'idle frame')} of {before:,} ({(start + end) / before:.0%}, "
            f"{float((start + end) / plan.fps):,.1f} s): {start:,} from the starts and {end:,} from the ends."
        )
        plan.remarks.append(notice("trimmed", text if start + end else "`trim` found no idle frames to cut."))
        if end and (outcomes := [one.name for one in plan.columns if roles.outcome(one.inputs[0].key)]):
            text = f"`trim` cuts the last steps, and with them what {', '.join(outcomes)} hold there."
            plan.remarks.append(warning("outcomes_dropped", text, features=outcomes))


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
