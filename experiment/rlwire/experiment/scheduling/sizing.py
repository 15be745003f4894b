"""Estimates and measures how long runs take, and chooses the number of lanes in a session."""

import math
import time

from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.specs import AddressSpec
from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.work_item import PreflightEvent, WorkEvent
from rlwire.glue.limits import MIB
from rlwire.glue.loop.events import Episodes, Progress
from rlwire.glue.loop.plan import DEFAULT_EPISODES, Budget

# Rough costs, of which only the order of magnitude matters. An exchange steps all the lanes of a
# session once, and costs the loop's overhead and any round trips. Each lane then adds one step of
# a built-in kernel, of an unknown server or of unknown Python code.
_LOOP_SECONDS = 6e-6
_GRPC_ROUND_TRIP_SECONDS = 200e-6
_LOCAL_ROUND_TRIP_SECONDS = 20e-6
_KERNEL_STEP_SECONDS = 0.15e-6
_KERNEL_SECONDS_PER_BYTE = 1 / 25e9
_SERVER_STEP_SECONDS = 5e-6
_PYTHON_STEP_SECONDS = 20e-6
_TYPICAL_EPISODE_STEPS = 200

_TARGET_ITEM_SECONDS = 120  # So that finished runs appear while the others continue.
_MAX_MESSAGE_BYTES = 3 * MIB  # Other gRPC servers accept 4 MiB by default.
_MAX_STATE_BYTES = 64 * MIB
_MAX_SESSION_BYTES = 256 * MIB
_MAX_AUTOMATIC_LANES = 4_096

# An estimate is too low if, after this time, steps are this much slower and little is done.
_TRIAL_SECONDS = 1.0
_SLOWDOWN_FACTOR = 4
_EARLY_BUDGET_FRACTION = 0.05


class ThroughputMeter:
    """Times a work item from its first step, which may import libraries or compile kernels."""

    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        self.elapsed_seconds = 0.0
        self._start_time: float | None = None
        self.total_step_count = 0
        self._step_count = 0  # Since `_start_time`.
        self._episode_count = 0

    @property
    def exchange_seconds(self) -> float:
        """The mean duration of one step of all the lanes."""
        return self.elapsed_seconds * self.lane_count / max(self._step_count, 1)

    def observe_event(self, event: WorkEvent) -> None:
        """Count the steps or the training episodes in `event`."""
        match event:
            case Episodes(rows, evaluation=False):
                self._episode_count += len(rows)
            case Progress(steps) if steps:
                self.total_step_count += steps
                if self._start_time is None:
                    self._start_time = time.monotonic()
                else:
                    self._step_count += steps
                    self.elapsed_seconds = time.monotonic() - self._start_time

    def get_used_fraction(self, budget: Budget) -> float:
        """Return the fraction of `budget` that the lanes have used."""
        used_count = self._step_count if budget.steps else self._episode_count
        return used_count / (self.lane_count * (budget.steps or budget.episodes))


