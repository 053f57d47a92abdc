"""How a dataset was asked for. Its manifest stores this, so that leaving an option out changes nothing."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic_core import to_jsonable_python

from robodata_pipelines.hashing import fingerprint
from robodata_pipelines.settings.layers import Layer, laid_over

Values = dict[str, Any]
_UNSET = fingerprint(None)


@dataclass(frozen=True)
class Request:
    """Each group of values lies over those before it."""

    in_folder: Values = field(default_factory=dict)
    """The source's dataset.yaml, if it says `keep_missing` and so may be archived with the recordings."""
    given: Values = field(default_factory=dict)
    """The argument `settings`."""
    is_complete: bool = False
    """Whether `given` were finished settings, such as a lab's."""
    config: str = ""
    """The path of the `--config` file from the dataset, or its URL."""
    in_config: Values = field(default_factory=dict)
    flags: Values = field(default_factory=dict)
    """The other arguments, and the Launchpad's options."""
    members: dict[str, Values] = field(default_factory=dict)
    """The settings that were given with members among the arguments, by their paths from the dataset."""
    below_flags: dict[str, str] = field(default_factory=dict)
    """For each flag: a fingerprint of what the others said of its setting at the last build."""
    is_known: bool = True
    """Formats 1 and 2 stored only the resulting settings."""

    @property
    def replaces_exclude(self) -> bool:
        """Whether the `exclude` in the source's dataset.yaml has no effect."""
        return "exclude" in self.in_config or ("exclude" in self.given and not self.is_complete)

    def with_flags(self, flags: Mapping[str, Any], below: Sequence[Layer] | None) -> Self:
        """A flag replaces its own setting. An earlier one ends when a layer `below` gives its setting a new value.

        Without those layers, the next build notes what they say.
        """
        values: Values = {}
        for layer in below or ():
            values = laid_over(values, storable(layer.values))
        now = {key: fingerprint(values.get(key)) for key in (*self.flags, *flags)} if below is not None else {}
        ended = {key for key, said in now.items() if said not in (_UNSET, self.below_flags.get(key, said))}
        merged = laid_over({key: value for key, value in self.flags.items() if key not in ended}, storable(flags))
        seen = {key: said for key, said in self.below_flags.items() if key not in flags} | now
        return replace(self, flags=merged, below_flags={key: seen[key] for key in merged if key in seen})

    def with_flags_of(self, other: "Request") -> Self:
        return replace(self, flags=other.flags, below_flags=other.below_flags)

    def without_flag(self, key: str) -> Self:
        flags, below = (
            {name: values[name] for name in values if name != key} for values in (self.flags, self.below_flags)
        )
        return replace(self, flags=flags, below_flags=below)

    def completed(self, stored: Mapping[str, Any], flags: Sequence[str], in_files: Container[str]) -> Self:
        """For a request that is not known. `stored` are the settings that no file explains."""
        as_flags = {key: value for key, value in stored.items() if key in flags}
        return type(self)(
            in_config={key: value for key, value in stored.items() if key not in flags},
            flags=laid_over(as_flags, self.flags),
            below_flags={key: _UNSET for key in as_flags if key not in in_files},
        )


def storable(values: Mapping[str, Any]) -> Values:
    return dict(to_jsonable_python(dict(values), fallback=_plain, inf_nan_mode="strings"))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else dict(value) if isinstance(value, Mapping) else str(value)
