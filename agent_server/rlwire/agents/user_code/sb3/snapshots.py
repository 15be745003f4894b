"""Saves and restores a Stable-Baselines3 model that is suspended in the middle of a rollout.

The call stack of `learn` cannot be saved. But the weights that choose actions are constant during
a rollout, so replaying the rollout's transitions from the generator states at its start rebuilds
that stack exactly. A snapshot holds no pickled code, so it is safe to load from a client.
"""

import ctypes
import io
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, override

import gymnasium
import numpy as np
import torch

from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError, format_error
from rlwire.glue.spaces import Layout

# The model's counters and schedule positions, of which each algorithm has a subset.
_COUNTER_NAMES = (
    "num_timesteps",
    "exploration_rate",
    "_current_progress_remaining",
    "_episode_num",
    "_n_calls",
    "_n_updates",
)
_REPLAY_BUFFER_FIELDS = (
    "observations",
    "next_observations",
    "actions",
    "rewards",
    "dones",
    "timeouts",
)
_MT19937_STATE = np.dtype([("key", np.uint32, 624), ("position", np.int32)])


class EnvResult(NamedTuple):
    """What `step` or `reset` returned, apart from the observation."""

    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class RolloutRecorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records the environment's results during the current rollout, and replays recorded ones.

    Attributes:
        observations: The observation at the start of the rollout, and then one for each call.
        results: The rest of each result, in the same order.
        last_action: The argument of the latest call to `step`.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.observations: list[Any] = []
        self.results: list[EnvResult] = []
        self.last_action: Any = None
        self._replayed: deque[tuple[Any, EnvResult]] = deque()

    @property
    def is_replaying(self) -> bool:
        """Whether the next call gets a recorded result."""
        return bool(self._replayed)

    def begin_rollout(self) -> None:
        """Discard all but the latest observation."""
        del self.observations[:-1]
        self.results = [EnvResult()]

    def start_replay(self, observations: list[Any], results: list[EnvResult]) -> None:
        """Answer the next calls from these lists, without calling the wrapped environment."""
        self._replayed = deque(zip(observations, results, strict=True))

    @override
    def reset(self, **keywords: Any) -> Any:
        if self._replayed:
            observation, _ = self._replayed.popleft()
            info: dict[str, Any] = {}
        else:
            observation, info = self.env.reset(**keywords)
        self.observations.append(observation)
        self.results.append(EnvResult())
        return observation, info

    @override
    def step(self, action: Any) -> Any:
        self.last_action = action
        if self._replayed:
            observation, result = self._replayed.popleft()
            info: dict[str, Any] = {}
        else:
            observation, reward, terminated, truncated, info = self.env.step(action)
            result = EnvResult(float(reward), terminated, truncated)
        self.observations.append(observation)
        self.results.append(result)
        return observation, *result, info


def capture_rollout_start(model: Any) -> dict[str, Any]:
    """Return the state of `model` that a rollout changes. This is called for every rollout."""
    # `np.random.get_state` is 30 times slower than copying the generator's memory.
    numpy_address = np.random.get_bit_generator().ctypes.state_address
    state = {
        "counters": {name: getattr(model, name) for name in _COUNTER_NAMES if hasattr(model, name)},
        "episode_starts": model._last_episode_starts.tolist(),
        "numpy_rng": ctypes.string_at(numpy_address, _MT19937_STATE.itemsize),
        "torch_rng": torch.get_rng_state(),
        "action_space_rng": model.action_space.np_random.bit_generator.state,
    }
    if model.device.type != "cpu":
        state["device_rng"] = torch.get_device_module(model.device).get_rng_state(model.device)
    if buffer := getattr(model, "replay_buffer", None):
        state["buffer_position"] = buffer.pos
        state["is_buffer_full"] = buffer.full
    return state


def restore_rollout_start(model: Any, state: dict[str, Any]) -> None:
    """Apply the result of `capture_rollout_start` to `model` and the global generators."""
    for name in _COUNTER_NAMES:
        if hasattr(model, name):
            setattr(model, name, state["counters"][name])
    model._last_episode_starts = np.array(state["episode_starts"], bool)
    (numpy_rng,) = np.frombuffer(state["numpy_rng"], _MT19937_STATE)
    key = numpy_rng["key"]
    position = int(numpy_rng["position"])
    if not 0 <= position <= len(key):  # NumPy would read out of bounds.
        raise OptionError(f"the generator's position is {position}, expected 0 to {len(key)}.")
    np.random.set_state({"bit_generator": "MT19937", "state": {"key": key, "pos": position}})
    torch.set_rng_state(state["torch_rng"])
    model.action_space.np_random.bit_generator.state = state["action_space_rng"]
    if model.device.type != "cpu":
        torch.get_device_module(model.device).set_rng_state(state["device_rng"], model.device)
    if buffer := getattr(model, "replay_buffer", None):
        buffer.pos = state["buffer_position"]
        buffer.full = state["is_buffer_full"]


def get_replay_buffer_tensors(model: Any) -> list[torch.Tensor]:
    """Return views of the filled rows of each array in the replay buffer, if there is one."""
    if not (buffer := getattr(model, "replay_buffer", None)):
        return []
    # With `optimize_memory_usage`, the row after the last holds the next observation.
    row_count = buffer.buffer_size if buffer.full else buffer.pos + 1
    return [_view_as_tensor(array[:row_count]) for array in _iterate_buffer_arrays(buffer)]


def restore_replay_buffer(model: Any, tensors: list[torch.Tensor]) -> None:
    """Copy the result of `get_replay_buffer_tensors` into the replay buffer of `model`."""
    arrays = _iterate_buffer_arrays(getattr(model, "replay_buffer", None))
    for array, tensor in zip(arrays, tensors, strict=True):
        _view_as_tensor(array)[: len(tensor)] = tensor


def _iterate_buffer_arrays(buffer: Any) -> Iterator[Array]:
    for name in _REPLAY_BUFFER_FIELDS:
        field = getattr(buffer, name, None)
        if isinstance(field, dict):
            yield from field.values()
        elif field is not None:
            yield field


def _view_as_tensor(array: Array) -> torch.Tensor:
    """Return a byte tensor that shares the memory of a contiguous `array` of any dtype."""
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


def encode_values(layout: Layout, values: list[Any]) -> list[torch.Tensor]:
    """Convert values of a space to a byte tensor for each leaf."""
    return [_view_as_tensor(array) for array in layout.stack(values, "a recorded value")]


def decode_values(layout: Layout, tensors: list[torch.Tensor]) -> list[Any]:
    """Invert `encode_values`."""
    batch = tuple(
        tensor.numpy().view(leaf.dtype).reshape(-1, *leaf.shape)
        for leaf, tensor in zip(layout.leaves, tensors, strict=True)
    )
    return layout.unstack(batch)


def serialize_tensors(contents: dict[str, Any]) -> bytes:
    """Serialize a dict of tensors and plain data."""
    file = io.BytesIO()
    torch.save(contents, file)
    return file.getvalue()


def deserialize_tensors(data: bytes) -> dict[str, Any]:
    """Invert `serialize_tensors`, without running any code from `data`."""
    try:
        contents = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception as error:  # PyTorch raises many types for a corrupt file.
        raise OptionError(f"the data is not an sb3 agent's ({format_error(error):.200}).") from None
    if not (isinstance(contents, dict) and "parameters" in contents):
        raise OptionError("the data is not an sb3 agent's: it has no entry 'parameters'.")
    return contents
