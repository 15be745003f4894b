"""The module and class variables of a user's code, for seeding and for snapshots."""

import abc
import importlib
import sys
import zlib
from collections.abc import Collection, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from rlwire.glue.user_code import pickling
from rlwire.glue.user_code.fingerprints import SCALAR_TYPES, find_global_names
from rlwire.glue.user_code.resolution import UserCode
from rlwire.glue.user_code.sources import parse_outline

_PLAIN_METACLASSES = (type, abc.ABCMeta)


class VariableState(NamedTuple):
    """The state of all variables.

    Attributes:
        late_imports: The user's modules that were imported after the code was loaded.
        values: The value of each variable, by scope and name.
        contents: The contents of each mutable value that keeps its identity.
    """

    late_imports: list[str]
    values: dict[str, dict[str, Any]]
    contents: dict[str, Any]


class _Scope:
    """The attributes of a class, or those of a module's globals that are in `names`."""

    def __init__(self, namespace: type | dict[str, Any], names: Collection[str] = ()) -> None:
        self.namespace = namespace
        self._names = names

    def get_values(self) -> dict[str, Any]:
        namespace = self.namespace
        if isinstance(namespace, dict):
            members = {name: namespace[name] for name in sorted(self._names) if name in namespace}
        else:
            members = dict(vars(namespace))
        return {name: value for name, value in members.items() if _is_variable(name, value)}

    def set_values(self, values: Mapping[str, Any]) -> None:
        namespace = self.namespace
        current_values = self.get_values()
        removed_names = current_values.keys() - values.keys()
        if isinstance(namespace, dict):
            for name in removed_names:
                del namespace[name]
            namespace.update(values)
            return
        for name in removed_names:
            delattr(namespace, name)
        for name, value in values.items():
            if name not in current_values or current_values[name] is not value:
                setattr(namespace, name, value)


class Variables:
    """The variables of one component's code.

    Args:
        code: The component's code.
        definitions: Its classes and functions that belong to no importable module.

    Attributes:
        named: The objects that keep their identity when a snapshot is restored, by name.
    """

    def __init__(self, code: UserCode, definitions: Sequence[Any]) -> None:
        self._code = code
        self._scopes: dict[str, _Scope] = {}
        for name, module in code.modules.items():
            self._add_module(name, module)
        for index, definition in enumerate(definitions):
            if isinstance(definition, FunctionType):
                names = find_global_names(definition.__code__)
                self._scopes[str(index)] = _Scope(definition.__globals__, names)
            elif type(definition) in _PLAIN_METACLASSES:
                self._scopes[str(index)] = _Scope(definition)
        self.named: dict[str, Any] = {}
        self._containers: dict[str, Any] = {}
        for key, scope in self._scopes.items():
            self.named[key] = scope.namespace
            for name, value in scope.get_values().items():
                if pickling.has_restorable_state(value):
                    self._containers[f"{key}:{name}"] = value
                    self.named[f"{key}:{name}"] = value

    def get_state(self) -> VariableState:
        """Return the current state, which shares objects with the variables."""
        late_imports = self._find_late_imports()
        for name in late_imports:
            self._add_module(name, sys.modules[name])
        return VariableState(
            late_imports,
            {key: scope.get_values() for key, scope in self._scopes.items()},
            {key: pickling.get_object_state(value) for key, value in self._containers.items()},
        )

    def set_state(self, state: VariableState) -> None:
        """Restore a result of `get_state`."""
        late_imports, values, contents = state
        for name in late_imports:
            self._add_module(name, importlib.import_module(name))
        for key, container_contents in contents.items():
            pickling.set_object_state(self._containers[key], container_contents)
        for key, scope_values in values.items():
            self._scopes[key].set_values(scope_values)

    def seed(self, seed: int) -> None:
        """Seed each generator in the variables, or else every run would draw the same numbers."""
        state = self.get_state()
        values = [value for scope in state.values.values() for value in scope.values()]
        values += state.contents.values()
        values = [value for value in values if type(value) not in SCALAR_TYPES]
        for name, generator in self._code.library_generators.items():
            pickling.seed_generators([generator], seed << 32 | zlib.crc32(name.encode()))
        pickling.seed_generators(pickling.find_generators(values, self.named), seed)

    def _find_late_imports(self) -> list[str]:
        unloaded_names = self._code.sources.keys() - self._code.modules.keys()
        return sorted(name for name in unloaded_names if name in sys.modules)

    def _add_module(self, name: str, module: ModuleType) -> None:
        # A name that the module only imports belongs to another module, or to a library.
        assigned_names = parse_outline(self._code.sources[name].text).assigned_names
        self._scopes[f"{name}/"] = _Scope(vars(module), assigned_names)
        for key, value in vars(module).items():
            if type(value) in _PLAIN_METACLASSES and value.__module__ == module.__name__:
                self._scopes[f"{name}/{key}"] = _Scope(value)


def _is_variable(name: str, value: object) -> bool:
    if name.startswith(("__", "_abc_")) or isinstance(value, (FunctionType, ModuleType, type)):
        return False
    return not hasattr(type(value), "__get__")  # A descriptor, such as a property, is code.
