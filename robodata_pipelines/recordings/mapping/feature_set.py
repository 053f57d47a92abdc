"""The features that an episode maps to, and how they differ from those of others."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

from robodata_pipelines.errors import some
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.recordings.lengths import Aligned
from robodata_pipelines.recordings.mapping.columns import Column
from robodata_pipelines.recordings.mapping.mapper import Mapped
from robodata_pipelines.recordings.model import RawEpisode
from robodata_pipelines.settings.options import DatasetSettings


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


def changes(old: Mapped, new: Mapped) -> Iterator[str]:
    """What would become of the features, in words."""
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
