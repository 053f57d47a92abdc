"""Maps each episode on its own, and then finds those that fit together: fully stored, at one rate, and alike."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from operator import attrgetter
from typing import Self

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import is_required
from robodata_pipelines.recordings.lengths import Aligned, align, not_per_step
from robodata_pipelines.recordings.mapping.columns import ACTION, STATE, Column
from robodata_pipelines.recordings.mapping.mapper import KeptFeatures, Mapped, Mapper, names_stream
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.mapping.topics import in_one_order, with_silent_topics
from robodata_pipelines.recordings.model import DROPPED, Omission, RawEpisode, Stream
from robodata_pipelines.recordings.slices import parse_slice
from robodata_pipelines.remarks import Level, Remark, about, notice, set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings

_MAPPED_FIELDS = attrgetter("key", "shape", "dtype", "form", "names", "unit", "is_bgr", "twin_of")
_RATE = "rate"
"""A choice: the published rate, which no number of later episodes outvotes."""
LEFT_OUT = "left out "
"""In front of a feature's name, a choice: no policy needs it, and some episodes could not give it."""
_FEWEST_TICKS = 20
_OTHER_RATE = 1.3
"""A recorder's loop that cannot keep up is slower than it is meant to be, but by less than this factor."""
_UNITS = (1, 1e3, 1e6, 1e9)
"""A recorded clock may count seconds, ms, µs or ns."""


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """The features that some episodes have, and for each of them in words what has to be the same in all."""

    mapped: Mapped
    columns: dict[str, Column]
    descriptions: dict[str, str]
    required: frozenset[tuple[str, str]]
    """The descriptions of the required features."""
    misfits: Collection[str]
    schema: str
    """The manifest keeps that of the published episodes."""

    @classmethod
    def of(cls, mapped: Mapped, omitted: Collection[str], longer: Collection[str], misfits: Collection[str]) -> Self:
        columns = {column.name: column for column in mapped.columns if column.is_required or column.name not in omitted}
        descriptions = {}
        for name, column in columns.items():
            words = f"{column.dtype} {column.shape}" + ("" if column.kind == "numeric" else f" {column.kind}")
            words += f" in {column.unit}" * bool(column.unit and column.picture) + " with one row more" * (
                column.inputs[0].key in longer
            )
            descriptions[name] = words + f" of {', '.join(column.names)}" * (column.inputs[0].key in mapped.by_name)
        schema = fingerprint({_label(columns[name]): words for name, words in descriptions.items()})
        unfit = [name for name, column in columns.items() if column.inputs[0].key in misfits]
        required = frozenset((name, words) for name, words in descriptions.items() if columns[name].is_required)
        return cls(mapped, columns, descriptions, required, unfit, schema + "?" * bool(unfit))

    def differences(self, usual: "FeatureSet") -> Iterator[tuple[Column, str]]:
        for name, wanted in usual.columns.items():
            if (column := self.columns.get(name)) is None:
                yield wanted, f"it lacks {_label(wanted)}"
            elif name in self.misfits:
                yield column, f"{_label(column)} has no row for each step"
            elif self.descriptions[name] != usual.descriptions[name]:
                yield column, f"{_label(column)} is {self.descriptions[name]}, not {usual.descriptions[name]}"
            elif _label(column) != _label(wanted) and not (column.is_named or wanted.is_named):
                yield column, f"it has {_label(column)} in place of {_label(wanted)}"
            elif column.names != wanted.names and sorted(column.names) == sorted(wanted.names):
                yield column, f"the values of {name} are in another order"
        for name, column in self.columns.items():
            if name not in usual.columns:
                yield column, f"it has {_label(column)}, which they lack"


def _label(column: Column) -> str:
    return f"{' + '.join(repr(source.key) for source in column.inputs)} ({column.name})"


@dataclass(frozen=True, slots=True)
class Candidate:
    """An episode that can be mapped, with the settings of its folder."""

    raw: RawEpisode
    settings: DatasetSettings
    aligned: Aligned
    features: FeatureSet


