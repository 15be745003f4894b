"""Session wrappers that enforce the interface's contract, so no invalid input reaches a kernel.

Responses are validated unless the wrapped session is `trusted`. Steps are validated as requests
only if there is a `caller`, which names a client in error messages. The loop passes none.
"""

from collections.abc import Mapping, Sequence
from typing import Any, override

import numpy as np

from rlwire.glue import limits
from rlwire.glue.arrays import Batch, Bytes, Floats, Ints
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.forwarding import ForwardingAgent, ForwardingEnvironment, ForwardingSession
from rlwire.glue.interfaces import (
    Agent,
    AgentFactory,
    Decision,
    Environment,
    EnvironmentFactory,
    RunInfo,
    Session,
    SessionFactory,
    SnapshotSupport,
    Timestep,
)
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import Model, Task, Transitions
from rlwire.glue.validation import checks
from rlwire.glue.validation.masks import attach_masks
from rlwire.glue.validation.steps import ByteOrderCheck, EpisodeTracker


def open_environment(
    factory: EnvironmentFactory,
    options: OptionTexts,
    seeds: Sequence[int],
    dynamics_seeds: Sequence[int],
    exploring_starts: bool = False,
    caller: str = "",
) -> Environment:
    """Open a validated session with `factory.open`. If `caller` is set, validate requests too."""
    inner = factory.open(options, seeds, dynamics_seeds, exploring_starts)
    if exploring_starts and not inner.task.exploring_starts:
        inner.close()
        raise OptionError(f"{factory.name} offers no exploring starts.")
    if inner.trusted and not caller:
        return inner
    return CheckedEnvironment(inner, len(seeds), factory, caller)


def open_separate_environment(
    factory: EnvironmentFactory,
    options: OptionTexts,
    seeds: Sequence[int],
    dynamics_seeds: Sequence[int],
) -> Environment:
    """Open a validated session with `factory.open_separate`."""
    inner = factory.open_separate(options, seeds, dynamics_seeds)
    return inner if inner.trusted else CheckedEnvironment(inner, len(seeds), factory, "")


def open_agent(
    factory: AgentFactory,
    options: OptionTexts,
    seeds: Sequence[int],
    task: Task,
    caller: str = "",
    runs: Sequence[RunInfo] = (),
) -> Agent:
    """Open a validated session with `factory.open`. If `caller` is set, validate requests too."""
    inner = factory.open(options, seeds, task, runs)
    if factory.builtin:  # Built-in agents do not receive `runs`.
        inner.ignores_step_budget = True
    if inner.trusted and not caller:
        return inner
    return CheckedAgent(inner, len(seeds), task, factory, caller)


class _CheckedSession[Inner: Session](ForwardingSession):
    trusted = True

    def __init__(self, inner: Inner, lane_count: int, name: str, caller: str) -> None:
        self._inner = inner
        self._name = name
        self._caller = caller
        self._is_inner_trusted = inner.trusted
        self._episodes = EpisodeTracker(lane_count)
        self._copy_attributes(inner)

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        super().restore(lane, snapshot)
        self._episodes.in_episode[lane] = self.snapshots == SnapshotSupport.ANY_STEP

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        if "lane" in arguments:
            self._episodes.check_lane(arguments["lane"], self._caller)
        result = getattr(self._inner, method_name)(*arguments.values())
        self.options = self._inner.options  # `prepare` and `set_state` may change them.
        return result


class CheckedEnvironment(_CheckedSession[Environment], ForwardingEnvironment):
    """Validates the traffic of `inner`, a session of `factory`."""

    def __init__(
        self, inner: Environment, lane_count: int, factory: SessionFactory, caller: str
    ) -> None:
        super().__init__(inner, lane_count, factory.name, caller)
        self._check_byte_order = ByteOrderCheck(factory.name)
        self._check_actions = checks.ValueCheck(self.task.actions, "action", caller)
        self._check_observations = checks.ValueCheck(
            self.task.observations, "observation", factory.name
        )

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        if self._caller:
            self._episodes.check_lanes(lanes, reset, self._caller, 1)
            self._check_actions(lanes, actions, reset, 1)
        timestep = self._inner.step(lanes, reset, actions)
        self._episodes.record_step(lanes, reset, timestep, self._name)
        if self._is_inner_trusted:
            return timestep
        if self._check_byte_order.is_undecided:
            self._check_byte_order(timestep.rewards)
        self._check_observations(lanes, timestep.observations, reset)
        return attach_masks(self.task, lanes, timestep, self._name)

    @override
    def reseed(self, lane: int, seed: int) -> None:
        if seed > limits.MAX_SEED:
            raise ProtocolError(f"{self._caller} sent seed {seed}, expected a value below 2^53.")
        super().reseed(lane, seed)
        self._episodes.in_episode[lane] = 0

    @override
    def model(self, lane: int) -> Model:
        model = super().model(lane)
        if not self._is_inner_trusted:
            checks.check_model(model, self.task, self._name)
        return model


