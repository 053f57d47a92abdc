"""Tells the user how a build differs from the last: in its settings, and in the episodes that it replaces."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from robodata_pipelines.build.order import EpisodeOrder
from robodata_pipelines.published.records import COPIED, EpisodeRecord, ManifestRoot
from robodata_pipelines.remarks import Remark, notice, warning
from robodata_pipelines.settings.options import DatasetSettings

_WITHOUT_EFFECT = {"keep_versions", "strict"}


def changed_settings(previous: ManifestRoot | None, settings: DatasetSettings, with_crop: bool) -> list[Remark]:
    """One that is gone gets a warning, since a forgotten `--config` looks just so."""
    if previous is None:
        return []
    old, new = (
        _values(one, _WITHOUT_EFFECT | (set() if with_crop else {"crop"})) for one in (previous.made_with, settings)
    )
    remarks = []
    for key in sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
        was, now = (
            textwrap.shorten(json.dumps(one[key], ensure_ascii=False), 100) if key in one else "not set"
            for one in (old, new)
        )
        remarks.append(
            (notice if key in new else warning)(
                "settings_changed", f"`{key}` was {was} in the last build, and is now {now}."
            )
        )
    return remarks


def _values(settings: DatasetSettings, ignored: set[str]) -> dict[str, Any]:
    values = settings.model_dump(mode="json", exclude_defaults=True, exclude=ignored, by_alias=True)
    for folder, own in settings._folders.items():
        values |= {
            f"{folder}/dataset.yaml: {key}": one for key, one in _values(own, ignored).items() if one != values.get(key)
        }
    return values


def replaced(order: EpisodeOrder, made: Mapping[str, EpisodeRecord]) -> Iterator[Remark]:
    for seat in order.seats:
        if not (seat.old and seat.episode and (new := made.get(seat.episode.source))):
            continue
        old = {(part.recipe, part.digest) for part in seat.old.parts.values()}
        recipes = {recipe for recipe, _ in old} - {COPIED}
        if any(part.recipe in recipes and (part.recipe, part.digest) not in old for part in new.parts.values()):
            if new.signature == seat.old.signature and not seat.old.reading:
                yield warning(
                    "corrected", "What was published differed from the source, and is now corrected.", [new.source]
                )
            else:
                yield notice("replaced", "The source has changed, so the published episode is replaced.", [new.source])
