"""An on-disk cache of compiled kernels, with one file for each cache key.

Numba's own cache detects changes only in a kernel's source file, so it runs stale code after a
callee in another file has changed. It also has an index file, which concurrent compilations can
corrupt. This cache needs private parts of Numba. If one is missing, kernels are not cached at all,
since falling back to Numba's cache could run stale code.
"""

import functools
import hashlib
import inspect
import logging
import pickle
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import EnumMeta
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.extending import is_jitted
from platformdirs import user_cache_path

from rlwire.glue import __version__

_NUMBA_SETTINGS = ("BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE")

_logger = logging.getLogger("rlwire")


def enable_kernel_cache(dispatcher: Any) -> None:
    """Make a Numba dispatcher load and save its compiled code through this cache."""
    with _suppress_numba_api_errors():
        dispatcher._cache.load_overload = functools.partial(_load_overload, dispatcher)
        dispatcher._cache.save_overload = functools.partial(_save_overload, dispatcher)


def acquire_compile_notice() -> bool:
    """Return True in exactly one of the processes that share a cache and library versions."""
    for directory in _list_cache_directories(__file__):
        marker = directory / f"compiled-{__version__}-{numba.__version__}"
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return False
            return True
    return True


@contextmanager
def _suppress_numba_api_errors() -> Iterator[None]:
    """Treat a private Numba API that was removed or changed as a cache miss."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        _logger.debug("the kernel cache failed: %r", error)
        _warn_cache_unsupported()


@functools.cache
def _warn_cache_unsupported() -> None:
    _logger.warning(
        "the kernel cache does not support Numba %s, so each process compiles its own kernels",
        numba.__version__,
    )


def _load_overload(dispatcher: Any, signature: Any, target_context: Any) -> Any:
    """Return the cached compilation of `dispatcher` for `signature`, or None."""
    with _suppress_numba_api_errors():
        from numba.core.compiler import CompileResult
        from numba.core.runtime import rtsys

        if dispatcher.targetoptions.get("_nrt", True):  # Its code may call Numba's runtime.
            rtsys.initialize(target_context)
        for path in _list_cache_paths(dispatcher, signature, target_context.codegen()):
            try:
                # zlib's checksum prevents corrupt machine code from running.
                fields = pickle.loads(zlib.decompress(path.read_bytes()))
            except OSError, zlib.error:
                continue
            return CompileResult._rebuild(target_context, *fields)
    return None


def _save_overload(dispatcher: Any, signature: Any, compile_result: Any) -> None:
    """Write `compile_result` to the first cache directory that is writable."""
    with _suppress_numba_api_errors():
        from numba.core import serialize

        if compile_result.library.has_dynamic_globals:  # It holds addresses in this process.
            return
        content = zlib.compress(serialize.dumps(compile_result._reduce()), 1)
        for path in _list_cache_paths(dispatcher, signature, compile_result.codegen):
            temporary_path = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(content)
                temporary_path.replace(path)
                return
            except OSError as error:
                _logger.debug("cannot write a compiled kernel to %s: %s", path.parent, error)
                with suppress(OSError):
                    temporary_path.unlink()


def _list_cache_paths(dispatcher: Any, signature: Any, codegen: Any) -> list[Path]:
    """Return the candidate paths of a compiled kernel, in order of preference."""
    function = dispatcher.py_func
    key = (
        (sys.version, numba.__version__, llvmlite.__version__, np.__version__),
        codegen.magic_tuple(),  # The operating system, the CPU and its features.
        [getattr(numba.config, name) for name in _NUMBA_SETTINGS],
        list(_iterate_key_parts((signature, dispatcher), set())),
    )
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    directories = _list_cache_directories(inspect.getfile(function))
    return [directory / f"{function.__name__}-{digest}.kernel" for directory in directories]


def _list_cache_directories(source_path: str) -> list[Path]:
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "rlwire")]
    return [
        Path(source_path).with_name("__pycache__"),
        user_cache_path("rlwire", appauthor=False) / "kernels",
    ]


def _iterate_key_parts(value: Any, visited: set[object]) -> Iterator[object]:
    """Yield all that the compiler reads from `value`, and from the functions and constants it uses.

    This reads the imported bytecode, since the source file may have been edited after the import.
    Paths, line numbers and comments do not affect the result.
    """
    children: Any = ()
    if is_jitted(value):
        target_options = sorted(value.targetoptions.items())
        children = (value.py_func, target_options, value._compiler.pipeline_class)
    elif isinstance(value, FunctionType):
        yield value.__module__, value.__qualname__
        if value not in visited and not value.__module__.startswith(("numpy", "numba")):
            visited.add(value)
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            names = _list_referenced_names(value.__code__)
            referenced_values = list(_resolve_names(names, value.__globals__, set()))
            children = (value.__code__, value.__defaults__, cells, referenced_values)
    elif hasattr(value, "__wrapped__"):  # An intrinsic.
        children = (value.__wrapped__,)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames
        children = value.co_consts
    elif isinstance(value, tuple | list):
        yield len(value), getattr(value, "_fields", None)
        children = value
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, EnumMeta):
        yield value.__members__
    elif isinstance(value, numba.types.BaseTuple):
        children = (getattr(value, "instance_class", None), value.types)
    else:
        yield value, getattr(value, "_fields", None)
    for child in children:
        yield from _iterate_key_parts(child, visited)


def _list_referenced_names(code: CodeType) -> list[str]:
    """Return the names of the globals and attributes that `code` and its nested functions use."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _list_referenced_names(constant)
    return names


def _resolve_names(
    names: list[str], namespace: dict[str, Any], visited: set[object]
) -> Iterator[object]:
    """Yield the values of `names` in `namespace`, and in each module that they refer to."""
    for name in names:
        value = namespace.get(name)
        if not isinstance(value, ModuleType):
            yield value
        elif value not in visited and value is not np:  # NumPy's version identifies its contents.
            visited.add(value)
            yield value.__name__
            yield from _resolve_names(names, vars(value), visited)
