"""Imports a user's modules from sources that were read earlier, whatever the disk holds."""

import importlib.abc
import linecache
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, override

from rlwire.glue.user_code.sources import FILE_KEY, LocalCode, Source, added_directories


class SourceLoader(importlib.abc.SourceLoader):
    """Loads a module from `source`. It ignores cached bytecode, which can miss an edit."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @override
    def get_filename(self, fullname: str) -> str:
        return self.source.path

    @override
    def get_data(self, path: str) -> bytes:
        if path == self.source.path:
            return self.source.text
        return Path(path).read_bytes()  # A package's data file.

    @override
    def exec_module(self, module: ModuleType) -> None:
        from rlwire.glue.user_code.global_rngs import seed_import  # It imports NumPy.

        path, text = self.source
        # An entry without a timestamp is never reloaded, so tracebacks show the lines that ran.
        linecache.cache[path] = (len(text), None, decode_source(text).splitlines(True), path)
        with seed_import():
            super().exec_module(module)


class _SourceFinder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.code_by_module: dict[str, LocalCode] = {}  # Parent packages are included.

    @override
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if not (code := self.code_by_module.get(fullname)):
            return None
        if fullname == code.file_module:
            return _create_spec(fullname, code.modules[FILE_KEY])
        source = code.modules.get(fullname)
        disk_spec = PathFinder.find_spec(fullname, path)
        if not source:  # A namespace package, whose directory a Dask worker may lack.
            return disk_spec or ModuleSpec(fullname, None, is_package=True)
        if code.edits_path and disk_spec and _is_other_file(disk_spec.origin, source):
            return None
        return _create_spec(fullname, source)


class _FinderPathEntry(str):
    """An entry of `sys.path` that passes the finder to any process that a user's code spawns.

    multiprocessing and joblib pickle `sys.path` for such a process, and then send it functions by
    module name, which only the finder can resolve.
    """

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit_finder, (_finder.code_by_module,)


_finder = _SourceFinder()
_path_entry = _FinderPathEntry("<rlwire's finder>")


def activate_code(code: LocalCode) -> None:
    """Make later imports find the modules of `code`.

    Two directories may each have a `utils.py`, and a file may be edited between two experiments.
    If any module was imported from a different source, all of them are unloaded.
    """
    _install_finder()
    for directory in code.directories:
        _append_to_path(directory)
    if code.file_module:
        _finder.code_by_module[code.file_module] = code
    imported_sources = {}
    for name in code.modules.keys() - {FILE_KEY}:
        if isinstance(loader := getattr(sys.modules.get(name), "__loader__", None), SourceLoader):
            imported_sources[name] = loader.source
        while name:
            _finder.code_by_module[name] = code
            name = name.rpartition(".")[0]
    if any(source != code.modules[name] for name, source in imported_sources.items()):
        for name in imported_sources:
            unload_module(name)


def unload_module(name: str) -> None:
    """Make the next import of the module `name` execute it again."""
    package, _, attribute = name.rpartition(".")
    if sys.modules.pop(name, None) and package in sys.modules:
        vars(sys.modules[package]).pop(attribute, None)


def _is_other_file(path: str | None, source: Source) -> bool:
    if path is None:
        return False
    file = Path(path).resolve()
    return file != Path(source.path).resolve() and str(file.parent) not in added_directories


def _inherit_finder(code_by_module: dict[str, LocalCode]) -> str:
    _finder.code_by_module.update(code_by_module)
    _install_finder()
    return _path_entry


def _install_finder() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _append_to_path(_path_entry)


def _append_to_path(entry: str) -> None:
    # Last, so that a user's files cannot shadow the libraries that rlwire has yet to import.
    if entry not in sys.path:
        sys.path.append(entry)
        added_directories.add(entry)


def _create_spec(name: str, source: Source) -> ModuleSpec:
    spec = spec_from_file_location(name, source.path, loader=SourceLoader(source))
    assert spec
    return spec
