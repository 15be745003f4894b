"""Gives each session separate states for the global generators of Python, NumPy and PyTorch.

The rows must not depend on whether an agent and an environment share a process. A session's
states are therefore swapped in before its code is called, unless they are already active.

If both components are a user's, there are two swaps in each step. `getstate` converts 624 words
one by one, which takes many times as long as a small step, so a swap copies the bytes instead.
"""

import ctypes
import os
import random
import struct
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import wrapt
from numpy.random.mtrand import get_bit_generator, set_bit_generator

# The objects behind `random.random` and `np.random.rand`.
_PYTHON: Any = vars(random)["_inst"]
_NUMPY: Any = vars(np.random.mtrand)["_rand"]
# The source of seeds for an unseeded `default_rng()` or `RandomState()`.
_SYSTEM_ENTROPY = vars(np.random.bit_generator)["randbits"]
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_EXCLUDED_LIBRARIES = frozenset({"gymnasium", "numpy", "torch"})


def _map_state(generator: object, example: object, state: bytes) -> memoryview:
    """Return the memory of `generator` at the offset where `example`, of its class, has `state`."""
    offset = ctypes.string_at(id(example), type(example).__basicsize__).index(state)
    return memoryview((ctypes.c_char * len(state)).from_address(id(generator) + offset)).cast("B")


def _map_python_state() -> memoryview:
    example = random.Random(0)
    *words, position = example.getstate()[1]
    return _map_state(_PYTHON, example, struct.pack("i624I", position, *words))


def _map_numpy_spare_gaussian() -> memoryview:
    """NumPy draws Gaussians in pairs, and stores the second outside its bit generator."""
    example = np.random.RandomState(0)
    example.standard_normal()
    state: Any = example.get_state()
    return _map_state(_NUMPY, example, struct.pack("id", *state[3:]))


_PYTHON_STATE = _map_python_state()
_NUMPY_SPARE_GAUSSIAN = _map_numpy_spare_gaussian()


