"""Changes to a numeric feature's values: scale and offset, the form of a rotation, and a user's function."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from robodata_pipelines.deferred import rotations
from robodata_pipelines.errors import BadEpisodeError, RobodataError
from robodata_pipelines.hashing import RecipeStep, step
from robodata_pipelines.pixels import Array
from robodata_pipelines.settings.functions import Function
from robodata_pipelines.settings.sections import FeatureSettings, RotationSettings

_MATRIX = [f"r{row}{column}" for row in "123" for column in "123"]
_NAMES = {
    "quat_xyzw": ["qx", "qy", "qz", "qw"],
    "quat_wxyz": ["qw", "qx", "qy", "qz"],
    "rotvec": ["rx", "ry", "rz"],
    "matrix": _MATRIX,
    "rot6d": _MATRIX[0::3] + _MATRIX[1::3],
    "rot6d_rows": _MATRIX[:6],
}
_SLACK = 0.1
"""How far from 1 the length of a quaternion or an axis may be. Beyond it, the values are something else."""


def rotation_names(form: str) -> list[str]:
    return _NAMES.get(form) or [f"angle{number}_{axis}" for number, axis in enumerate(form[6:].lower(), 1)]


@dataclass(frozen=True)
class ValueChange:
    """What is done to rows of the shape `source`, in the order of these fields."""

    source: tuple[int, ...]
    scale: tuple[float, ...] = ()
    offset: tuple[float, ...] = ()
    rotation: RotationSettings | None = None
    function: Function | None = None

    @classmethod
    def checked(cls, name: str, settings: FeatureSettings, shape: tuple[int, ...]) -> Self | None:
        """None if the settings change no value."""
        for key in ("scale", "offset"):
            if len(getattr(settings, key)) not in (0, 1, shape[-1]):
                cause = f"`{key}` gives '{name}' {len(getattr(settings, key))} numbers for {shape[-1]} values"
                raise BadEpisodeError(f"{cause}. Give one number, or one for each")
        if rotation := settings.rotation:
            size, width = len(rotation_names(rotation.source)), math.prod(shape)
            if width != size if rotation.at is None else rotation.at + size > width:
                cause = f"a rotation as {rotation.source} has {size} values, but '{name}' has {width}"
                raise BadEpisodeError(f"{cause}. Take just those with `from`, or say where they start with `at`")
        function = Function.find(settings.function) if settings.function else None
        change = cls(shape, settings.scale, settings.offset, rotation if rotation and rotation.to else None, function)
        return None if change == cls(shape) else change

    @property
    def step(self) -> RecipeStep:
        rotation = self.rotation and (self.rotation.source, self.rotation.to, self.rotation.at)
        function = self.function and (self.function.name, self.function.digest)
        return step("change", 1, self, "scale", "offset", rotation=rotation, function=function)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a row, before the function."""
        if not self.rotation:
            return self.source
        return (
            math.prod(self.source) - len(rotation_names(self.rotation.source)) + len(rotation_names(self.rotation.to)),
        )

    def renamed(self, names: tuple[str, ...]) -> tuple[str, ...]:
        if not (rotation := self.rotation):
            return names
        start = rotation.at or 0
        renamed = (*names[:start], *rotation_names(rotation.to), *names[start + len(rotation_names(rotation.source)) :])
        return renamed if (len(renamed),) == self.shape else ()

    def __call__(self, rows: Array, name: str) -> Array:
        """Rows in, rows out. With a function, they have to be a whole episode's."""
        values = rows.reshape(len(rows), *self.source)
        if replace(self, function=None) != ValueChange(self.source):
            values = values.astype(np.float64) * (self.scale or 1) + (self.offset or 0)
        if rotation := self.rotation:
            start, flat = rotation.at or 0, values.reshape(len(values), -1)
            stop = start + len(rotation_names(rotation.source))
            turned = written_rotations(read_rotations(flat[:, start:stop], rotation.source, name), rotation.to)
            values = np.hstack([flat[:, :start], turned, flat[:, stop:]])
        return _called(self.function, values, name) if self.function else values

    def undone(self, rows: Array, name: str) -> Array:
        """The rows that would give these. A policy's rotation is only nearly one, and becomes the nearest that is."""
        if self.function or 0 in self.scale:
            what = f"the function {self.function.name}" if self.function else "a `scale` of 0"
            raise RobodataError(f"'{name}' was made with {what}, which cannot be undone. Restore it yourself.")
        if rotation := self.rotation:
            start, stop = rotation.at or 0, (rotation.at or 0) + len(rotation_names(rotation.to))
            try:
                turned = written_rotations(nearest_rotations(rows[:, start:stop], rotation.to), rotation.source)
            except ValueError:
                raise RobodataError(f"'{name}' holds values that are far from any {rotation.to} rotation.") from None
            rows = np.hstack([rows[:, :start], turned, rows[:, stop:]])
        return np.asarray((rows.reshape(len(rows), *self.source) - (self.offset or 0)) / (self.scale or 1))