class CheckedAgent(_CheckedSession[Agent], ForwardingAgent):
    """Validates the traffic of `inner`, a session of `factory` on `task`."""

    def __init__(
        self, inner: Agent, lane_count: int, task: Task, factory: SessionFactory, caller: str
    ) -> None:
        super().__init__(inner, lane_count, factory.name, caller)
        self._task = task
        needs_prepare = inner.wants_model or inner.wants_walks
        self._unprepared_lanes = set(range(lane_count) if needs_prepare else ())
        self._suspended_episodes = self._episodes.in_episode.copy()
        self._check_observations = checks.ValueCheck(task.observations, "observation", caller)
        self._check_actions = checks.ValueCheck(task.actions, "action", factory.name)

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        step_types = timestep.step_types
        if self._caller:
            self._require_prepared("step")
            self._episodes.check_lanes(lanes, step_types, self._caller)
            self._episodes.record_step(lanes, step_types, timestep, self._caller)
            self._check_observations(lanes, timestep.observations, step_types)
            timestep = attach_masks(self._task, lanes, timestep, self._caller)
        decision = self._inner.step(lanes, timestep)
        if self._is_inner_trusted:
            return decision
        if decision.diverged:
            checks.check_diverged(decision.diverged, lanes, self._name)
        return checks.validate_decision(decision, lanes, step_types, self._check_actions)

    @override
    def prepare(self, lanes: Ints, model: Model | None, walks: Transitions | None) -> None:
        if self._caller:
            self._check_prepare_request(lanes, model, walks)
        super().prepare(lanes, model, walks)
        self._unprepared_lanes.difference_update(lanes.tolist())

    @override
    def learn_offline(self, lane: int, dataset: Transitions) -> bool:
        if self._caller:
            checks.check_transitions(dataset, self._task, self._caller, "transitions")
            timestep_count = dataset.count_timesteps()
            if timestep_count != self._task.dataset_timesteps:
                raise ProtocolError(
                    f"{self._caller} sent a dataset of {timestep_count:,} timesteps, expected the "
                    f"task's dataset_timesteps, which is {self._task.dataset_timesteps:,}."
                )
        return super().learn_offline(lane, dataset)

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return self._request_metrics("take_metrics", lanes)

    @override
    def finish_runs(self, lanes: Ints) -> Mapping[str, Floats]:
        return self._request_metrics("finish_runs", lanes)

    @override
    def values(self, lane: int, observations: Batch) -> Floats:
        self._check_observations.check_all(observations)
        return super().values(lane, observations)

    @override
    def set_learning(self, learning: bool) -> None:
        # If the agent `suspends`, its training episodes continue when learning is enabled again.
        suspended_episodes = self._suspended_episodes
        self._suspended_episodes = self._episodes.in_episode.copy()
        self._episodes.in_episode[:] = suspended_episodes if learning and self.suspends else 0
        super().set_learning(learning)

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        super().set_state(lane, state)
        self._episodes.in_episode[lane] = 0

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        if "lane" in arguments and method_name != "message":
            self._require_prepared(method_name)
        return super()._forward(method_name, **arguments)

    def _request_metrics(self, method_name: str, lanes: Ints) -> Mapping[str, Floats]:
        if self._caller:
            self._check_lane_numbers(lanes)
        metrics: Mapping[str, Floats] = self._forward(method_name, lanes=lanes)
        if not self._is_inner_trusted:
            checks.check_metrics(metrics, len(lanes), self._name)
        return metrics

    def _check_lane_numbers(self, lanes: Ints) -> None:
        """Check `lanes`, whether or not they are in an episode."""
        self._episodes.check_lanes(lanes, np.ones(len(lanes), np.uint8), self._caller)

    def _check_prepare_request(
        self, lanes: Ints, model: Model | None, walks: Transitions | None
    ) -> None:
        self._check_lane_numbers(lanes)
        expected_count = 1 if self._task.own_dynamics else len(self._episodes.in_episode)
        if len(lanes) != expected_count or not self._unprepared_lanes.issuperset(lanes.tolist()):
            raise ProtocolError(
                f"{self._caller} sent prepare for lanes {lanes.tolist()!s:.80}, expected "
                f"{expected_count} of the unprepared lanes {sorted(self._unprepared_lanes)!s:.80}."
            )
        for field, value, is_requested in (
            ("model", model, self.wants_model),
            ("walks", walks, self.wants_walks is not None),
        ):
            if (value is not None) != is_requested:
                raise ProtocolError(
                    f"{self._caller} must set {field} in prepare if and only if the agent sets "
                    f"wants_{field}, which is {is_requested}."
                )
        if model is not None:
            checks.check_model(model, self._task, self._caller)
        if walks is not None:
            checks.check_transitions(walks, self._task, self._caller, "walks")

    def _require_prepared(self, method_name: str) -> None:
        if self._unprepared_lanes:
            raise ProtocolError(
                f"{self._caller} sent {method_name}, expected prepare with the model or the walks "
                "that the agent requested."
            )
