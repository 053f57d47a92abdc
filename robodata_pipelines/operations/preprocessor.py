"""Does on the robot what the pipeline did to the recordings, with the same code; and undoes it for an action."""

import math
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from robodata_pipelines import pixels
from robodata_pipelines.dataset.features import ACTION
from robodata_pipelines.errors import BadEpisodeError, RobodataError, counted, some, storage_faults, suggest
from robodata_pipelines.manifest.baselines import read_whole
from robodata_pipelines.manifest.preprocessing import PREPROCESSING, Preprocessing, Stage
from robodata_pipelines.manifest.sharing import find_public_name, public_folder
from robodata_pipelines.operations.observation_check import ObservationCheck, Problem, is_finite, not_finite
from robodata_pipelines.pixels import Array
from robodata_pipelines.recordings.mapping.columns import Column, DarkPictureError, Reading, exact_cast
from robodata_pipelines.recordings.model import Stream
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.settings.functions import Function
from robodata_pipelines.steps import step_of
from robodata_pipelines.steps.fill import Fill
from robodata_pipelines.steps.relative import Relative
from robodata_pipelines.steps.step import Step
from robodata_pipelines.storage.location import LocalLocation
from robodata_pipelines.storage.places import Place, current_root, locate

_Plan = list[tuple[Stage, Step | None]]
_Observation = Mapping[str, Any]


