"""Reads, loads and freezes the running statistics in a Gymnasium environment's wrappers."""

import json
import numbers
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rlwire.envs.gymnasium.observation_transform import measure_transform
from rlwire.glue.errors import OptionError
from rlwire.glue.numerics.normalization import TRANSFORM_KEY

_MOMENT_NAMES = ("mean", "var", "count")
_REWARD_NAME_PREFIXES = ("ret", "rew")  # As in `return_rms`, `ret_rms` and `reward_rms`.


class _Normalizer(NamedTuple):
    layer: Any
    statistics: Any  # A `RunningMeanStd`, or any object with the same attributes.


class Normalization:
    """The running statistics in `layers`, as in `NormalizeObservation` and `NormalizeReward`."""

    def __init__(self, layers: Iterable[Any]) -> None:
        self._layers = list(layers)
        # The layers that `set_statistics` froze, so that a layer frozen by the user stays frozen.
        self._frozen_layers: list[Any] = []
        self._is_frozen = False
        self._loaded_transform: Any = None

    def __bool__(self) -> bool:
        return any(self._find_normalizers())

    @property
    def normalizes_observations(self) -> bool:
        """Whether any statistics are not those of rewards."""
        return bool(self._find_observation_normalizers())

    def get_statistics(self) -> bytes:
        """Return the statistics as JSON, with their exact values and dtypes.

        While they are frozen, the result also has the transform that observations undergo.
        """
        encoded: dict[str, Any] = {
            name: [_encode_moment(getattr(normalizer.statistics, key)) for key in _MOMENT_NAMES]
            for name, normalizer in self._find_normalizers()
        }
        if self._is_frozen and self.normalizes_observations:
            encoded[TRANSFORM_KEY] = self._loaded_transform or self._encode_transform()
        return json.dumps(encoded).encode()

    def set_statistics(self, data: bytes, frozen: bool) -> None:
        """Load a result of `get_statistics`, and stop or resume their updates."""
        normalizers = dict(self._find_normalizers())
        try:
            entries = dict(json.loads(data))
            transform = entries.pop(TRANSFORM_KEY, None)
            saved = {
                name: dict(zip(_MOMENT_NAMES, map(_decode_moment, moments), strict=True))
                for name, moments in entries.items()
            }
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise OptionError(f"the normalization statistics are malformed: {error}") from None
        for name, moments in saved.items():
            if name in normalizers:
                _set_moments(name, normalizers[name].statistics, moments)
            elif not name.startswith(_REWARD_NAME_PREFIXES):  # The policy does not need these.
                raise OptionError(f"the statistics have {name}, but the environment does not.")
        self._is_frozen = frozen
        self._loaded_transform = transform
        for layer, statistics in normalizers.values():
            if not hasattr(layer, "update_running_mean"):
                _shadow_update_method(statistics, frozen)
            elif frozen and layer.update_running_mean:
                layer.update_running_mean = False
                self._frozen_layers.append(layer)
        while self._frozen_layers and not frozen:
            self._frozen_layers.pop().update_running_mean = True

    def _encode_transform(self) -> Any:
        """Return the JSON form of the observations' transform, or the reason why there is none."""
        normalizer, *others = self._find_observation_normalizers()
        if others:
            return f"it has {1 + len(others)} sets of observation statistics"
        index = self._layers.index(normalizer.layer)
        transform = measure_transform(self._layers[index::-1], normalizer.statistics)
        return transform if isinstance(transform, str) else transform.encode()

    def _find_observation_normalizers(self) -> list[_Normalizer]:
        return [
            normalizer
            for name, normalizer in self._find_normalizers()
            if not name.startswith(_REWARD_NAME_PREFIXES)
        ]

    def _find_normalizers(self) -> Iterator[tuple[str, _Normalizer]]:
        """Yield `(name, normalizer)`. A restore replaces the objects, so they are not cached."""
        name_counts = Counter[str]()
        for layer in self._layers:
            for name, value in getattr(layer, "__dict__", {}).items():
                if _is_running_statistics(value):
                    name_counts[name] += 1
                    suffix = f"_{name_counts[name]}" if name_counts[name] > 1 else ""
                    yield name + suffix, _Normalizer(layer, value)


def _is_running_statistics(value: object) -> bool:
    if not callable(getattr(type(value), "update", None)):
        return False
    attributes = getattr(value, "__dict__", {})
    return all(isinstance(attributes.get(key), np.ndarray | numbers.Real) for key in _MOMENT_NAMES)


def _encode_moment(value: Any) -> list[Any]:
    # A Python float and a float64 promote a float32 differently, so the type is saved too.
    dtype = value.dtype.name if isinstance(value, np.ndarray | np.generic) else None
    return [dtype, np.asarray(value).tolist()]


def _decode_moment(encoded: list[Any]) -> Any:
    dtype, value = encoded
    if dtype is None:
        return value + 0
    if np.dtype(dtype).kind not in "fiu":
        raise TypeError(f"dtype is {dtype}, expected a numeric type")
    return np.array(value, dtype)[()]


def _set_moments(name: str, statistics: Any, moments: dict[str, Any]) -> None:
    for key, value in moments.items():
        expected_shape = np.shape(getattr(statistics, key))
        if np.shape(value) != expected_shape:
            raise OptionError(
                f"{name}.{key} has shape {np.shape(value)}, expected {expected_shape}."
            )
        setattr(statistics, key, value)


def _shadow_update_method(statistics: Any, frozen: bool) -> None:
    if frozen:
        statistics.update = _skip_update
    else:
        vars(statistics).pop("update", None)


def _skip_update(*arguments: object, **keywords: object) -> None:
    pass
