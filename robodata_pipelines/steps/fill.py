"""Gives a member of a merge the features and joints that only others have, and the masks that tell them apart."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from robodata_pipelines.dataset.features import BOOKKEEPING, Feature
from robodata_pipelines.dataset.masks import is_mask, mask_for, mask_name, masks_among
from robodata_pipelines.dataset.tables import feature_column, to_numpy
from robodata_pipelines.dataset.video_writer import Encoding
from robodata_pipelines.engine.episodes import Block, Episode, ReadReport, Wrapped
from robodata_pipelines.engine.source import SourceEpisodes
from robodata_pipelines.hashing import fingerprint, recipe, step
from robodata_pipelines.pixels import Array
from robodata_pipelines.steps.step import Step, apply_step

Form = tuple[tuple[int, ...], str]
"""The shape and the type of one row's value."""


def filled(listed: SourceEpisodes, merged: Mapping[str, Feature], pictures: Mapping[str, Form]) -> SourceEpisodes:
    """New joints follow the member's own, for `Conform` to order. `pictures` are those of the other members."""
    if not (masks := masks_among(merged)):
        return listed
    features = {name: feature for name, feature in listed.info.features.items() if not is_mask(feature)}
    absent, widths = dict[str, Form](), dict[str, tuple[int, int]]()
    for name, mask in masks.items():
        whole, own = merged[name], features.get(name)
        if own is None:
            features[name], absent[name] = whole, pictures.get(name) or _form_of(whole)
        elif whole.is_number and own.plain.shape != whole.shape:
            joints = list(dict.fromkeys((*own.dimensions, *whole.dimensions)))
            features[name], widths[name] = replace(own, shape=whole.shape, names=joints), (own.shape[0], len(joints))
        features[mask] = mask_for(features[name].plain)
    black = {name: form for name, form in absent.items() if merged[name].is_picture}
    listed = replace(listed, info=replace(listed.info, features=features), pictures={**listed.pictures, **black})
    videos = tuple(name for name in absent if merged[name].dtype == "video")
    return apply_step(_with_identities(listed), Fill(absent, widths, tuple(masks), videos))


def _form_of(feature: Feature) -> Form:
    if feature.is_picture:
        return feature.shape, "uint16" if feature.is_depth and feature.shape[2:] == (1,) else "uint8"
    return feature.shape, feature.dtype


def _with_identities(listed: SourceEpisodes) -> SourceEpisodes:
    """Filled rows no longer give an episode's identity, so its lineage has to."""
    identities = {episode.source: episode.identity for episode in listed.episodes}

    def known(episode: Episode) -> Episode:
        return replace(episode, lineage=replace(episode.lineage, identity=identities[episode.source]))

    return replace(listed, open=lambda sources: list(map(known, listed.open(sources))))


@dataclass(frozen=True)
class Fill(Step):
    """`widths` are a vector's before and after. `masked` are the features that get a mask, filled here or not."""

    name = "fill"
    absent: dict[str, Form]
    widths: dict[str, tuple[int, int]]
    masked: tuple[str, ...]
    videos: tuple[str, ...]
    """Among those that are absent."""

    @property
    def is_needed_on_the_robot(self) -> bool:
        return bool(self.absent or self.widths)

    def apply(self, episode: Episode, listed: SourceEpisodes) -> Episode:
        features = listed.info.features
        black = {name: _encoding(features[name], listed) for name in self.videos}
        videos = {name: recipe(step("black", 1, None, camera=name), black[name].step) for name in black}
        # A part is found again by its digest, so one that all black videos shared would pair any two episodes.
        digest = fingerprint(episode.lineage.identity or episode.source, episode.length)
        return replace(
            episode,
            content=_Filled(episode.content, self, features, episode.length, digest),
            features=features,
            summary=None,
            recipes=episode.recipes_with(self.recipe) | videos,
            encodings=episode.encodings | black,
        )

    def blank(self, name: str) -> Any:
        shape, dtype = self.absent[name]
        return "" if dtype == "string" else np.zeros(shape, dtype)

    def padded(self, name: str, values: Array) -> Array:
        own, whole = self.widths[name]
        return np.concatenate([values, np.zeros((*values.shape[:-1], whole - own), values.dtype)], axis=-1)

    def observation(self, values: dict[str, Any]) -> dict[str, Any]:
        blanks = {name: self.blank(name) for name in self.absent if name.startswith("observation.")}
        return values | blanks | {name: self.padded(name, values[name]) for name in self.widths if name in values}

    def shapes(self, before: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        return before | {name: (whole,) for name, (_, whole) in self.widths.items()}

    def invert(self, values: dict[str, Array]) -> dict[str, Array]:
        return values | {name: values[name][..., :own] for name, (own, _) in self.widths.items() if name in values}


def _encoding(feature: Feature, listed: SourceEpisodes) -> Encoding:
    size, settings = (feature.shape[0], feature.shape[1]), listed.settings
    if feature.is_depth_video:
        return Encoding.for_depth_codes(size, listed.info.fps)
    return Encoding.choose(settings.codec, size, listed.info.fps, settings.quality, listed.schema.default_quality)


@dataclass(frozen=True)
class _Filled(Wrapped):
    """`features` are those that the step gives."""

    step: Fill
    features: dict[str, Feature]
    length: int
    black_digest: str

    def digest(self, part: str) -> str:
        return self.black_digest if part in self.step.absent else self.inner.digest(part)

    def old_digests(self, part: str) -> list[str]:
        return [] if part in self.step.absent else self.inner.old_digests(part)

    def frames(self, camera: str, report: ReadReport) -> Iterator[Array]:
        if camera not in self.step.absent:
            return self.inner.frames(camera, report)
        report.digest = self.black_digest
        return itertools.repeat(self.step.blank(camera), self.length)

    def rows(self, report: ReadReport) -> Iterator[Block]:
        for block in self.inner.rows(report):
            count, made = len(block["frame_index"]), dict(block)
            for name in self.step.masked:
                made[mask_name(name)] = self._mask(name, block, count)
                if name in self.step.widths:
                    values = to_numpy(block[name], self.step.widths[name][:1], name)
                    made[name] = feature_column(self.step.padded(name, values), self.features[name])
                elif name in self.step.absent and name not in self.step.videos:
                    made[name] = self._blanks(name, count)
            yield {name: made[name] for name in made if name in self.features or name in BOOKKEEPING}

    def _mask(self, name: str, block: Block, count: int) -> pa.Array:
        mask = self.features[mask_name(name)]
        own = self.step.widths[name][:1] if name in self.step.widths else mask.shape
        flags = np.full((count, *own), name not in self.step.absent)
        if mask_name(name) in block and name not in self.step.absent:
            # The member is itself a filled merge.
            flags &= to_numpy(block[mask_name(name)], own, mask_name(name))
        return feature_column(self.step.padded(name, flags) if name in self.step.widths else flags, mask)

    def _blanks(self, name: str, count: int) -> "pa.Array | list[Array]":
        feature, blank = self.features[name], self.step.blank(name)
        if feature.is_number:
            return feature_column(np.zeros((count, *blank.shape), blank.dtype), feature)
        return [blank] * count if feature.is_picture else pa.array([blank] * count, pa.string())
