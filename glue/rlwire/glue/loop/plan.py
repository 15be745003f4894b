"""The input of the loop: runs, seeds and budgets. `run.proto` documents each field."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlwire.glue.datasets import Dataset
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Agent
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import Task

DEFAULT_EPISODES = 100
DEFAULT_CONTINUING_STEPS = 25_000
CONTINUING_EPISODE_STEPS = 1_000


@dataclass(frozen=True)
class Budget:
    """The `episodes` or `steps` of a run, and the `max_steps` of an episode. 0 means no limit."""

    episodes: int = 0
    steps: int = 0
    max_steps: int = 0

    def resolve_defaults(self, task: Task) -> Budget:
        """Return the budget with the defaults for `task`, so that every run is finite."""
        episodes = self.episodes
        steps = self.steps
        max_steps = self.max_steps or task.step_limit
        if not (episodes or steps):
            if task.continuing:
                steps = DEFAULT_CONTINUING_STEPS
            else:
                episodes = DEFAULT_EPISODES
        if task.continuing and episodes:
            max_steps = max_steps or CONTINUING_EPISODE_STEPS
        return Budget(episodes, steps, max_steps)


def derive_seeds(seed: int, spawn_key: tuple[int, ...], count: int) -> list[int]:
    """Return `count` seeds below 2^53, independent of those of any other `spawn_key`."""
    words = np.random.SeedSequence(seed, spawn_key=spawn_key).generate_state(count, np.uint64)
    return [word >> 11 for word in words.tolist()]


@dataclass(frozen=True)
class PlannedRun:
    """The seeds and the initial state of one run."""

    index: int
    agent_seed: int
    environment_seed: int
    dynamics_seed: int
    evaluation_seed: int
    state: bytes | None = None  # `SavedState.state`, to load into the agent.
    snapshot: bytes | None = None  # `Snapshot.data`, from which the run resumes.
    folder: str = ""  # The agent's output directory.
    normalization: bytes = b""  # `SavedState.normalization`, to load into the environment.

    @classmethod
    def from_seed(cls, seed: int, index: int, generation: int = 0) -> PlannedRun:
        """Return a run whose seeds depend only on the arguments.

        Args:
            seed: The seed of the experiment.
            index: The index of the run.
            generation: The number of experiments that have already trained the agent. Each
                generation has its own environment seed. The other seeds are constant, because an
                agent may derive fixed features from its seed that `get_state` does not save.
        """
        agent_seed, environment_seed, dynamics_seed, evaluation_seed = derive_seeds(
            seed, (index,), 4
        )
        if generation:
            (environment_seed,) = derive_seeds(seed, (index, generation), 1)
        return cls(index, agent_seed, environment_seed, dynamics_seed, evaluation_seed)


def load_saved_state(agent: Agent, lane: int, run: PlannedRun) -> None:
    """Load `run.state` into `lane` of `agent`, unless it is None."""
    try:
        if run.state is not None:
            agent.set_state(lane, run.state)
    except OptionError as error:
        raise OptionError(f"run {run.index} cannot start from its saved agent: {error}") from None


@dataclass(frozen=True)
class Plan:
    """Runs that share one agent session and one environment session, with one lane each."""

    runs: Sequence[PlannedRun]
    agent_options: OptionTexts = field(default_factory=dict)
    environment_options: OptionTexts = field(default_factory=dict)
    budget: Budget = Budget()
    checkpoints: int = 50
    evaluation_episodes: int = 0
    evaluate_every: int = 0
    evaluate_only: bool = False
    save_agents: bool = False
    record: bool = False
    evaluate_steps: int = 0
    snapshot_seconds: float = 0.0  # The interval between snapshots. 0 disables them.
    dataset: Dataset | None = None
    log_steps: int = 0
    log_episodes: bool = False
    num_envs: int = 1  # The copies of the environment on which each run trains.

    def create_agent_task(self, task: Task) -> Task:
        """Return the task with which the agent is opened, given the environment's `task`."""
        return self.dataset.create_agent_task(task) if self.dataset else task

    def check_offline_support(self, agent: Agent, agent_name: str) -> None:
        """Raise `OptionError` if the plan has a dataset from which `agent` cannot learn."""
        if self.dataset and not agent.learns_offline:
            raise OptionError(
                f"{agent_name} cannot learn from a dataset. Use fitted-q, ibp-v with mode=batch, "
                "or an agent that has the method learn_offline(dataset)."
            )
