"""Loads a user's code from a spec, `file.py:Name` or `module:Name`, and reports its errors."""

import importlib
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rlwire.glue.errors import OptionError, RlwireError, UserCodeError, format_suggestion
from rlwire.glue.process.context import is_library_file
from rlwire.glue.user_code.importer import activate_code, unload_module
from rlwire.glue.user_code.payload import get_local_code
from rlwire.glue.user_code.sources import CODE_SPEC, LocalCode

_INTERNAL_FILE = re.compile(
    r"rlwire[/\\](glue|agents|envs|experiment|cli|gym|conformance)[/\\]|contextlib\.py$|^<frozen"
)
_import_lock = threading.RLock()
# For each file's module, the local modules that were loaded when it finished executing.
_file_dependencies: dict[str, list[ModuleType]] = {}


def is_code_spec(text: object) -> bool:
    """Return whether `text` has the form `file.py:Name` or `module:Name`."""
    return isinstance(text, str) and CODE_SPEC.fullmatch(text) is not None


def get_spec_file(spec: object) -> str | None:
    """Return the file in `file.py:Name`, or None for any other `spec`."""
    match = CODE_SPEC.fullmatch(spec) if isinstance(spec, str) else None
    return match["location"] if match and match["location"].endswith(".py") else None


def resolve_spec_path(spec: str, directory: Path) -> str:
    """Return `spec` with its file, if it has one, resolved against `directory`."""
    if file := get_spec_file(spec):
        return str((directory / Path(file).expanduser()).resolve()) + spec.removeprefix(file)
    return spec


def load_object(spec: str) -> Any:
    """Import and return the object that `spec` names."""
    return get_module_member(load_module(spec.rpartition(":")[0]), spec)


def get_module_member(module: ModuleType, spec: str) -> Any:
    """Return the attribute of `module` that the dotted name at the end of `spec` refers to."""
    location, _, dotted_name = spec.rpartition(":")
    member: Any = module
    for name in dotted_name.split("."):
        if not hasattr(member, name):
            public_names = [candidate for candidate in dir(member) if not candidate.startswith("_")]
            raise OptionError(
                f"{location} has nothing named {name}. {format_suggestion(name, public_names)}"
            )
        member = getattr(member, name)
    return member


def load_module(location: str, code: LocalCode | None = None) -> ModuleType:
    """Import a file or a module, unless it has been imported from the same sources.

    Args:
        location: A path that ends in .py, or a module name.
        code: The sources at `location`, if the caller has read them.
    """
    with _import_lock, translate_user_errors(f"loading {location}"):
        code = code or get_local_code(location)
        activate_code(code)
        if code.file_module:
            return _import_file(code.file_module, code)
        return _import_module(code.module_name)


def wrap_user_error(error: BaseException, operation: str) -> RlwireError:
    """Return `error` as an `RlwireError` that has its traceback and its innermost user's frame.

    Args:
        error: The exception from the user's code.
        operation: The subject of the message, such as "loading agent.py".
    """
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not _INTERNAL_FILE.search(frame.filename)]
    report.stack[:] = frames
    if isinstance(error, RlwireError):
        wrapped = error
    else:
        summary = f"{type(error).__name__}: {error}".removesuffix(": ")
        wrapped = UserCodeError(f"{operation} raised {summary}{_format_error_location(frames)}")
        wrapped.__cause__ = error
    if frames and not wrapped.traceback:
        wrapped.traceback = "".join(report.format())
    return wrapped


@contextmanager
def translate_user_errors(operation: str) -> Iterator[None]:
    """Convert an exception in the block with `wrap_user_error`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise wrap_user_error(error, operation)  # noqa: B904  It sets the cause itself.


def _format_error_location(frames: list[traceback.FrameSummary]) -> str:
    user_frames = [frame for frame in frames if not is_library_file(frame.filename)] or frames
    if not user_frames:
        return ""
    frame = user_frames[-1]
    return f" ({frame.filename}, line {frame.lineno}, in {frame.name})"


def _import_file(name: str, code: LocalCode) -> ModuleType:
    """Import a file's module, executing it again if one of its imports has been replaced."""
    dependencies = _file_dependencies.get(name, ())
    if any(sys.modules.get(module.__name__) is not module for module in dependencies):
        unload_module(name)
    module = importlib.import_module(name)
    _file_dependencies[name] = [module, *filter(None, map(sys.modules.get, code.modules))]
    return module


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and (name + ".").startswith(error.name + "."):
            raise OptionError(
                f"there is no module {name}. A file is named as file.py:Name."
            ) from None
        raise
