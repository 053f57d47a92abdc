"""Maps each episode on its own, and then finds the features that all can share."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.lengths import Aligned, align, not_per_step
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.mapping.mapper import KeptFeatures, Mapped, Mapper, names_stream, parse_slice
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.model import DROPPED, Omission, RawEpisode, Stream
from robodata_pipelines.remarks import Remark, notice, set_aside, warning
from robodata_pipelines.settings.options import DatasetSettings

LEFT_OUT = "left out "
"""In front of a feature's name, a choice: no policy needs it, and some episodes could not give it."""


@dataclass(frozen=True, eq=False)
class Form:
    """The features that some episodes have, and for each of them in words what has to be the same in all."""

    mapped: Mapped
    columns: dict[str, Column]
    traits: dict[str, str]
    misfits: Collection[str]
    schema: str
    """The manifest keeps that of the published episodes."""

    @classmethod
    def of(cls, mapped: Mapped, spared: Collection[str], longer: Collection[str], misfits: Collection[str]) -> Self:
        columns = {one.name: one for one in mapped.columns if one.is_required or one.name not in spared}
        traits = {}
        for name, column in columns.items():
            words = f"{column.dtype} {column.shape}" + ("" if column.kind == "numeric" else f" {column.kind}")
            words += f" in {column.unit}" * bool(column.unit) + " with one row more" * (column.inputs[0].key in longer)
            traits[name] = words + f" of {', '.join(column.names)}" * (column.inputs[0].key in mapped.by_name)
        schema = fingerprint({_label(columns[name]): words for name, words in traits.items()})
        unfit = [name for name, column in columns.items() if column.inputs[0].key in misfits]
        return cls(mapped, columns, traits, unfit, schema + "?" * bool(unfit))

    def differences(self, usual: "Form") -> Iterator[tuple[Column, str]]:
        for name, wanted in usual.columns.items():
            if (own := self.columns.get(name)) is None:
                yield wanted, f"it lacks {_label(wanted)}"
            elif name in self.misfits:
                yield own, f"{_label(own)} has no row for each step"
            elif self.traits[name] != usual.traits[name]:
                yield own, f"{_label(own)} is {self.traits[name]}, not {usual.traits[name]}"
            elif _label(own) != _label(wanted) and not (own.is_named or wanted.is_named):
                yield own, f"it has {_label(own)} in place of {_label(wanted)}"
            elif own.names != wanted.names and sorted(own.names) == sorted(wanted.names):
                yield own, f"the values of {name} are in another order"
        yield from (
            (one, f"it has {_label(one)}, which they lack")
            for name, one in self.columns.items()
            if name not in usual.columns
        )


def _label(column: Column) -> str:
    return f"{' + '.join(repr(source.key) for source in column.inputs)} ({column.name})"


@dataclass(frozen=True, slots=True)
class Candidate:
    """An episode that can be mapped, with the settings of its folder."""

    raw: RawEpisode
    settings: DatasetSettings
    aligned: Aligned
    form: Form


