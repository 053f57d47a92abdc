"""Finds the code that a `function` setting names, and tells when it has changed."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Self

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import Hasher
from robodata_pipelines.settings.options import DatasetSettings

_folders: dict[str, None] = {}
_loaded: dict[str, str] = {}
"""By module: the digest of the source that this process has run."""


def look_in(folder: Path) -> None:
    """For the folder of a settings file that may name functions. Its modules can be found from now on."""
    _folders[str(folder.absolute())] = None


@dataclass(frozen=True)
class Function:
    """A user's function, as `module:name`. `digest` is of its module's file, and `folders` are where to look for it."""

    name: str
    digest: str
    folders: tuple[str, ...]

    @classmethod
    def find(cls, name: str) -> Self:
        """It does not run the module."""
        folders = (*reversed(_folders), str(Path.cwd()))
        return cls(name, Hasher(_source(name, folders)[1]).hexdigest(), folders)

    def load(self) -> Callable[[Any], Any]:
        spec, source = _source(self.name, self.folders)
        if Hasher(source).hexdigest() != self.digest:
            raise RobodataError(f"{spec.origin} has changed during the build, or differs between machines. Run again.")
        try:
            if spec.name not in sys.modules and source:
                sys.modules[spec.name], _loaded[spec.name] = importlib.util.module_from_spec(spec), ""
            module = importlib.import_module(spec.name)
            # From the source, since Python's cached bytecode misses an edit within the same second.
            if _loaded.setdefault(spec.name, self.digest) != self.digest:
                exec(compile(source, spec.origin, "exec"), vars(module))
                _loaded[spec.name] = self.digest
            function: Any = reduce(getattr, self.name.partition(":")[2].split("."), module)
        except Exception as error:
            raise RobodataError(f"The function {self.name} cannot be loaded: {error!r}. Mend it.") from None
        if not callable(function):
            raise RobodataError(f"{self.name} is no function. Name one that takes an array and returns an array.")
        return function  # type: ignore[no-any-return]


def _source(name: str, folders: tuple[str, ...]) -> tuple[Any, bytes]:
    """The module's spec, and its Python source if it has any."""
    module = name.partition(":")[0]
    # At the end, so that no file there can stand in for a library.
    sys.path.extend(folder for folder in folders if folder not in sys.path)
    importlib.invalidate_caches()
    try:
        spec = importlib.util.find_spec(module)
    except Exception as error:
        raise RobodataError(f"The module of the function {name} cannot be found: {error!r}. Check its name.") from None
    if spec is None:
        raise RobodataError(
            f"The function {name} needs the module '{module}'. Install it, or put it beside the settings file."
        )
    return spec, Path(spec.origin).read_bytes() if spec.origin and spec.origin.endswith(".py") else b""


def digests_of(settings: DatasetSettings) -> dict[str, str]:
    """Of every function that these settings or those of a subfolder name."""
    layers = (settings, *settings._folders.values())
    names = {feature.function for layer in layers for feature in layer.features.values()}
    return {name: Function.find(name).digest for name in names if name}