class CostModel:
    """The estimated costs of one configuration.

    Args:
        config: The configuration.
        preflight: What opening one of its runs showed.
        launch: Says which components are in other processes.
        requested_lanes: The value of `--lanes`.
        state_bytes: The size of the largest saved agent that its runs start from.

    Attributes:
        is_uncertain: Whether a component's step time is a guess that may be far too low.
        is_distant: Whether a component is a server with a long round trip.
        max_overlap: The most batches that may be in flight in order to hide waiting.
    """

    def __init__(
        self,
        config: ConfigInput,
        preflight: PreflightEvent,
        launch: LaunchOptions,
        requested_lanes: int | None,
        state_bytes: int,
    ) -> None:
        connected = preflight.connected
        task = preflight.task
        round_trips = [
            _LOCAL_ROUND_TRIP_SECONDS
            if transport == "local"
            else latency or _GRPC_ROUND_TRIP_SECONDS
            for component, transport, latency in zip(
                config.components, preflight.transports, preflight.latencies, strict=True
            )
            if launch.is_remote(component) and connected.link != "hosted"
        ]
        is_direct = connected.link == "direct"
        self._exchange_seconds = _LOOP_SECONDS + (max if is_direct else sum)(round_trips)
        uses_grpc = max(round_trips, default=0.0) >= _GRPC_ROUND_TRIP_SECONDS
        self.is_distant = max(round_trips, default=0.0) > _GRPC_ROUND_TRIP_SECONDS
        # An environment that is not repeatable may be hardware. Only a server declares its limit.
        is_declared = connected.environment.repeatable or config.environment.spec.is_server
        self.max_overlap = min(
            connected.agent.max_sessions, connected.environment.max_sessions if is_declared else 0
        )

        step_bytes = [
            footprint.step_bytes or footprint.lane_bytes for footprint in preflight.footprints
        ]
        self._lane_seconds = sum(
            _estimate_step_seconds(byte_count, launch.is_remote(component))
            for component, byte_count in zip(config.components, step_bytes, strict=True)
        )
        self.is_uncertain = bool(task) and not all(step_bytes) and not requested_lanes

        budget = config.budget.to_loop_budget()
        self._budget = budget.resolve_defaults(task) if task else budget
        is_continuing = task and task.continuing
        episode_steps = self._budget.max_steps if is_continuing else _TYPICAL_EPISODE_STEPS
        self._run_steps = (
            self._budget.steps or (self._budget.episodes or DEFAULT_EPISODES) * episode_steps
        )

        is_isolated = connected.agent.isolated or connected.environment.isolated
        self._fixed_lanes = requested_lanes or (1 if is_isolated else None)
        self._max_lanes = min(connected.agent.max_lanes, connected.environment.max_lanes)
        if task and task.is_game:
            self._max_lanes = 1
        if state_bytes and connected.link in ("direct", "hosted"):
            self._max_lanes = min(self._max_lanes, _MAX_STATE_BYTES // state_bytes)
        self._optimal_lanes = self._compute_optimal_lanes(preflight, sum(step_bytes), uses_grpc)
        if round_trips and task:
            value_bytes = max(task.observations.lane_bytes, task.actions.lane_bytes)
            self._optimal_lanes = min(self._optimal_lanes, _MAX_MESSAGE_BYTES // value_bytes)

        # On the local channel, a server gives each worker its own process.
        self._shares_server_process = uses_grpc and any(
            isinstance(component.spec, AddressSpec) and not component.replicas
            for component in config.components
        )

    def choose_lane_count(self) -> int:
        """Return few enough lanes that an item ends soon, unless exchanges would then dominate."""
        seconds_per_exchange = _TARGET_ITEM_SECONDS / self._run_steps
        timely_lanes = (seconds_per_exchange - self._exchange_seconds) / self._lane_seconds
        efficient_lanes = 2 * self._exchange_seconds / self._lane_seconds
        automatic_lanes = min(self._optimal_lanes, int(max(timely_lanes, efficient_lanes)))
        return max(min(self._fixed_lanes or automatic_lanes, self._max_lanes), 1)

    def estimate_seconds(self, run_count: int, lane_count: int = 0) -> float:
        """Estimate the duration of `run_count` runs, in sessions of `lane_count` lanes."""
        session_count = math.ceil(run_count / (lane_count or self.choose_lane_count()))
        step_seconds = session_count * self._exchange_seconds + run_count * self._lane_seconds
        return self._run_steps * step_seconds

    def correct_estimate(self, run_count: int, actual_seconds: float) -> None:
        """Raise the estimate if an item of `run_count` runs was far slower than expected."""
        expected_seconds = self.estimate_seconds(run_count, run_count)
        if actual_seconds > max(_TARGET_ITEM_SECONDS, 2 * expected_seconds):
            self._lane_seconds = actual_seconds / (run_count * self._run_steps)

    def underestimates_step_time(self, meter: ThroughputMeter) -> bool:
        """Return whether an item of several runs has just begun, and is far slower than guessed."""
        expected_seconds = self._exchange_seconds + meter.lane_count * self._lane_seconds
        return (
            self.is_uncertain
            and meter.lane_count > 1
            and meter.elapsed_seconds > _TRIAL_SECONDS
            and meter.exchange_seconds > _SLOWDOWN_FACTOR * expected_seconds
            and meter.get_used_fraction(self._budget) < _EARLY_BUDGET_FRACTION
        )

    def benefits_from_splitting(self, run_count: int) -> bool:
        """Return whether several sessions beat one, as they do unless round trips dominate."""
        is_compute_bound = run_count * self._lane_seconds > 2 * self._exchange_seconds
        return is_compute_bound or not self._shares_server_process

    def _compute_optimal_lanes(
        self, preflight: PreflightEvent, step_bytes: int, uses_grpc: bool
    ) -> int:
        # More lanes share the cost of an exchange, but use the CPU's cache less well. A gRPC round
        # trip is expensive enough to justify more cache misses.
        cache_bytes = (16 if uses_grpc else 4) * MIB
        lane_bytes = sum(footprint.lane_bytes for footprint in preflight.footprints)
        compute_ratio = 20 if uses_grpc else 40
        return min(
            cache_bytes // max(step_bytes, 1),
            _MAX_SESSION_BYTES // max(lane_bytes, 1),
            math.ceil(compute_ratio * self._exchange_seconds / self._lane_seconds),
            _MAX_AUTOMATIC_LANES,
        )


def _estimate_step_seconds(step_bytes: int, is_remote: bool) -> float:
    if step_bytes:
        return _KERNEL_STEP_SECONDS / 2 + step_bytes * _KERNEL_SECONDS_PER_BYTE
    return _SERVER_STEP_SECONDS if is_remote else _PYTHON_STEP_SECONDS
