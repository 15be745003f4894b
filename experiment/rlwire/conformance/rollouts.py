"""Runs the tested component with a partner, using the validation and the loop of a real run."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, override

import numpy as np
from gymnasium import spaces

from rlwire.glue import limits
from rlwire.glue.arrays import Array, Batch, Ints
from rlwire.glue.errors import PeerLostError, RlwireError
from rlwire.glue.interfaces import Closeable, Description, Role, Session, Timestep
from rlwire.glue.loop.episodes import NEVER, EpisodeLoop, Observer
from rlwire.glue.loop.pairing import open_pair
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun
from rlwire.glue.options import OptionTexts
from rlwire.glue.protocol.array_codec import BatchCodec
from rlwire.glue.task import FIRST, MID, TERMINATED, Task

SHORT_EPISODE_STEPS = 25  # With this limit, even a short rollout has truncated episodes.
SAMPLED_VALUE_COUNT = 16  # The number of values of an observation that a statistic uses.

_PREVIEW_VALUE_COUNT = 4
_SAMPLED_STEP_COUNT = 100

Trajectory = list[dict[str, object]]  # One lane's action, observation, reward and type by step.


class Participant(NamedTuple):
    """An agent or an environment, with the options that the user specified."""

    factory: Any
    options: OptionTexts
    is_inbound: bool = False  # Whether it is a program that connects to us, and may be unique.


@dataclass(frozen=True)
class CheckSetup:
    """The tested component and its partner."""

    role: Role  # Of the tested component.
    agent: Participant
    environment: Participant
    compares_runs: bool = True  # False once the `seeds` rule has failed.

    @property
    def tested(self) -> Participant:
        """The component under test."""
        return self.agent if self.role == "agent" else self.environment

    def describe_pair(self) -> Description:
        """Return the limits of both components together. They may change once a session opens."""
        components = self.agent, self.environment
        descriptions = [component.factory.describe() for component in components]
        is_repeatable = self.compares_runs and all(item.repeatable for item in descriptions)
        if any(item.is_inbound for item in components) or any(
            item.isolated for item in descriptions
        ):
            return Description("", repeatable=is_repeatable, max_lanes=1, max_sessions=1)
        return Description(
            "",
            repeatable=is_repeatable,
            max_lanes=min(item.max_lanes for item in descriptions),
            max_sessions=min(item.max_sessions for item in descriptions),
        )

    def plan_runs(self, max_count: int) -> list[PlannedRun]:
        """Return a run for each lane that a session supports, up to `max_count`."""
        return [plan_run(index) for index in range(min(self.describe_pair().max_lanes, max_count))]

    def is_reachable(self) -> bool:
        """Return whether the tested component still accepts connections."""
        try:
            self.tested.factory.describe()
        except RlwireError as error:
            return not isinstance(error, PeerLostError)
        return True

    def replace_options(self, options: OptionTexts) -> CheckSetup:
        """Return a copy in which the tested component has `options`."""
        changes: dict[str, Any] = {self.role: self.tested._replace(options=options)}
        return replace(self, **changes)


def plan_run(index: int) -> PlannedRun:
    """Return run `index`. Runs 0 and 1 have the boundary seeds, which servers often mishandle."""
    run = PlannedRun.from_seed(0, index)
    seed = {0: 0, 1: limits.MAX_SEED}.get(index)
    return run if seed is None else replace(run, agent_seed=seed, environment_seed=seed)


class ValueDigest(NamedTuple):
    """A checksum of one row of a batch, with its first values for display."""

    checksum: int
    preview: list[Any]

    @classmethod
    def from_batch(cls, batch: Batch, row: int) -> ValueDigest:
        """Return the digest of `row` of `batch`."""
        arrays = tuple(array[row : row + 1] for array in batch)
        preview = [
            value for array in arrays for value in array.flat[: _PREVIEW_VALUE_COUNT + 1].tolist()
        ]
        return cls(zlib.crc32(b"".join(BatchCodec.encode(arrays))), preview)

    def __str__(self) -> str:
        texts = [f"{value!r:.40}" for value in self.preview[:_PREVIEW_VALUE_COUNT]]
        if len(self.preview) > _PREVIEW_VALUE_COUNT:
            texts.append("...")
        return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"


def describe_difference(expected: Trajectory, actual: Trajectory) -> str:
    """Describe the first difference within the trajectories' common length, or return ""."""
    for index, (expected_step, actual_step) in enumerate(zip(expected, actual, strict=False)):
        for name, value in expected_step.items():
            if actual_step[name] != value:
                return f"the {name} at step {index} was {actual_step[name]} instead of {value}"
    return ""


