"""Manages the sessions behind both Gymnasium clients, with one lane for each sub-environment."""

import math
import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlwire.experiment.config.settings import LAUNCH
from rlwire.experiment.config.validation import ExecutionOptions
from rlwire.experiment.connections.owned import OwnedEndpoints, validate_integer
from rlwire.glue import limits
from rlwire.glue.arrays import Array, Batch, Bytes, Ints
from rlwire.glue.errors import LimitError, OptionError, ProtocolError, UnsupportedError
from rlwire.glue.interfaces import (
    ALSO_TRUNCATED,
    Capability,
    Description,
    Environment,
    SnapshotSupport,
    Timestep,
)
from rlwire.glue.loop.sharding import ShardedEnvironment
from rlwire.glue.numerics.compilation import kernel
from rlwire.glue.options import validate
from rlwire.glue.task import FIRST, MASK_KEY, TERMINATED, TRUNCATED
from rlwire.glue.validation.sessions import CheckedEnvironment

RENDER_FPS = 30  # The protocol does not transmit a task's frame rate.

_CALLER_NAME = "your code"
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class ClientArguments:
    """A client's constructor arguments, which `RemoteEnv` and `RemoteVectorEnv` document."""

    client_name: str
    env: object
    render_mode: str | None
    max_steps: int | None
    dynamics_seed: int
    env_options: Mapping[str, Any] | None
    keywords: Mapping[str, Any]
    num_envs: int = 1
    num_sessions: int | None = None


class _PickledState(NamedTuple):
    arguments: ClientArguments
    seeds: list[int]
    episode_steps: Array
    snapshots: dict[int, bytes]


