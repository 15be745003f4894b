"""Hooks that report what the agent logs, the numbers in `info`, and unusually long episodes."""

import json
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, override

import numpy as np

from rlwire.glue import limits
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.errors import RlwireError
from rlwire.glue.interfaces import ALSO_TRUNCATED, Timestep
from rlwire.glue.loop.episodes import NEVER, EpisodeLoop
from rlwire.glue.loop.events import Event, Metrics
from rlwire.glue.loop.hooks import Hook, Pause, get_lanes
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.metrics import MetricLog, sanitize_metric_name, take_columns
from rlwire.glue.task import TERMINATED

# Rows are logged at multiples of the longest of these intervals that has elapsed 25 times, so a
# run of ten million steps has about 200 rows per name. The steps do not depend on the budget, so
# that a run can be extended.
_INTERVALS = np.outer(10 ** np.arange(15), [250, 500, 1_000]).ravel()
_MIN_ELAPSED_INTERVALS = 25
# The names of rlwire's own metrics. A logged name that equals one gets a prefix.
_RESERVED_NAMES = {
    "return",
    "discounted_return",
    "steps",
    "evaluation",
    "total_reward",
    "reward",
    "value_error",
    "eta",
}
_NUMPY_TYPES = (np.ndarray, np.generic)
_NUMBER_TYPES = (float, int, numbers.Real)  # The abstract class is last, because it is slow.
_LONG_EPISODE_STEPS = 20_000


def create_metric_events(
    columns: Mapping[str, Floats], runs: Array, steps: Array
) -> Iterator[Metrics]:
    """Yield one event per column, omitting the runs whose value is NaN."""
    for name, values in columns.items():
        if (valid := ~np.isnan(values)).any():
            yield Metrics(name, steps[valid].tolist(), runs[valid].tolist(), values[valid].tolist())


class InfoLog:
    """An end observer that logs the numbers in the `info` of each episode's last step."""

    def __init__(self, lane_state: Array) -> None:
        self._truncated_by_budget = lane_state["truncated_by_budget"]
        self.logs = [MetricLog() for _ in lane_state]

    def __call__(self, lanes: Ints, timestep: Timestep) -> None:
        """Log the `info` of each episode that ended, unless the run's step budget ended it."""
        step_types = timestep.step_types.tobytes()
        for index, info in enumerate(timestep.info):
            if info and step_types[index] >= TERMINATED:
                lane = lanes.item(index)
                if not self._truncated_by_budget[lane]:
                    _log_numbers(self.logs[lane], info)

    def take_columns(self, lanes: Ints) -> dict[str, Floats]:
        """Return the values that `lanes` logged since the last call."""
        return take_columns(self.logs, lanes.tolist())


def _log_numbers(log: MetricLog, info: Mapping[Any, Any], prefix: str = "") -> None:
    for key, value in info.items():
        name = f"{prefix}{key}"
        if isinstance(value, _NUMPY_TYPES) and value.size == 1:
            value = value.item()
        if isinstance(value, _NUMBER_TYPES):
            # These are logged implicitly, so an `info` with too many keys must not fail the run.
            is_within_limit = name in log.entries or len(log.entries) < limits.MAX_METRIC_NAMES
            if is_within_limit and name not in ("", ALSO_TRUNCATED):
                log(name, value)
        elif isinstance(value, Mapping) and len(name) < limits.MAX_METRIC_NAME_CHARACTERS:
            _log_numbers(log, value, f"{name}/")


def merge_columns(**columns_by_source: Mapping[str, Floats]) -> dict[str, Floats]:
    """Sanitize the names, and prefix a reserved or duplicate one with the name of its source."""
    merged: dict[str, Floats] = {}
    for source, columns in columns_by_source.items():
        for logged_name in sorted(columns):
            name = sanitize_metric_name(logged_name)
            if name in _RESERVED_NAMES or name in merged:
                name = sanitize_metric_name(f"{source}/{logged_name}")
            merged[name] = columns[logged_name]
    return merged


class MetricsHook(Hook):
    """Collects the agent's metrics and the environment's `info`.

    The interval is a number of steps, one episode, or by default one that grows with the run.
    """

    def __init__(self, pair: Pair, loop: EpisodeLoop) -> None:
        self._agent = pair.agent
        self._lane_state = loop.lane_state
        self._info_log = InfoLog(loop.lane_state) if pair.environment.has_info else None
        if self._info_log:
            loop.end_observers.append(self._info_log)
        self._counts_episodes = pair.plan.log_episodes
        self._counts = loop.lane_state["episodes" if self._counts_episodes else "steps"]
        self._interval = 1 if self._counts_episodes else min(pair.plan.log_steps, NEVER)
        self._next_count = np.full(len(loop.lane_state), self._interval or _INTERVALS[0], np.int64)

    @override
    def get_pause(self) -> Pause:
        if self._counts_episodes:
            return Pause(episode=self._next_count)
        return Pause(step=self._next_count)

    @override
    def get_due_mask(self) -> Array:
        due_mask: Array = self._counts >= self._next_count
        due_mask &= ~self._lane_state["finished"]
        return due_mask

    @override
    def on_pause(self, due_mask: Array) -> Iterator[Metrics]:
        lanes = get_lanes(due_mask)
        columns = merge_columns(
            agent=self._agent.take_metrics(lanes) if self._agent.logs else {},
            info=self._info_log.take_columns(lanes) if self._info_log else {},
        )
        steps = self._lane_state["steps"][lanes]
        yield from create_metric_events(columns, self._lane_state["run"][lanes], steps)
        indices = np.searchsorted(_INTERVALS[1:], steps // _MIN_ELAPSED_INTERVALS, "right")
        intervals = self._interval or _INTERVALS[indices]
        self._next_count[lanes] = (self._counts[lanes] // intervals + 1) * intervals

    @override
    def on_run_end(self, ended_mask: Array) -> Iterator[Metrics]:
        return self.on_pause(ended_mask)

    @override
    def snapshot(self, lane: int) -> bytes:
        entries = self._info_log.logs[lane].entries if self._info_log else {}
        return json.dumps([int(self._next_count[lane]), entries]).encode()

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        self._next_count[lane], entries = json.loads(snapshot)
        if self._info_log:
            self._info_log.logs[lane].entries = entries


class CleanupMetricsHook(Hook):
    """Collects the metrics that the agent logs during its cleanup. It must be the last hook."""

    def __init__(self, pair: Pair, loop: EpisodeLoop) -> None:
        self._pair = pair
        self._lane_state = loop.lane_state

    @override
    def on_run_end(self, ended_mask: Array) -> Iterable[Metrics]:
        try:
            columns = self._pair.agent.finish_runs(get_lanes(ended_mask))
        except RlwireError as error:
            self._pair.add_close_notice(error)
            return ()
        ended = self._lane_state[ended_mask]
        return create_metric_events(merge_columns(agent=columns), ended["run"], ended["steps"])


class LongEpisodeHook(Hook):
    """Warns once about a very long episode, in a run that has no step limit."""

    def __init__(self, pair: Pair, loop: EpisodeLoop) -> None:
        self._pair = pair
        self._episode_steps = loop.lane_state["episode_steps"]
        self._has_warned = False

    @override
    def on_advance(self) -> Iterable[Event]:
        if not self._has_warned and self._episode_steps.max() > _LONG_EPISODE_STEPS:
            self._has_warned = True
            self._pair.add_notice(
                f"an episode has lasted over {_LONG_EPISODE_STEPS:,} steps, and this task has no "
                "step limit. If it may never end, set --max-steps."
            )
        return ()
