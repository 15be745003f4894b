"""A program's run, as an `Agent` or an `Environment` with one lane."""

from collections.abc import Mapping
from typing import Any, override

import numpy as np
from pydantic_core import from_json, to_json

from rlwire.glue.arrays import Array, Batch, Bytes, Floats, Ints
from rlwire.glue.errors import OptionError, ProtocolError, UnsupportedError
from rlwire.glue.interfaces import (
    ALSO_TRUNCATED,
    Agent,
    Decision,
    Environment,
    Session,
    SnapshotSupport,
    Timestep,
)
from rlwire.glue.metrics import MetricLog, take_columns
from rlwire.glue.options import format_options
from rlwire.glue.spaces import Layout
from rlwire.glue.task import FIRST, MASK_KEY, MID, TERMINATED, TRUNCATED, Task
from rlwire.programs.lines.client import LineClient
from rlwire.programs.lines.responses import (
    AgentOpenResponse,
    BaseEnvironmentResponse,
    OpenResponse,
)
from rlwire.programs.lines.values import (
    check_keys,
    convert_to_zero_based,
    read_flag,
    read_number,
    read_object,
    read_value,
    unwrap_singleton,
    wrap_in_list,
    write_seed,
    write_value,
)

TIMESTEP_KEYS = frozenset({"observation", "reward", "terminated", "truncated", "info"})
_DECISION_KEYS = frozenset({"action", "log", "diverged"})
_NON_FINITE_VALUES = (None, "NaN", "NA", "Inf", "-Inf")  # As Octave, Lua and R write them.


class _LineSession(Session):
    """Owns `client`."""

    def __init__(self, client: LineClient, response: OpenResponse) -> None:
        self._client = client
        self._capabilities = response.capabilities
        self._metric_log = MetricLog()
        self.options = format_options(response.options)
        if "snapshot" in self._capabilities:
            self.snapshots = SnapshotSupport.ANY_STEP

    @override
    def message(self, lane: int, text: str) -> str:
        response = self._send_optional_request("message", {"message": text}, "message")
        return str(unwrap_singleton(response))

    @override
    def snapshot(self, lane: int) -> bytes:
        state = self._send_optional_request("snapshot", {"snapshot": True}, "snapshot")
        return b"" if state is None else to_json([state, self._metric_log.entries])

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        match self._parse_saved_json(snapshot):
            case [state, dict(metric_entries)]:
                self._send_optional_request("snapshot", {"restore": state})
                self._metric_log.entries = metric_entries
            case _:
                raise OptionError(f"the snapshot was not saved by {self._client.name}.")

    @override
    def close(self) -> None:
        self._client.close()

    def _require_capability(self, capability: str) -> None:
        if capability not in self._capabilities:
            raise UnsupportedError(
                f'{self._client.name} does not list "{capability}" among its "capabilities".'
            )

    def _send_optional_request(
        self, capability: str, request: dict[str, Any], result_key: str = ""
    ) -> Any:
        """Return the response's value for `result_key`. Without one, the response must be {}."""
        self._require_capability(capability)
        response = self._client.send_request(request, OptionError)
        try:
            check_keys(response, [result_key] if result_key else [], result_key)
        except ValueError as error:
            raise self._client.create_error(error) from None
        return response.get(result_key)

    def _parse_saved_json(self, data: bytes) -> Any:
        try:
            return from_json(data)
        except ValueError:
            raise OptionError(
                f"the saved data is not JSON, so it was not saved by {self._client.name}."
            ) from None


class LineEnvironment(_LineSession, Environment):
    """An environment program's run."""

    has_info = True

    def __init__(self, client: LineClient, response: BaseEnvironmentResponse) -> None:
        super().__init__(client, response)
        self.task = response.create_task()
        self.can_reseed = "reseed" in response.capabilities
        self._step_types = np.zeros(1, np.uint8)
        self._rewards = np.zeros(1)
        self._next_reset_request: dict[str, Any] = {"reset": True}

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        if is_reset := reset.item():
            request = self._next_reset_request
            self._next_reset_request = {"reset": True}
        else:
            request = {"action": write_value(self.task.actions, actions)}
        response = self._client.send_request(request)
        try:
            check_keys(response, TIMESTEP_KEYS, "observation")
            observations = read_value(
                self.task.observations, response["observation"], "the observation"
            )
            reward = response.get("reward", 0 if is_reset else None)
            self._rewards[0] = read_number(reward, "reward")
            terminated = read_flag(response.get("terminated", False), "terminated")
            truncated = read_flag(response.get("truncated", False), "truncated")
            info = read_object(response["info"], "info") if "info" in response else {}
        except (ValueError, OverflowError) as error:
            raise self._client.create_error(error) from None
        if is_reset:
            self._step_types[0] = FIRST
        elif terminated:
            self._step_types[0] = TERMINATED
            if truncated:
                info[ALSO_TRUNCATED] = True
        else:
            self._step_types[0] = TRUNCATED if truncated else MID
        return Timestep(self._step_types, self._rewards, observations, (info,) if info else ())

    @override
    def set_reset_options(self, lane: int, options: Mapping[str, Any]) -> None:
        self._require_capability("reset_options")
        self._next_reset_request = {"reset": True, "options": dict(options)}

    @override
    def reseed(self, lane: int, seed: int) -> None:
        self._send_optional_request("reseed", {"reseed": write_seed(seed)})

    @override
    def frame(self, lane: int) -> Bytes:
        pixels = _convert_to_array(self._send_optional_request("frame", {"frame": True}, "frame"))
        if pixels.ndim != 3 or pixels.shape[2] != 3 or not ((pixels >= 0) & (pixels <= 255)).all():
            raise self._client.create_error(
                '"frame" must be a list of rows of [red, green, blue], each from 0 to 255'
            )
        return pixels.astype(np.uint8)


