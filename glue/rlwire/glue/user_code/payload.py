"""The one way that users' code reaches another process, as it was when it was first read."""

import io
import os
import pickle
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from types import FunctionType
from typing import Any

from rlwire.glue.errors import OptionError, format_error
from rlwire.glue.process.context import is_library_file
from rlwire.glue.user_code.fingerprints import Fingerprint, is_importable
from rlwire.glue.user_code.importer import activate_code
from rlwire.glue.user_code.sources import CODE_SPEC, LocalCode, scan_code

_installed_codes: dict[str, LocalCode] = {}


@dataclass
class CodePayload:
    """Source files, objects that are passed by value, and Gymnasium registrations.

    Unpickling a payload runs none of the code in it.

    Attributes:
        codes: The sources, by the file or module that precedes the colon in a spec.
        scripts: The source files that define the objects, by path. They are never executed.
        pickled_objects: The classes and functions that no process can import, in one pickle, so
            that they share their globals.
        registrations: The pickled `EnvSpec` of each registered `gym:` id, by spec.
        pickle_error: The reason why some of the code cannot be pickled, or an empty string.
    """

    codes: dict[str, LocalCode] = field(default_factory=dict)
    scripts: dict[str, bytes] = field(default_factory=dict)
    pickled_objects: bytes = b""
    registrations: dict[str, bytes] = field(default_factory=dict)
    pickle_error: str = ""
    _objects: list[Any] = field(default_factory=list, repr=False, compare=False)
    _is_original: bool = field(default=True, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_objects": [], "_is_original": False}

    def install(self) -> None:
        """Make this process import these sources, whatever the disk holds."""
        _installed_codes.update(self.codes)
        for code in self.codes.values():
            activate_code(code)

    def register_environment(self, spec: str) -> None:
        """Repeat the registration of `spec`, if it is a `gym:` id that the payload's reader had."""
        if spec in self.registrations and not self._is_original:
            import gymnasium

            registration = self.unpickle_value(self.registrations[spec])
            gymnasium.registry[registration.id] = registration

    def require_picklable(self) -> None:
        """Raise `OptionError` unless all of the code can be sent to another process."""
        if self.pickle_error:
            raise OptionError(
                f"{self.pickle_error}. Define it in a file that can be imported, or pass "
                "in_process=True to run it in this process, where runs are not isolated."
            )

    def pickle_value(self, value: object) -> bytes:
        """Pickle `value` for `unpickle_value`. Objects of this payload become references."""
        return _pickle_code(value, {id(shared): i for i, shared in enumerate(self._objects)})

    def unpickle_value(self, data: bytes) -> Any:
        """Unpickle the result of `pickle_value`. Call `install` first, in another process."""
        unpickler = pickle.Unpickler(io.BytesIO(data))
        unpickler.persistent_load = self._get_object  # type: ignore[method-assign]
        return unpickler.load()

    def export_sources(self) -> dict[str, bytes]:
        """Return each source file's contents, by POSIX path relative to their common directory."""
        sources = [source for code in self.codes.values() for source in code.modules.values()]
        texts = {
            PurePath(*PurePath(os.path.abspath(path)).parts[1:]): text
            for path, text in (*self.scripts.items(), *sources)
        }
        if not texts:
            return {}
        root = os.path.commonpath([path.parent for path in texts])
        return {path.relative_to(root).as_posix(): texts[path] for path in sorted(texts)}

    def _get_object(self, index: int) -> Any:
        if not self._objects:
            self._objects = pickle.loads(self.pickled_objects)
        return self._objects[index]

    def _add_location(self, location: str) -> None:
        if location not in self.codes:
            self.codes[location] = get_local_code(location)

    def _add_callable(self, target: Any) -> None:
        fingerprint = Fingerprint(target)
        for module in fingerprint.modules:
            self._add_location(module)
        for definition in fingerprint.definitions:
            if isinstance(definition, FunctionType):
                path = definition.__code__.co_filename
                if path not in self.scripts and not is_library_file(path):
                    with suppress(OSError):  # A notebook's cell has no file.
                        self.scripts[path] = Path(path).read_bytes()
        is_by_reference = is_importable(target) and _can_find_module(target.__module__)
        if not is_by_reference and not any(target is known for known in self._objects):
            self._objects.append(target)

    def _add_gym_spec(self, spec: str) -> Any:
        """Add the code behind a `gym:` spec, and return its `EnvSpec` if it is registered."""
        import gymnasium
        from gymnasium.envs.registration import load_env_creator

        self._add_location(spec.removeprefix("gym:").rpartition(":")[0] or "gymnasium")
        if not (registration := gymnasium.registry.get(spec.removeprefix("gym:"))):
            return None
        entry_point: Any = registration.entry_point
        if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
            entry_point = load_env_creator(entry_point)
        if callable(entry_point):
            self._add_callable(entry_point)
        elif entry_point:
            self._add_location(entry_point.partition(":")[0])
        return replace(registration, entry_point=entry_point)

    def _pickle_contents(self, registrations: dict[str, Any]) -> None:
        try:
            if self._objects:
                self.pickled_objects = _pickle_objects(self._objects)
            for spec, registration in registrations.items():
                self.registrations[spec] = self.pickle_value(registration)
        except Exception as error:
            names = [_get_name(target) for target in self._objects if not _can_pickle(target)]
            self.pickle_error = (
                f"{', '.join(names or registrations)} cannot be pickled for another process "
                f"({format_error(error)})"
            )


def read_code_payload(items: Iterable[object]) -> CodePayload:
    """Read the code behind the specs, classes and functions in `items`, and ignore the rest."""
    payload = CodePayload()
    registrations = {}
    for item in {id(item): item for item in list(items)}.values():
        if callable(item):
            payload._add_callable(item)
        elif not isinstance(item, str):
            continue
        elif item.startswith("gym:"):
            if item not in registrations and (registration := payload._add_gym_spec(item)):
                registrations[item] = registration
        elif item.startswith("sb3:"):
            payload._add_location("stable_baselines3")
            payload._add_location("torch")
        elif match := CODE_SPEC.fullmatch(item):
            payload._add_location(match["location"])
    payload._pickle_contents(registrations)
    return payload


def get_local_code(location: str) -> LocalCode:
    """Return the installed sources of a file or a module, or else read them from disk."""
    return _installed_codes.get(location) or scan_code(location)


def _pickle_code(value: object, references: dict[int, int]) -> bytes:
    from rlwire.glue.user_code.pickling import CodePickler  # It imports NumPy and Gymnasium.

    buffer = io.BytesIO()
    pickler = CodePickler(buffer)
    if references:
        pickler.persistent_id = lambda candidate: references.get(id(candidate))
    pickler.dump(value)
    return buffer.getvalue()


def _pickle_objects(targets: list[Any]) -> bytes:
    """Pickle `targets`, by value also if their module was not loaded from the import path."""
    import cloudpickle

    names = {getattr(getattr(target, "func", target), "__module__", "") for target in targets}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    with ExitStack() as stack:
        for name in names:
            if name in sys.modules and not _can_find_module(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return _pickle_code(targets, {})


def _can_pickle(target: object) -> bool:
    try:
        _pickle_objects([target])
    except Exception:
        return False
    return True


def _can_find_module(name: str) -> bool:
    package = name.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def _get_name(target: object) -> str:
    return str(getattr(getattr(target, "func", target), "__name__", type(target).__name__))
