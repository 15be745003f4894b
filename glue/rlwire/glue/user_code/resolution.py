"""Resolves a user's class or function, with its version and the modules that belong to it."""

import importlib.util
import os
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import psutil

from rlwire.glue.user_code.fingerprints import Fingerprint, is_importable
from rlwire.glue.user_code.global_rngs import find_library_generators
from rlwire.glue.user_code.importer import SourceLoader, activate_code
from rlwire.glue.user_code.loading import get_module_member, load_module
from rlwire.glue.user_code.payload import get_local_code
from rlwire.glue.user_code.sources import (
    FILE_KEY,
    LocalCode,
    Source,
    compute_digest,
    parse_outline,
    read_source,
)

_CLOCK_TOLERANCE_SECONDS = 2.0


class UserCode(NamedTuple):
    """A loaded class or function.

    Attributes:
        target: The class or function.
        name: Its name in messages.
        version: A digest that is equal in every process, and changes when the behaviour may.
        sources: The user's own modules that it may import.
        modules: Those of `sources` that were imported when it was loaded.
        local: Its file or module, unless it was passed as an object or is in a library.
        standalone_definitions: Its classes and functions that belong to no importable module.
        library_generators: The module-level random generators of its libraries, by name.
    """

    target: Any
    name: str
    version: str
    sources: Mapping[str, Source] = {}
    modules: Mapping[str, ModuleType] = {}
    local: LocalCode | None = None
    standalone_definitions: Sequence[Any] = ()
    library_generators: Mapping[str, Any] = {}

    def make_current(self) -> None:
        """Restore this code's modules, which other code's modules of equal names may replace."""
        if self.local:
            activate_code(self.local)
            sys.modules.update({module.__name__: module for module in self.modules.values()})


def find_code(spec: str, target: Any = None) -> UserCode:
    """Describe the class or function `target`, or if that is None, load the one in `spec`."""
    location, _, name = spec.rpartition(":")
    if target is not None:
        return _describe_object(target, name)
    local = get_local_code(location)
    module = load_module(location, local)
    target = get_module_member(module, spec)
    if not local.modules:  # It is in a library.
        return _describe_object(target, name)
    modules = _get_imported_modules(local.modules)
    if FILE_KEY in local.modules:
        modules[FILE_KEY] = module
    return UserCode(
        target,
        name,
        compute_digest(_collect_version_texts(local.modules, modules)),
        local.modules,
        modules,
        local,
        library_generators=find_library_generators(local.libraries),
    )


def _describe_object(target: Any, name: str) -> UserCode:
    fingerprint = Fingerprint(target)
    sources: dict[str, Source] = {}
    libraries: set[str] = set()
    for module_name in dict.fromkeys(fingerprint.modules):
        code = get_local_code(module_name)
        sources |= code.modules
        libraries |= code.libraries
    modules = _get_imported_modules(sources)
    texts = _collect_version_texts(sources, modules)
    if not is_importable(target):
        texts.append(fingerprint.digest.encode())
    elif not texts and (file := getattr(sys.modules[target.__module__], "__file__", None)):
        texts.append(read_source(file))
    return UserCode(
        target,
        name,
        compute_digest(texts),
        sources,
        modules,
        standalone_definitions=fingerprint.definitions,
        library_generators=find_library_generators(libraries),
    )


def _get_imported_modules(sources: Mapping[str, Source]) -> dict[str, ModuleType]:
    for source in sources.values():
        parse_outline(source.text)  # Fills the cache that each session's `Variables` reads.
    return {name: sys.modules[name] for name in sources if name in sys.modules}


def _collect_version_texts(
    sources: Mapping[str, Source], modules: Mapping[str, ModuleType]
) -> list[bytes]:
    """Return the texts that a version covers.

    The caller may have imported a module before its file was edited. The code in memory then
    runs, so it must not get the version of the code on disk.
    """
    texts = [source.text for source in sources.values()]
    for name, module in modules.items():
        texts += _describe_outdated_module(module, sources[name])
    return texts


def _describe_outdated_module(module: ModuleType, source: Source) -> list[bytes]:
    """Return what identifies `module` if it was loaded from other text than `source`."""
    if isinstance(loader := getattr(module, "__loader__", None), SourceLoader):
        return [] if loader.source.text == source.text else [loader.source.text]
    with suppress(OSError, SyntaxError, ValueError):
        status = os.stat(source.path)
        if status.st_mtime < psutil.Process().create_time() - _CLOCK_TOLERANCE_SECONDS:
            return []
        loaded_code = list(_find_loaded_code(vars(module).values(), source.path))
        current_code = set(_walk_code(compile(source.text, source.path, "exec", dont_inherit=True)))
        stamp = _read_outdated_stamp(source.path, status)
        if stamp or not current_code.issuperset(loaded_code):
            return [stamp, Fingerprint(loaded_code).digest.encode()]
    return []


def _read_outdated_stamp(path: str, status: os.stat_result) -> bytes:
    """Return the time and size in the bytecode cache of `path`, if they differ from `status`."""
    with suppress(OSError), open(importlib.util.cache_from_source(path), "rb") as cache:
        _, flags, stamp = struct.unpack("<4sI8s", cache.read(16).ljust(16))
        expected_stamp = struct.pack("<II", int(status.st_mtime) % 2**32, status.st_size % 2**32)
        if not flags and stamp != expected_stamp:
            return bytes(stamp)
    return b""


def _find_loaded_code(values: Iterable[Any], path: str) -> Iterator[CodeType]:
    """Yield the code of the functions and methods in `values` that come from the file `path`."""
    for value in list(values):
        members = vars(value).values() if isinstance(value, type) else [value]
        for member in members:
            if isinstance(member, FunctionType) and member.__code__.co_filename == path:
                yield member.__code__


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)
