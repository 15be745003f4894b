"""Hashes all that determines the behaviour of a class or a function, equally in every process."""

import dis
import functools
import hashlib
import sys
import types
from contextlib import suppress
from typing import Any

SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, type(...))


def is_importable(target: object) -> bool:
    """Return whether another process can obtain `target` by importing its module."""
    module_name = getattr(target, "__module__", None) or "__main__"
    member: object = sys.modules.get(module_name)
    for name in getattr(target, "__qualname__", "?").split("."):
        member = getattr(member, name, None)
    return member is target and module_name != "__main__"


def is_lazy_import(value: object) -> bool:
    """Return whether `value` is the placeholder that Python 3.15's `lazy import` binds."""
    return type(value) is getattr(types, "LazyImportType", None)


@functools.lru_cache(maxsize=4096)
def find_global_names(code: types.CodeType) -> frozenset[str]:
    """Return the names of the global variables that `code` reads or writes."""
    return _find_operands(code, ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"))


def _find_operands(code: types.CodeType, operations: tuple[str, ...]) -> frozenset[str]:
    nested_code = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    operands = frozenset(
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname in operations
    )
    return operands.union(*(_find_operands(nested, operations) for nested in nested_code))


class Fingerprint:
    """A hash of code that has no importable source, such as a closure or a notebook's class.

    Attributes:
        digest: Covers the instructions, defaults, closures, globals and class attributes. An
            importable object contributes only its name.
        modules: The modules of the importable objects that the code refers to.
        definitions: The classes and functions that are not importable.
    """

    def __init__(self, target: object) -> None:
        self.modules: list[str] = []
        self.definitions: list[Any] = []
        self._active_ids: set[int] = set()
        self._digests_by_id: dict[int, str] = {}
        self._visited_values: list[object] = []  # A reference keeps each id unique.
        self.digest = self._compute_digest(target)

    def _compute_digest(self, value: Any) -> str:
        if is_lazy_import(value):
            with suppress(ImportError):
                value = value.resolve()
        if type(value) in SCALAR_TYPES:
            return repr(value)
        if id(value) in self._active_ids:
            return "cycle"
        if id(value) not in self._digests_by_id:
            self._active_ids.add(id(value))
            text = repr([type(value).__name__, *map(self._compute_digest, self._get_parts(value))])
            self._active_ids.remove(id(value))
            self._visited_values.append(value)
            self._digests_by_id[id(value)] = hashlib.sha256(text.encode()).hexdigest()
        return self._digests_by_id[id(value)]

    def _get_parts(self, value: Any) -> Any:
        match value:
            case types.ModuleType():
                self.modules.append(value.__name__)
                return [value.__name__]
            case _ if callable(value) and is_importable(value):
                self.modules.append(value.__module__)
                return value.__module__, value.__qualname__
            case type():
                self.definitions.append(value)
                return value.__bases__, sorted(_get_class_members(value).items())
            case types.FunctionType():
                self.definitions.append(value)
                code = value.__code__
                scope = value.__globals__
                used_globals = [(name, scope.get(name)) for name in sorted(find_global_names(code))]
                self.modules += sorted(filter(None, _find_operands(code, ("IMPORT_NAME",))))
                defaults = (value.__defaults__, value.__kwdefaults__)
                return code, *defaults, value.__closure__, used_globals
            case types.CodeType():
                return value.co_code, value.co_names, value.co_consts
            case types.CellType():
                return [] if value == types.CellType() else [value.cell_contents]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return value.fget, value.fset
            case functools.cached_property():
                return [value.func]
            case list() | tuple():
                return value
            case dict():
                return value.items()
            case set() | frozenset():
                return sorted(map(self._compute_digest, value))
        return _get_pickled_state(value)


def _get_class_members(cls: type) -> dict[str, Any]:
    """Return the attributes of `cls`, except the internal ones that pickling does not preserve."""
    return {
        name: member
        for name, member in vars(cls).items()
        if (isinstance(member, types.FunctionType) and not name.startswith("__annotate"))
        or not name.startswith(("__", "_abc_"))
    }


def _get_pickled_state(value: Any) -> Any:
    try:
        if hasattr(value, "py_func"):  # A Numba function, whose pickle holds a random id.
            return [value.py_func]
        if hasattr(value, "detach"):  # A tensor, whose pickle holds its address in memory.
            return [value.detach().cpu().numpy()]
        reduced = value.__reduce_ex__(4)
    except Exception:  # An unpicklable object, such as a lock, contributes only its type.
        return []
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
