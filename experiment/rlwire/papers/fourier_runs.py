"""The experiments of the Fourier-basis paper, with one study for each task."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlwire.agents.builtin import BuiltinAgentFactory
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.experiment.api import run_study
from rlwire.experiment.storage.manifest import STUDY_COPY
from rlwire.experiment.storage.results import Results
from rlwire.glue.arrays import Floats
from rlwire.glue.options import format_options

RUN_COUNT = 100
QUICK_RUN_COUNT = 5
EPISODE_COUNT = 20
MAX_STEPS = 5_000

FOURIER = "Fourier"
POLYNOMIAL = "polynomial"
RBF = "RBF"
PVF = "PVF"
# These variants are not in the paper.
NARROW_RBF = "RBF, narrower"
EXPLORING_PVF = "PVF, exploring starts"
TUNED_FOURIER = "Fourier, tuned α"
UNSCALED_FOURIER = "Fourier, unscaled α"

_SARSA_OPTIONS = {"lambda": 0.9, "epsilon": 0, "traces": "accumulating"}
_BASIS_OPTIONS: dict[str, dict[str, Any]] = {
    FOURIER: {"basis": "fourier"},
    TUNED_FOURIER: {"basis": "fourier"},
    UNSCALED_FOURIER: {"basis": "fourier", "step_sizes": "unscaled"},
    POLYNOMIAL: {"basis": "polynomial"},
    RBF: {"basis": "rbf", "width": "paper"},
    NARROW_RBF: {"basis": "rbf"},
    PVF: {"basis": "pvf"},
    EXPLORING_PVF: {"basis": "pvf"},
}
# About 50 of these walks reach the goal, which is the number that the paper used.
_ACROBOT_PVF_OPTIONS = {
    "metric": [1, 1, 0.05, 0.03],
    "walk_filter": "terminated",
    "walks": 520,
    "walk_steps": 800,
    "exploring_starts": False,
    "hold": 1,
}


class TaskSetup(NamedTuple):
    """An environment, its options, and the step size for each basis and order that runs on it."""

    environment: str
    options: dict[str, Any]
    step_sizes: dict[str, dict[int, float]]


TASKS = {
    "acrobot": TaskSetup(
        "acrobot",
        {"start": "rest"},
        {
            FOURIER: {3: 0.003, 5: 0.001, 7: 0.0005},
            RBF: {3: 0.0025, 5: 0.00025, 7: 0.0001},
            POLYNOMIAL: {3: 0.025, 5: 0.025, 7: 0.025},
            PVF: {3: 0.025, 5: 0.025},
            NARROW_RBF: {3: 0.025, 5: 0.01, 7: 0.0075},
            EXPLORING_PVF: {3: 0.025, 5: 0.01},
            UNSCALED_FOURIER: {3: 0.0025},
        },
    ),
    "room": TaskSetup(
        "room",
        {"discount": 0.9, "goal_reward": 100},
        {FOURIER: {5: 0.001, 7: 0.001}, PVF: {5: 0.025, 7: 0.025}},
    ),
    "room-undiscounted": TaskSetup(
        "room", {}, {FOURIER: {5: 0.001, 7: 0.005}, PVF: {5: 0.005, 7: 0.01}}
    ),
    "mountain-car": TaskSetup(
        "mountain-car",
        {"start": "rest"},
        {
            FOURIER: {3: 0.001, 5: 0.001},
            RBF: {3: 0.025, 5: 0.025},
            POLYNOMIAL: {3: 0.025},
            PVF: {3: 0.01, 5: 0.025},
            NARROW_RBF: {3: 0.04, 5: 0.025},
            TUNED_FOURIER: {3: 0.025, 5: 0.025},
        },
    ),
}


class Learner(NamedTuple):
    """One configuration of Sarsa(λ)."""

    basis: str
    order: int
    step_size: float


class MeanWithError(NamedTuple):
    """A mean over runs, with its standard error."""

    mean: float
    standard_error: float

    def __str__(self) -> str:
        return f"{self.mean:,.0f} ± {self.standard_error:,.0f}"


def estimate_clustered_mean(scores: Floats, episode_lengths: Floats) -> MeanWithError:
    """Return the mean of `scores`, with a cluster-robust standard error.

    A greedy learner that starts from rest is random only in how it breaks its first ties, so 100
    runs have about 20 distinct trajectories. A tiny change, even in rounding, can alter one of
    those and all its duplicates. Without duplicates, this is the usual standard error.

    Args:
        scores: One score for each run.
        episode_lengths: Shaped (runs, episodes). Runs with equal rows form a cluster.
    """
    _, clusters = np.unique(episode_lengths, axis=0, return_inverse=True)
    deviations = np.bincount(clusters.ravel(), scores - scores.mean())
    cluster_count = len(deviations)
    variance = (deviations**2).sum() * cluster_count / max(cluster_count - 1, 1)
    return MeanWithError(float(scores.mean()), float(np.sqrt(variance)) / len(scores))


class StudyResults:
    """The results of one task's study.

    Attributes:
        learners: The learner of each configuration.
        episode_lengths: For each basis and order, an array shaped (runs, episodes). An episode
            that a diverged run did not complete has `MAX_STEPS` steps.
        diverged_counts: The number of diverged runs, for each basis and order.
    """

    def __init__(self, results: Results, learners: list[Learner]) -> None:
        self.results = results
        self.learners = learners
        self.episode_lengths: dict[tuple[str, int], Floats] = {}
        self.diverged_counts: dict[tuple[str, int], int] = {}
        for config, (basis, order, _) in enumerate(learners):
            episodes = results.episodes[results.episodes["config"] == config]
            completed = episodes[episodes["outcome"] != "diverged"]
            lengths = np.full((results.manifest.settings.runs, EPISODE_COUNT), float(MAX_STEPS))
            lengths[completed["run"], completed["episode"]] = completed["steps"]
            self.episode_lengths[basis, order] = lengths
            self.diverged_counts[basis, order] = len(episodes) - len(completed)

    @property
    def max_order(self) -> int:
        """The highest order of any learner."""
        return max(learner.order for learner in self.learners)

    def estimate_episode_length(self, basis: str, order: int, episodes: slice) -> MeanWithError:
        """Return the mean length of `episodes`, over all runs of one learner."""
        lengths = self.episode_lengths[basis, order]
        return estimate_clustered_mean(lengths[:, episodes].mean(axis=1), lengths)

    def list_orders(self, *bases: str) -> list[int]:
        """Return the orders at which all of `bases` ran, in ascending order."""
        return [
            order
            for order in sorted({learner.order for learner in self.learners})
            if all((basis, order) in self.episode_lengths for basis in bases)
        ]


def run_studies(output_directory: Path, quick: bool) -> dict[str, StudyResults]:
    """Run the study of each of `TASKS`, and save its results and study file under its name."""
    studies = {}
    for name, task in TASKS.items():
        learners = [
            Learner(basis, order, step_size)
            for basis, step_sizes in task.step_sizes.items()
            for order, step_size in step_sizes.items()
        ]
        study = {
            "runs": QUICK_RUN_COUNT if quick else RUN_COUNT,
            "episodes": EPISODE_COUNT,
            "max_steps": MAX_STEPS,
            "save_agents": name == "room",
            "environments": {task.environment: {"options": task.options}},
            "agents": {
                f"{learner.basis}, order {learner.order}": {
                    "use": "sarsa",
                    "options": _build_agent_options(learner, task.environment),
                }
                for learner in learners
            },
        }
        workers = 1 if quick else None  # Starting a worker takes longer than a quick study.
        results = run_study(study, out=output_directory / name, picture=False, workers=workers)
        shutil.copyfile(results.folder / STUDY_COPY, output_directory / f"{name}.toml")
        studies[name] = StudyResults(results, learners)
    return studies


def _build_agent_options(learner: Learner, environment: str) -> dict[str, Any]:
    options = _BASIS_OPTIONS[learner.basis] | {"order": learner.order, "alpha": learner.step_size}
    options |= _SARSA_OPTIONS
    if learner.basis == NARROW_RBF:
        options["width"] = 0.75 if learner.order == 3 else 1
    if learner.basis == PVF and environment == "acrobot":
        options |= _ACROBOT_PVF_OPTIONS
        options["nodes"] = 1_200 if learner.order == 3 else 1_400
    return options


class RoomValues:
    """The optimal and the learned value of each cell of the room.

    Attributes:
        frame: An image of the room.
        positions: The coordinates of each cell, shaped (cells, 2).
        is_nonterminal: Whether each cell is not the goal.
        optimal: The optimal value of each cell.
        learned: For each basis at the highest order, the final values, shaped (runs, cells).
    """

    def __init__(self, room: StudyResults) -> None:
        options = format_options(TASKS["room"].options)
        with BuiltinEnvironmentFactory("room").open(options, [0], [0]) as environment:
            model = environment.model(0)
            task = environment.task
            self.frame = environment.frame(0)
        self.positions = model.observations[0]
        self.is_nonterminal = model.terminal == 0
        self.optimal = np.zeros(model.states)
        for _ in range(model.states):  # Value iteration.
            action_values = model.rewards + task.discount * self.optimal[model.successors]
            self.optimal = action_values.reshape(model.states, -1).max(axis=1)

        results = room.results
        self.learned: dict[str, Floats] = {}
        for config, learner in zip(results.configs, room.learners, strict=True):
            if learner.order != room.max_order:
                continue
            with BuiltinAgentFactory("sarsa").open(config.agent.given, [0], task) as agent:
                if agent.wants_model:
                    agent.prepare(np.zeros(1, np.int32), model, None)
                run_values = []
                for run in range(results.manifest.settings.runs):
                    agent.set_state(0, results.state(run, config.config))
                    run_values.append(agent.values(0, model.observations).max(axis=1))
            self.learned[learner.basis] = np.array(run_values)
