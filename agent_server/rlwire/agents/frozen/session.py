"""A session of a saved agent, with learning off permanently."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, override

import numpy as np
from gymnasium import spaces

from rlwire.agents.frozen.greedy import GreedyPolicy
from rlwire.agents.linear import LinearAgent
from rlwire.agents.user_code.session import PythonAgent
from rlwire.glue.arrays import Batch, Floats, Ints
from rlwire.glue.errors import OptionError
from rlwire.glue.forwarding import ForwardingAgent
from rlwire.glue.interfaces import Agent, Decision, Timestep
from rlwire.glue.numerics.normalization import ObservationTransform
from rlwire.glue.space_comparison import describe_space_difference
from rlwire.glue.spaces import Layout
from rlwire.glue.task import Task


class FrozenSession(ForwardingAgent):
    """Presents `learner`, which has loaded its saved state, to a task with matching spaces.

    Args:
        learner: The agent's own session. Closing this session closes it.
        saved_task: The task on which `learner` was opened.
        task: The task whose observations arrive, and whose actions are returned.
        transform: Normalizes those observations, if they are raw.
        seeds: For each lane, the seed of the random numbers that a Python agent draws.

    Attributes:
        is_stateless: Whether a step may have any number of rows, whatever the lanes.
    """

    def __init__(
        self,
        learner: Agent,
        saved_task: Task,
        task: Task,
        transform: ObservationTransform | None,
        seeds: Sequence[int],
    ) -> None:
        self.learner = learner
        self.task = task
        self.transform = transform
        learner.set_learning(False)
        if isinstance(learner, PythonAgent):
            learner.reseed_generators(seeds)
        self._policy = GreedyPolicy(learner) if isinstance(learner, LinearAgent) else learner
        self.is_stateless = isinstance(self._policy, GreedyPolicy)
        self.snapshots = self._policy.snapshots
        self.wants_info = self._policy.wants_info
        self.suspends = self.is_stateless
        self.ignores_step_budget = True
        self._lane_count = len(seeds)
        self._snapshots_before_evaluation: list[bytes] = []
        self._observation_map = _LeafMap(task.observations, saved_task.observations)
        self._action_map = _LeafMap(saved_task.actions, task.actions, clips=True)
        self.trusted = self._policy.trusted

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        observations = self._convert_observations(timestep.observations)
        if observations is not timestep.observations:
            timestep = timestep._replace(observations=observations)
        decision = self._policy.step(lanes, timestep)
        actions = self._action_map.convert_batch(decision.actions)
        return decision if actions is decision.actions else Decision(actions, decision.diverged)

    @override
    def values(self, lane: int, observations: Batch) -> Floats:
        return self._policy.values(lane, self._convert_observations(observations))

    @override
    def set_learning(self, learning: bool) -> None:
        """Learning stays off. The random numbers that an evaluation drew are restored after it."""
        saved_snapshots = self._snapshots_before_evaluation
        if learning:
            self._snapshots_before_evaluation = []
            for lane, snapshot in enumerate(saved_snapshots):
                with suppress(OptionError):  # Some objects can be pickled, but not unpickled.
                    if snapshot:
                        self.restore(lane, snapshot)
        elif self.snapshots and not saved_snapshots:
            self._snapshots_before_evaluation = list(map(self.snapshot, range(self._lane_count)))

    @override
    def close(self) -> None:
        self.learner.close()

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        if method_name in ("snapshot", "restore"):
            return getattr(self._policy, method_name)(*arguments.values())
        return getattr(Agent, method_name)(self, *arguments.values())  # It is unsupported.

    def _convert_observations(self, observations: Batch) -> Batch:
        if self.transform:
            normalized = self.transform.apply(observations[0])
            return (normalized.astype(self._observation_map.target_leaves[0].dtype),)
        return self._observation_map.convert_batch(observations)


class _LeafMap:
    """Converts batches between two spaces that differ at most in precision and in key order.

    If it `clips`, rounding cannot move a number out of the target's bounds.
    """

    def __init__(self, source: Layout, target: Layout, clips: bool = False) -> None:
        self.target_leaves = target.leaves
        source_paths = [leaf.path for leaf in source.leaves]
        self._source_indices = [source_paths.index(leaf.path) for leaf in target.leaves]
        self._clips = clips
        self._is_identity = all(
            source_leaf.signature() == leaf.signature()
            for source_leaf, leaf in zip(source.leaves, target.leaves, strict=True)
        )

    def convert_batch(self, batch: Batch) -> Batch:
        if self._is_identity:
            return batch
        arrays = []
        for index, leaf in zip(self._source_indices, self.target_leaves, strict=True):
            array = batch[index].astype(leaf.dtype)
            if self._clips and isinstance(leaf.space, spaces.Box):
                np.clip(array, leaf.space.low, leaf.space.high, out=array)
            arrays.append(array)
        return tuple(arrays)


def create_raw_task(saved_task: Task, transform: ObservationTransform | None) -> Task:
    """Return `saved_task` with the observations that `transform` takes."""
    if not transform:
        return saved_task
    dtype: Any = transform.input_dtype
    raw_space = spaces.Box(-np.inf, np.inf, transform.mean.shape, dtype)
    return replace(saved_task, observation_space=raw_space)


def find_task_difference(saved_task: Task, task: Task, is_raw: bool) -> str:
    """Return a clause that names why an agent of `saved_task` cannot act in `task`, or "".

    If `is_raw`, the observations of `task` are yet to be normalized, so their bounds may differ.
    """
    expected_observations = saved_task.observations
    space = task.observation_space
    if (
        is_raw
        and isinstance(space, spaces.Box)
        and space.shape == saved_task.observation_space.shape
    ):
        expected_observations = task.observations
    return describe_space_difference(
        task.observations, expected_observations, "observation"
    ) or describe_space_difference(task.actions, saved_task.actions, "action")
