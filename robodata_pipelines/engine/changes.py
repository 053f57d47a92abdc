"""Tells the user how a build differs from the last: in its settings, and in the episodes that it replaces."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from robodata_pipelines.engine.order import EpisodeOrder
from robodata_pipelines.manifest.records import COPIED, EpisodeRecord, ManifestRoot
from robodata_pipelines.remarks import Remark, notice, warning
from robodata_pipelines.settings.options import DatasetSettings

_WITHOUT_EFFECT = {"keep_versions", "strict"}


def differing_settings(before: DatasetSettings, now: DatasetSettings, with_crop: bool) -> dict[str, tuple[str, str]]:
    """By key: its two values as short texts, each empty where it is not set."""
    old, new = (_values(one, _WITHOUT_EFFECT | (set() if with_crop else {"crop"})) for one in (before, now))

    def shown(values: dict[str, Any], key: str) -> str:
        return textwrap.shorten(json.dumps(values[key], ensure_ascii=False), 100) if key in values else ""

    return {key: (shown(old, key), shown(new, key)) for key in sorted(old | new) if old.get(key) != new.get(key)}


def changed_settings(previous: ManifestRoot | None, settings: DatasetSettings, with_crop: bool) -> Iterator[Remark]:
    """One that is gone gets a warning, since a forgotten `--config` looks just so."""
    for key, (was, now) in differing_settings(previous.made_with, settings, with_crop).items() if previous else ():
        text = f"`{key}` was {was or 'not set'} in the last build, and is now {now or 'not set'}."
        yield notice("settings_changed", text) if now else warning("settings_changed", text)


def _values(settings: DatasetSettings, ignored: set[str]) -> dict[str, Any]:
    values = settings.model_dump(mode="json", exclude_defaults=True, exclude=ignored, by_alias=True)
    for folder, own in settings._folders.items():
        values |= {f"{key}` in `{folder}": one for key, one in _values(own, ignored).items() if one != values.get(key)}
    return values


def replaced(order: EpisodeOrder, made: Mapping[str, EpisodeRecord]) -> Iterator[Remark]:
    for seat in order.seats:
        if not (seat.old and seat.episode and (new := made.get(seat.episode.source))) or new is seat.old:
            continue
        if new.lineage.trimmed != seat.old.lineage.trimmed and new.signature == seat.old.signature:
            continue
        old = {(part.recipe, part.digest) for part in seat.old.parts.values()}
        recipes = {recipe for recipe, _ in old} - {COPIED}
        if any(part.recipe in recipes and (part.recipe, part.digest) not in old for part in new.parts.values()):
            if new.signature == seat.old.signature and not seat.old.reading:
                yield warning(
                    "corrected", "An earlier build stored it wrongly. It now matches its source.", [new.source]
                )
            else:
                yield notice("replaced", "The source has changed, so the published episode is replaced.", [new.source])