class LineAgent(_LineSession, Agent):
    """An agent program's run."""

    logs = True

    def __init__(self, client: LineClient, response: AgentOpenResponse, task: Task) -> None:
        super().__init__(client, response)
        self.wants_info = response.wants_info
        self.ignores_step_budget = response.ignores_step_budget
        self._observation_layout = Layout(convert_to_zero_based(task.observation_space))
        self._action_layout = Layout(convert_to_zero_based(task.action_space))
        self._placeholder_action = task.actions.zeros(1)
        self._is_learning = True

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        step_type = timestep.step_types.item()
        observation = write_value(self._observation_layout, timestep.observations)
        if step_type == FIRST:
            request = {"first": True, "observation": observation}
        else:
            request = {
                "observation": observation,
                "reward": timestep.rewards.item(),
                "terminated": step_type == TERMINATED,
                "truncated": step_type == TRUNCATED,
            }
        if timestep.masks is not None:
            request[MASK_KEY] = timestep.masks[0].tolist()
        if self.wants_info:
            request["info"] = dict(timestep.info[0]) if timestep.info else {}
        response = self._client.send_request(request)
        try:
            return self._read_decision(response, step_type)
        except (ValueError, OverflowError, ProtocolError) as error:
            raise self._client.create_error(error) from None

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return take_columns([self._metric_log], lanes)

    @override
    def values(self, lane: int, observations: Batch) -> Floats:
        queries = self._observation_layout.unstack(observations)
        row_count = len(queries)
        response = self._send_optional_request("values", {"values": queries}, "values")
        rows = _convert_to_array(response)
        if row_count == 1 and rows.size:  # Octave writes a matrix of one row as a flat list.
            rows = rows.reshape(1, -1)
        if rows.ndim > 2 or len(rows) != row_count or not rows.size:
            raise self._client.create_error(
                f'"values" must be {row_count} rows of numbers, all of the same length'
            )
        return rows.reshape(row_count, -1)

    @override
    def set_learning(self, learning: bool) -> None:
        self._send_optional_request("learning", {"learning": learning})
        self._is_learning = learning

    @override
    def get_state(self, lane: int) -> bytes:
        return to_json(self._send_optional_request("state", {"get_state": True}, "state"))

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        self._send_optional_request("state", {"set_state": self._parse_saved_json(state)})

    def _read_decision(self, response: dict[str, Any], step_type: int) -> Decision:
        check_keys(response, _DECISION_KEYS)
        if "log" in response and self._is_learning:
            for name, value in read_object(response["log"], "log").items():
                if value not in _NON_FINITE_VALUES:
                    self._metric_log(name, read_number(value, name))
        if "diverged" in response and read_flag(response["diverged"], "diverged"):
            return Decision(self._placeholder_action, (0,))
        if step_type >= TERMINATED:
            return Decision(self._placeholder_action)
        if "action" not in response:
            raise ValueError('it needs the key "action" until the episode ends')
        try:
            return Decision(read_value(self._action_layout, response["action"], "the action"))
        except ValueError:
            if _contains_non_finite(response["action"]):
                return Decision(self._placeholder_action, (0,))
            raise


def _convert_to_array(value: Any) -> Array:
    """Return nested lists as an array, which is empty if they are ragged or not numeric."""
    try:
        return np.array(wrap_in_list(value), float)
    except ValueError, TypeError, OverflowError:
        return np.empty(0)


def _contains_non_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_non_finite, value.values()))
    if isinstance(value, list):
        return any(map(_contains_non_finite, value))
    return value in _NON_FINITE_VALUES or value != value