Screen = Callable[[list[Candidate]], tuple[list[Candidate], list[Remark]]]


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
    mappings: dict[object, tuple[DatasetSettings, Mapped]] = field(default_factory=dict)
    usual: Form = field(init=False)

    def run(self, episodes: Sequence[RawEpisode], screen: Screen) -> list[Candidate]:
        """`screen` goes first, so that an episode that it sets aside costs the others no feature."""
        choices = self.sampler.choices
        kept = [self._undropped(episode) for episode in episodes]
        static = not_per_step(kept, self.settings.length_tolerance)
        self.left_out |= static
        while True:
            spared = {name.removeprefix(LEFT_OUT): why for name, why in choices.items() if name.startswith(LEFT_OUT)}
            candidates, unmappable = self._candidates(episodes, kept, static, spared)
            candidates, screened = screen(candidates)
            fitting, unlike, uneven = self._alike(candidates)
            if not uneven:
                break
            choices |= {LEFT_OUT + name: why for name, why in uneven.items()}
        self.remarks += [*unmappable, *screened, *unlike]
        for form in {one.form for one in fitting}:
            for column in (column for column in form.mapped.columns if column.name not in form.columns):
                reason = (
                    f"{spared[column.name]}, and no policy needs it. To require it of every episode, name it under "
                    "`rename`. If all episodes have it by now, build with `force`"
                )
                self.left_out[column.inputs[0].key] = Omission(reason)
        if fitting and self.kept_features:
            self._compare_rules(fitting[0])
        return fitting

    def _undropped(self, episode: RawEpisode) -> list[Stream]:
        settings = self.settings.at(episode.recording)
        if not settings.drop:
            return list(episode.streams)
        needed = {parse_slice(text).key for feature in settings.features.values() for text in feature.sources}
        spare = (stream for stream in episode.streams if not {stream.key, stream.path} & needed)
        dropped = {stream.key for stream in spare if any(names_stream(one, stream) for one in settings.drop)}
        self.left_out |= dict.fromkeys(sorted(dropped), DROPPED)
        return [stream for stream in episode.streams if stream.key not in dropped]

    def _candidates(
        self, episodes: Sequence[RawEpisode], kept: list[list[Stream]], static: Collection[str], spared: Collection[str]
    ) -> tuple[list[Candidate], list[Remark]]:
        candidates, remarks, forms, vital = [], [], dict[object, Form](), dict[int, set[str]]()
        for episode, own in zip(episodes, kept, strict=True):
            settings, facts = self.settings.at(episode.recording), episode.facts
            streams = [stream for stream in own if stream.key not in static]
            shapes = tuple((one.key, one.shape, one.dtype, one.form, one.names, one.unit) for one in streams)
            key = (id(settings), shapes, tuple(facts.names.items()), facts.depth_unit)
            try:
                if not any(stream.rows for stream in streams):
                    align(streams, (), 0)
                if key not in self.mappings:
                    mapper = self.mapper(streams, facts, settings, self.sampler, self.kept_features)
                    self.mappings[key] = settings, mapper.run()
                mapped = self.mappings[key][1]
                if id(mapped) not in vital:
                    vital[id(mapped)] = {
                        one.key for column in mapped.columns if column.is_required for one in column.inputs
                    }
                aligned = align(streams, (), settings.length_tolerance, vital[id(mapped)])
            except BadEpisodeError as error:
                remarks.append(set_aside("unmappable", episode.source, str(error)))
                continue
            lengths = () if settings.length_tolerance else aligned.one_longer, aligned.misfits
            if (id(mapped), lengths) not in forms:
                forms[id(mapped), lengths] = Form.of(mapped, spared, *lengths)
            candidates.append(Candidate(episode, settings, aligned, forms[id(mapped), lengths]))
        return candidates, remarks

    def _alike(self, candidates: list[Candidate]) -> tuple[list[Candidate], list[Remark], dict[str, str]]:
        """Those that fit; why the others do not; and the features to give up so that more do."""
        if not candidates:
            return [], [], {}
        forms = Counter(candidate.form for candidate in candidates)
        cores = {
            form: frozenset(item for item in form.traits.items() if form.columns[item[0]].is_required) for form in forms
        }
        counts = Counter(cores[candidate.form] for candidate in candidates)

        def rank(form: Form) -> tuple[bool, int, bool, int, int]:
            is_exact = not any("one row more" in words for _, words in cores[form])
            return form.schema == self.published, counts[cores[form]], is_exact, len(cores[form]), forms[form]

        self.usual = usual = max(forms, key=rank)
        fixed = usual.columns if usual.schema == self.published and self.keeps_features else ()
        has_core = bool(cores[usual])
        reasons, uneven = {}, dict[str, str]()
        for form in forms:
            found = list(form.differences(usual))
            grave = [text for column, text in found if column.is_required or not has_core]
            lesser = [text for column, text in found if column.name in fixed]
            if grave:
                reasons[form] = (
                    f"{some(grave, 3)}. Record it again, `exclude` it, or make the episodes alike with `rename`, "
                    "`drop`, `dtype` or `resize`"
                )
            elif lesser:
                reasons[form] = (
                    f"{some(lesser, 3)}. No policy needs that feature, but the dataset already has it. To include this "
                    "episode, `drop` the feature, or build with `force`"
                )
            else:
                uneven |= {
                    column.name: "it is not alike in all episodes, with a row for each step" for column, _ in found
                }
        unlike = [
            set_aside("unlike", one.raw.source, f"it is unlike the other episodes: {reasons[one.form]}")
            for one in candidates
            if one.form in reasons
        ]
        return [one for one in candidates if one.form not in reasons], unlike, uneven

    def _compare_rules(self, first: Candidate) -> None:
        """Says what the rules alone would make of a dataset that keeps its features. If the same, they take over."""
        mapper = self.mapper(first.aligned.streams, first.raw.facts, first.settings, self.sampler, {})
        try:
            old, new = first.form.mapped.columns, {column.name: column for column in mapper.run().columns}
        except BadEpisodeError:
            return
        names = {column.inputs: column.name for column in new.values()}
        changes = []
        for column in old:
            if column.name not in new:
                changes.append(
                    f"'{column.name}' would " + (f"be '{names[column.inputs]}'" if column.inputs in names else "go")
                )
            elif new[column.name].inputs != column.inputs:
                changes.append(f"'{column.name}' would be made from {some(one.key for one in new[column.name].inputs)}")
        lead = "The dataset keeps its features, since policies may be trained on it. With `force`,"
        if changes:
            self.remarks.append(warning("older_mapping", f"{lead} {some(changes, 8)}."))
        elif named := [f"'{column.name}'" for column in old if new[column.name].names != column.names]:
            self.remarks.append(
                notice("older_mapping", f"{lead} the values of {some(named)} would get their joints' names.")
            )
        else:
            self.kept_features = {}
