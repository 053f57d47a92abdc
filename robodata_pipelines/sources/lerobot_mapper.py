"""Maps the features of a LeRobot dataset. Each stays as it is, unless a setting names it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.errors import BadEpisodeError
from robodata_pipelines.recordings import roles
from robodata_pipelines.recordings.kinds import Geometry, Kind
from robodata_pipelines.recordings.mapping.columns import Column, KeySlice, Picture
from robodata_pipelines.recordings.mapping.mapper import ACTION, Mapper
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.settings.options import CameraSettings


class DeclaredMapper(Mapper):
    """For streams whose keys are features already, so that nothing has to be guessed."""

    SIGNALS: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, features: Mapping[str, Feature], labels: Collection[str], *given: Any) -> None:
        super().__init__(*given)
        self._features, self._labels = features, labels

    def _role(self, key: str) -> roles.Role:
        return roles.role(key, self._simulated)

    def _is_used_up(self, key: str, name: str) -> bool:
        return key == name

    def _found_kind(self, stream: Stream) -> Kind:
        feature = self._features[stream.key]
        if not feature.is_picture:
            return "numeric" if feature.is_number else "text"
        if stream.dtype != "uint8" or (feature.is_depth and stream.shape[2] == 1):
            return "depth"
        return "labels" if feature.is_depth or stream.key in self._labels else "camera"

    def _camera_settings(self, stream: Stream, **values: Any) -> CameraSettings:
        storage = "image" if self._features[stream.key].dtype == "image" else "video"
        return super()._camera_settings(stream, storage=storage, color_order="rgb")

    def _camera_name(self, key: str, given: str | None) -> str:
        return key if given == key else super()._camera_name(key, given)

    def _carry(self, stream: Stream, kind: Kind, name: str | None) -> None:
        key, settings = stream.key, self._settings
        is_taken = key in self._columns or (key == ACTION and settings.action_from_next_state)
        name = name or (f"extra.{key}" if is_taken else key)
        column = Column(name, kind, (KeySlice(key),), stream.shape, stream.dtype, names=stream.names, as_stored=True)
        if self._features[key].is_picture:
            column = self._with_camera_settings(column, stream)
        if self._features[key].is_depth_video and (kind != "depth" or not column.is_video):
            raise BadEpisodeError(f"'{key}' is depth video, and can only stay so. Remove it from `kinds` and `storage`")
        if kind != self._found_kind(stream) or not (column.as_stored or self._features[key].is_depth_video):
            super()._carry(stream, kind, name)
        elif name == key:
            self._columns[name] = column  # Whatever its name, lerobot has written it.
        else:
            self._add(replace(column, name=self._camera_name(key, name)) if kind == "camera" else column)

    def _with_camera_settings(self, column: Column, stream: Stream) -> Column:
        settings, options, feature = self._settings, self._camera_settings(stream), self._features[stream.key]
        height, width, channels = stream.shape
        size, is_video = options.resize or stream.shape[:2], options.storage == "video"
        how = Picture(Geometry(height, width, channels), flip=options.flip, size=options.resize)
        changes = [options.flip != "none", size != stream.shape[:2], is_video != (feature.dtype == "video")]
        if column.kind == "camera":
            # A codec or quality under `defaults` says how to encode, not that video has to be encoded again.
            codec = (feature.other.get("video_info") or feature.info).get("video.codec")
            recoded = (
                options.quality or settings.given("quality") or (settings.given("codec") and settings.codec != codec)
            )
            changes += [options.color_order == "bgr", is_video and bool(recoded)]
        return replace(
            column,
            shape=(*size, channels),
            picture=how,
            is_video=is_video,
            quality=options.quality or settings.quality,
            unit=self._unit(stream, options) if column.kind == "depth" and not is_video else "",
            as_stored=not any(changes),
        )
