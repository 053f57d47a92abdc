"""Finds the code that a `function` setting names, and tells when it has changed."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from robodata_pipelines.errors import RobodataError
from robodata_pipelines.hashing import Hasher, fingerprint
from robodata_pipelines.settings import modules
from robodata_pipelines.settings.options import DatasetSettings

_folders: dict[str, None] = {}


def look_in(folder: Path) -> None:
    """For the folder of a settings file that may name functions. Its modules can be found from now on."""
    _folders[str(folder.absolute())] = None


@dataclass(frozen=True)
class Function:
    """A user's function, as `module:name`. `folders` are where to look for it.

    `digest` is of its module's file, and of its `imports`: the user's modules that this imports, directly or not.
    """

    name: str
    digest: str
    folders: tuple[str, ...]
    imports: Annotated[tuple[str, ...], Field(exclude=True)] = field(default=(), kw_only=True)

    @classmethod
    def find(cls, name: str) -> Self:
        """It does not run the module."""
        module, folders = name.partition(":")[0], (*reversed(_folders), str(Path.cwd()))
        spec = _spec(name, folders)
        imported = modules.imported_by(module, spec)
        return cls(name, _digest({module: spec} | imported), folders, imports=tuple(imported))

    def matches(self, digest: str) -> bool:
        """Whether a manifest's digest is of this code. Up to format 2, it covered only the function's own module."""
        return digest in (self.digest, _digest({self.name: _spec(self.name, self.folders)}))

    def load(self) -> Callable[[Any], Any]:
        name, _, path = self.name.partition(":")
        specs = {name: _spec(self.name, self.folders)}
        specs |= {module: spec for module in self.imports if (spec := modules.find(module))}
        if _digest(specs) != self.digest:
            changed = f"{specs[name].origin}{' or a module that it imports' * bool(self.imports)} has changed"
            raise RobodataError(f"{changed} during the build, or differs between machines. Run again.")
        try:
            modules.forget_edited(specs)
            function: Any = reduce(getattr, path.split("."), importlib.import_module(name))
        except Exception as error:
            raise RobodataError(f"The function {self.name} cannot be loaded: {error!r}. Mend it.") from None
        if not callable(function):
            raise RobodataError(f"{self.name} is no function. Name one that takes an array and returns an array.")
        return function  # type: ignore[no-any-return]


def _digest(specs: Mapping[str, ModuleSpec]) -> str:
    digests = {module: Hasher(modules.source_of(spec)).hexdigest() for module, spec in specs.items()}
    return fingerprint(digests) if len(digests) > 1 else digests.popitem()[1]


def _spec(name: str, folders: tuple[str, ...]) -> ModuleSpec:
    """Of a function's module."""
    module = name.partition(":")[0]
    # At the end, so that no file there can stand in for a library.
    sys.path.extend(folder for folder in folders if folder not in sys.path)
    importlib.invalidate_caches()
    try:
        spec = modules.find(module) or importlib.util.find_spec(module)
    except Exception as error:
        raise RobodataError(f"The module of the function {name} cannot be found: {error!r}. Check its name.") from None
    if spec is None:
        raise RobodataError(
            f"The function {name} needs the module '{module}'. Install it, or put it beside the settings file."
        )
    return spec


def digests_of(settings: DatasetSettings) -> dict[str, str]:
    """Of every function that these settings or those of a subfolder name."""
    layers = (settings, *settings._folders.values())
    names = {feature.function for layer in layers for feature in layer.features.values()}
    return {name: Function.find(name).digest for name in names if name}
