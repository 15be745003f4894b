"""Pickles the state of live objects, and restores it in place.

Wrappers, callbacks, other sessions and the session itself hold references to these objects. They
therefore keep their identity, and a pickle refers to them by name.
"""

import contextlib
import copyreg
import io
import marshal
import pickle
import random
import sys
import weakref
from annotationlib import Format, ForwardRef, get_annotations
from collections import deque
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any, override

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

from rlwire.glue.errors import OptionError, format_error
from rlwire.glue.user_code.fingerprints import is_importable, is_lazy_import

_NEW_OBJECT = vars(copyreg)["__newobj__"]

NamedObjects = Mapping[str, object]
RandomGenerator = np.random.Generator | np.random.RandomState | random.Random


def has_restorable_state(value: Any) -> bool:
    """Return whether the state of `value` can be read, and restored in place."""
    if isinstance(value, dict | list | set | deque | np.ndarray | np.random.Generator):
        return True
    try:  # It must be an ordinary instance, with no state in an extension type.
        constructor, arguments, *_ = value.__reduce_ex__(2)
    except Exception:
        return False
    return constructor is _NEW_OBJECT and len(arguments) == 1


def get_object_state(value: Any) -> Any:
    """Return a shallow copy of the state of `value`."""
    match value:
        case dict():
            return dict(value)
        case list() | set() | deque():
            return list(value)
        case np.ndarray():
            is_file_backed = isinstance(value, np.memmap)  # A run's writes to it must persist.
            return value.copy() if value.flags.writeable and not is_file_backed else None
        case np.random.Generator():
            return value.bit_generator.state
    if not has_restorable_state(value):
        raise pickle.PicklingError(f"{type(value).__name__} has state in an extension type")
    # EzPickle saves only the constructor's arguments.
    return dict(vars(value)) if isinstance(value, EzPickle) else value.__getstate__()


