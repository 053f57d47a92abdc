"""Whether a published episode can stay without its source: its parts must be whole, and fit today's settings."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from robodata_pipelines.dataset.metadata import Info
from robodata_pipelines.engine.guards import values_of
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.manifest.records import TABLE, EpisodeRecord, Part
from robodata_pipelines.manifest.root import ManifestRoot
from robodata_pipelines.settings.functions import digests_of
from robodata_pipelines.settings.options import SHAPING, STEP_SETTINGS, DatasetSettings


def features_key(info: Info) -> str:
    return fingerprint({name: (feature.dtype, feature.shape) for name, feature in info.features.items()}, info.fps)


class RetentionPolicy:
    """For one build. An archived episode whose index entry has its `key` was found to fit before."""

    def __init__(
        self, listed: SourceEpisodes, previous: ManifestRoot | None, is_intact: Callable[[Part], bool]
    ) -> None:
        self._settings, self._is_intact = listed.settings, is_intact
        features, functions = features_key(listed.info), digests_of(listed.settings)
        self._before = previous.made_with if previous and previous.features == features else None
        self._edited = {name for name in functions if not previous or previous.functions.get(name) != functions[name]}
        self._shaping = {*SHAPING, *(name for name, step in STEP_SETTINGS.items() if not step.only_in)}
        self._parts = [*listed.examples[0].recipes, *listed.examples[0].copies]
        self._recipes = defaultdict[tuple[int, str], set[str]](set)
        for episode in listed.examples:
            for name, recipe in episode.recipes.items():
                self._recipes[id(self._settings.at(episode.recording)), name].add(recipe)
        self._is_alike: dict[tuple[int, int], bool] = {}
        recipes = sorted({recipe for episode in listed.examples for recipe in episode.recipes.values()})
        self.key = fingerprint(features, functions, recipes, values_of(self._settings, self._shaping))[:16]

    def _has_same_shaping(self, before: DatasetSettings, now: DatasetSettings) -> bool:
        if (key := (id(before), id(now))) not in self._is_alike:
            self._is_alike[key] = before.model_dump(include=self._shaping) == now.model_dump(include=self._shaping)
        return self._is_alike[key]

    def retained(self, record: EpisodeRecord) -> EpisodeRecord | None:
        """With its parts under today's names."""
        parts, place = {}, "" if record.is_detached else record.recording
        settings = self._settings.at(place)
        is_alike = self._before and self._has_same_shaping(self._before.at(place), settings)
        for name in self._parts:
            wanted, named = self._recipes[id(settings), name], record.parts.get(name)
            fitting = (part for part in (named, *record.parts.values()) if part and part.recipe in wanted)
            is_edited = name == TABLE and any(
                feature.function in self._edited for feature in settings.features.values()
            )
            part = next(fitting, named if is_alike and not is_edited else None)
            if part is None or not self._is_intact(part):
                return None
            parts[name] = part
        return record if parts == record.parts else replace(record, parts=parts)