def _remaining(candidates: list[Candidate], remarks: list[Remark]) -> list[Candidate]:
    aside = {remark.episodes[0] for remark in remarks if remark.level == Level.SET_ASIDE}
    return [candidate for candidate in candidates if candidate.raw.source not in aside]


@dataclass
class SchemaFinder:
    """Finds the episodes that fit together. `published` is the schema that they have to follow, if any can."""

    settings: DatasetSettings
    sampler: Sampler
    mapper: Callable[..., Mapper]
    published: str = ""
    keeps_features: bool = True
    kept_features: KeptFeatures = field(default_factory=dict)
    left_out: dict[str, Omission] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    mappings: dict[tuple[object, ...], Mapped] = field(default_factory=dict)
    """Each key starts with the `id` of the settings."""
    schema: str = ""
    fps: Fraction | None = None
    _alike: dict[tuple[object, ...], list[RawEpisode]] = field(default_factory=dict)
    """By the same keys: the episodes that share a mapping."""

    def run(self, episodes: Sequence[RawEpisode]) -> list[Candidate]:
        choices, orders = self.sampler.choices, [order for kept in self.kept_features.values() for order in kept.joints]
        episodes = self._recorded = with_silent_topics(episodes, self.settings)
        episodes = self.sampler.episodes = [in_one_order(episode, choices, orders) for episode in episodes]
        kept = [self._undropped(episode) for episode in episodes]
        self.left_out |= (static := not_per_step(kept, self.settings.length_tolerance))
        per_step = [[stream for stream in streams if stream.key not in static] for streams in kept]
        while True:
            omitted = {name.removeprefix(LEFT_OUT): why for name, why in choices.items() if name.startswith(LEFT_OUT)}
            candidates, remarks = self._candidates(episodes, per_step, omitted)
            # These go first, so that an episode that they set aside costs the others no feature.
            remarks += _check_stored(candidates)
            self.fps = _at_one_rate(_remaining(candidates, remarks), choices.get(_RATE), remarks)
            if not (uneven := self._compare(_remaining(candidates, remarks), remarks)):
                break
            choices |= {LEFT_OUT + name: "it is not alike in all episodes, with a row for each step" for name in uneven}
        choices |= {_RATE: str(self.fps)} if self.fps else {}
        self.remarks += remarks
        fitting = _remaining(candidates, remarks)
        for features in {candidate.features for candidate in fitting}:
            for column in (column for column in features.mapped.columns if column.name not in features.columns):
                self.left_out[column.inputs[0].key] = Omission(
                    f"{omitted[column.name]}, and no policy needs it. To require it of every episode, name it under "
                    "`rename`. If all episodes have it by now, build with `force`"
                )
        if fitting and self.kept_features:
            self._compare_rules({candidate.features: candidate for candidate in fitting}.values())
        return fitting

    def _undropped(self, episode: RawEpisode) -> list[Stream]:
        settings = self.settings.at(episode.recording)
        if not settings.drop:
            return list(episode.streams)
        needed = {parse_slice(text).key for feature in settings.features.values() for text in feature.sources}
        optional = (stream for stream in episode.streams if not {stream.key, stream.path} & needed)
        dropped = {stream.key for stream in optional if any(names_stream(entry, stream) for entry in settings.drop)}
        self.left_out |= dict.fromkeys(sorted(dropped), DROPPED)
        return [stream for stream in episode.streams if stream.key not in dropped]

    def _mapping_key(self, episode: RawEpisode, streams: Sequence[Stream]) -> tuple[object, ...]:
        settings, facts = self.settings.at(episode.recording), episode.facts
        return id(settings), tuple(map(_MAPPED_FIELDS, streams)), tuple(facts.names.items()), facts.depth_unit

    def _mapped(self, streams: Sequence[Stream], alike: Sequence[RawEpisode], kept: KeptFeatures) -> Mapped:
        settings = self.settings.at(alike[0].recording)
        self.sampler.alike = alike
        self.sampler.folder = next((name for name, below in self.settings._folders.items() if below is settings), "")
        return self.mapper(streams, alike[0].facts, settings, self.sampler, kept).run()

    def _candidates(
        self, episodes: Sequence[RawEpisode], per_step: list[list[Stream]], omitted: Collection[str]
    ) -> tuple[list[Candidate], list[Remark]]:
        candidates, remarks, feature_sets = [], [], dict[object, FeatureSet]()
        keys = [self._mapping_key(*pair) for pair in zip(episodes, per_step, strict=True)]
        for episode, streams, key in zip(episodes, per_step, keys, strict=True):
            settings = self.settings.at(episode.recording)
            try:
                if not any(stream.rows for stream in streams):
                    align(streams, (), 0)
                if key not in self.mappings:
                    if key not in self._alike:
                        self._alike[key] = [other for other, its in zip(episodes, keys, strict=True) if its == key]
                    self.mappings[key] = self._mapped(streams, self._alike[key], self.kept_features)
                mapped = self.mappings[key]
                for stream in (stream for stream in streams if stream.fault and stream.key in mapped.required_keys):
                    raise BadEpisodeError(stream.fault)
                aligned = align(streams, (), settings.length_tolerance, mapped.required_keys)
            except BadEpisodeError as error:
                remarks.append(set_aside("unmappable", episode.source, str(error)))
                continue
            lengths = () if settings.length_tolerance else aligned.one_longer, aligned.misfits
            if (mapped, lengths) not in feature_sets:
                feature_sets[mapped, lengths] = FeatureSet.of(mapped, omitted, *lengths)
            candidates.append(Candidate(episode, settings, aligned, feature_sets[mapped, lengths]))
        return candidates, remarks

    def _compare(self, candidates: list[Candidate], remarks: list[Remark]) -> list[str]:
        """The features to give up so that more episodes fit. Those that cannot fit are set aside in `remarks`."""
        if not candidates:
            return []
        feature_sets = Counter(candidate.features for candidate in candidates)
        counts = Counter(candidate.features.required for candidate in candidates)

        def rank(features: FeatureSet) -> tuple[bool, int, bool, int, int]:
            required, is_published = features.required, features.schema == self.published
            is_exact = not any("one row more" in words for _, words in required)
            return is_published, counts[required], is_exact, len(required), feature_sets[features]

        usual = max(feature_sets, key=rank)
        self.schema = usual.schema
        fixed = usual.columns if usual.schema == self.published and self.keeps_features else ()
        reasons, uneven = {}, []
        for features in feature_sets:
            differences = list(features.differences(usual))
            in_required = [text for column, text in differences if column.is_required or not usual.required]
            in_published = [text for column, text in differences if column.name in fixed]
            if in_required:
                alike = "make the episodes alike with `rename`, `drop`, `dtype` or `resize`"
                reasons[features] = f"{some(in_required, 3)}. Record it again, `exclude` it, or {alike}"
            elif in_published:
                cause = f"{some(in_published, 3)}. No policy needs that feature, but the dataset already has it"
                reasons[features] = f"{cause}. To include this episode, `drop` the feature, or build with `force`"
            else:
                uneven += [column.name for column, _ in differences]
        for candidate in candidates:
            if reason := reasons.get(candidate.features):
                remarks.append(set_aside("unlike", candidate.raw.source, f"it is unlike the other episodes: {reason}"))
        return uneven

    def _compare_rules(self, candidates: Iterable[Candidate]) -> None:
        """Says what the rules alone would make of a dataset that keeps its features. If the same, they take over."""
        changes, named = dict[str, None](), dict[str, None]()
        recorded = {episode.source: episode for episode in self._recorded}
        for candidate in candidates:
            alike = self._alike[self._mapping_key(candidate.raw, candidate.aligned.streams)]
            alike = [in_one_order(recorded[episode.source], self.sampler.choices, ()) for episode in alike]
            keys = {stream.key for stream in candidate.aligned.streams}
            try:
                mapped = self._mapped([stream for stream in alike[0].streams if stream.key in keys], alike, {})
            except BadEpisodeError:
                return
            changes |= dict.fromkeys(_changes(candidate.features.mapped, mapped))
            names = {column.name: column.names for column in mapped.columns}
            old = candidate.features.mapped.columns
            named |= {f"'{column.name}'": None for column in old if names.get(column.name) != column.names}
        lead = "The dataset keeps its features, since policies may be trained on it. With `force`,"
        if changes:
            self.remarks.append(warning("older_mapping", f"{lead} {some(changes, 8)}."))
        elif named:
            text = f"{lead} the values of {some(named)} would get their joints' names."
            self.remarks.append(notice("older_mapping", text))
        else:
            self.kept_features = {}


