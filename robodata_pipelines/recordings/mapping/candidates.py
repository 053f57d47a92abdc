"""Maps each episode on its own, and then finds those that fit together: fully stored, at one rate, and alike."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from operator import attrgetter

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.recordings.lengths import align, not_per_step
from robodata_pipelines.recordings.mapping import feature_set
from robodata_pipelines.recordings.mapping.feature_set import Candidate, FeatureSet
from robodata_pipelines.recordings.mapping.holes import check_stored
from robodata_pipelines.recordings.mapping.mapper import KeptFeatures, Mapped, Mapper, names_stream
from robodata_pipelines.recordings.mapping.rates import at_one_rate
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.mapping.topics import in_one_order, with_silent_joints, with_silent_topics
from robodata_pipelines.recordings.model import DROPPED, Omission, RawEpisode, Stream
from robodata_pipelines.recordings.slices import parse_slice
from robodata_pipelines.remarks import Level, Remark, notice, set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings

_MAPPED_FIELDS = attrgetter("key", "shape", "dtype", "form", "names", "unit", "is_bgr", "twin_of")
RATE = "rate"
"""A choice: the published rate, which no number of later episodes outvotes."""
LEFT_OUT = "left out "
"""In front of a feature's name, a choice: no policy needs it, and some episodes could not give it."""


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
        episodes = self._recorded = with_silent_topics(
            with_silent_joints(episodes, self.settings, orders), self.settings
        )
        episodes = self.sampler.episodes = [in_one_order(episode, choices, orders) for episode in episodes]
        kept = [self._undropped(episode) for episode in episodes]
        self.left_out |= (static := not_per_step(kept, self.settings.length_tolerance))
        per_step = [[stream for stream in streams if stream.key not in static] for streams in kept]
        while True:
            omitted = {name.removeprefix(LEFT_OUT): why for name, why in choices.items() if name.startswith(LEFT_OUT)}
            candidates, remarks = self._candidates(episodes, per_step, omitted)
            # These go first, so that an episode that they set aside costs the others no feature.
            remarks += check_stored(candidates)
            self.fps = at_one_rate(_remaining(candidates, remarks), choices.get(RATE), remarks)
            if not (uneven := self._compare(_remaining(candidates, remarks), remarks)):
                break
            choices |= {LEFT_OUT + name: "it is not alike in all episodes, with a row for each step" for name in uneven}
        choices |= {RATE: str(self.fps)} if self.fps else {}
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
        noted = tuple(facts.names.items()), facts.depth_unit, facts.convention
        return id(settings), tuple(map(_MAPPED_FIELDS, streams)), *noted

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
            changes |= dict.fromkeys(feature_set.changes(candidate.features.mapped, mapped))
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
