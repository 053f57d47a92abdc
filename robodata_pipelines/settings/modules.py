"""The user's own Python modules: which of them a module imports, and importing them anew after an edit."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from itertools import accumulate
from pathlib import Path

import psutil

from robodata_pipelines.hashing import Hasher

_CLOCK_SLACK = 2
"""In seconds. A process's start is known only roughly."""
_loaded: dict[str, str] = {}
"""By module: the digest of the source that this process runs."""


def find(module: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, it runs none of the packages above the module."""
    top, *below = module.split(".")
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
        for name in below:
            spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        return spec
    return None


def source_of(spec: ModuleSpec) -> bytes:
    """Empty if it has no Python source."""
    with suppress(FileNotFoundError):
        return Path(spec.origin).read_bytes() if spec.origin and spec.origin.endswith(".py") else b""
    return b""


@cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [*(Path(folder).resolve() for folder in folders), Path(__file__).resolve().parents[1]]


def _is_users(spec: ModuleSpec) -> bool:
    """A package that is installed as editable is the user's, unless it is this one."""
    if not (spec.origin and spec.origin.endswith(".py")):
        return False
    file = Path(spec.origin).resolve()
    return "site-packages" not in file.parts and not any(map(file.is_relative_to, _library_folders()))


def imported_by(module: str, spec: ModuleSpec) -> dict[str, ModuleSpec]:
    """The user's modules that this one imports, directly or through each other. None of them is run."""
    found, seen, unread = {}, {module}, [(module, spec)]
    while unread:
        importer, importer_spec = unread.pop()
        package = importer if importer_spec.submodule_search_locations else importer.rpartition(".")[0]
        for name in sorted(_imports(source_of(importer_spec), package) - seen):
            seen.add(name)
            if (imported := find(name)) and _is_users(imported):
                found[name] = imported
                unread.append((name, imported))
    return found


@lru_cache(1024)
def _imports(source: bytes, package: str) -> frozenset[str]:
    """Each name that may be a module, with the packages above it."""
    names: set[str] = set()
    # Loading the function reports a module that is not valid Python.
    with suppress(SyntaxError, ValueError):
        for name in (name for node in ast.walk(ast.parse(source)) for name in _named_in(node)):
            with suppress(ImportError):
                names.update(accumulate(importlib.util.resolve_name(name, package).split("."), "{}.{}".format))
    return frozenset(names)


def _named_in(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            yield from ("." * level + ".".join(filter(None, (module, alias.name))) for alias in aliases)
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            yield name


def forget_edited(specs: Mapping[str, ModuleSpec]) -> None:
    """Makes sure that importing these modules gives their sources as they are now."""
    digests = {module: Hasher(source_of(spec)).hexdigest() for module, spec in specs.items()}
    if outdated := [module for module, spec in specs.items() if _is_outdated(module, spec, digests[module])]:
        # The user's others go too, since any may hold on to something from an edited one.
        others = (module for module in (*_loaded, *specs) if (spec := find(module)) and _is_users(spec))
        _unload({*outdated, *others})
    for module in digests.keys() - _loaded.keys():
        _loaded[module] = digests[module]
        # Python's cached bytecode misses an edit within the same second.
        if _is_users(specs[module]) and (cached := specs[module].cached):
            with suppress(OSError):
                Path(cached).unlink()


def _unload(modules: Set[str]) -> None:
    prefixes = tuple(f"{module}." for module in modules)
    for name in sorted(name for name in {*sys.modules, *_loaded} if f"{name}.".startswith(prefixes)):
        _loaded.pop(name, None)
        package, _, attribute = name.rpartition(".")
        # `from package import module` would still find it there.
        if sys.modules.pop(name, None) and package in sys.modules:
            vars(sys.modules[package]).pop(attribute, None)


def _is_outdated(module: str, spec: ModuleSpec, digest: str) -> bool:
    if module in _loaded:
        return _loaded[module] != digest
    # The program has imported it itself, at a time that nothing records.
    is_imported = module in sys.modules and _is_users(spec)
    return is_imported and Path(str(spec.origin)).stat().st_ctime > psutil.Process().create_time() - _CLOCK_SLACK