class Rollout(Closeable):
    """An open pair of sessions, and the loop that steps them.

    Attributes:
        session: The session of the tested component.
        trajectories: One for each lane. They are recorded only if there is no `observer`.
    """

    def __init__(
        self,
        setup: CheckSetup,
        runs: Sequence[PlannedRun] = (),
        observer: Observer | None = None,
        max_steps: int = SHORT_EPISODE_STEPS,
    ) -> None:
        """Open the sessions.

        Args:
            setup: The two components.
            runs: The run of each lane. The default is run 0 alone.
            observer: Called after each environment step.
            max_steps: The maximum episode length.
        """
        runs = runs or [plan_run(0)]
        plan = Plan(runs, setup.agent.options, setup.environment.options)
        with ExitStack() as sessions:
            pair = open_pair(plan, setup.agent.factory, setup.environment.factory, sessions)
            self._sessions = sessions.pop_all()
        self.agent = pair.agent
        self.environment = pair.environment
        self.session: Session = self.agent if setup.role == "agent" else self.environment
        self.task = self.environment.task
        self.trajectories: list[Trajectory] = [[] for _ in runs]
        budget = Budget(max_steps=min(self.task.step_limit or NEVER, max_steps))
        self.loop = EpisodeLoop(
            self.agent, self.environment, range(len(runs)), budget, observer or self._record_step
        )

    def step(self, count: int = 1) -> None:
        """Step the active lanes `count` times."""
        for _ in range(count):
            if len(self.loop.lanes):
                self.loop.step()
                self.loop.take_rows()

    def select_lanes(self, lanes: Iterable[int]) -> None:
        """Make `lanes` the only active lanes."""
        is_selected = np.isin(range(len(self.trajectories)), list(lanes))
        self.loop.pause_at(step=np.where(is_selected, NEVER, 0))

    def finish_episode(self) -> None:
        """Step until the episode in lane 0 ends."""
        while self.loop.lane_state["in_episode"][0]:
            self.step()

    def count_diverged_lanes(self) -> int:
        """Return the number of lanes whose agent has diverged."""
        return int(self.loop.lane_state["diverged"].sum())

    @override
    def close(self) -> None:
        self._sessions.close()

    def _record_step(self, lanes: Ints, actions: Batch, timestep: Timestep) -> bool:
        for row, lane in enumerate(lanes):
            step_type = int(timestep.step_types[row])
            self.trajectories[lane].append(
                {
                    "action": None if step_type == FIRST else ValueDigest.from_batch(actions, row),
                    "observation": ValueDigest.from_batch(timestep.observations, row),
                    "reward": float(timestep.rewards[row]),
                    "step type": step_type,
                }
            )
        return False


class RolloutStatistics:
    """An observer that collects the statistics of an environment's timesteps.

    Attributes:
        reset_rewards: The distinct rewards of FIRST steps.
        min_reward: The smallest reward of the other steps.
        max_reward: The largest reward of the other steps.
        bounds_violation: Describes the first observation outside its Box, if there is one.
        mask_count: The number of action masks.
        float_samples: Sampled values of each floating-point leaf, by leaf index.
        observation_checksums: The checksums of all observations, by step type.
        episode_lengths: The lengths of the episodes, by their final step type.
    """

    def __init__(self, task: Task, lane_count: int) -> None:
        self.reset_rewards: set[float] = set()
        self.min_reward = np.inf
        self.max_reward = -np.inf
        self.bounds_violation = ""
        self.mask_count = 0
        self.float_samples: dict[int, list[Array]] = defaultdict(list)
        self.observation_checksums: dict[int, set[int]] = defaultdict(set)
        self.episode_lengths: dict[int, list[int]] = defaultdict(list)
        self._leaves = task.observations.leaves
        self._episode_steps = np.zeros(lane_count, int)

    def __call__(self, lanes: Ints, actions: Batch, timestep: Timestep) -> bool:
        """Add `timestep` to the statistics."""
        for row, lane in enumerate(lanes):
            step_type = int(timestep.step_types[row])
            reward = float(timestep.rewards[row])
            digest = ValueDigest.from_batch(timestep.observations, row)
            self.observation_checksums[step_type].add(digest.checksum)
            if step_type == FIRST:
                self._episode_steps[lane] = 0
                self.reset_rewards.add(reward)
                continue
            self._episode_steps[lane] += 1
            self.min_reward = min(self.min_reward, reward)
            self.max_reward = max(self.max_reward, reward)
            if step_type != MID:
                self.episode_lengths[step_type].append(int(self._episode_steps[lane]))
        if timestep.masks is not None:
            self.mask_count += len(lanes)
        for index, array in enumerate(timestep.observations):
            if array.dtype.kind == "f" and len(self.float_samples[index]) < _SAMPLED_STEP_COUNT:
                self.float_samples[index].append(array.flat[:SAMPLED_VALUE_COUNT])
        self.bounds_violation = self.bounds_violation or self._describe_bounds_violation(timestep)
        return False

    def _describe_bounds_violation(self, timestep: Timestep) -> str:
        # Many tasks terminate because the observation has left its bounds.
        is_checked = timestep.step_types != TERMINATED
        for leaf, array in zip(self._leaves, timestep.observations, strict=True):
            if isinstance(space := leaf.space, spaces.Box):
                values = array[is_checked]
                is_outside = (values < space.low) | (values > space.high)
                if is_outside.any():
                    row, element = divmod(int(is_outside.argmax()), leaf.size)
                    return (
                        f"{leaf.label('observation')}[{element}] was "
                        f"{values[row].flat[element]:g}, outside its bounds of "
                        f"{space.low.flat[element]:g} to {space.high.flat[element]:g}"
                    )
        return ""
