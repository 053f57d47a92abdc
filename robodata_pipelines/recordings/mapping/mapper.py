"""Gives every stream its feature, or a reason why it has none, from its name, its kind and the settings."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from robodata_pipelines.errors import BadEpisodeError, some
from robodata_pipelines.pixels import Array, check_size
from robodata_pipelines.recordings import arms, roles
from robodata_pipelines.recordings.kinds import LABEL_WORDS, Geometry, Kind, apparent_kind, geometry, holds_pictures
from robodata_pipelines.recordings.mapping.agreement import Agreement
from robodata_pipelines.recordings.mapping.columns import ACTION, STATE, Column, Picture
from robodata_pipelines.recordings.mapping.evidence import Expected
from robodata_pipelines.recordings.mapping.joints import Joint, names_of
from robodata_pipelines.recordings.mapping.sampling import Sampler
from robodata_pipelines.recordings.mapping.values import ValueChange
from robodata_pipelines.recordings.model import DROPPED, Facts, Omission, Stream
from robodata_pipelines.recordings.slices import KeySlice, parse_slice, with_picks
from robodata_pipelines.remarks import Remark, about, notice, warning
from robodata_pipelines.settings.options import DatasetSettings
from robodata_pipelines.settings.sections import CameraSettings, FeatureSettings

_JOINTS = re.compile(r"qpos|qvel|joint|effort|state|action", re.IGNORECASE)
_EMBEDDING = Omission("it is an embedding of the task, and no observation. `rename` takes it in")
_LACKING = {
    STATE: "No array is evidently the robot's state, and most policies need one. Set "
    "`features: {observation.state: {from: [KEY, ...]}}`.",
    ACTION: "The recordings have no action, so no policy can be trained on them as they are. Set "
    "`action_from_next_state: true`, or `features: {action: {from: [KEY, ...]}}`.",
}


@dataclass(eq=False)
class Mapped:
    """The features for one set of streams, and the keys that get none."""

    columns: list[Column] = field(default_factory=list)
    left_out: dict[str, Omission] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)
    used: set[tuple[str, str]] = field(default_factory=set)
    """The entries of the settings that applied to something."""
    by_name: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The keys whose joints are matched by name, with those. Episodes must then have the same ones."""
    expected: Expected = field(default_factory=Expected)

    @cached_property
    def required_keys(self) -> set[str]:
        return {source.key for column in self.columns if column.is_required for source in column.inputs}


def names_stream(pattern: str, stream: Stream, *other_names: str) -> bool:
    """A setting may give a key, its path in the file, a group above it or a glob."""
    pattern = pattern.strip("/")
    names = (stream.key, stream.path, *other_names)
    return any(name == pattern or name.startswith(f"{pattern}/") or fnmatchcase(name, pattern) for name in names)


@dataclass(frozen=True)
class KeptFeature:
    """A published feature: its `from` setting then, and the names of its values."""

    sources: tuple[str, ...]
    names: tuple[str, ...]
    keys: tuple[tuple[str, ...], ...] = ()
    """What it was made from, in each folder with settings of its own. Empty if that is not known."""
    joints: tuple[tuple[str, ...], ...] = ()
    """The order of each of those keys whose joints are matched by name."""


KeptFeatures = dict[str, KeptFeature]
"""If there are any, no rule gives an array a feature that is not among them, as long as a plainer rule applies."""


def _places(source: KeySlice, stream: Stream) -> Array:
    shape = stream.shape or (1,)
    return np.arange(math.prod(shape)).reshape(shape)[..., source.index or slice(None)]