def _changes(old: Mapped, new: Mapped) -> Iterator[str]:
    columns, names = (
        {column.name: column for column in new.columns},
        {column.inputs: column.name for column in new.columns},
    )
    for column in old.columns:
        keys = [source.key for source in column.inputs]
        if column.name not in columns:
            yield f"'{column.name}' would " + (f"be '{names[column.inputs]}'" if column.inputs in names else "go")
        elif {*keys} != {*(now := dict.fromkeys(source.key for source in columns[column.name].inputs))}:
            yield f"'{column.name}' would be made from {some(now)}"
        elif columns[column.name].inputs != column.inputs or any(
            old.by_name.get(key) != new.by_name.get(key) for key in keys
        ):
            yield f"'{column.name}' would have its joints in another order"
    known = {form for column in old.columns for form in (column.name, column.inputs)}
    yield from (f"'{column.name}' would be added" for column in new.columns if not {column.name, column.inputs} & known)


def absent_chunks(streams: Iterable[Stream], columns: Iterable[Column]) -> tuple[str, ...]:
    """The pictures, actions and states that lack zarr chunks."""
    used = {source.key for column in columns for source in column.inputs}
    return tuple(stream.key for stream in streams if stream.lacks_chunks and stream.key in used and is_required(stream))


def _check_stored(candidates: list[Candidate]) -> Iterator[Remark]:
    """HDF5 and zarr read what was never stored as zeros. Sets an episode aside where they cannot be meant, or warns."""
    written = {stream.key for candidate in candidates for stream in candidate.aligned.streams if not stream.unwritten}
    for candidate in candidates:
        if not (holes := [stream for stream in candidate.aligned.streams if stream.unwritten or stream.lacks_chunks]):
            continue
        columns = sorted(
            candidate.features.columns.values(), key=lambda column: (column.is_required, column.name in (STATE, ACTION))
        )
        used = {part.key: column for column in columns for part in column.inputs}
        source, holes = candidate.raw.source, [hole for hole in holes if hole.key in used]
        blank = [hole.key for hole in holes if hole.unwritten and hole.key in written and used[hole.key].is_required]
        lost = [hole.key for hole in holes if _is_lost(hole, used[hole.key])]
        if blank:
            reason = f"part of '{some(blank)}' was never written, as after an interrupted save. Record it again"
            yield set_aside("unwritten", source, reason)
        elif lost and candidate.settings.missing_chunks != "zeros":
            remedy = "Copy them again, or set `missing_chunks: zeros` if zeros are meant"
            yield set_aside("lost_chunks", source, f"chunks of '{some(lost)}' are missing. {remedy}")
        else:
            for hole in holes:
                # Rewards and flags are zero in most chunks.
                if hole.has_no_chunk or not (roles.outcome(hole.key) or hole.dtype == "bool"):
                    text = f"{'has no chunk' if hole.has_no_chunk else 'is in part not'} stored, and reads as zeros."
                    remedy = "If zeros are not meant, copy the recording again."
                    yield about(hole.key, warning("absent_chunks", f"{text} {remedy}", [source]))