def set_object_state(value: Any, state: Any) -> None:
    """Replace the state of `value` in place."""
    if isinstance(value, dict | set):
        value.clear()
        value.update(state)
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(state)
    elif isinstance(value, np.ndarray):
        if state is not None:
            value[...] = state
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif hasattr(type(value), "__setstate__") and not isinstance(value, EzPickle):
        value.__setstate__(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if hasattr(value, "__dict__"):
            # Keep the attributes that a custom `__getstate__` omits, such as an open file.
            if not _has_custom_getstate(value):
                vars(value).clear()
            vars(value).update(attributes or {})
        for name, slot_value in slots.items():
            object.__setattr__(value, name, slot_value)


def _has_custom_getstate(value: object) -> bool:
    return any("__getstate__" in vars(cls) for cls in type(value).__mro__[:-1])


def dumps(value: object, named: NamedObjects) -> bytes:
    """Pickle `value`, with references by name to the objects in `named`."""
    file = io.BytesIO()
    _StatePickler(file, named).dump(value)
    return file.getvalue()


def loads(data: bytes, named: NamedObjects) -> Any:
    """Unpickle a result of `dumps`, and resolve its references in `named`."""

    class Unpickler(pickle.Unpickler):
        @override
        def persistent_load(self, name: str) -> object:
            return named[name]

    try:
        return Unpickler(io.BytesIO(data)).load()
    except Exception as error:  # Some objects can be pickled, but not unpickled.
        raise OptionError(f"its objects cannot be unpickled ({format_error(error)}).") from None


def can_pickle(value: object, named: NamedObjects) -> bool:
    """Return whether `dumps` would succeed, without copying any array."""
    try:
        _StatePickler(io.BytesIO(), named, buffer_callback=lambda _: None).dump(value)
    except Exception:
        return False
    return True


def find_generators(values: Iterable[object], named: NamedObjects) -> list[Any]:
    """Return the random number generators reachable from `values`, in a deterministic order."""
    generators: dict[int, Any] = {}

    class GeneratorCollector(_StatePickler):
        @override
        def persistent_id(self, value: object) -> str | None:
            if isinstance(value, RandomGenerator):
                generators[id(value)] = value
                return "generator"
            return super().persistent_id(value)

    for value in values:
        with contextlib.suppress(Exception):
            GeneratorCollector(io.BytesIO(), named, buffer_callback=lambda _: None).dump(value)
    return list(generators.values())


def seed_generators(generators: Iterable[RandomGenerator], seed: int) -> None:
    """Reseed `generators` in place, with independent seeds derived from `seed`."""
    for index, generator in enumerate(generators):
        child_seed = int(np.random.SeedSequence(seed, spawn_key=[index]).generate_state(1)[0])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(child_seed).state
        else:
            generator.seed(child_seed)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also handles the code of scripts and notebooks."""

    def reducer_override(self, value: Any) -> Any:
        """Reduce code objects, forward references and lazy imports."""
        if type(value) is CodeType:  # marshal keeps the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is ForwardRef:  # It refers to all of its module's globals.
            return ForwardRef, (value.__forward_arg__,)
        if is_lazy_import(value):
            return _return_argument, (value.resolve(),)
        if isinstance(value, FunctionType | type) and not is_importable(value):
            try:
                get_annotations(value)
            except NameError:  # A type that is imported only under TYPE_CHECKING.
                value.__annotations__ = get_annotations(value, format=Format.STRING)
        return super().reducer_override(value)


class _StatePickler(CodePickler):
    """Preserves or rejects the state that an ordinary pickle would silently lose."""

    def __init__(self, file: io.BytesIO, named: NamedObjects, **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self._names_by_id = {id(value): name for name, value in named.items()}
        self._tensor_storages: dict[int, object] = {}

    def persistent_id(self, value: object) -> str | None:
        return self._names_by_id.get(id(value))

    @override
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):
            raise pickle.PicklingError(f"a pickled {type(value).__name__} loses its state")
        if _has_finalizer(value) or _has_unguarded_getattr(value):
            raise pickle.PicklingError(f"an unpickled {type(value).__name__} would be unusable")
        if type(value) is np.ndarray and type(base := value.base) is np.ndarray:
            if base.flags.c_contiguous and not base.dtype.hasobject:  # Preserve array views.
                offset = value.ctypes.data - base.ctypes.data
                return np.ndarray, (value.shape, value.dtype, base, offset, value.strides)
        elif type(value).__name__ == "TypedStorage":  # Preserve tensor views.
            if (storage := self._tensor_storages.setdefault(value._cdata, value)) is not value:
                return _return_argument, (storage,)
        elif hasattr(type(value), "grad_fn"):
            if value.grad_fn is not None:
                raise pickle.PicklingError("a pickled tensor loses its autograd graph")
            if value.grad is not None:
                return _rebuild_tensor_with_gradient, (*value.__reduce_ex__(5), value.grad)
        return super().reducer_override(value)


def _has_finalizer(value: object) -> bool:
    """Return whether `value` has a file, a directory or a handle that its finalizer releases."""
    if isinstance(value, type):  # A ctypes function type, or the type of a ctypes buffer.
        return type(value).__module__ == "_ctypes" and not is_importable(value)
    if isinstance(value, io.BytesIO | io.StringIO) or value is sys.stdout or value is sys.stderr:
        return False
    return isinstance(value, weakref.finalize) or hasattr(type(value), "__del__")


def _has_unguarded_getattr(value: object) -> bool:
    """Return whether `__getattr__` fails on the uninitialized instance that unpickling creates."""
    cls = type(value)
    if (
        hasattr(cls, "__getattr__")
        and not hasattr(cls, "__setstate__")
        and has_restorable_state(value)
    ):
        try:
            hasattr(cls.__new__(cls), "__setstate__")
        except Exception:
            return True
    return False


def _return_argument(value: object) -> object:
    return value


def _rebuild_tensor_with_gradient(rebuild: Any, arguments: Any, gradient: Any) -> Any:
    tensor = rebuild(*arguments)
    tensor.grad = gradient
    return tensor
