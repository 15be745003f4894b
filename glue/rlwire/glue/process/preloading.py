"""Lets a template load, once, the libraries, kernels and schemas that its forks load on demand.

A fork appends a record to its template's log. The template reads the new records before it
forks again. Users' own modules and kernels are never preloaded, since their state is a run's.
"""

import importlib
import os
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from rlwire.glue.process.context import create_unnamed_file, is_library_file

_kernel_event_count = 0


class _Kernel(NamedTuple):
    module: str
    name: str
    pickled_signature: bytes


class _PreloadRecord(NamedTuple):
    modules: list[str]
    kernels: list[_Kernel]
    models: list[str]  # Options classes, as `module:name`.


@dataclass(frozen=True)
class LoadState:
    """What a process had loaded at one moment.

    Attributes:
        user_code: The pickled code that the process runs, with its sources.
    """

    modules: frozenset[str]
    environment: dict[str, str]
    kernel_event_count: int
    models: frozenset[str]
    user_code: bytes

    @classmethod
    def capture(cls, user_code: bytes) -> LoadState:
        """Return the current state of this process."""
        if "numba" in sys.modules:
            _count_kernel_events()
        modules = frozenset(sys.modules)
        return cls(modules, dict(os.environ), _kernel_event_count, _find_built_models(), user_code)

    def report_changes(self, log_descriptor: int) -> None:
        """Append what this process has loaded since to a template's log."""
        modules = []
        if len(sys.modules) != len(self.modules):
            modules = [name for name in list(sys.modules) if name not in self.modules]
        if modules and self._has_user_set_variable():
            # The libraries may have read that variable as they were imported.
            modules = [name for name in modules if name.startswith("rlwire.")]
        modules = [name for name in modules if _is_library_module(name)]
        kernels = list(_list_kernels()) if _kernel_event_count != self.kernel_event_count else []
        models = sorted(_find_built_models() - self.models)
        if modules or kernels or models:
            os.write(log_descriptor, pickle.dumps(_PreloadRecord(modules, kernels, models)))

    def _has_user_set_variable(self) -> bool:
        return any(
            os.fsencode(name) in self.user_code
            for name, value in os.environ.items()
            if self.environment.get(name) != value
        )


class PreloadLog:
    """A template's end of the log.

    Attributes:
        descriptor: The descriptor that forks append to.
    """

    def __init__(self) -> None:
        file_descriptor = create_unnamed_file()
        path = f"/proc/self/fd/{file_descriptor}"
        self.descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._reader = open(file_descriptor, "rb")  # noqa: SIM115

    def has_new_records(self) -> bool:
        """Return whether a fork has reported since the last call of `preload_records`."""
        return os.fstat(self.descriptor).st_size > self._reader.tell()

    def preload_records(self) -> None:
        """Load what the new records name. A fork loads for itself whatever fails here."""
        while self.has_new_records():
            record: _PreloadRecord = pickle.load(self._reader)
            for module in record.modules:
                with suppress(Exception):
                    importlib.import_module(module)
            for kernel in record.kernels:
                with suppress(Exception):
                    dispatcher = getattr(sys.modules[kernel.module], kernel.name)
                    dispatcher.compile(pickle.loads(kernel.pickled_signature))
            for model in record.models:
                with suppress(Exception):
                    pkgutil.resolve_name(model).model_rebuild()

    def close_reader(self) -> None:
        """Close the reading end, which a fork does not need."""
        self._reader.raw.close()  # Closing the buffer would move the offset that forks share.


def _is_library_module(name: str) -> bool:
    try:  # Reading an attribute in the usual way would load a lazy module.
        spec = object.__getattribute__(sys.modules[name], "__spec__")
    except AttributeError, KeyError:
        return False
    if spec is None or spec.name != name or not spec.origin:
        return False
    return name.startswith("rlwire.") or spec.origin == "built-in" or is_library_file(spec.origin)


def _find_built_models() -> frozenset[str]:
    """Return rlwire's options classes that have been used, and so have built a schema."""
    options = sys.modules.get("rlwire.glue.options")
    models = options.Options.__subclasses__() if options else []
    for model in models:
        models += model.__subclasses__()
    return frozenset(
        f"{model.__module__}:{model.__qualname__}"
        for model in models
        if model.__pydantic_complete__ and model.__module__.startswith("rlwire.")
    )


@cache
def _count_kernel_events() -> None:
    """Start to count the times that Numba loads or compiles a function."""
    from numba.core import event

    class EventCounter(event.Listener):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            global _kernel_event_count
            _kernel_event_count += 1

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compiler_lock", EventCounter())


def _list_kernels() -> Iterator[_Kernel]:
    """Yield each compiled signature of rlwire's dispatchers and step kernels."""
    from numba.core.registry import CPUDispatcher

    from rlwire.glue.numerics.binding import StepKernel

    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith("rlwire."):
            continue
        for name, value in list(vars(module).items()):
            if type(value) not in (CPUDispatcher, StepKernel):
                continue
            function = value.body if type(value) is StepKernel else value
            if function.__module__ == module_name:
                for signature in value.signatures:
                    with suppress(Exception):
                        yield _Kernel(module_name, name, pickle.dumps(signature))
