"""Tasks with varied spaces and random timesteps, on which an agent is tested."""

from collections.abc import Sequence
from dataclasses import replace
from typing import override

import numpy as np
from gymnasium import spaces

from rlwire.conformance.rollouts import SHORT_EPISODE_STEPS, CheckSetup, Participant, Rollout
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.glue.arrays import Batch, Bytes, Ints
from rlwire.glue.errors import (
    OptionError,
    PeerLostError,
    PeerTimeoutError,
    ProtocolError,
    RlwireError,
    format_error,
)
from rlwire.glue.interfaces import Description, Environment, EnvironmentFactory, Timestep
from rlwire.glue.loop.random_policy import RandomPolicy
from rlwire.glue.options import OptionTexts
from rlwire.glue.spaces import Space
from rlwire.glue.task import FIRST, MID, TERMINATED, Task

_TERMINATION_PROBABILITY = 0.06
_ENVIRONMENTS_WITH_MODELS = ("random-chain", "room")


class _NoiseEnvironment(Environment):
    def __init__(self, task: Task, seeds: Sequence[int], has_masks: bool) -> None:
        self.task = task
        self._has_masks = has_masks
        # A random policy samples any space: here, an observation and two uniform numbers.
        sampled_space = spaces.Tuple([task.observation_space, spaces.Box(0, 1, (2,), np.float64)])
        self._sampler = RandomPolicy(seeds, Task(task.observation_space, sampled_space))

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        *observations, draws = self._sampler.step(lanes, Timestep(reset, np.empty(0), ())).actions
        termination_draws, reward_draws = draws.T
        step_types = np.where(termination_draws < _TERMINATION_PROBABILITY, TERMINATED, MID)
        step_types = np.where(reset, FIRST, step_types).astype(np.uint8)
        masks = None
        if self._has_masks:  # Allow one random action.
            assert isinstance(self.task.action_space, spaces.Discrete)
            action_count = int(self.task.action_space.n)
            allowed_actions = (1e6 * reward_draws).astype(int) % action_count
            masks = np.eye(action_count, dtype=np.uint8)[allowed_actions]
        rewards = np.where(reset, 0.0, -reward_draws)
        return Timestep(step_types, rewards, tuple(observations), masks=masks)


class NoiseTaskFactory(EnvironmentFactory):
    """An environment with the specified spaces. `has_masks` requires Discrete actions."""

    builtin = True
    has_masks = False

    def __init__(self, name: str, observation_space: Space, action_space: Space) -> None:
        self.name = name
        self.task = Task(observation_space, action_space, discount=0.9, min_reward=-1, max_reward=0)

    @override
    def describe(self) -> Description:
        return Description(self.name)

    @override
    def open(
        self,
        options: OptionTexts,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int],
        exploring_starts: bool = False,
    ) -> Environment:
        return _NoiseEnvironment(self.task, seeds, self.has_masks)


def create_noise_tasks() -> list[NoiseTaskFactory]:
    """Return one task for each common kind of observation space and action space."""
    plane = spaces.Box(np.array([-1.0, 0.0]), np.array([1.0, 5.0]), dtype=np.float64)
    dict_space = spaces.Dict({"mode": spaces.Discrete(2), "position": plane})
    image = spaces.Box(0, 255, (4, 4, 3), np.uint8)
    binary = spaces.Discrete(2)
    return [
        NoiseTaskFactory("float64 observations", plane, spaces.Discrete(3)),
        NoiseTaskFactory("Discrete observations", spaces.Discrete(6), spaces.Discrete(4)),
        NoiseTaskFactory("float32 observations", spaces.Box(-1, 1, (3,), np.float32), binary),
        NoiseTaskFactory("continuous actions", plane, spaces.Box(1, 2, (2,), np.float32)),
        NoiseTaskFactory("unbounded observations", spaces.Box(-np.inf, np.inf, (2,)), binary),
        NoiseTaskFactory("images", image, spaces.Discrete(5)),
        NoiseTaskFactory("Dict observations", dict_space, binary),
        NoiseTaskFactory("MultiDiscrete actions", plane, spaces.MultiDiscrete([2, 3])),
    ]


def replace_task(setup: CheckSetup, factory: EnvironmentFactory) -> CheckSetup:
    """Return a copy of `setup` whose environment is `factory`, with its default options."""
    return replace(setup, environment=Participant(factory, {}))


def find_rejection_reason(setup: CheckSetup) -> str:
    """Return the error with which the agent rejects the task of `setup`, or "" if it accepts it."""
    with setup.environment.factory.open(setup.environment.options, [0], [0]) as environment:
        try:
            setup.agent.factory.open(setup.agent.options, [0], environment.task).close()
        except PeerLostError, PeerTimeoutError, ProtocolError:
            raise
        except RlwireError as error:
            return format_error(error)
    return ""


def run_smoke_test(setup: CheckSetup, max_step_count: int) -> None:
    """Step two lanes past the end of an episode, if `max_step_count` allows."""
    with Rollout(setup, setup.plan_runs(2)) as rollout:
        rollout.step(min(max_step_count, SHORT_EPISODE_STEPS + 5))


def select_task(setup: CheckSetup, max_step_count: int) -> CheckSetup:
    """Return the setup of the first task on which the agent runs, else the first it accepts."""
    rejection_reasons = []
    failed_setups = []
    factories = *create_noise_tasks(), *map(BuiltinEnvironmentFactory, _ENVIRONMENTS_WITH_MODELS)
    for factory in factories:
        candidate = replace_task(setup, factory)
        if reason := find_rejection_reason(candidate):
            rejection_reasons.append(reason)
            continue
        try:
            run_smoke_test(candidate, max_step_count)
        except RlwireError as error:
            failed_setups.append(candidate)
            if isinstance(error, PeerTimeoutError) or not candidate.is_reachable():
                break
        else:
            return candidate
    if failed_setups:
        return failed_setups[0]
    distinct_reasons = list(dict.fromkeys(rejection_reasons))
    raise OptionError(
        f"{' Also, '.join(distinct_reasons[:2])} It rejected all {len(rejection_reasons)} "
        "default tasks. If it needs a specific task, pass that as --env."
    )