class GlobalRngs:
    """One session's states. Call `swap_in` before its code, whenever `ready` is false.

    Args:
        seed: The session's seed. With None, the global generators are never changed.
    """

    def __init__(self, seed: int | None) -> None:
        self.ready = seed is None
        self._seed = seed
        self._entropy_draws = 0
        self._saved: Any = None  # Python's and NumPy's states, while they are inactive.
        self._saved_torch: Any = None

    def swap_in(self) -> None:
        """Make these states those of the global generators."""
        if not self.ready:
            self._activate()

    def swap_out(self) -> None:
        """Restore the states of the program that opened the session."""
        if _owner is self:
            _program._activate()

    def create_independent(self) -> GlobalRngs:
        """Return independent states for the same session, to use while these must not change."""
        return GlobalRngs(None if self._seed is None else self._seed ^ 0x5BD1E995)

    def close(self) -> None:
        """Swap these states out permanently."""
        self.swap_out()
        self._seed = None
        self.ready = True

    def get_state(self) -> dict[str, Any]:
        """Return the states as JSON types, or an empty dict if they have never been active."""
        if self._seed is None or not (self.ready or self._saved):
            return {}
        self.swap_in()
        numpy_state: Any = np.random.get_state()
        algorithm, key, *remaining_fields = numpy_state
        state = {
            "python": random.getstate(),
            "numpy": (algorithm, key.tolist(), *remaining_fields),
            "entropy_draws": self._entropy_draws,
        }
        # Another session may have imported PyTorch, which this session's snapshot must not require.
        if _torch and not _torch.get_rng_state().equal(self._create_initial_torch_state()):
            state["torch"] = _torch.get_rng_state().numpy().tobytes().hex()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore a result of `get_state`."""
        if self._seed is None:
            return
        if not state:
            self.swap_out()
            self._entropy_draws = 0
            self._saved = None
            self._saved_torch = None
            return
        self.swap_in()
        version, words, spare_gaussian = state["python"]
        _, key, position, *_ = state["numpy"]
        if not 0 <= position <= len(key) == 624:  # NumPy does not validate these.
            raise ValueError(
                f"NumPy's state has {len(key)} words and position {position}, "
                "expected 624 words and a position from 0 to 624"
            )
        if "torch" in state:
            import torch

            data = bytearray.fromhex(state["torch"])
            torch.set_rng_state(torch.frombuffer(data, dtype=torch.uint8))
        elif _torch:
            _torch.set_rng_state(self._create_initial_torch_state())
        random.setstate((version, tuple(words), spare_gaussian))
        np.random.set_state(tuple(state["numpy"]))
        self._entropy_draws = int(state["entropy_draws"])

    def _activate(self) -> None:
        global _owner
        previous = _owner
        _owner = self
        previous.ready = False
        self.ready = True
        previous._saved = (
            _PYTHON_STATE.tobytes(),
            _PYTHON.gauss_next,
            get_bit_generator(),
            _NUMPY_SPARE_GAUSSIAN.tobytes(),
        )
        if self._saved:
            _PYTHON_STATE[:], _PYTHON.gauss_next, bit_generator, spare_gaussian = self._saved
            set_bit_generator(bit_generator)
            _NUMPY_SPARE_GAUSSIAN[:] = spare_gaussian
        else:
            random.seed(self._get_32_bit_seed())
            set_bit_generator(np.random.MT19937(0))
            np.random.seed(self._get_32_bit_seed())
        if _torch:
            self._activate_torch(previous)

    def _activate_torch(self, previous: GlobalRngs) -> None:
        previous._saved_torch = _torch.default_generator.get_state()
        if self._saved_torch is None:
            _torch.manual_seed(self._get_32_bit_seed())
        else:
            _torch.default_generator.set_state(self._saved_torch)

    def _create_initial_torch_state(self) -> Any:
        return _torch.Generator().manual_seed(self._get_32_bit_seed()).get_state()

    def _get_32_bit_seed(self) -> int:
        assert self._seed is not None
        return self._seed % 2**32  # NumPy accepts no larger seed.


_program = GlobalRngs(None)
_owner = _program  # The instance whose states are active.
_torch: Any = None
_borrow_lock = threading.RLock()


@contextmanager
def borrow_generators() -> Iterator[None]:
    """Exclude other threads that borrow the generators, and then restore the caller's states."""
    with _borrow_lock:
        previous = _owner
        try:
            yield
        finally:
            if _owner is not previous:
                previous._activate()


def randomize_generators() -> None:
    """Reseed from system entropy, so that forks of one template draw different numbers."""
    np.random.seed(np.frombuffer(os.urandom(16), np.uint32))
    if _torch:
        _torch.default_generator.seed()


def find_library_generators(libraries: Collection[str]) -> dict[str, Any]:
    """Return the module-level generators of the imported packages `libraries`, by dotted name."""
    packages = set(libraries) - _EXCLUDED_LIBRARIES
    return {
        f"{module_name}.{name}": value
        for module_name, module in list(sys.modules.items())
        if module_name.partition(".")[0] in packages and type(module) is ModuleType
        for name, value in list(vars(module).items())
        if type(value) in _GENERATOR_TYPES and value is not _PYTHON and value is not _NUMPY
    }


@contextmanager
def seed_import() -> Iterator[None]:
    """Make the numbers that a module draws as it is imported equal in every process."""
    rngs = GlobalRngs(0 if _owner is _program else None)
    rngs.swap_in()
    try:
        yield
    finally:
        rngs.close()


def _draw_entropy(bits: int) -> Any:
    if _owner is _program:
        return _SYSTEM_ENTROPY(bits)
    _owner._entropy_draws += 1
    seed = str([_owner._get_32_bit_seed(), _owner._entropy_draws])
    return random.Random(seed).getrandbits(bits)


def _skip_entropy() -> None:
    """Skip the part of the sequence that a new fork continues with."""
    _owner._entropy_draws += 2**32


def _register_torch(torch: ModuleType) -> None:
    global _torch
    _torch = torch
    if _owner is not _program:
        _owner._activate_torch(_program)


vars(np.random.bit_generator)["randbits"] = _draw_entropy
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_skip_entropy)
# PyTorch takes seconds to import, so only the code that uses it imports it.
wrapt.register_post_import_hook(_register_torch, "torch")