def _is_lost(stream: Stream, column: Column) -> bool:
    """Zarr stores no chunk that is all zero. A gripper can be so for long, an arm for a step, and a camera hardly."""
    is_arm = column.name in (STATE, ACTION) and (stream.shape == column.shape or math.prod(stream.shape) > 2)
    is_lost = (is_arm and stream.chunk_bytes > stream.row_bytes) or column.kind in ("camera", "depth")
    return stream.lacks_chunks and not stream.has_no_chunk and is_lost


def _at_one_rate(candidates: list[Candidate], published: str | None, remarks: list[Remark]) -> Fraction | None:
    """The usual rate, after `every_nth`. Episodes at any other are set aside in `remarks`."""
    kinds = [(id(candidate.settings), candidate.raw.facts.fps) for candidate in candidates]
    examples = dict(zip(kinds, candidates, strict=True))
    rates = {}
    for kind, example in examples.items():
        settings, stored = example.settings, example.raw.facts.fps
        rate = Fraction(stored) if stored and not (settings.fps and settings.given("fps")) else settings.fps
        rates[kind] = rate and rate / settings.every_nth
    certain = {kind for kind, example in examples.items() if example.raw.facts.fps or example.settings.given("fps")}
    votes = Counter(rates[kind] for kind in kinds if kind in certain or not certain)
    usual = next((rate for rate, _ in votes.most_common(1)), None)
    usual = next((rate for rate in votes if certain and str(rate) == published), usual)
    for kind, example in examples.items():
        rate, stored, settings = rates[kind], example.raw.facts.fps, example.settings
        if rate and (not usual or rate == usual) and stored and Fraction(stored) != rate * settings.every_nth:
            text = f"The recordings store {float(Fraction(stored)):g} fps, but the {settings.fps} given is used."
            remarks.append(warning("rate_overridden", text))
    for kind, candidate in zip(kinds, candidates, strict=True):
        raw, rate = candidate.raw, rates[kind]
        if usual and rate != usual:
            odd = f"it runs at {float(rate):g} fps" if rate else "it stores no frame rate"
            reason = f"{odd}, and the others at {float(usual):g}. Move it to a dataset of its own, or set `fps` for all"
            remarks.append(set_aside("other_rate", raw.source, reason))
        elif raw.facts.clock and rate:
            remarks += _against_the_clock(candidate, float(rate * candidate.settings.every_nth))
    return usual