class Preprocessor:
    """Turns one observation, by source key, into a dataset's observation features; and an action back.

    `dataset` is its folder or URL, its meta/robodata_preprocessor.json, or a folder that holds a copy of that file.
    `member` is needed where the members of a merge were prepared differently, or for a subfolder's own settings.
    `functions` has the code for each `function` setting, by its name there or by its feature's. None is ever imported.
    `version` is the id of the dataset's version, or empty if an older release wrote the file.
    """

    def __init__(
        self,
        dataset: Place,
        member: str | None = None,
        *,
        functions: Mapping[str, Callable[[Any], Any]] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        with storage_faults():
            place = locate(dataset, storage_options)
            root = place if place.name.endswith(".json") else current_root(place)
            files = (root / PREPROCESSING, root / PREPROCESSING.rpartition("/")[2], root)
            found = next(filter(None, map(read_whole, files)), None)
        if not found:
            raise RobodataError(
                f"{place} has no {PREPROCESSING}. Build it again, which encodes nothing, or check the path."
            )
        preprocessing, stored = found
        names = _chains_of(member or "", preprocessing, str(place))
        self._stages, self.version = preprocessing[names[0]], stored.version
        self._check = ObservationCheck(stored.of_chains(names))
        self._functions = functions or {}
        if source := self._stages[0].unknown:
            raise RobodataError(
                f"{place} was made from '{source}', which does not say how it was made. Build '{source}' again, which "
                "encodes nothing, and then whatever is made from it."
            )

    @cached_property
    def _plan(self) -> _Plan:
        last = next(stage for stage in reversed(self._stages) if stage.columns)
        return self._plan_for(
            {each.name for each in last.columns if each.name.startswith("observation.")}, self._stages
        )

    def _plan_for(self, wanted: set[str], stages: Sequence[Stage]) -> _Plan:
        """The stages, with only the columns that these features depend on."""
        plan, is_action = [], wanted == {ACTION}
        for stage in reversed(stages):
            columns = tuple(column for column in stage.columns if column.name in wanted)
            # The action before was to reach the present state.
            columns = tuple(self._for_the_robot(replace(each, ahead=0) if is_action else each) for each in columns)
            wanted = {source.key for column in columns for source in column.inputs} if stage.columns else wanted
            sources = {key: stage.sources[key] for key in stage.sources if key in wanted}
            plan.append((replace(stage, columns=columns, sources=sources), step_of(stage)))
        return plan[::-1]

    def _for_the_robot(self, column: Column) -> Column:
        if column.ahead:
            raise RobodataError(f"'{column.name}' is taken from the next step, which a robot cannot know. `drop` it.")
        if column.picture:
            column = replace(column, picture=replace(column.picture, fourth_value=None, may_be_dark=False))
        if not (column.change and (function := column.change.function)):
            return column
        if not (call := self._functions.get(function.name) or self._functions.get(column.name)):
            raise RobodataError(
                f"'{column.name}' was made by the function {function.name}, and robodata never runs code that a "
                f"dataset names. Pass it in yourself: functions={{{function.name!r}: ...}}."
            )
        return replace(column, change=replace(column.change, function=_PassedFunction(function.name, "", (), call)))

    def __call__(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Nested dicts count as groups. Keys that no observation feature needs are ignored."""
        values = self._finite(observation, self._plan)
        return {name: value if isinstance(value, str) else _as_trained_on(value) for name, value in values.items()}

    def check(self, observation: Mapping[str, Any]) -> list[Problem]:
        """How an observation differs from the training data. It remembers each camera's last picture."""
        values, spoiled = self._prepared(observation, self._plan)
        filled = {name for _, step in self._plan if isinstance(step, Fill) for name in step.absent}
        return [*map(not_finite, spoiled), *self._check({name: values[name] for name in values if name not in filled})]

    def _finite(self, observation: _Observation, plan: _Plan) -> dict[str, Any]:
        values, spoiled = self._prepared(observation, plan)
        if spoiled:
            raise RobodataError(not_finite(spoiled[0]).message)
        return values

    def _prepared(self, observation: _Observation, plan: _Plan) -> tuple[dict[str, Any], list[str]]:
        """The features that are finite, and the names of the others."""
        values, spoiled = dict(_flat(observation)), list[str]()
        for stage, step in plan:
            if stage.columns:
                joints = stage.joints
                keys = [key for key in stage.sources if key not in spoiled]
                values |= {key: _by_name(key, values, joints[key]) for key in keys if key in joints}
                rows = {key: _row(key, values, *stage.sources[key]) for key in keys}
                made = {
                    column.name: _value_of(column, rows) for column in stage.columns if _has_finite_inputs(column, rows)
                }
                values = {name: value for name, value in made.items() if is_finite(value)}
                spoiled = [column.name for column in stage.columns if column.name not in values]
            elif step:
                values = step.observation(values)
        return values, spoiled

    def restore_action(
        self, action: Any, observation: _Observation | Sequence[_Observation] | None = None
    ) -> dict[str, Any]:
        """One action, or a chunk of them, by source key and in the robot's own units. A bag's joints come by name.

        With `relative_to: state`, each action needs the `observation` of its own step. With `previous`, that holds the
        last command, by the keys that this returns.
        """
        return _restored_action(self._stages, action, partial(self._absolute, observation))

    def _absolute(self, observation: Any, step: Relative, stages: Sequence[Stage], rows: Array) -> Array:
        """`stages` are those before the step."""
        given = observation if isinstance(observation, list | tuple) else [observation] * (observation is not None)
        if step.reference == ACTION and (len(given) != 1 or rows.ndim > 2):
            raise RobodataError(
                "Each action is relative to the one before. Pass one chunk, and as `observation` one dict with the "
                "last command, as `restore_action` returned it."
            )
        if step.reference != ACTION and len(given) != (count := math.prod(rows.shape[:-1])):
            raise RobodataError(
                f"Each action is relative to the state of its own step, so this needs {counted(count, 'observation')}, "
                f"and got {len(given)}. Restore each action of a chunk when its step has come, with that `observation`."
            )
        plan = self._plan_for({step.reference}, stages)
        references = np.array([np.ravel(self._finite(each, plan)[step.reference]) for each in given], np.float64)
        return step.restored(rows.reshape(-1, rows.shape[-1]), references)


def _as_trained_on(value: Array) -> Array:
    """lerobot loads float64 as float32. It copies: drivers reuse buffers, and torch refuses negative strides."""
    return np.array(value, np.float32 if value.dtype == np.float64 else None, order="C")


def _chains_of(member: str, preprocessing: Preprocessing, dataset: str) -> list[str]:
    """Their stages are equal. A subfolder's own settings count only if it is named, or has no recording beside it."""
    wanted = member.strip("/") and (find_public_name(member.strip("/"), preprocessing) or member.strip("/"))
    if not _within(wanted, preprocessing):
        wanted = _as_uploaded(wanted, preprocessing)
    if not (names := _uppermost(wanted, preprocessing)):
        named = [name for name in preprocessing if name]
        if len({repr(preprocessing[name]) for name in _uppermost("", preprocessing)}) > 1:
            raise RobodataError(f"{dataset} has no member '{member}'. {suggest(member, named)}")
        others = f" You can also name {some(map(repr, named), 40)}." if named else ""
        raise RobodataError(
            f"{dataset} has no member '{member}' with settings of its own. Leave `member` out for the dataset's own "
            f"settings.{others}"
        )
    if any(preprocessing[name] != preprocessing[names[0]] for name in names):
        raise RobodataError(
            f"The sources of {dataset} were prepared differently. Pass as `member` the one that was recorded like "
            f"this robot: {some(map(repr, _within(wanted, preprocessing)), 40)}."
        )
    return names


def _as_uploaded(member: str, names: Collection[str]) -> str:
    """`push` hides the names of subfolders."""
    found = ""
    for part in member.split("/"):
        path = posixpath.join(found, part)
        options = path, find_public_name(path, {name.partition("/")[0] for name in names}) or path
        found = next((each for each in options if _within(each, names)), posixpath.join(found, public_folder(part)))
    return found


def _within(folder: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if not folder or f"{name}/".startswith(f"{folder}/")]


def _uppermost(folder: str, names: Iterable[str]) -> list[str]:
    """Of the names in a folder, those that lie below no other."""
    inside = dict.fromkeys(_within(folder, names))
    if folder in inside:
        return [folder]
    return [name for name in inside if not any(str(parent) in inside for parent in PurePosixPath(name).parents)]


@dataclass(frozen=True)
class _PassedFunction(Function):
    """A function that the caller has passed in."""

    call: Callable[[Any], Any]

    def load(self) -> Callable[[Any], Any]:
        return self.call


class _OneRow(StreamReader):
    """Stands for a recording of one step."""

    def __init__(self, rows: Mapping[str, Array]) -> None:
        super().__init__(LocalLocation(Path()))
        self._rows = rows

    def blocks(self, stream: Stream, rows: range) -> Iterator[Array]:
        yield self._rows[stream.key][None]


def _flat(values: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(values, Mapping) or prefix.count("/") > 32:
        raise RobodataError(
            "Pass the observation as a dict with the keys of the recordings, nested at most 32 deep. "
            f"This is {type(values).__name__}."
        )
    for key, value in values.items():
        yield from _flat(value, f"{prefix}{key}/") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]


def _lacks(key: str, values: Mapping[str, Any]) -> RobodataError:
    return RobodataError(f"The observation lacks '{key}'. It has: {some(values, 40) or 'nothing'}.")


def _by_name(key: str, values: Mapping[str, Any], joints: tuple[str, ...]) -> list[Any]:
    """A list would be in the robot's order, which the dataset does not have."""
    if lacking := [joint for joint in joints if f"{key}/{joint}" not in values]:
        if not any(f"{name}/".startswith(f"{key}/") for name in values):
            raise _lacks(key, values)
        raise RobodataError(
            f"Pass '{key}' as a dict by joint, such as dict(zip(msg.name, msg.position)). It lacks {some(lacking)}."
        )
    return [values[f"{key}/{joint}"] for joint in joints]


def _row(key: str, values: Mapping[str, Any], shape: tuple[int, ...], dtype: str) -> Array:
    """One key's value, as the recordings held it."""
    if key not in values:
        raise _lacks(key, values)
    value = values[key]
    if dtype == "object":
        return np.array(str(value), object)
    try:
        row = np.asarray(value)
        # ROS 2 holds a compressed picture's bytes in an array.
        is_encoded = len(shape) > 1 and row.ndim == 1 and row.dtype == np.uint8 and row.size != math.prod(shape)
        row = pixels.decode(bytes(value)) if is_encoded or isinstance(value, bytes | bytearray) else row
    except (ValueError, TypeError, RuntimeError, RobodataError) as error:
        raise RobodataError(f"'{key}' is no array of numbers, and no JPEG or PNG ({error}).") from None
    # Floats in place of bytes would be a picture in another range.
    kinds = {row.dtype.kind, np.dtype(dtype).kind}
    is_other = row.dtype.kind not in "biuf" or (len(shape) > 1 and len(kinds) > 1 and kinds != {"i", "u"})
    if is_other or [side for side in row.shape if side != 1] != [side for side in shape if side != 1]:
        raise RobodataError(
            f"'{key}' is {row.dtype} {list(row.shape)}, but it was recorded as {dtype} {list(shape)}. Pass it as the "
            "recorder got it."
        )
    if not is_finite(row) and np.dtype(dtype).kind != "f":
        return row.reshape(shape)
    try:
        return exact_cast(row.reshape(shape), dtype, key)
    except BadEpisodeError:
        raise RobodataError(
            f"'{key}' was recorded as {dtype}, which cannot hold these values. Check its unit."
        ) from None


def _has_finite_inputs(column: Column, rows: Mapping[str, Array]) -> bool:
    """Making a column could hide a NaN. A function may mend one, and in depth it is a hole: their results decide."""
    if any(source.key not in rows for source in column.inputs):
        return False
    if column.kind == "depth" or (column.change and column.change.function):
        return True
    return all(is_finite(np.atleast_1d(rows[part.key])[..., part.index or slice(None)]) for part in column.inputs)


def _value_of(column: Column, rows: Mapping[str, Array]) -> Any:
    if column.kind == "text":
        return rows[column.inputs[0].key].item()
    if column.as_stored:
        return rows[column.inputs[0].key]
    streams = {key: Stream(key, "", key, 1, row.shape, row.dtype.name) for key, row in rows.items()}
    reading = Reading(_OneRow(rows), streams, range(1))
    try:
        (made,) = reading.values(column, range(1)) if column.kind == "numeric" else reading.pictures(column, range(1))
    except DarkPictureError:
        key = column.inputs[0].key
        raise RobodataError(f"'{key}' was recorded in 0..255, but this picture is in 0..1. Scale it.") from None
    except BadEpisodeError as error:
        # What follows the cause is advice for a recording.
        raise RobodataError(f"'{column.name}' cannot be made: {str(error).partition('. ')[0]}.") from None
    return made


def _restored_action(
    stages: Sequence[Stage], action: Any, absolute: Callable[[Relative, Sequence[Stage], Array], Array]
) -> dict[str, Any]:
    shapes: dict[str, tuple[int, ...]] = {}
    for stage in stages:
        step = step_of(stage)
        shapes = step.shapes(shapes) if step else {column.name: column.shape for column in stage.columns}
    # openpi's name for it.
    feature = ACTION if ACTION in shapes else "actions"
    if not (shape := shapes.get(feature)):
        raise RobodataError("The dataset has no action to restore.")
    try:
        array = np.asarray(action, np.float64)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RobodataError(f"The action is no array of numbers ({error}).") from None
    if array.shape[-len(shape) :] != shape or not array.size:
        raise RobodataError(f"An action has the shape {list(shape)}. This has {list(array.shape)}.")
    if not np.isfinite(array).all():
        raise RobodataError("The action holds NaN or infinity, which no robot may be sent. Check the policy.")
    values, lead = {feature: array.reshape(-1, *shape)}, array.shape[: -len(shape)]
    for place, stage in reversed([*enumerate(stages)]):
        if stage.columns:
            values = _source_arrays(stage, values)
        elif isinstance(step := step_of(stage), Relative) and ACTION in values:
            values[ACTION] = absolute(step, stages[:place], values[ACTION].reshape(*lead, -1))
        elif step:
            values = step.invert(values)
    first = next(stage for stage in stages if stage.columns)
    restored: dict[str, Any] = {}
    for key, rows in values.items():
        shape, dtype = first.sources[key]
        rows, joints = _as_recorded(key, rows, dtype).reshape(*lead, *shape), first.joints.get(key)
        restored[key] = rows if joints is None else dict(zip(joints, np.moveaxis(rows, -1, 0), strict=True))
    return restored


def _source_arrays(stage: Stage, values: dict[str, Array]) -> dict[str, Array]:
    """Each array is (row, ...)."""
    keys: dict[str, Array] = {}
    if unknown := values.keys() - {column.name for column in stage.columns}:
        raise RobodataError(
            f"The action cannot be restored. It is made from {some(sorted(unknown))}, which no recorded array gives."
        )
    for column in (column for column in stage.columns if column.name in values):
        rows = column.change.undone(values[column.name], column.name) if column.change else values[column.name]
        flat, start = rows.reshape(len(rows), -1), 0
        for source in column.inputs:
            whole = keys.setdefault(source.key, np.full((len(rows), *(stage.sources[source.key][0] or (1,))), np.nan))
            index = source.index or slice(None)
            stop = start + math.prod(whole[..., index].shape[1:])
            whole[..., index], start = flat[:, start:stop].reshape(whole[..., index].shape), stop
    for key, whole in keys.items():
        if lost := np.flatnonzero(np.isnan(whole).reshape(-1, whole.shape[-1]).any(axis=0)).tolist():
            raise RobodataError(
                f"'{key}' cannot be restored, because the action leaves out its values {some(lost, 20)}. Take all of "
                "them into the action, or fill the key yourself."
            )
    return keys


def _as_recorded(key: str, values: Array, dtype: str) -> Array:
    if dtype == "bool":
        return values > 0.5
    limits, values = (np.finfo(dtype), values) if dtype.startswith("float") else (np.iinfo(dtype), np.rint(values))
    # A cast would wrap around, and send the robot to the other end of its range.
    if (values < limits.min).any() or (values > limits.max).any():
        raise RobodataError(f"The action gives '{key}' a value outside the {dtype} that it was recorded as. Clip it.")
    return values.astype(dtype)
