"""Gives every stream its feature, or a reason why it has none, from its name, its kind and the settings."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, some, suggest
from robodata_pipelines.pixels import check_size
from robodata_pipelines.recordings import roles, topics
from robodata_pipelines.recordings.kinds import LABEL_WORDS, Geometry, Kind, apparent_kind, geometry
from robodata_pipelines.recordings.mapping.columns import Column, KeySlice, Picture
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.mapping.selection import specificity
from robodata_pipelines.recordings.mapping.values import ValueChange
from robodata_pipelines.recordings.model import DROPPED, Facts, Omission, Stream
from robodata_pipelines.remarks import Remark, about, notice, warning
from robodata_pipelines.settings.options import CameraSettings, DatasetSettings, FeatureSettings

STATE, ACTION = "observation.state", "action"
_SLICED = re.compile(r"(.+?)\s*\[\s*(?:(?::|\.\.\.)\s*,\s*)?(-?\d+|-?\d*\s*:\s*-?\d*(?::-?[1-9]\d*)?)\s*\]")
_NAMED = re.compile(r"(.+?)\s*\[([^][]+)\]")
_JOINTS = re.compile(r"qpos|qvel|joint|effort|state|action", re.IGNORECASE)
_LACKING = {
    STATE: "No array is evidently the robot's state, and most policies need one. Set "
    "`features: {observation.state: {from: [KEY, ...]}}`.",
    ACTION: "The recordings have no action, so no policy can be trained on them as they are. Set "
    "`action_from_next_state: true`, or `features: {action: {from: [KEY, ...]}}`.",
}


@dataclass
class Mapped:
    """The features for one set of streams, and the keys that get none."""

    columns: list[Column] = field(default_factory=list)
    left_out: dict[str, Omission] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    used: set[tuple[str, str]] = field(default_factory=set)
    """The entries of the settings that applied to something."""
    by_name: set[str] = field(default_factory=set)
    """The keys whose joints are matched by name. Episodes must then have the same ones."""


def names_stream(pattern: str, stream: Stream, *other_names: str) -> bool:
    """A setting may give a key, its path in the file, a group above it or a glob."""
    pattern = pattern.strip("/")
    names = (stream.key, stream.path, *other_names)
    return any(name == pattern or name.startswith(f"{pattern}/") or fnmatchcase(name, pattern) for name in names)


def parse_slice(text: str) -> KeySlice:
    """`qpos`, `qpos[3]` or `qpos[0:6]`. Of `qpos[waist,elbow]` it gives just the key."""
    sliced = _SLICED.fullmatch(text)
    if not sliced:
        return KeySlice(named[1] if (named := _NAMED.fullmatch(text)) else text)
    numbers = [int(part) if part.strip() else None for part in sliced[2].split(":")]
    if len(numbers) == 1:
        numbers.append((numbers[0] or 0) + 1 or None)
    return KeySlice(sliced[1], (numbers[0], numbers[1], numbers[2] if len(numbers) > 2 else None))


@dataclass(frozen=True)
class KeptFeature:
    """A published feature: its `from` setting then, and the names of its values."""

    sources: tuple[str, ...]
    names: tuple[str, ...]


KeptFeatures = dict[str, KeptFeature]
"""If there are any, no rule gives an array a feature that is not among them, as long as a plainer rule applies."""


class Mapper:
    """For one set of streams. Episodes whose streams are alike share the result."""

    SIGNALS: Mapping[str, tuple[roles.Role, Sequence[tuple[str, ...]]]] = {
        STATE: ("observation", roles.STATE_RULES),
        ACTION: ("action", roles.ACTION_RULES),
    }
    """The features that are looked for among the arrays, by their role and names."""

    def __init__(
        self,
        streams: Sequence[Stream],
        facts: Facts,
        settings: DatasetSettings,
        sampler: Sampler,
        kept: KeptFeatures,
    ) -> None:
        self._kept = kept
        self._commands: set[str] = set()
        self._streams = {stream.key: stream for stream in streams}
        self._facts, self._settings, self._sampler = facts, settings, sampler
        self._simulated = facts.simulated or roles.has_observation_group(list(self._streams))
        self._mapped = Mapped(by_name={stream.key for stream in streams if stream.is_by_name})
        self._columns: dict[str, Column] = {}
        self._consumed: set[str] = set()

    def run(self) -> Mapped:
        settings, mapped = self._settings, self._mapped
        for name, feature in settings.features.items():
            if feature.sources:
                self._define(name, feature)
        for key, stream in self._streams.items():
            if self._entries("drop", settings.drop, stream):
                mapped.left_out[key] = DROPPED
        rest = [stream for key, stream in self._streams.items() if key not in {*mapped.left_out, *self._consumed}]
        kinds = {stream.key: self._kind(stream) for stream in rest}
        renamed = {}
        for stream in rest:
            for pattern in self._entries("rename", settings.rename, stream):
                renamed[stream.key] = settings.rename[pattern]
        vectors = [key for key, kind in kinds.items() if kind == "numeric" and len(self._streams[key].shape) < 2]
        tallies = {key for key in vectors if roles.is_tally(key, self._streams[key].dtype)}
        vectors = [key for key in vectors if key not in tallies or self._would_be_new(key, self._role(key))]
        for name, (role, rules) in self.SIGNALS.items():
            taken = name in self._columns or name in renamed.values()
            if not taken and not (name == ACTION and settings.action_from_next_state):
                keys = [key for key in vectors if self._role(key) == roles.role(key, self._simulated) == role]
                free = [stream for stream in rest if stream.role and stream.key not in renamed]
                is_bag = any(stream.role for stream in rest)
                self._form(
                    name,
                    topics.evident(name, free)
                    if is_bag
                    else roles.pick(rules, [key for key in keys if key not in renamed]),
                )
        for stream in sorted(rest, key=lambda stream: stream.key not in renamed):
            if stream.key not in self._consumed:
                self._carry(stream, kinds[stream.key], renamed.get(stream.key))
        self._finish()
        for name, column in self._columns.items():
            self._columns[name] = replace(column, is_named=name in settings.features or column.inputs[0].key in renamed)
        mapped.columns = sorted(self._columns.values(), key=lambda one: (one.name not in (ACTION, STATE), one.name))
        return mapped

    def _notice(self, kind: str, text: str, *features: str) -> None:
        self._mapped.remarks.append(notice(kind, text, features=features))

    def _notice_on(self, key: str, kind: str, text: str, *features: str) -> None:
        self._mapped.remarks.append(about(key, notice(kind, text, features=features)))

    def _role(self, key: str) -> roles.Role:
        if of_topic := self._streams[key].role:
            return "action" if of_topic.endswith("command") or key in self._commands else "observation"
        role = roles.role(key, self._simulated)
        if role != "observation" or roles.number_name(key, role) in self._settings.features:
            return role
        truth = "action" if key in self._commands else roles.hindsight(key)
        # What a camera shows is an observation, even if it is called `leader_cam`.
        is_picture = apparent_kind(self._streams[key]) in ("camera", "depth", "labels")
        return truth if truth and (truth == "next" or not is_picture) and not self._would_be_new(key, truth) else role

    def _would_be_new(self, key: str, role: roles.Role) -> bool:
        """Whether the dataset keeps its features, and has none for this array in this role."""
        return bool(self._kept) and not {roles.number_name(key, role), roles.full_name(key, role)} & self._kept.keys()

    def _entries(self, setting: str, patterns: Iterable[str], stream: Stream) -> list[str]:
        """The entries of a setting that name a stream, the general ones first."""
        names = [
            roles.number_name(stream.key, role)
            for role in (self._role(stream.key), roles.role(stream.key, self._simulated))
        ]
        if geometry(stream.shape):
            camera = roles.camera_name(stream.short_key)
            renamed = self._settings.rename.get(stream.key, camera)
            names += [] if renamed in self._streams else [renamed]
            is_depth = apparent_kind(stream) == "depth"
            names += [roles.depth_name(stream.short_key)] if is_depth else [camera, f"observation.images.{camera}"]
            names = [name for name in names if not (is_depth and name == camera and setting != "cameras")]
            names += self._new_names(stream, names) if setting == "cameras" else []
        found = [pattern for pattern in patterns if names_stream(pattern, stream, *names)]
        self._mapped.used |= {(setting, pattern) for pattern in found}
        return sorted(found, key=specificity)

    def _new_names(self, stream: Stream, names: list[str]) -> list[str]:
        """What `rename` calls a camera, unless another camera is called so in the recordings."""
        given = (new for old, new in self._settings.rename.items() if names_stream(old, stream, *names))
        taken = {roles.camera_name(one.short_key) for one in self._streams.values() if geometry(one.shape)}
        short = (new.removeprefix("observation.images.") for new in given)
        return [form for new in short if new not in taken for form in (new, f"observation.images.{new}")]

    def _camera_settings(self, stream: Stream, **values: Any) -> CameraSettings:
        for pattern in self._entries("cameras", self._settings.cameras, stream):
            values |= self._settings.cameras[pattern].model_dump(exclude_unset=True)
        return CameraSettings(**values)

    def _kind(self, stream: Stream) -> Kind:
        picture = geometry(stream.shape)
        if patterns := self._entries("kinds", self._settings.kinds, stream):
            kind = self._settings.kinds[patterns[-1]]
            fits = picture and (kind != "depth" or picture.channels == 1)
            if stream.form == "text" or (kind != "numeric" and not fits):
                raise BadEpisodeError(
                    f"`kinds` makes '{stream.key}' {kind}, but its rows have shape {stream.shape}. Remove that entry"
                )
            return kind
        return self._found_kind(stream)

    def _found_kind(self, stream: Stream) -> Kind:
        apparent, picture = apparent_kind(stream), geometry(stream.shape)
        if apparent != "camera" or picture is None or self._role(stream.key) == "next":
            return apparent
        if picture.channels == 1 and self._sampler.looks_like_labels(stream):
            return "labels" if stream.dtype == "uint8" else "numeric"
        if stream.dtype == "uint8" or self._camera_settings(stream).pixel_range or self._sampler.pixel_range(stream):
            return "camera"
        self._notice_on(
            stream.key,
            "not_pixels",
            "is shaped like pictures, but its values are no pixels in 0..1 or 0..255, so it stays "
            "numeric. `kinds` can make it depth or a camera.",
        )
        return "numeric"

    def _add(self, column: Column) -> None:
        name = column.name
        if name in self._columns:
            raise BadEpisodeError(
                f"both '{self._columns[name].inputs[0].key}' and '{column.inputs[0].key}' would become '{name}'. "
                "Give one another name with `rename`"
            )
        if name in roles.RESERVED or re.search(r"[/\\{}\x00-\x1f]|^\.", name):
            raise BadEpisodeError(f"lerobot allows no feature named '{name}'. Choose another name, without slashes")
        if "image" in name and column.kind in ("numeric", "text"):
            raise BadEpisodeError(f"lerobot expects a picture in '{name}'. Choose a name without the word 'image'")
        self._columns[name] = column

    def _numbers(self, name: str, inputs: Sequence[KeySlice]) -> Column:
        streams = [self._streams[source.key] for source in inputs]
        shapes = []
        names: list[str] = []
        for source, stream in zip(inputs, streams, strict=True):
            shape, own = stream.shape or (1,), self._names(stream)
            if source.part:
                kept = range(shape[-1])[slice(*source.part)]
                if not kept or any(abs(end or 0) > shape[-1] for end in source.part[:2]):
                    raise BadEpisodeError(f"'{name}' slices '{source.key}' outside its {shape[-1]} values. Correct it")
                shape, own = (*shape[:-1], len(kept)), own[slice(*source.part)]
            elif source.picks:
                shape, own = (*shape[:-1], len(source.picks)), tuple(own[place] for place in source.picks if own)
            shapes.append(shape)
            every = np.arange(math.prod(stream.shape)).reshape(stream.shape or (1,))
            places = every[..., source.index or slice(None)].ravel().tolist()
            numbered = [f"{source.key.rsplit('/', 1)[-1]}_{index}" for index in places] if len(inputs) > 1 else []
            names += own or numbered
        # Two arms may call their joints alike.
        if (
            len(set(names)) < len(names)
            and all(stream.role for stream in streams)
            and not any(one.index for one in inputs)
        ):
            names = [f"{stream.key.rpartition('/')[0]}/{name}" for stream in streams for name in stream.names] or names
        published, defined = self._kept.get(name), self._settings.features.get(name)
        is_named = self._facts.names or any(stream.names for stream in streams)
        if published and published.sources == (defined.sources if defined else ()) and not is_named:
            # They would only be guessed or counted.
            names = list(published.names) if len(published.names) in (0, len(names)) else names
        shape = shapes[0] if len(inputs) == 1 else (sum(map(math.prod, shapes)),)
        dtype = np.result_type(*(stream.dtype for stream in streams)).name
        return Column(
            name, "numeric", tuple(inputs), shape, "float32" if dtype == "float16" else dtype, names=(*names,)
        )

    def _names(self, stream: Stream) -> tuple[str, ...]:
        stored = self._facts.names
        candidates = [stream.names, stored.get("action" if self._role(stream.key) == "action" else "state", ())]
        candidates = candidates if roles.is_core(stream.key) else candidates[:1]
        if _JOINTS.search(stream.key) and not re.search("ee_|eef|pose", stream.key):
            candidates.append(stored.get("joint", ()))
        widths = {key: other.shape[0] for key, other in self._streams.items() if len(other.shape) == 1}
        candidates.append(roles.joint_names(stream.key, widths))
        return next((names for names in candidates if (len(names),) == (stream.shape or (1,))), ())

    def _define(self, name: str, feature: FeatureSettings) -> None:
        inputs = []
        for text in feature.sources:
            source = KeySlice(text) if text in self._streams else parse_slice(text)
            found = [key for key, stream in self._streams.items() if source.key.strip("/") in (key, stream.path)]
            if not found or self._streams[found[0]].form == "text":
                raise BadEpisodeError(
                    f"'{name}' is made from '{source.key}', which is none of its numeric keys with a row for each "
                    f"step ({some(self._streams, 30)}). Correct `features`"
                )
            is_named = source.key != text and not source.part
            inputs.append(replace(source, key=found[0], picks=self._picks(text, found[0]) if is_named else ()))
        self._add(self._numbers(name, inputs))
        self._commands |= {source.key for source in inputs if name == ACTION}
        if len(inputs) == 1 and not inputs[0].index and self._is_used_up(inputs[0].key, name):
            self._consumed.add(inputs[0].key)

    def _picks(self, text: str, key: str) -> tuple[int, ...]:
        """The places of the joints that `qpos[waist,elbow]` names. Numbers may stand among them."""
        names, width = self._names(self._streams[key]), (self._streams[key].shape or (1,))[-1]
        picks = []
        for word in (word.strip().strip("'\"") for word in text[text.rindex("[") + 1 : -1].split(",")):
            if names.count(word) == 1:
                picks.append(names.index(word))
            elif word.isdecimal() and int(word) < width:
                picks.append(int(word))
            else:
                known = suggest(word, names) if names else "Its values have no names: give their numbers."
                raise BadEpisodeError(f"'{key}' has no single value named '{word}'. {known.rstrip('.')}")
        return tuple(picks)

    def _is_used_up(self, key: str, name: str) -> bool:
        """Whether a key that is all of the feature `name` becomes no feature of its own."""
        return True

    def _form(self, name: str, keys: list[str]) -> None:
        if keys:
            self._add(self._numbers(name, [KeySlice(key) for key in keys]))
        if len(keys) == 1:
            self._consumed.add(keys[0])
        elif keys:
            self._notice("joined", f"'{name}' joins {', '.join(keys)}. `features` can choose otherwise.", name)

    def _carry(self, stream: Stream, kind: Kind, name: str | None) -> None:
        key, role = stream.key, self._role(stream.key)
        picture = geometry(stream.shape)
        if kind == "text":
            self._add(Column(name or roles.number_name(key, "extra"), "text", (KeySlice(key),), (1,), "string"))
        elif kind == "numeric" or picture is None or (kind == "labels" and stream.dtype not in ("uint8", "bool")):
            # An action of several axes, such as a chunk of them, is still the action.
            short = ACTION if key.lower() in ("action", "actions") else roles.number_name(key, role)
            if short in self._columns or (short == ACTION and self._settings.action_from_next_state):
                short = roles.full_name(key, "extra" if short == ACTION else role)
            if short in self._columns:
                short = roles.full_name(key, "extra")
            self._add(self._following_cameras(self._numbers(name or short, [KeySlice(key)]), stream))
        elif role in ("next", "extra") and not name:
            why = "it shows the next step" if role == "next" else "it is not among the observations"
            self._mapped.left_out[key] = Omission(
                f"{why}, and lerobot feeds every camera to the policy. To keep it, name it under `rename`"
            )
        else:
            check_size(picture.height, picture.width)
            self._carry_picture(stream, kind, picture, name)

    def _following_cameras(self, column: Column, stream: Stream) -> Column:
        """Labels that are too wide for a PNG still have to line up with their camera."""
        shape = geometry(stream.shape)
        if shape is None or shape.channels == 4 or not LABEL_WORDS.search(stream.key):
            return column
        options = self._camera_settings(stream)
        if options.flip == "none" and not options.resize:
            return column
        size = (*(options.resize or (shape.height, shape.width)), *([shape.channels] if len(stream.shape) == 3 else []))
        return replace(column, shape=size, picture=Picture(shape, flip=options.flip, size=options.resize))

    def _carry_picture(self, stream: Stream, kind: Kind, shape: Geometry, name: str | None) -> None:
        key, options = stream.key, self._camera_settings(stream)
        how = Picture(shape, flip=options.flip, size=options.resize)
        size, inputs = options.resize or (shape.height, shape.width), (KeySlice(key),)
        if kind == "depth":
            unit = self._unit(stream, options)
            name = name or roles.depth_name(stream.short_key)
            name = name if name not in self._columns else roles.full_name(key, "observation")
            if stream.dtype == "float64":
                text = "is rounded to float32, as lerobot delivers it. To keep float64, make it numeric under `kinds`."
                self._notice_on(key, "depth_rounded", text, name)
            if not unit:
                text = "is depth in a unit that is not stored. Set `depth_unit` to m or mm."
                self._notice_on(key, "no_depth_unit", text, name)
            self._add(Column(name, "depth", inputs, (*size, 1), "float32", how, unit=unit))
            return
        name = self._camera_name(key, name)
        if shape.channels == 4:
            constant = self._sampler.constant_fourth(stream)
            if constant is None:
                self._add_mask(stream, name, size, replace(how, fourth=True))
            else:
                self._notice_on(
                    key, "alpha", f"has a fourth channel that is {constant:g} throughout, and is left out.", name
                )
                how = replace(how, fourth_value=constant)
        if kind == "camera" and stream.dtype != "uint8":
            top = options.pixel_range or self._sampler.pixel_range(stream)
            if top is None:
                raise BadEpisodeError(f"'{key}' is not in 0..1 or 0..255. Set its `pixel_range`, or make it numeric")
            self._notice_on(key, "range", f"holds {stream.dtype} pictures, read as 0..{top} (`pixel_range`).", name)
            how = replace(how, pixel_range=top)
        if (
            stream.form == "encoded"
            and kind == "camera"
            and not stream.role
            and "color_order" not in options.model_fields_set
        ):
            self._notice(
                "color_order",
                "Some recorders store JPEGs with red and blue exchanged, which the bytes do not show. Look at the "
                "contact sheet of `robodata inspect`, and set `color_order` for the cameras.",
                name,
            )
        how = replace(how, bgr=options.color_order == "bgr" and kind == "camera")
        is_video = kind == "camera" and options.storage == "video"
        quality = (options.quality or self._settings.quality) if is_video else None
        self._add(Column(name, kind, inputs, (*size, 3), "uint8", how, is_video=is_video, quality=quality))

    def _unit(self, stream: Stream, options: CameraSettings) -> str:
        stored, given = stream.unit or self._facts.depth_unit, self._settings.depth_unit or ""
        return options.depth_unit or (stored or given if self._settings.inherited("depth_unit") else given or stored)

    def _camera_name(self, key: str, given: str | None) -> str:
        name = given or roles.camera_name(self._streams[key].short_key)
        name = name if name.startswith(("observation.", "next.", "extra.")) else f"observation.images.{name}"
        is_taken = name in self._columns and key not in self._settings.rename
        return "observation.images." + re.sub(r"\W", "_", key) if is_taken else name

    def _add_mask(self, stream: Stream, camera: str, size: tuple[int, int], how: Picture) -> None:
        inputs = (KeySlice(stream.key),)
        if stream.dtype == "uint8":
            self._add(Column(f"{camera}_mask", "labels", inputs, (*size, 3), "uint8", how))
        else:
            name = roles.without_image(f"{camera}_mask".replace(".images.", "."))
            self._add(Column(name, "numeric", inputs, size, np.promote_types(stream.dtype, "float32").name, how))

    def _finish(self) -> None:
        columns, settings = self._columns, self._settings
        self._adjust(STATE)
        if settings.action_from_next_state:
            if STATE not in columns:
                raise BadEpisodeError(f"`action_from_next_state` needs '{STATE}'. Define it under `features`")
            self._add(replace(columns[STATE], name=ACTION, ahead=1, as_stored=False))
        for name in (name for name in settings.features if name != STATE):
            self._adjust(name)
        if not columns:
            raise BadEpisodeError("nothing is left of it to convert. Check `drop`")
        self._mapped.remarks += [
            warning("no_signal", _LACKING[name], features=[name]) for name in self.SIGNALS if name not in columns
        ]

    def _adjust(self, name: str) -> None:
        feature, column = self._settings.features.get(name), self._columns.get(name)
        if feature is None or column is None:
            return
        self._mapped.used.add(("features", name))
        if column.kind != "numeric":
            raise BadEpisodeError(f"`features` sets '{name}', which is not numeric. Use `cameras` for pictures")
        if change := ValueChange.checked(name, feature, column.shape):
            column = self._changed(column, change)
        if feature.names and len(feature.names) != column.shape[-1]:
            raise BadEpisodeError(
                f"`features` gives '{name}' {len(feature.names)} names for {column.shape[-1]} values. Correct them"
            )
        dtype, names = feature.dtype or column.dtype, feature.names or column.names
        self._columns[name] = replace(
            column, dtype=dtype, names=names, as_stored=column.as_stored and dtype == column.dtype
        )

    def _changed(self, column: Column, change: ValueChange) -> Column:
        if column.picture or column.change:
            why = "follows a camera" if column.picture else f"is the next '{STATE}', whose values are changed already"
            raise BadEpisodeError(f"`features` changes the values of '{column.name}', which {why}. Remove that")
        dtype = column.dtype if column.dtype.startswith("float") else "float32"
        changed = replace(
            column, change=change, shape=change.shape, dtype=dtype, names=change.renamed(column.names), as_stored=False
        )
        if not change.function:
            return changed
        shape, returned = self._sampler.returned(changed)
        # numpy widens to float64 unasked, and policies want what was recorded.
        dtype = dtype if returned.startswith("float") else returned
        return replace(changed, shape=shape, dtype=dtype, names=changed.names if shape == change.shape else ())