class Mapper:
    """For one set of streams. Episodes whose streams are alike share the result."""

    SIGNALS: Mapping[str, roles.Role] = MappingProxyType({STATE: "observation", ACTION: "action"})
    """The features that are looked for among the arrays, with their roles."""

    def __init__(
        self, streams: Sequence[Stream], facts: Facts, settings: DatasetSettings, sampler: Sampler, kept: KeptFeatures
    ) -> None:
        self._streams = {stream.key: stream for stream in streams}
        self._facts, self._settings, self._sampler, self._kept = facts, settings, sampler, kept
        self._simulated = facts.simulated or roles.has_observation_group(list(self._streams))
        self._mapped = Mapped(by_name={stream.key: stream.names for stream in streams if stream.is_by_name})
        self._columns: dict[str, Column] = {}
        self._commands, self._consumed = set[str](), set[str]()

    def run(self) -> Mapped:
        settings, mapped = self._settings, self._mapped
        for name, feature in settings.features.items():
            if feature.sources:
                self._define(name, feature)
        for key, stream in self._streams.items():
            if self._entries("drop", settings.drop, stream):
                mapped.left_out[key] = DROPPED
        rest = [stream for key, stream in self._streams.items() if key not in {*mapped.left_out, *self._consumed}]
        entries = {stream.key: self._entries("rename", settings.rename, stream) for stream in rest}
        renamed = {key: settings.rename[patterns[-1]] for key, patterns in entries.items() if patterns}
        mapped.left_out |= self._superfluous([stream for stream in rest if stream.key not in renamed])
        rest = [stream for stream in rest if stream.key not in mapped.left_out]
        kinds = {stream.key: self._kind(stream) for stream in rest}
        vectors = [key for key, kind in kinds.items() if kind == "numeric" and len(self._streams[key].shape) < 2]
        counters = {key for key in vectors if roles.is_clock_or_counter(key, self._streams[key].dtype)}
        vectors = [key for key in vectors if key not in counters or self._would_be_new(key, self._role(key))]
        topics = [stream for stream in rest if stream.role]
        for name, role in self.SIGNALS.items():
            if name in (*self._columns, *renamed.values()) or (name == ACTION and settings.action_from_next_state):
                continue
            usual = self._facts.convention.action if name == ACTION else self._facts.convention.state
            if keys := [key for key in usual if key in vectors and key not in renamed]:
                self._join(name, keys)
            elif topics:
                self._join(name, self._topics_of(name, [topic for topic in topics if topic.key not in renamed]))
            else:
                keys = [key for key in vectors if self._role(key) == roles.role(key, self._simulated) == role]
                self._join(name, roles.pick(role, [key for key in keys if key not in renamed]))
        for stream in sorted(rest, key=lambda stream: stream.key not in renamed):
            if stream.key not in self._consumed and (stream.key in renamed or not stream.fault):
                self._carry(stream, kinds[stream.key], renamed.get(stream.key))
        self._finish()
        for name, column in sorted(self._columns.items(), key=lambda item: (item[0] not in (ACTION, STATE), item[0])):
            is_named = name in settings.features or column.inputs[0].key in renamed
            mapped.columns.append(replace(column, is_named=is_named))
        return mapped

    def _superfluous(self, streams: Sequence[Stream]) -> dict[str, Omission]:
        """A camera's second topic; embeddings; and the topics that a dataset which keeps its features never had."""
        published = {key for feature in self._kept.values() for keys in feature.keys for key in keys}
        left_out = {stream.key: _EMBEDDING for stream in streams if stream.key in self._facts.convention.embeddings}
        for stream in (stream for stream in streams if stream.role and stream.key not in published):
            if stream.twin_of in self._streams.keys() - self._mapped.left_out.keys():
                left_out[stream.key] = Omission(f"'{stream.twin_of}' is the same camera. `rename` takes in both")
            elif published:
                left_out[stream.key] = Omission("the dataset was published without it", is_expected=True)
        return left_out

    def _topics_of(self, name: str, topics: Sequence[Stream]) -> list[str]:
        keys = {topic.key for topic in topics}
        if name not in self._kept and any(feature.keys for feature in self._kept.values()):
            return []
        if self._is_kept(name) and (published := next(filter(keys.issuperset, self._kept[name].keys), ())):
            return list(published)
        for arm in arms.arm_topics(name, topics):
            grippers = [gripper.key for gripper in arms.grippers_for(name, arm, topics)]
            if len(grippers) > len({arms.side_of(key) for key in grippers}):
                cause = f"{some(map(repr, grippers))} may each be the gripper of '{arm.key}'"
                raise BadEpisodeError(
                    f"{cause}. `drop` the others, or list the keys in `features: {{{name}: {{from: ...}}}}`"
                )
        return [topic.key for topic in arms.evident_topics(name, topics)]

    def _is_kept(self, name: str) -> bool:
        """Whether a feature stays as it is published, since its `from` does."""
        defined = self._settings.features.get(name)
        return name in self._kept and self._kept[name].sources == (defined.sources if defined else ())

    def _notice_on(self, key: str, kind: str, text: str, *features: str) -> None:
        self._mapped.remarks.append(about(key, notice(kind, text, features=features)))

    def _role(self, key: str) -> roles.Role:
        if of_topic := self._streams[key].role:
            return "action" if of_topic.endswith("command") or key in self._commands else "observation"
        role = roles.role(key, self._simulated)
        if role not in ("observation", "action") or roles.number_name(key, role) in self._settings.features:
            return role
        stream = self._streams[key]
        if (
            math.prod(stream.shape) == 1
            and roles.is_bookkeeping(key, stream.dtype)
            and not self._would_be_new(key, "extra")
        ):
            return "extra"
        if role == "action":
            return role
        truth = "action" if key in self._commands else roles.true_role(key)
        # What a camera shows is an observation, even if it is called `leader_cam`.
        is_changed = truth == "next" or not holds_pictures(self._streams[key])
        return truth if truth and is_changed and not self._would_be_new(key, truth) else role

    def _would_be_new(self, key: str, role: roles.Role) -> bool:
        """Whether the dataset keeps its features, and has none for this array in this role."""
        return bool(self._kept) and not {roles.number_name(key, role), roles.full_name(key, role)} & self._kept.keys()

    def _entries(self, setting: str, patterns: Iterable[str], stream: Stream) -> list[str]:
        """The entries of a setting that name a stream, the general ones first."""
        possible_roles = self._role(stream.key), roles.role(stream.key, self._simulated)
        names = [roles.number_name(stream.key, role) for role in possible_roles]
        if geometry(stream.shape):
            camera = roles.camera_name(stream.short_key)
            renamed = self._settings.rename.get(stream.key, camera)
            names += [] if renamed in self._streams else [renamed]
            is_depth = apparent_kind(stream) == "depth"
            names += [roles.depth_name(stream.short_key)] if is_depth else [camera, f"observation.images.{camera}"]
            names = [name for name in names if not (is_depth and name == camera and setting != "cameras")]
        if setting in ("cameras", "kinds"):
            # What `rename` calls it, unless another array is called so in the recordings.
            taken = {roles.camera_name(item.short_key) for item in self._streams.values() if geometry(item.shape)}
            new_names = (new for old, new in self._settings.rename.items() if names_stream(old, stream, *names))
            short = {new.removeprefix("observation.images.") for new in new_names} - taken - self._streams.keys()
            names += [*short, *(f"observation.images.{new}" for new in short)]
        entries = [pattern for pattern in patterns if names_stream(pattern, stream, *names)]
        self._mapped.used |= {(setting, pattern) for pattern in entries}
        return sorted(entries, key=roles.specificity)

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
                cause = f"`kinds` makes '{stream.key}' {kind}, but its rows have shape {stream.shape}"
                raise BadEpisodeError(f"{cause}. Remove that entry")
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
        text = "is shaped like pictures, but its values are no pixels in 0..1 or 0..255, so it stays numeric."
        self._notice_on(stream.key, "not_pixels", f"{text} `kinds` can make it depth or a camera.")
        return "numeric"

    def _add(self, column: Column) -> None:
        name = column.name
        if name in self._columns:
            cause = f"both '{self._columns[name].inputs[0].key}' and '{column.inputs[0].key}' would become '{name}'"
            raise BadEpisodeError(f"{cause}. Give one another name with `rename`")
        if name in roles.RESERVED or re.search(r"[/\\{}\x00-\x1f]|^\.", name):
            raise BadEpisodeError(f"lerobot allows no feature named '{name}'. Choose another name, without slashes")
        if "image" in name and column.kind in ("numeric", "text"):
            raise BadEpisodeError(f"lerobot expects a picture in '{name}'. Choose a name without the word 'image'")
        if name == "subtask_index" and column.kind == "text":
            remedy = f"To train on those texts, set `task: {{from: {column.inputs[0].key}}}`"
            raise BadEpisodeError(f"lerobot expects numbers in '{name}', and this one would hold texts. {remedy}")
        self._columns[name] = column

    def _joints(self, inputs: Sequence[KeySlice]) -> list[Joint]:
        joints = []
        for source in inputs:
            stream = self._streams[source.key]
            names = self._names(stream)
            joints += [Joint(stream, place, names[place] if names else "") for place in _places(source, stream).flat]
        return joints

    def _numbers(self, name: str, inputs: Sequence[KeySlice]) -> Column:
        streams, shapes = [self._streams[source.key] for source in inputs], []
        for source, stream in zip(inputs, streams, strict=True):
            places, width = _places(source, stream), (stream.shape or (1,))[-1]
            if source.part and (not places.size or any(abs(end or 0) > width for end in source.part[:2])):
                raise BadEpisodeError(f"'{name}' slices '{source.key}' outside its {width} values. Correct it")
            shapes.append(places.shape)
        joints = self._joints(inputs) if len(inputs) > 1 or self._names(streams[0]) else []
        names = names_of(joints, len(inputs) > 1)
        if self._is_kept(name) and len(published := self._kept[name].names) in (0, len(names)):
            # Only the names that the recordings themselves give may have changed.
            is_stored = self._facts.names or any(stream.names for stream in streams)
            stay = published and all(old.endswith(joint.name) for old, joint in zip(published, joints, strict=True))
            names = published if stay or not is_stored else names
        shape = shapes[0] if len(inputs) == 1 else (sum(map(math.prod, shapes)),)
        dtype = np.result_type(*(stream.dtype for stream in streams)).name
        dtype = "float32" if dtype == "float16" else dtype
        return Column(name, "numeric", tuple(inputs), shape, dtype, names=names)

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
            key = next((key for key in self._streams if source.key.strip("/") in (key, self._streams[key].path)), None)
            key = key or self._key_of(source.key)
            if key is None or self._streams[key].form == "text":
                valid = f"its numeric keys with a row for each step ({some(self._streams, 30)})"
                cause = f"'{name}' is made from '{source.key}', which is none of {valid}"
                raise BadEpisodeError(f"{cause}. Correct `features`")
            stream, has_picks = self._streams[key], source.key != text and not source.part
            source, width = replace(source, key=key), (stream.shape or (1,))[-1]
            inputs.append(with_picks(text, source, self._names(stream), width) if has_picks else source)
        self._add(self._numbers(name, inputs))
        self._commands |= {source.key for source in inputs if name == ACTION}
        if len(inputs) == 1 and not inputs[0].index and self._is_used_up(inputs[0].key, name):
            self._consumed.add(inputs[0].key)

    def _key_of(self, feature: str) -> str | None:
        """The key that becomes a feature of this name, by `rename` or by the rules."""
        renamed = (key for key, name in self._settings.rename.items() if name == feature and key in self._streams)
        named = (key for key in self._streams if roles.number_name(key, self._role(key)) == feature)
        return next(itertools.chain(renamed, named), None)

    def _is_used_up(self, key: str, name: str) -> bool:
        """Whether a key that is all of the feature `name` becomes no feature of its own."""
        return True

    def _join(self, name: str, keys: list[str]) -> None:
        if keys:
            self._add(self._numbers(name, [KeySlice(key) for key in keys]))
        if len(keys) == 1:
            self._consumed.add(keys[0])
        elif keys:
            text = f"'{name}' joins {', '.join(keys)}. `features` can choose otherwise."
            self._mapped.remarks.append(notice("joined", text, features=[name]))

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
            reason = f"{why}, and lerobot feeds every camera to the policy. To keep it, name it under `rename`"
            self._mapped.left_out[key] = Omission(reason)
        else:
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
        check_size(shape.height, shape.width)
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
            if constant is None and stream.dtype == "uint8":
                self._add(Column(f"{name}_mask", "labels", inputs, (*size, 3), "uint8", replace(how, fourth=True)))
            elif constant is None:
                mask, dtype = f"{name}_mask".replace(".images.", "."), np.promote_types(stream.dtype, "float32").name
                self._add(Column(roles.without_image(mask), "numeric", inputs, size, dtype, replace(how, fourth=True)))
            else:
                text = f"has a fourth channel that is {constant:g} throughout, and is left out."
                self._notice_on(key, "alpha", text, name)
                how = replace(how, fourth_value=constant)
        if kind == "camera" and stream.dtype != "uint8":
            top = options.pixel_range or self._sampler.pixel_range(stream)
            if top is None:
                raise BadEpisodeError(f"'{key}' is not in 0..1 or 0..255. Set its `pixel_range`, or make it numeric")
            self._notice_on(key, "range", f"holds {stream.dtype} pictures, read as 0..{top} (`pixel_range`).", name)
            how = replace(how, pixel_range=top, may_be_dark=bool(options.pixel_range))
        has_unknown_order = stream.form == "encoded" and not (stream.role or self._facts.convention.name)
        if kind == "camera" and has_unknown_order and "color_order" not in options.model_fields_set:
            text = "Some recorders store JPEGs with red and blue exchanged, which the bytes do not show."
            remedy = "Look at the contact sheet of `robodata inspect`, and set `color_order` for the cameras."
            self._mapped.remarks.append(notice("color_order", f"{text} {remedy}", features=[name]))
        is_bgr = options.color_order == "bgr"
        if kind == "camera" and stream.is_bgr and "color_order" not in options.model_fields_set:
            text = "is read as BGR, as OpenCV stores such pictures. If it is RGB, set `color_order: rgb`."
            self._notice_on(key, "color_order", text, name)
            is_bgr = True
        how = replace(how, bgr=is_bgr and kind == "camera")
        is_video = kind == "camera" and options.storage == "video"
        quality = (options.quality or self._settings.quality) if is_video else None
        self._add(Column(name, kind, inputs, (*size, 3), "uint8", how, is_video=is_video, quality=quality))

    def _unit(self, stream: Stream, options: CameraSettings) -> str:
        stored, usual = stream.unit or self._facts.depth_unit, self._settings.depth_unit or ""
        return options.depth_unit or (stored or usual if self._settings.inherited("depth_unit") else usual or stored)

    def _camera_name(self, key: str, renamed: str | None) -> str:
        name = renamed or roles.camera_name(self._streams[key].short_key)
        name = name if name.startswith(("observation.", "next.", "extra.")) else f"observation.images.{name}"
        is_taken = name in self._columns and key not in self._settings.rename
        return "observation.images." + re.sub(r"\W", "_", key) if is_taken else name

    def _finish(self) -> None:
        columns, settings = self._columns, self._settings
        self._drop_by_name()
        agreement = Agreement(columns, self._mapped.remarks, settings.features, self._sampler, self._joints)
        pairs = agreement.match_joints(self._is_kept(ACTION)) if self.SIGNALS else {}
        self._adjust(STATE)
        if settings.action_from_next_state:
            if STATE not in columns:
                raise BadEpisodeError(f"`action_from_next_state` needs '{STATE}'. Define it under `features`")
            self._add(replace(columns[STATE], name=ACTION, ahead=1, as_stored=False))
        for name in (name for name in settings.features if name != STATE):
            self._adjust(name)
        if not columns:
            raise BadEpisodeError("nothing is left of it to convert. Check `drop`")
        self._mapped.expected = agreement.expected(pairs) if self.SIGNALS else Expected()
        lacking = [name for name in self.SIGNALS if name not in columns]
        self._mapped.remarks += [warning("no_signal", _LACKING[name], features=[name]) for name in lacking]

    def _drop_by_name(self) -> None:
        """An entry that names no key may name a feature that `rename`, `features` or a rule has made."""
        unused = [pattern for pattern in self._settings.drop if ("drop", pattern) not in self._mapped.used]
        for name, column in list(self._columns.items()):
            forms = name, name.removeprefix("observation.images.")
            if patterns := [pattern for pattern in unused if pattern in forms or fnmatchcase(name, pattern)]:
                self._mapped.used |= {("features", name), *(("drop", pattern) for pattern in patterns)}
                self._mapped.left_out |= {source.key: DROPPED for source in column.inputs}
                del self._columns[name]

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
            cause = f"`features` gives '{name}' {len(feature.names)} names for {column.shape[-1]} values"
            raise BadEpisodeError(f"{cause}. Correct them")
        is_by_name = any(source.key in self._mapped.by_name for source in column.inputs) and not self._is_kept(name)
        if is_by_name and feature.names and feature.names != column.names and {*feature.names} == {*column.names}:
            cause = f"`names` has the joints of '{name}' in another order than the recordings, and moves no value"
            raise BadEpisodeError(f'{cause}. Order them with `from: "{column.inputs[0].key}[first,second]"`')
        dtype, names = feature.dtype or column.dtype, feature.names or column.names
        as_stored = column.as_stored and dtype == column.dtype
        self._columns[name] = replace(column, dtype=dtype, names=names, unit=feature.unit or "", as_stored=as_stored)

    def _changed(self, column: Column, change: ValueChange) -> Column:
        if column.picture or column.change:
            why = "follows a camera" if column.picture else f"is the next '{STATE}', whose values are changed already"
            raise BadEpisodeError(f"`features` changes the values of '{column.name}', which {why}. Remove that")
        dtype = column.dtype if column.dtype.startswith("float") else "float32"
        names = change.renamed(column.names)
        changed = replace(column, change=change, shape=change.shape, dtype=dtype, names=names, as_stored=False)
        if not change.function:
            return changed
        shape, returned = self._sampler.returned(changed)
        # numpy widens to float64 unasked, and policies want what was recorded.
        dtype = dtype if returned.startswith("float") else returned
        return replace(changed, shape=shape, dtype=dtype, names=names if shape == change.shape else ())