def read_rotations(values: Array, form: str, name: str) -> Any:
    is_intact = np.isfinite(values).all(axis=1)
    if form.startswith("quat"):
        is_intact &= abs(np.linalg.norm(values, axis=1) - 1) <= _SLACK
    elif form in ("matrix", "rot6d", "rot6d_rows"):
        axes = values.reshape(len(values), -1, 3)
        axes = axes if form == "matrix" else np.concatenate([axes, np.cross(axes[:, :1], axes[:, 1:])], axis=1)
        with np.errstate(invalid="ignore"):
            is_intact &= (abs(axes @ axes.transpose(0, 2, 1) - np.eye(3)) <= 2 * _SLACK).all(axis=(1, 2))
            is_intact &= np.linalg.det(axes) > 0
    elif (abs(values) > 4 * math.pi).any():
        remedy = "For degrees, add `scale: 0.0174533`"
        raise BadEpisodeError(f"'{name}' holds an angle of {abs(values).max():.4g}, but {form} is in radians. {remedy}")
    if not is_intact.all():
        row = values[is_intact.argmin()].ravel().round(4).tolist()
        raise BadEpisodeError(f"'{name}' holds {row}, which is no rotation as {form}. Check `from` and `rotation`")
    return nearest_rotations(values, form)


def nearest_rotations(values: Array, form: str) -> Any:
    kind = rotations.Rotation
    if form.startswith("rot6d"):
        # Gram-Schmidt, as the policies that use this form do.
        normal = np.cross(values[:, :3], values[:, 3:])
        axes = np.stack([values[:, :3], np.cross(normal, values[:, :3]), normal], axis=1)
        if not (lengths := np.linalg.norm(axes, axis=2, keepdims=True)).all():
            raise ValueError(form)
        return _of_matrices((axes / lengths).transpose(0, 2, 1) if form == "rot6d" else axes / lengths)
    if form.startswith("quat"):
        return kind.from_quat(values, scalar_first=form == "quat_wxyz")
    if form.startswith("euler"):
        return kind.from_euler(form[6:], values)
    return kind.from_rotvec(values) if form == "rotvec" else _of_matrices(values.reshape(-1, 3, 3))


def _of_matrices(matrices: Array) -> Any:
    """With w >= 0. scipy's own choice of sign jumps in the middle of ordinary turns."""
    return rotations.Rotation.from_quat(rotations.Rotation.from_matrix(matrices).as_quat(canonical=True))


def written_rotations(turns: Any, form: str) -> Array:
    if form.startswith("quat"):
        return np.asarray(turns.as_quat(scalar_first=form == "quat_wxyz"))
    if form.startswith("euler") or form == "rotvec":
        return np.asarray(turns.as_rotvec() if form == "rotvec" else turns.as_euler(form[6:]))
    matrices: Array = turns.as_matrix()
    return (matrices.transpose(0, 2, 1) if form == "rot6d" else matrices).reshape(-1, 9)[:, : len(_NAMES[form])]


def _called(function: Function, values: Array, name: str) -> Array:
    call = function.load()
    try:
        # A copy, since it may write into what it is given.
        result = np.asarray(call(values.copy()))
    except Exception as error:
        raise BadEpisodeError(f"the function {function.name} failed on '{name}' with {error!r}. Mend it") from None
    if result.dtype.kind not in "biuf" or result.shape[:1] != values.shape[:1] or not result.size:
        cause = f"the function {function.name} was given {len(values)} rows of '{name}', and returned {result.dtype}"
        raise BadEpisodeError(f"{cause} {list(result.shape)}. It has to return numbers, one row for each")
    return result.reshape(len(result), *(result.shape[1:] or (1,)))