class EnvironmentLanes:
    """Steps lanes that are sharded over one or more sessions, and applies a step limit.

    Attributes:
        task: The environment's task.
        shards: The sessions as one environment, or None if there is only one session.
    """

    def __init__(self, arguments: ClientArguments, seeds: Sequence[int] = ()) -> None:
        self._arguments = arguments
        max_steps = arguments.max_steps
        if (mode := arguments.render_mode) not in (None, "rgb_array"):
            raise OptionError(f"render_mode must be None or 'rgb_array', not {mode!r:.80}.")
        validate_integer(arguments.dynamics_seed, "dynamics_seed", 0, limits.MAX_SEED)
        max_steps = max_steps if max_steps is None else validate_integer(max_steps, "max_steps", 0)
        settings = {key: value for key, value in arguments.keywords.items() if key in LAUNCH}
        options = {key: value for key, value in arguments.keywords.items() if key not in LAUNCH}
        validate(ExecutionOptions, settings, arguments.client_name)
        self._endpoints = OwnedEndpoints(self, settings)
        self._session: Environment | None = None
        try:
            options.update(arguments.env_options or {})
            self._endpoint = self._endpoints.create_endpoint("environment", arguments.env, options)
            self._open_sessions = self._endpoints.enter_context(ExitStack())
            self._session_count = self._count_sessions(self._endpoint.connect())
            factory = self._endpoint.factory
            factory.seeds_globals = False  # The global generators belong to the calling program.
            factory.sessions_overlap = self._session_count > 1
            self.reseed(seeds or [None] * arguments.num_envs)
            self._capabilities = factory.describe().capabilities
            if mode and Capability.FRAME not in self._capabilities:
                raise OptionError(f"render_mode is {mode!r}, but {factory.name} renders no frames.")
        except BaseException:
            self.close()
            raise
        self.task = self.session.task
        max_steps = self.task.step_limit if max_steps is None else max_steps
        self._max_steps = min(max_steps or _NO_LIMIT, _NO_LIMIT)

    @property
    def session(self) -> Environment:
        """The open session, with a lane for each sub-environment."""
        if self._session is None:
            raise ProtocolError("this environment is closed.")
        return self._session

    @property
    def metadata(self) -> dict[str, Any]:
        """The value of Gymnasium's `metadata` attribute."""
        return {
            "render_modes": ["rgb_array"] if Capability.FRAME in self._capabilities else [],
            "render_fps": RENDER_FPS,
            "discount": self.task.discount,
            "continuing": self.task.continuing,
        }

    def reseed(self, seeds: Sequence[int | None]) -> None:
        """Reopen the sessions, because only `open` takes seeds. None selects a random seed."""
        resolved_seeds = [
            secrets.randbits(32) if seed is None else validate_integer(seed, "seed", 0)
            for seed in seeds
        ]
        self._seeds = [seed % (limits.MAX_SEED + 1) for seed in resolved_seeds]
        factory = self._endpoint.factory
        options = self._endpoint.component.options
        if factory is None:
            raise ProtocolError("this environment is closed.")
        self._session = None
        self._open_sessions.close()  # A simulator may allow only one session at a time.
        groups = [group.tolist() for group in np.array_split(self._seeds, self._session_count)]
        dynamics_seed = int(self._arguments.dynamics_seed)
        sessions = [
            self._open_sessions.enter_context(
                factory.open(options, group, [dynamics_seed] * len(group))
            )
            for group in groups
        ]
        lane_counts = [len(group) for group in groups]
        self.shards = ShardedEnvironment(sessions, lane_counts) if len(sessions) > 1 else None
        self._session = CheckedEnvironment(
            self.shards or sessions[0], len(seeds), factory, _CALLER_NAME
        )
        self._episode_steps = np.full(len(seeds), -1)  # -1 until a lane's first reset.

    def set_reset_options(self, lanes: Ints, options: Mapping[str, Any] | None) -> None:
        """Set Gymnasium's `options` for the next reset of each of `lanes`."""
        if options:
            self._require_capability(Capability.RESET_OPTIONS, "does not support reset options")
            for lane in lanes.tolist():
                self.session.set_reset_options(lane, options)

    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> tuple[Timestep, Array, Array]:
        """Step `lanes`, and return the timestep and Gymnasium's terminated and truncated flags."""
        timestep = self.session.step(lanes, reset, actions)
        terminated = np.empty(len(lanes), bool)
        truncated = np.empty(len(lanes), bool)
        _compute_end_flags(
            lanes, timestep.step_types, self._episode_steps, self._max_steps, terminated, truncated
        )
        if any(timestep.info) or timestep.masks is not None:
            infos = [dict(info) for info in timestep.info or [{}] * len(lanes)]
            for position, info in enumerate(infos):
                if info.pop(ALSO_TRUNCATED, False):
                    truncated[position] = True
                if timestep.masks is not None and self.task.mask_leaf is None:
                    info.setdefault(MASK_KEY, timestep.masks[position].astype(np.int8))
            timestep = timestep._replace(info=infos)
        return timestep, terminated, truncated

    def send_message(self, lane: int, text: str) -> str:
        """Send a free-text message to `lane`, and return the response."""
        self._require_capability(Capability.MESSAGE, "does not support messages")
        return self.session.message(lane, text)

    def close(self) -> None:
        """Close the sessions, the connection and any process that was started."""
        self._session = None
        self._endpoints.close()

    def __getstate__(self) -> _PickledState:
        """A copy is a new session with the same seeds, restored from snapshots of this one."""
        reset_lanes = np.flatnonzero(self._episode_steps >= 0).tolist()
        can_snapshot = self.session.snapshots == SnapshotSupport.ANY_STEP
        snapshots = {
            lane: self.session.snapshot(lane) if can_snapshot else b"" for lane in reset_lanes
        }
        if not all(snapshots.values()):
            raise UnsupportedError(
                f"{self._endpoint.component.label} cannot be copied once it has been reset, "
                "because it does not take snapshots at every step."
            )
        return _PickledState(self._arguments, self._seeds, self._episode_steps, snapshots)

    def __setstate__(self, state: _PickledState) -> None:
        EnvironmentLanes.__init__(self, state.arguments, state.seeds)
        self._episode_steps[:] = state.episode_steps
        for lane, snapshot in state.snapshots.items():
            self.session.restore(lane, snapshot)

    def _require_capability(self, capability: Capability, reason: str) -> None:
        if capability not in self._capabilities:  # An error from a server would end the session.
            raise OptionError(f"{self._endpoint.component.label} {reason}.")

    def _count_sessions(self, description: Description) -> int:
        lane_count = self._arguments.num_envs
        remote = self._endpoint.remote
        requested = 1
        if lane_count > (capacity := description.max_lanes * description.max_sessions):
            name = self._endpoint.factory.name
            raise LimitError(f"num_envs is {lane_count:,}, but {name} allows at most {capacity:,}.")
        if self._arguments.num_sessions is not None:
            limit = description.max_sessions
            requested = validate_integer(self._arguments.num_sessions, "num_sessions", 1, limit)
        elif remote:
            # Over gRPC, an additional session costs more than the steps of most registered tasks.
            is_local = (
                remote.connection.address.local and remote.connection.options.transport == "auto"
            )
            requested = remote.parallel_sessions if is_local or description.isolated else 1
        required = math.ceil(lane_count / description.max_lanes)
        return max(min(requested, lane_count, description.max_sessions), required)


@kernel
def _compute_end_flags(
    lanes: Ints,
    step_types: Bytes,
    episode_steps: Array,
    max_steps: int,
    terminated: Array,
    truncated: Array,
) -> None:
    """Update `episode_steps`, and write each lane's flags into `terminated` and `truncated`."""
    for i, lane in enumerate(lanes):
        episode_steps[lane] = 0 if step_types[i] == FIRST else episode_steps[lane] + 1
        terminated[i] = step_types[i] == TERMINATED
        truncated[i] = step_types[i] == TRUNCATED or episode_steps[lane] >= max_steps
