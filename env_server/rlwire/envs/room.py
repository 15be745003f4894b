"""The discontinuous room (Konidaris, Osentoski and Thomas, 2011)."""

from collections.abc import Sequence
from typing import override

import numpy as np
from gymnasium import spaces

from rlwire.envs.builtin import KernelEnvironment
from rlwire.envs.classic import STEP_LIMIT
from rlwire.envs.drawing import AGENT_COLOR, GOAL_COLOR, Canvas
from rlwire.envs.floor_plan import RoomOptions, build_floor_plan
from rlwire.glue.arrays import Bytes, Floats, Ints, RngStates
from rlwire.glue.interfaces import SnapshotSupport, Timestep
from rlwire.glue.numerics.binding import BoundKernel, step_kernel
from rlwire.glue.numerics.rng import uniform
from rlwire.glue.task import FIRST, MID, TERMINATED, Model, Task


@step_kernel
def _step_lanes(
    lanes: Ints,
    reset: Bytes,
    actions: Ints,
    cells: Ints,
    rng_states: RngStates,
    start_cells: Ints,
    successors: Ints,
    centers: Floats,
    arrival_rewards: Floats,
    goal_cell: int,
    step_types: Bytes,
    rewards: Floats,
    observations: Floats,
) -> None:
    for i, lane in enumerate(lanes):
        if reset[i]:
            cell = start_cells[int(uniform(rng_states, lane) * len(start_cells))]
            step_types[i] = FIRST
            rewards[i] = 0.0
        else:
            cell = successors[cells[lane], actions[i]]
            step_types[i] = TERMINATED if cell == goal_cell else MID
            rewards[i] = arrival_rewards[cell]
        cells[lane] = cell
        observations[i, 0] = centers[cell, 0]
        observations[i, 1] = centers[cell, 1]


class Room(KernelEnvironment[RoomOptions]):
    """Walk around a wall, across which the value function is discontinuous.

    This is the discontinuous room of the Fourier-basis paper. The shortest path takes 43 steps.
    It provides its model, over the reachable cells. It may have up to 250,000 cells and 1,000
    walls, and walls that make the goal unreachable are rejected.

    - Observation: x and y, at the center of a square cell.
    - Actions: 0 left, 1 right, 2 down and 3 up. A move that would touch a wall has no effect.
    - Reward: −1 per step.
    - End: in the goal's cell. The limit is 5,000 steps.
    """

    options_model = RoomOptions
    trusted = True
    snapshots = SnapshotSupport.ANY_STEP

    @override
    def set_up(self, dynamics_seeds: Sequence[int], exploring_starts: bool) -> None:
        settings = self.settings
        plan = self._plan = build_floor_plan(settings)
        goal_reward = settings.step_reward if settings.goal_reward is None else settings.goal_reward
        self.settings = settings.model_copy(
            update={
                "walls": plan.walls,
                "start": tuple(plan.centers[plan.start_cell].tolist()),
                "goal": tuple(plan.centers[plan.goal_cell].tolist()),
                "goal_reward": goal_reward,
            }
        )
        self.task = Task(
            spaces.Box(np.zeros(2), np.array([settings.width, settings.height]), dtype=np.float64),
            spaces.Discrete(4),
            discount=settings.discount,
            min_reward=min(settings.step_reward, goal_reward),
            max_reward=max(settings.step_reward, goal_reward),
            step_limit=STEP_LIMIT,
            exploring_starts=True,
            has_model=True,
            stationary=True,
            observation_names=("x", "y"),
            action_names=("left", "right", "down", "up"),
        )
        all_cells = np.arange(len(plan.centers), dtype=np.int32)
        is_goal = all_cells == plan.goal_cell
        self._arrival_rewards = np.where(is_goal, goal_reward, settings.step_reward)
        is_start = ~is_goal if exploring_starts else all_cells == plan.start_cell
        self._start_cells = all_cells[is_start]
        self.cells = self.arrays.zeros((), np.int32, within=(0, len(all_cells) - 1))
        self.cells[:] = plan.start_cell

    @override
    def bind_step(self, reset: Bytes, actions: Ints, timestep: Timestep) -> list[BoundKernel]:
        plan = self._plan
        kernel = _step_lanes.bind(
            reset,
            actions,
            self.cells,
            self.rng_states,
            self._start_cells,
            plan.successors,
            plan.centers,
            self._arrival_rewards,
            plan.goal_cell,
            timestep.step_types,
            timestep.rewards,
            timestep.observations[0],
        )
        return [kernel]

    @override
    def model(self, lane: int) -> Model:
        plan = self._plan
        successors = plan.successors.copy()
        successors[plan.goal_cell] = plan.goal_cell
        rewards = self._arrival_rewards[plan.successors]
        rewards[plan.goal_cell] = 0.0
        state_count, action_count = successors.shape
        return Model(
            state_count,
            action_count,
            (plan.centers.copy(),),
            offsets=np.arange(successors.size + 1, dtype=np.int32),
            successors=successors.ravel(),
            probabilities=np.ones(successors.size),
            rewards=rewards.ravel(),
            terminal=(np.arange(state_count) == plan.goal_cell).astype(np.uint8),
            start=np.bincount(self._start_cells, minlength=state_count) / len(self._start_cells),
        )

    @override
    def frame(self, lane: int) -> Bytes:
        plan = self._plan
        width = self.settings.width
        height = self.settings.height
        margin = 0.02 * max(width, height)
        canvas = Canvas(-margin, width + margin, -margin, height + margin)
        canvas.draw_line([(0, 0), (width, 0), (width, height), (0, height), (0, 0)])
        for x1, y1, x2, y2 in plan.walls:
            endpoints = [(min(x, width), min(y, height)) for x, y in ((x1, y1), (x2, y2))]
            canvas.draw_line(endpoints, width=3)
        radius = 0.4 * self.settings.move
        canvas.draw_circle(tuple(plan.centers[plan.goal_cell]), radius, GOAL_COLOR)
        canvas.draw_circle(tuple(plan.centers[self.cells[lane]]), radius, AGENT_COLOR)
        return canvas.to_array()