def _against_the_clock(candidate: Candidate, used: float) -> Iterator[Remark]:
    raw, settings = candidate.raw, candidate.settings
    assert raw.facts.clock
    key, step = raw.facts.clock
    factor, ticked = min((abs(math.log(unit / step / used)), unit / step) for unit in _UNITS)
    # A step of exactly 1 is more likely a counter.
    if step == 1 or 0.9 < ticked / used < 1.1 or settings.relabel_fps:
        return
    # A simulator need not run in real time, and its clock may count steps of the physics.
    is_doubtful = raw.facts.simulated or (step.is_integer() and step < 10) or candidate.aligned.steps < _FEWEST_TICKS
    if is_doubtful or not math.log(_OTHER_RATE) < factor < math.log(20):
        text = f"The clock '{key}' ticks at another rate than the {used:g} fps that is used."
        remedy = "Check `fps`, or set `align: true` to take rows by time."
        yield replace(warning("clock_rate", f"{text} {remedy}", [raw.source]), detail=f"{ticked:.4g} Hz")
    else:
        cause = f"its clock '{key}' ticks at {ticked:.4g} Hz, so at {used:g} fps it would play at another speed"
        remedy = f"Set `fps: {ticked:.3g}`, or `align: true` to take rows by time"
        overruling = "If the clock is wrong, set `relabel_fps: true`"
        yield set_aside("clock_rate", raw.source, f"{cause}. {remedy}. {overruling}")
